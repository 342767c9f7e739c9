"""A trial of a model and recipe on one scan, which writes nothing."""

import time
from dataclasses import dataclass
from functools import partial

import nibabel as nib
import numpy as np
import torch
from scipy import stats

from monai_unc.errors import UncertaintyError
from monai_unc.inferers.prediction import Prediction
from monai_unc.inferers.recipe import Recipe, check_varied, dropout_wrapper, fft_axes, sample_count
from monai_unc.inferers.sampler import Sampler
from monai_unc.io.case import Case, read_case
from monai_unc.io.scan import Scan
from monai_unc.metrics.interpolation import regrid
from monai_unc.model import Model, failure_sentence
from monai_unc.models.on_scan import PredictionOnScan, measure
from monai_unc.models.scan_work import check_memory
from monai_unc.models.segmenter import Prepared

_TRIAL_SAMPLES = 4


@dataclass(frozen=True)
class CheckReport:
    """What a trial on one scan shows about a model and its recipe.

    Attributes:
        sites: each site that fired, with its channels and spatial size.
        fft_axes: the directions that frequency dropout transforms.
        image_correlation: Spearman's, between the scan and the network's input brought back by geometry.
        mask_dice: between the delivered mask and the network's own brought back by geometry; None if both are empty.
        found_sites: the network is not known by name, so its sites were found by watching a pass.
        rate: the dropout rate that was used.
        drift: for each predicted class, the samples' mean volume against the unperturbed one, as a fraction.
        is_random: the network's plain passes differ.
        seconds: estimated for one such case under the full recipe.
    """

    recipe: Recipe
    samples: int
    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    sites: dict[str, tuple[int, ...]]
    found_sites: bool
    rate: float
    fft_axes: list[str]
    image_correlation: float
    mask_dice: float | None
    drift: dict[str, float]
    is_random: bool
    seconds: float


def check(model: Model, case: Case) -> CheckReport:
    """Run the model on one case with a few samples."""
    model.segmenter.check_batch([case])
    start = time.perf_counter()
    try:
        scan = read_case(case, model.segmenter.needs)
        prepared = model.prepare(scan, case)
        check_memory(prepared, scan.geometry, model.maps)
        return model.work_on(prepared, model.recipe).run(partial(_trial, model, scan, prepared, start))
    except Exception as error:
        raise UncertaintyError(failure_sentence(case, error)) from error


def _trial(model: Model, scan: Scan, prepared: Prepared, start: float, sampler: Sampler) -> CheckReport:
    recipe, predictor = model.recipe, prepared.predictor
    prediction = sampler.sample(recipe.with_samples(_TRIAL_SAMPLES))
    check_varied(predictor, recipe, prediction)
    measure(prediction, prepared, scan.geometry, model.maps)  # only to time it
    remaining = sample_count(predictor, recipe) - prediction.samples
    seconds = time.perf_counter() - start + remaining * prediction.seconds_per_sample
    on_scan = PredictionOnScan(prepared, prediction, scan.geometry)
    axes = fft_axes(predictor, recipe, predictor.grid(prepared.image, prepared.affine))
    return CheckReport(
        recipe=recipe,
        samples=prediction.samples,
        shape=tuple(prepared.image.shape[1:]),
        spacing=prediction.spacing,
        sites={name: shape[1:] for name, shape in prediction.sites.items()},
        found_sites=dropout_wrapper(predictor.networks[0], recipe, None).needs_watching,
        rate=prediction.rate,
        fft_axes=[_direction(prepared, scan, axis) for axis in axes] if recipe.dropout == "frequency" else [],
        image_correlation=_image_correlation(prepared, scan),
        mask_dice=_mask_dice(prediction, on_scan),
        drift=_drift(prediction, on_scan),
        is_random=model.is_random(prepared),
        seconds=seconds,
    )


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
    overlap = total = 0.0
    for channel in on_scan.foreground:
        predicted = on_scan.of_class(channel, prediction.classes[channel].predicted.float()) > 0.5
        delivered = on_scan.delivered(channel)
        overlap += int((predicted & delivered).sum())
        total += int(predicted.sum() + delivered.sum())
    return float(2 * overlap / total) if total else None


def _drift(prediction: Prediction, on_scan: PredictionOnScan) -> dict[str, float]:
    drift = {}
    for channel in on_scan.foreground:
        statistics = prediction.classes[channel]
        if unperturbed_voxels := int(statistics.predicted.sum()):
            drift[on_scan.classes[channel].name] = float(statistics.overlaps.diagonal().mean() / unperturbed_voxels - 1)
    return drift
