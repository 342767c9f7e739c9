"""Does the calibrated error map show where a mask is wrong, and do the regions point there? Resumes where it stopped.

    python -m benchmarks.error_maps WORK --data DATA [--tasks hippocampus liver skin]

The runs and policies are those of `benchmarks.flags`.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from benchmarks import flags
from benchmarks.papers.command import parse
from benchmarks.papers.tables import Row, write_rows
from monai_unc.cases.labels import Labels
from monai_unc.cases.truth import Truth
from monai_unc.evaluation.metrics import average_precision, mean, uce
from monai_unc.evaluation.voxels import MARGIN
from monai_unc.measures.region import recropped
from monai_unc.policy.folders import flagged_from_disk
from monai_unc.policy.regions import SuspectRegion
from monai_unc.policy.saved_masks import located_from_disk
from monai_unc.policy.stored import Policy
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.records import CaseRecord
from monai_unc.runs.saved import read_maps

Figures = dict[tuple[str, str], float]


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
    truth, saved = Truth.read(folder, record, labels), read_maps(folder.saved_file(record.case))
    wrong = np.zeros(truth.true.shape, bool)
    for name in truth.true.names:
        wrong.ravel()[truth.wrong(name)] = True
    near = ndimage.binary_dilation(truth.predicted.any() | truth.true.any(), iterations=MARGIN)
    whole = tuple(slice(0, size) for size in wrong.shape)
    maps = {name: recropped(saved.maps[name], saved.box, whole) for name in ("one_pass", "error_probability")}
    regions = {"error_probability": located_from_disk(None, folder, record).regions}
    for name, policy in policies.items():
        located = located_from_disk(policy, folder, flagged_from_disk(policy, folder, record))
        maps[name], regions[name] = located.calibrated_error, located.regions
    figures: Figures = {}
    for name, values in maps.items():
        figures["average precision", name] = average_precision(values.ravel(), wrong.ravel())
        figures["average precision near", name] = average_precision(values[near], wrong[near])
        figures["UCE near", name] = uce(values[near], wrong[near])
    for name, found in regions.items() if wrong.any() else ():
        figures |= {(key, name): value for key, value in _pointing(found, wrong, int(truth.true.any().sum()))}
    return min(map(truth.dice, truth.true.names)), figures


def summary(policies: dict[str, Policy], tested: Sequence[tuple[RunFolder, Path]]) -> list[Row]:
    """Means over the cases."""
    cases = [
        case_figures(folder, record, Labels(labels), policies)
        for folder, labels in tested
        for record in folder.records()
    ]
    parts = {"bad": lambda dice: dice < flags.BAD, "good": lambda dice: dice >= flags.GOOD, "all": lambda dice: True}
    rows: dict[tuple[str, str], Row] = {}
    for masks, belongs in parts.items():
        chosen = [figures for dice, figures in cases if belongs(dice)]
        for figure, name in next(iter(chosen), ()):
            row = rows.setdefault((masks, figure), {"masks": masks, "n": len(chosen), "figure": figure})
            row[name] = mean(np.array([each.get((figure, name), np.nan) for each in chosen]))
    return list(rows.values())


def main() -> None:
    bench, names = parse(__doc__, ("hippocampus", "liver", "skin"))
    for name in names:
        trial = flags.hippocampus_trial(bench) if name == "hippocampus" else flags.real_trial(bench, name)
        policies = {name: each for name, each in trial.policies.items() if each.shape_side}
        write_rows(bench.results / f"error_maps_{name}.csv", summary(policies, trial.tested))
        print((bench.results / f"error_maps_{name}.csv").read_text())


if __name__ == "__main__":
    main()
