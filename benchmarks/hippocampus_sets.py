"""The scans that the hippocampus benchmarks share, cut from public data."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from monai_unc.resources import MANIFESTS

CROP = (36, 50, 36)
NNUNET = "nnunet_hippocampus/nnUNetTrainer__nnUNetPlans__3d_fullres"


def held_out(data: Path) -> list[Path]:
    """The 60 scans that neither model was trained on."""
    split = json.loads((MANIFESTS / "msd_hippocampus.json").read_text())["split"]
    return [data / "msd_hippocampus" / "imagesTr" / f"{name}.nii.gz" for name in split["held_out"]]


def other_anatomy(data: Path, folder: Path, count: int) -> Path:
    """Crops of a hippocampus scan's size at 1 mm: two thirds from prostate T2, the rest from abdominal CT and MR."""
    prostates = sorted((data / "msd_prostate" / "imagesTr").glob("*.nii.gz"))[: count * 2 // 3]
    abdomen = [data / "totalseg_examples" / "images" / name for name in ("ct.nii.gz", "mr_sm.nii.gz")]
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for number, path in enumerate((prostates + abdomen * count)[:count]):
        image = nib.as_closest_canonical(nib.load(path))
        voxels = image.get_fdata().reshape(*image.shape[:3], -1)[..., 0]
        steps = 1 / nib.affines.voxel_sizes(image.affine)
        corner = np.multiply(voxels.shape, rng.uniform(0.4, 0.6, 3)) - steps * CROP / 2
        crop = ndimage.affine_transform(voxels, steps, corner, CROP, order=3, mode="nearest")
        nib.save(nib.Nifti1Image(crop.astype(np.float32), np.eye(4)), folder / f"other_{number:02}.nii.gz")
    return folder
