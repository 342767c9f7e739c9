"""Are the masks right, and does FIU-OD tell the hippocampus from other anatomy? Resumes where it stopped.

python -m benchmarks.masks DATA WORK
"""

import argparse
from pathlib import Path

import nibabel as nib
import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.common import dice, listing, run, written
from benchmarks.hippocampus_sets import NNUNET, held_out, other_anatomy
from monai_unc.runs.folder import RunFolder


def class_dice(folder: RunFolder, reference: Path) -> list[float]:
    ours, theirs = written(folder, reference.name.removesuffix(".nii.gz")), nib.load(reference).get_fdata()
    return [dice(ours == label, theirs == label) for label in (1, 2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds the data sets that docs/results.md lists")
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", choices=["hippocampus", "nnunet"], default="nnunet")
    args = parser.parse_args()
    model = args.model if args.model == "hippocampus" else str(args.data / NNUNET)
    scans = held_out(args.data)
    clean = run(model, listing(scans, args.work / "held_out.csv"), args.work / args.model / "clean")
    other = run(model, other_anatomy(args.data, args.work / "other", 30), args.work / args.model / "other")

    against_labels = [class_dice(clean, path.parents[1] / "labelsTr" / path.name) for path in scans]
    print(f"Dice against the labels: {np.mean(against_labels):.4f}, by class {np.mean(against_labels, axis=0)}")
    if args.model == "nnunet":
        upstream = (args.data / NNUNET).parent / "upstream_predictions"
        lowest = np.min([class_dice(clean, path) for path in upstream.iterdir()])
        print(f"Lowest Dice against nnUNetv2_predict: {lowest:.5f}")
    inside, outside = ([each.scores["fiu_od"] for each in folder.records()] for folder in (clean, other))
    scored = [score for score in outside if score is not None]
    area = roc_auc_score([0] * len(inside) + [1] * len(scored), inside + scored)
    print(f"FIU-OD: AUROC {area:.4f}; hippocampus {min(inside):.3f} to {max(inside):.3f}; other anatomy ", end="")
    print(f"{min(scored):.3f} to {max(scored):.3f}, and {len(outside) - len(scored)} without a score")


if __name__ == "__main__":
    main()
