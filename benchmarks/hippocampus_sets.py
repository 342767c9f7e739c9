"""The scans that the hippocampus benchmarks share, cut from public data."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from monai_unc.files import MANIFESTS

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


def _ghosting(voxels: np.ndarray, axis: int, rng: np.random.Generator) -> np.ndarray:
    spectrum = np.fft.fft(np.moveaxis(voxels, axis, -1))
    spectrum[..., rng.integers(3) :: 3] *= 0.4
    return np.moveaxis(np.abs(np.fft.ifft(spectrum)), -1, axis)


def _bias_field(voxels: np.ndarray, axis: int, _rng: np.random.Generator) -> np.ndarray:
    return voxels * np.exp(0.8 * (np.indices(voxels.shape)[axis] / voxels.shape[axis] - 0.5))


def _spike(voxels: np.ndarray, _axis: int, rng: np.random.Generator) -> np.ndarray:
    phase = np.tensordot(rng.uniform(-0.25, 0.25, 3), np.indices(voxels.shape), 1)
    return voxels + 0.5 * voxels.std() * np.cos(2 * np.pi * phase)


#: Each takes the voxels, an axis drawn at random, and the generator.
ARTEFACTS = {
    "swapped_axes": lambda voxels, axis, rng: voxels.swapaxes(axis, (axis + 1) % 3),
    "noise": lambda voxels, axis, rng: voxels + rng.normal(0, 0.35 * voxels.std(), voxels.shape),
    "blur": lambda voxels, axis, rng: ndimage.gaussian_filter(voxels, 1.0),
    "ghosting": _ghosting,
    "thick_slices": lambda voxels, axis, rng: voxels.take(np.arange(voxels.shape[axis]) // 3 * 3, axis),
    # The policy's features were chosen without these two.
    "bias_field": _bias_field,
    "spike": _spike,
}


def degraded(scans: list[Path], artefact: str, folder: Path) -> Path:
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for path in scans:
        image = nib.load(path)
        voxels = ARTEFACTS[artefact](image.get_fdata(), int(rng.integers(3)), rng)
        nib.save(nib.Nifti1Image(voxels.astype(np.float32), image.affine), folder / path.name)
    return folder
