"""Dice of SAM with tight boxes on the liver, in 2D slices and in a CT volume.

python -m benchmarks.sam_liver DATA WORK
"""

import argparse
from pathlib import Path

import nibabel as nib
import numpy as np

from benchmarks.common import dice, listing, run, written
from monai_unc.io.case import Case
from monai_unc.io.labels import Labels
from monai_unc.io.read import read_geometry

LIVER = 5  # in TotalSegmentator's labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--checkpoint", default="facebook/sam-vit-base")
    parser.add_argument("--slices", type=int, default=10)
    args = parser.parse_args()

    folder = args.data / "msd_liver_slices"
    patients: dict[str, list[Path]] = {}
    for path in sorted((folder / "images").iterdir()):
        patients.setdefault(path.name.partition("_")[0], []).append(path)
    middles = [paths[len(paths) // 2] for paths in patients.values()][: args.slices]
    scans = listing(middles, args.work / "slices.csv")
    flat = run("medsam", scans, args.work / "slices", checkpoint=args.checkpoint, boxes=folder / "labels")
    labels = Labels(folder / "labels")
    scores = [
        dice(written(flat, path.stem) > 0, labels.read(Case(path.stem, (path,)), read_geometry(path))[..., 0] > 0)
        for path in middles
    ]
    print(f"{len(scores)} slices: mean Dice {np.mean(scores):.3f}, from {min(scores):.3f} to {max(scores):.3f}")

    examples = args.data / "totalseg_examples"
    reference = nib.load(examples / "labels" / "ct_sm.nii.gz")
    liver = np.zeros(reference.shape, np.uint8)
    liver[..., 2::5] = reference.get_fdata()[..., 2::5] == LIVER
    nib.save(nib.Nifti1Image(liver, reference.affine), args.work / "liver.nii.gz")
    scan = examples / "images" / "ct_sm.nii.gz"
    volume = run("medsam", scan, args.work / "ct", checkpoint=args.checkpoint, boxes=args.work / "liver.nii.gz")
    print(f"CT, {liver.any(axis=(0, 1)).sum()} slices: Dice {dice(written(volume, 'ct_sm') > 0, liver > 0):.3f}")


if __name__ == "__main__":
    main()
