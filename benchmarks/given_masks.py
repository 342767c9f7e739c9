"""Does ``risk`` tell good masks from bad ones when they come from elsewhere? It resumes where it stopped.

    python -m benchmarks.given_masks WORK --data DATA

The heart and glioma models check the experts' masks, and synthetically spoilt copies of them. The hippocampus nnU-Net
checks the masks of a second model, the embedded bundle, on the scans of `benchmarks.risk`.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import nibabel as nib
import numpy as np
from scipy import ndimage

from benchmarks import tasks
from benchmarks.hippocampus_sets import NNUNET, held_out
from benchmarks.papers.command import parse
from benchmarks.papers.tables import Row, write_rows
from monai_unc import Model, load
from monai_unc.inferers.sampler import Sampler
from monai_unc.io.patients import names_by
from monai_unc.metrics.boxes import ClassMasks
from monai_unc.quality import judge
from monai_unc.quality.evaluation.metrics import auroc, spearman
from monai_unc.quality.truth import Truth
from monai_unc.records.results import CaseRecord

_NONE = "expert"


def _voxels(path: Path) -> np.ndarray:
    return np.asanyarray(nib.load(path).dataobj).astype(np.uint8)


def spoilt_copies(labels: np.ndarray, other: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Remove 40 to 70% of the mask, mirror it, shift it by 25 to 50% of its width, or take another patient's."""
    axis = int(rng.integers(2))
    places = np.indices(labels.shape)[axis] * rng.choice([-1, 1])
    width = np.ptp(places[labels > 0])
    return {
        _NONE: labels,
        "part removed": labels * (places > np.quantile(places[labels > 0], rng.uniform(0.4, 0.7))),
        "side swapped": labels[::-1],
        "shifted": np.roll(labels, round(width * rng.uniform(0.25, 0.5)) * rng.choice([-1, 1]), axis),
        "another patient's": ndimage.zoom(other, np.divide(labels.shape, other.shape), order=0),
    }


def checked(model: Model, scan: Path, labels: np.ndarray, masks: dict[str, np.ndarray]) -> list[Row]:
    """Check several masks of one scan. The samples do not depend on the mask, so they are drawn once."""
    drawn, sample, rows = [], Sampler.sample, []

    def once(sampler: Sampler, *arguments: object) -> object:
        drawn[:] = drawn or [sample(sampler, *arguments)]
        return drawn[0]

    for kind, mask in masks.items():
        with patch.object(Sampler, "sample", once):
            record = model(scan, mask=mask).record
        truth = Truth(ClassMasks(mask, record.class_labels), ClassMasks(labels, record.class_labels))
        rows.append({"kind": kind, "dice": min(map(truth.dice, record.classes)), "record": record.as_text()})
    return rows


def _remembered(path: Path, work: Callable[[], list[Row]]) -> list[Row]:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(work()))
    return json.loads(path.read_text())


def _figures(rows: list[Row], is_bad: np.ndarray) -> Row:
    records = [judge.flagged(None, CaseRecord.model_validate_json(row["record"]), {}) for row in rows]
    risk, flagged = (
        np.array([record.scores["risk"] for record in records]),
        np.array([bool(record.review) for record in records]),
    )
    dice = np.array([row["dice"] for row in rows])
    if not is_bad.any():
        return {"masks": len(rows), "bad": 0, "spearman": spearman(-risk, dice), "good_flagged": flagged.mean()}
    return {
        "masks": len(rows),
        "bad": is_bad.sum(),
        "auroc": auroc(risk[~is_bad], risk[is_bad]),
        "spearman": spearman(-risk, dice),
        "bad_flagged": flagged[is_bad].mean(),
        "good_flagged": flagged[~is_bad].mean(),
    }


def experts_against_spoilt(name: str, model: Model, folder: Path, work: Path, pattern: str | None) -> Iterator[Row]:
    """One scan of each patient is used. The weights were chosen on every third patient, as in `Task.part`."""
    paths = sorted((folder / "images").iterdir())
    by_patient = dict(zip(names_by(pattern or ".+", [path.name for path in paths]), paths, strict=True))
    scans, rows = [by_patient[patient] for patient in sorted(by_patient)], []
    for number, scan in enumerate(scans):
        labels, other = (_voxels(folder / "labels" / path.name) for path in (scan, scans[number - 1]))
        masks = spoilt_copies(labels, other, np.random.default_rng(number))
        found = _remembered(work / name / f"{number}.json", partial(checked, model, scan, labels, masks))
        rows += [row | {"patients": "other" if number % 3 else "choosing"} for row in found]
    for patients in ("choosing", "other"):
        for kind in [None, *list(dict.fromkeys(row["kind"] for row in rows))[1:]]:
            chosen = [row for row in rows if row["patients"] == patients and (not kind or row["kind"] in (_NONE, kind))]
            is_spoilt = np.array([row["kind"] != _NONE for row in chosen])
            yield {"task": name, "patients": patients, "masks_are": kind or "all"} | _figures(chosen, is_spoilt)


def second_model(data: Path, work: Path) -> Iterator[Row]:
    checker, second, changed = load(data / NNUNET), load("hippocampus", samples=2), work / "hippocampus" / "changed"
    sets = {
        "undamaged": [(scan, data / "msd_hippocampus" / "labelsTr" / scan.name) for scan in held_out(data)[30:]],
        "damaged": [(scan, changed / "labels" / scan.name) for scan in sorted((changed / "images").iterdir())[::3]],
    }

    def check(scan: Path, labels: Path) -> list[Row]:
        return checked(checker, scan, _voxels(labels), {"second model": second(scan).mask})

    for name, pairs in sets.items():
        files = (work / "given" / name / f"{scan.name}.json" for scan, _ in pairs)
        rows = [_remembered(file, partial(check, *pair))[0] for file, pair in zip(files, pairs, strict=True)]
        is_bad = np.array([row["dice"] < tasks.BAD for row in rows])
        yield {"task": "hippocampus", "patients": name, "masks_are": "second model"} | _figures(rows, is_bad)


def main() -> None:
    bench, _ = parse(__doc__)
    data, work = bench.data.root, bench.work
    rows = [
        *experts_against_spoilt("heart", load(data / tasks.HEART), data / "acdc", work / "given", r"p\d+"),
        *experts_against_spoilt("glioma", load(data / tasks.GLIOMA), data / "glioma", work / "given", None),
        *second_model(data, work),
    ]
    write_rows(bench.results / "given_masks.csv", rows)
    print((bench.results / "given_masks.csv").read_text())


if __name__ == "__main__":
    main()
