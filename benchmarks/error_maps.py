"""Does the calibrated error map show where a mask is wrong, and do the regions point there? Resumes where it stopped.

    python -m benchmarks.error_maps WORK --data DATA

The runs are those of `benchmarks.risk`, and its first split calibrates.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

from benchmarks import tasks
from benchmarks.papers.command import parse
from benchmarks.papers.tables import Row, write_rows
from benchmarks.tasks import Measured, Task, calibrated
from monai_unc.apps.calibration.cohort import learn_error_scale
from monai_unc.io.labels import Labels
from monai_unc.metrics.boxes import recropped
from monai_unc.quality.built_in import BUILT_IN
from monai_unc.quality.evaluation.metrics import MARGIN, average_precision, mean, uce
from monai_unc.quality.locate import SuspectRegion
from monai_unc.quality.policy import Policy
from monai_unc.records.results import CaseRecord
from monai_unc.records.saved import read_maps
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.judging import judged_from_disk
from monai_unc.runs.masks import read_truth

Figures = dict[tuple[str, str], float]
#: How many ordinary scans of a task are tested.
_MOST = 150


def _largest_piece(voxels: np.ndarray) -> np.ndarray:
    pieces = ndimage.label(voxels)[0]
    return pieces == np.bincount(pieces[voxels]).argmax()


def _pointing(regions: Sequence[SuspectRegion], wrong: np.ndarray, structure: int) -> Iterator[tuple[str, float]]:
    """Of the first three. Errors often join along the outline, so the thickest is a harder mark than the largest."""
    voxels = np.concatenate([np.empty(0, int), *(each.voxels for each in regions[:3])])
    small = len(voxels) <= structure
    thick = ndimage.binary_opening(wrong.squeeze(), np.ones([3] * wrong.squeeze().ndim))
    yield "largest error touched", float(small and _largest_piece(wrong).ravel()[voxels].any())
    yield (
        "thickest error touched",
        float(small and _largest_piece(thick).ravel()[voxels].any()) if thick.any() else np.nan,
    )
    yield "first centre is wrong", float(bool(regions) and wrong.ravel()[regions[0].centre])
    yield "regions over structure", len(voxels) / structure


def case_figures(
    folder: RunFolder, record: CaseRecord, labels: Labels, policies: dict[str, Policy]
) -> tuple[float, Figures]:
    """The worst class's Dice, and each figure of each map."""
    truth, saved = read_truth(folder, record, labels), read_maps(folder.saved_file(record.case))
    wrong = np.zeros(truth.true.shape, bool)
    for name in truth.true.names:
        wrong.ravel()[truth.wrong(name)] = True
    near = ndimage.binary_dilation(truth.predicted.any() | truth.true.any(), iterations=MARGIN)
    whole = tuple(slice(0, size) for size in wrong.shape)
    maps = {name: recropped(saved.maps[name], saved.box, whole) for name in ("one_pass", "error_probability")}
    regions = {"error_probability": judged_from_disk(None, folder, record).regions}
    for name, policy in policies.items():
        located = judged_from_disk(policy, folder, record)
        maps[name], regions[name] = located.calibrated_error, located.regions
    figures: Figures = {}
    for name, values in maps.items():
        figures["average precision", name] = average_precision(values.ravel(), wrong.ravel())
        figures["average precision near", name] = average_precision(values[near], wrong[near])
        figures["UCE near", name] = uce(values[near], wrong[near])
    for name, found in regions.items() if wrong.any() else ():
        figures |= {(key, name): value for key, value in _pointing(found, wrong, int(truth.true.any().sum()))}
    return min(map(truth.dice, truth.true.names)), figures


def summary(task: Task, policies: dict[str, Policy], cases: Sequence[Measured], labels: Labels) -> list[Row]:
    """Means over the cases."""
    found = [case_figures(case.saved.folder, case.saved.record, labels, policies) for case in cases]
    parts = {"bad": lambda dice: dice < tasks.BAD, "good": lambda dice: dice >= task.good, "all": lambda dice: True}
    rows: dict[tuple[str, str], Row] = {}
    for masks, belongs in parts.items():
        chosen = [figures for dice, figures in found if belongs(dice)]
        for figure, name in next(iter(chosen), ()):
            about = {"task": task.name, "masks": masks, "n": len(chosen), "figure": figure}
            row = rows.setdefault((masks, figure), about)
            row[name] = mean(np.array([each.get((figure, name), np.nan) for each in chosen]))
    return list(rows.values())


def measure(task: Task) -> list[Row]:
    """Calibrate on the first split, with and without labels, and test the other patients."""
    calibration, labels = task.split(0), Labels(task.cases[0].labels)
    patients = {case.patient for case in calibration}
    policy = calibrated(calibration, BUILT_IN)[0]
    learnt = learn_error_scale([case.saved for case in calibration], labels)
    policies = {"policy": policy.model_copy(update={"error_model": learnt}), "without_labels": policy}
    return summary(task, policies, [case for case in task.cases if case.patient not in patients][:_MOST], labels)


def main() -> None:
    bench, _ = parse(__doc__)
    rows = []
    for make in (tasks.heart, tasks.skin, tasks.glioma):
        rows += measure(make(bench.data.root, bench.work))
        write_rows(bench.results / "error_maps.csv", rows)
    print((bench.results / "error_maps.csv").read_text())


if __name__ == "__main__":
    main()
