"""A trial of a model and recipe on one scan, which writes nothing."""

import time
from functools import partial

import nibabel as nib
import numpy as np
import torch
from scipy import stats

from monai_unc.errors import UncertaintyError, dimensions
from monai_unc.inferers.prediction import Prediction
from monai_unc.inferers.recipe import check_varied, dropout_wrapper, fft_axes, sample_count
from monai_unc.inferers.sampler import Sampler
from monai_unc.io.case import Case, read_case
from monai_unc.io.scan import Scan
from monai_unc.metrics.interpolation import regrid
from monai_unc.model import Model, failure_sentence
from monai_unc.models.on_scan import PredictionOnScan, measure
from monai_unc.models.scan_work import check_memory
from monai_unc.models.segmenter import Prepared

_TRIAL_SAMPLES = 4


def check(model: Model, case: Case) -> list[str]:
    """Run the model on one case with a few samples, and return the lines that tell what that shows."""
    model.segmenter.check_batch([case])
    start = time.perf_counter()
    try:
        scan = read_case(case, model.segmenter.needs)
        prepared = model.prepare(scan, case)
        check_memory(prepared, scan.geometry, model.maps)
        return model.work_on(prepared, model.recipe).run(partial(_trial, model, scan, prepared, start))
    except Exception as error:
        raise UncertaintyError(failure_sentence(case, error)) from error


def _trial(model: Model, scan: Scan, prepared: Prepared, start: float, sampler: Sampler) -> list[str]:
    recipe, predictor = model.recipe, prepared.predictor
    prediction = sampler.sample(recipe.with_samples(_TRIAL_SAMPLES))
    check_varied(predictor, recipe, prediction)
    measure(prediction, prepared, scan.geometry, model.maps)  # only to time it
    remaining = sample_count(predictor, recipe) - prediction.samples
    seconds = time.perf_counter() - start + remaining * prediction.seconds_per_sample
    on_scan = PredictionOnScan(prepared, prediction, scan.geometry)
    axes = fft_axes(predictor, recipe, predictor.grid(prepared.image, prepared.affine))
    directions = [_direction(prepared, scan, axis) for axis in axes] if recipe.dropout == "frequency" else []
    spacing = " x ".join(f"{step:.3g}" for step in prediction.spacing)
    sites = [f"{name} ({dimensions(shape[1:])})" for name, shape in prediction.sites.items()]
    if dropout_wrapper(predictor.networks[0], recipe, None).needs_watching:
        sites.append("These were found by watching one pass.")
    rate = f"{prediction.rate:.2g}"
    if prediction.rate != recipe.rate:
        rate += f", as {recipe.rate:g} is too {'strong' if prediction.rate < recipe.rate else 'weak'} for this network"
    dice, drift = _mask_dice(prediction, on_scan), _drift(prediction, on_scan)
    masks = "no mask to compare" if dice is None else f"mask Dice {dice:.3f}"
    changes = ", ".join(f"{name} {change:+.1%}" for name, change in drift.items())
    rows = {
        "Network grid": [f"{dimensions(prepared.image.shape[1:])} voxels of {spacing} mm"],
        "Sites that fired": sites or ["none"],
        **({"Dropout rate": [rate]} if recipe.dropout in ("frequency", "signal") else {}),
        "FFT axes": [", ".join(directions) or "none"],
        "Round trip": [f"image correlation {_image_correlation(prepared, scan):.3f}, {masks} (1 is a perfect overlay)"],
        "Volume drift": [f"{changes} over {prediction.samples} samples" if drift else "the mask is empty"],
        "Time per case": [f"about {seconds:.0f} s"],
    }
    lines = [f"{title:18}" + f"\n{'':18}".join(cells) for title, cells in rows.items()]
    if model.is_random(prepared):
        lines.append("The network is random: two plain passes over the same input differ.")
    if any(abs(change) > 0.1 for change in drift.values()):
        lines.append("Sampling changes a volume by over 10%. The mask is unaffected; a lower --rate gives truer maps.")
    return lines


def _direction(prepared: Prepared, scan: Scan, axis: int) -> str:
    """Name the direction in the patient, or in a 2D image, along which an axis of the network's input runs."""
    scan_axis = int(np.abs(prepared.from_scan[axis, :3]).argmax())
    if scan.geometry.dims == 2:
        return "xyz"[scan_axis]
    return ("left-right", "back-front", "foot-head")[int(nib.io_orientation(scan.geometry.affine)[scan_axis, 0])]


def _image_correlation(prepared: Prepared, scan: Scan) -> float:
    """Correlate the scan's first channel by rank with the network's input, on a subsample if it is large."""
    first_channel = torch.atleast_3d(prepared.image[0])
    regridded = regrid(first_channel, prepared.from_scan, scan.geometry.shape, np.nan).cpu().numpy()
    covered = np.isfinite(regridded)
    step = max(np.count_nonzero(covered) // 10**6, 1)
    return float(stats.spearmanr(scan.data[0][covered][::step], regridded[covered][::step]).statistic)


def _mask_dice(prediction: Prediction, on_scan: PredictionOnScan) -> float | None:
    """Compare the delivered mask with the network's own, brought back by geometry. None if both are empty."""
    overlap = total = 0.0
    for channel in on_scan.foreground:
        predicted = on_scan.of_class(channel, prediction.classes[channel].predicted.float()) > 0.5
        delivered = on_scan.delivered(channel)
        overlap += int((predicted & delivered).sum())
        total += int(predicted.sum() + delivered.sum())
    return float(2 * overlap / total) if total else None


def _drift(prediction: Prediction, on_scan: PredictionOnScan) -> dict[str, float]:
    """Give for each predicted class the samples' mean volume against the unperturbed one, as a fraction."""
    drift = {}
    for channel in on_scan.foreground:
        statistics = prediction.classes[channel]
        if unperturbed_voxels := int(statistics.predicted.sum()):
            drift[on_scan.classes[channel].name] = float(statistics.overlaps.diagonal().mean() / unperturbed_voxels - 1)
    return drift
