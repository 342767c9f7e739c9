"""Volumes with error bars, slices to fix and lesions, on hearts and gliomas. The runs are those of `benchmarks.risk`.

    python -m benchmarks.clinical WORK --data DATA

Each split draws 20 labelled calibration patients. Figures are given for the patients on whom the methods were chosen,
and for the others.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import expit

from benchmarks import tasks
from benchmarks.papers.command import parse
from benchmarks.papers.tables import Row, write_rows
from benchmarks.risk import SPLITS
from benchmarks.tasks import Measured, Task, calibrated
from monai_unc.io.labels import Labels
from monai_unc.quality.built_in import BUILT_IN
from monai_unc.quality.evaluation.clinical import LESION_FIGURES, clinical_figures
from monai_unc.quality.evaluation.metrics import auroc, mean
from monai_unc.quality.lesions import UNCALIBRATED
from monai_unc.quality.policy import Policy
from monai_unc.quality.truth import Truth
from monai_unc.records.saved import read_maps
from monai_unc.runs.judging import judged_from_disk
from monai_unc.runs.masks import read_truth


def volume_figures(policy: Policy, cases: Sequence[Measured]) -> Row:
    rows = []
    for case in cases:
        for name, found in case.judged(policy).classes.items():
            true = round((found.voxels + 1) * np.exp(case.reference.outcomes[name].log_volume_ratio) - 1)
            if true and found.expected:
                likeliest = found.expected.volume_ml / case.saved.record.voxel_ml
                rows.append(np.divide([*found.expected.voxels_interval, found.voxels, likeliest], true))
    low, high, of_the_mask, corrected = np.transpose(rows)
    return {
        "volume_known": len(rows) / sum(len(case.saved.record.classes) for case in cases),
        "volume_covered": np.mean((low <= 1) & (high >= 1)),
        "volume_width": np.median(high - low),
        "volume_bias": np.median(of_the_mask) - 1,
        "corrected_volume_bias": np.median(corrected) - 1,
        "volume_error": np.median(np.abs(of_the_mask - 1)),
        "corrected_volume_error": np.median(np.abs(corrected - 1)),
    }


def piece_figures(policy: Policy, cases: Sequence[Measured]) -> Row:
    """Judge the confidence of the masks' own pieces, beside the uncalibrated one and beside their size alone."""
    if not policy.lesion_weights:
        return {}
    ((name, weights),) = policy.lesion_weights.items()
    inputs = np.concatenate([case.saved.pieces[name].inputs for case in cases])
    is_real = np.concatenate([case.saved.pieces[name].is_real for case in cases])
    inputs, is_real = inputs[inputs[:, 3] == 0], is_real[inputs[:, 3] == 0]
    if is_real.all():
        return {}
    orders = {"confidence": inputs @ weights, "uncalibrated": inputs @ UNCALIBRATED, "size": inputs[:, 2]}
    figures = {f"auroc_by_{key}": auroc(values[~is_real], values[is_real]) for key, values in orders.items()}
    return figures | {f"brier_{key}": np.mean((expit(orders[key]) - is_real) ** 2) for key in list(orders)[:2]}


def _dice_by_slice(truth: Truth, axis: int) -> np.ndarray:
    """The Dice of each slice, over all classes together. A slice with nothing in it has 1."""
    whole, others = tuple(map(slice, truth.true.shape)), tuple(other for other in range(3) if other != axis)
    pairs = [(truth.predicted.within(name, whole), truth.true.within(name, whole)) for name in truth.true.names]
    shared = sum(2 * (predicted & true).sum(others) for predicted, true in pairs)
    total = sum(predicted.sum(others) + true.sum(others) for predicted, true in pairs)
    return np.where(total > 0, shared / np.maximum(total, 1), 1)


def without_a_policy(cases: Sequence[Measured]) -> Row:
    """Measure the slices to fix, and count the lesions and candidates. Neither depends on a policy."""
    hits, listed, lesions = [], [], []
    for case in cases:
        folder, record = case.saved.folder, case.saved.record
        truth, record = read_truth(folder, record, Labels(case.labels)), judged_from_disk(None, folder, record).record
        is_bad = _dice_by_slice(truth, record.slice_axis) < tasks.BAD
        listed.append(len(record.slices))
        if is_bad.any():
            hits.append(any(is_bad[found.index] for found in record.slices[:2]))
        for name in {lesion.class_name for lesion in record.lesions}:
            figures = clinical_figures(record, truth, read_maps(folder.saved_file(record.case)), [name])
            lesions.append([figures[f"{key}/{name}"] for key in LESION_FIGURES])
    row = {"scans": len(cases), "with_a_bad_slice": len(hits), "in_first_two": np.mean(hits), "slices": np.mean(listed)}
    return row | dict(zip(LESION_FIGURES, np.sum(lesions, axis=0) if lesions else (), strict=False))


def rows_of(task: Task) -> Iterator[Row]:
    policies = []
    for seed in range(SPLITS):
        calibration = task.split(seed)
        policies.append((calibrated(calibration, BUILT_IN)[0], {case.patient for case in calibration}))
    for patients, for_choosing in {"choosing": True, "other": False}.items():
        cases, splits = task.part(for_choosing=for_choosing).cases, []
        for policy, calibrating in policies:
            tested = [case for case in cases if case.patient not in calibrating]
            splits.append(volume_figures(policy, tested) | piece_figures(policy, tested))
        keys = dict.fromkeys(key for split in splits for key in split)
        means = {key: mean(np.array([split.get(key, np.nan) for split in splits], float)) for key in keys}
        yield {"task": task.name, "patients": patients} | means | without_a_policy(cases)


def main() -> None:
    bench, _ = parse(__doc__)
    rows = [row for make in (tasks.heart, tasks.glioma) for row in rows_of(make(bench.data.root, bench.work))]
    write_rows(bench.results / "clinical.csv", rows)
    print((bench.results / "clinical.csv").read_text())


if __name__ == "__main__":
    main()
