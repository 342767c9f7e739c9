"""How well does each class's evidence rank the real failures of a 104-class network? Resumes where it stopped.

    python -m benchmarks.brain_classes DATA WORK SUBJECTS

SUBJECTS holds FreeSurfer's folders, each with ``mri/brainmask.mgz`` and the model-labelled ``mri/aparc+aseg.mgz``.
"""

import argparse
from pathlib import Path

import nibabel as nib
import numpy as np

from benchmarks.common import run, written
from monai_unc.io.label_matching import TrueMask
from monai_unc.metrics.scores import SCORES, higher_is_better
from monai_unc.quality.evaluation.metrics import auroc, spearman
from monai_unc.quality.truth import Truth

#: FreeSurfer's label for each of the network's foreground channels.
LABELS = [
    *(side + part for side in (1000, 2000) for part in range(1, 36) if part != 4),
    *(
        10,
        49,
        11,
        50,
        12,
        51,
        13,
        52,
        17,
        53,
        18,
        54,
        26,
        58,
        28,
        60,
        2,
        41,
        4,
        5,
        43,
        44,
        14,
        15,
        24,
        16,
        7,
        46,
        8,
        47,
    ),
    *range(251, 256),
]
FAILED = 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("data", "work", "subjects"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--samples", type=int)
    args = parser.parse_args()
    subjects = sorted(each.parents[1] for each in args.subjects.resolve().glob("*/mri/aparc+aseg.mgz"))
    args.work.mkdir(parents=True, exist_ok=True)
    cases = args.work / "subjects.csv"
    cases.write_text("\n".join(["case,image", *(f"{each.name},{each}/mri/brainmask.mgz" for each in subjects)]))
    folder = run(args.data / "meshnet_104" / "bundle", cases, args.work / "run", samples=args.samples)
    channels = np.zeros(max(LABELS) + 1, np.uint8)
    channels[LABELS] = np.arange(1, len(LABELS) + 1)
    dice, confidence = [], []  # by case and class
    for record in folder.records():
        source = args.subjects / record.case / "mri" / "aparc+aseg.mgz"
        labels = channels.take(np.asanyarray(nib.load(source).dataobj).astype(int), mode="wrap")
        truth = Truth.against(written(folder, record.case), TrueMask(labels), record.class_labels)
        dice.append([truth.dice(name) for name in record.classes])
        scores = [[found.score(name) for name in SCORES] for found in record.classes.values()]
        signed = np.array(scores, dtype=float) * [1 if higher_is_better(name) else -1 for name in SCORES]
        confidence.append(np.c_[np.nan_to_num(signed, nan=-np.inf), [each.voxels for each in record.classes.values()]])
    dice, confidence = np.array(dice), np.array(confidence)
    failed = dice < FAILED
    print(f"{len(dice)} scans; mean Dice {dice.mean():.3f}; {failed.sum()} of {dice.size} classes under {FAILED}")
    for name, values in zip([*SCORES, "volume"], np.moveaxis(confidence, -1, 0), strict=True):
        within = np.nanmean([spearman(*each) for each in zip(values.T, dice.T, strict=True)])
        print(
            f"{name}: Spearman {spearman(values.ravel(), dice.ravel()):.2f}, within a class {within:.2f}; "
            f"AUROC {auroc(-values[~failed], -values[failed]):.2f}"
        )


if __name__ == "__main__":
    main()
