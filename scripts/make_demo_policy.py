"""Calibrate the policy of the hippocampus bundle. From the root of the repository:

    python -m scripts.make_demo_policy DATA WORK

The model takes either hippocampus, so every other held-out scan is mirrored from left to right, with its labels.
"""

import argparse
from pathlib import Path

import nibabel as nib
import numpy as np

from benchmarks.common import run
from benchmarks.hippocampus_sets import held_out
from monai_unc.apps.calibration.calibrate import calibrate
from monai_unc.files import BUNDLES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    args = parser.parse_args()
    for part in ("imagesTr", "labelsTr"):
        (args.work / part).mkdir(parents=True, exist_ok=True)
        for number, scan in enumerate(held_out(args.data)):
            image = nib.load(scan.parents[1] / part / scan.name)
            voxels = np.asanyarray(image.dataobj)[:: -1 if number % 2 else 1]
            nib.save(nib.Nifti1Image(voxels, image.affine), args.work / part / scan.name)
    folder = run("hippocampus", args.work / "imagesTr", args.work / "run")
    policy, notes = calibrate(folder.path, labels=args.work / "labelsTr")
    policy.save(BUNDLES / "hippocampus" / "policy.json")
    print(*notes, sep="\n")


if __name__ == "__main__":
    main()
