"""Small scans and networks that many tests share."""

import csv
import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.networks.nets import DynUNet
from scipy import ndimage
from scipy.spatial.transform import Rotation

from monai_unc.inferers.predictor import Predictor
from monai_unc.inferers.sampler import Sampler
from monai_unc.inferers.statistics import Probabilities, Statistics
from monai_unc.transforms.views import View

#: The documented rounding of a map.
MAP_STEP = 1 / 4096
ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
NNUNET = SHARED / "nnunet_hippocampus" / "nnUNetTrainer__nnUNetPlans__3d_fullres"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the real scans in ../shared/data")


def smooth_noise(shape, seed=0):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), 2)
    return (noise / noise.std()).astype(np.float32)


def oblique_affine(spacing, degrees=(12, -8, 20)):
    rotation = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return nib.affines.from_matvec(rotation * spacing, [11.0, -20.0, 7.0])


def save(path, voxels, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, np.eye(4) if affine is None else affine), path)
    return path


def volume(out, case, kind):
    return np.asanyarray(nib.load(out / case / f"{case}_{kind}.nii.gz").dataobj)


def record(out, case):
    return json.loads((out / case / f"{case}.json").read_text())


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def small_dynunet(dims=3, out_channels=3, **settings):
    torch.manual_seed(0)
    return DynUNet(dims, 1, out_channels, [3, 3, 3], [1, 2, 2], [2, 2], filters=[4, 4, 8], **settings)


class Threshold(torch.nn.Module):
    """Foreground wherever the image exceeds ``level``: exactly equivariant to every change of geometry."""

    in_channels = 1

    def __init__(self, dims=3, level=0.0, gain=4.0):
        super().__init__()
        self.conv = (torch.nn.Conv3d if dims == 3 else torch.nn.Conv2d)(1, 2, 1)
        with torch.no_grad():
            self.conv.weight.view(-1).copy_(torch.tensor([0.0, gain]))
            self.conv.bias.copy_(torch.tensor([0.0, -gain * level]))

    def forward(self, image):
        return self.conv(image)


def assert_overlays(output, scan):
    """The output has the scan's place in the world, in each of nibabel and ITK that can read the scan.

    ITK gets the NRRD copy of the output, if there is one.
    """
    checked = 0
    if scan.suffix.lower() in (".nii", ".gz", ".hdr", ".mgz", ".mgh"):
        np.testing.assert_allclose(nib.load(output).affine, nib.load(scan).affine, rtol=1e-6, atol=1e-6)
        assert nib.load(output).shape[:3] == nib.load(scan).shape[:3]
        checked += 1
    try:
        theirs = sitk.ReadImage(scan)
    except RuntimeError:
        assert checked
        return
    copy = output.with_name(output.name.replace(".nii.gz", ".nrrd"))
    ours = sitk.ReadImage(copy if copy.exists() else output)
    dims = ours.GetDimension()
    if dims == theirs.GetDimension():
        sitk.Mask(theirs, ours != 0)  # raises unless both occupy the same physical space
    assert ours.GetSize() == theirs.GetSize()[:dims]
    for corner in np.vstack([np.zeros(dims, int), np.diag(ours.GetSize())]).tolist():
        expected = theirs.TransformIndexToPhysicalPoint(corner + [0] * (theirs.GetDimension() - dims))
        np.testing.assert_allclose(ours.TransformIndexToPhysicalPoint(corner), expected[:dims], atol=1e-3)


def table(out):
    with (out / "scores.csv").open() as stream:
        return {row["case"]: row for row in csv.DictReader(stream)}


def overwrite_mask(out, case, voxels):
    path = out / case / f"{case}_seg.nii.gz"
    nib.save(nib.Nifti1Image(voxels, None, nib.load(path).header), path)


def correct_mask(out, case, place=0):
    """Move one foreground voxel in the case's mask, as a person with an editor might. Returns the file's bytes."""
    path = out / case / f"{case}_seg.nii.gz"
    image = nib.load(path)
    labels = np.asanyarray(image.dataobj).copy()
    inside, outside = (tuple(np.argwhere(each)[place]) for each in (labels > 0, labels == 0))
    labels[inside], labels[outside] = 0, labels[inside]
    nib.save(nib.Nifti1Image(labels, None, image.header), path)
    return path.read_bytes()


def as_written_by_0_2_0(out):
    """That version kept no ledgers."""
    for path in list(out.rglob(".monai_unc.*")):
        path.unlink()


def class_statistics(samples, baseline, activation, *, sparse=False):
    """Of probabilities ``(samples, C, *spatial)`` and ``(C, *spatial)``, which arrive in two slabs each."""
    predictor, shape = Predictor((), activation, blend="probabilities"), tuple(baseline.shape[1:])

    def kept(values):
        probabilities = Probabilities(predictor, shape)
        with pytest.MonkeyPatch.context() as patch:
            if sparse:
                treat_every_image_as_large(patch)
            for slab in torch.as_tensor(values).float().chunk(2, dim=1):
                probabilities.append(slab)
        return probabilities

    statistics = Statistics(kept(baseline), [1.0] * len(shape))
    for sample in samples:
        statistics.update(kept(sample), View(np.eye(len(shape))))
    return statistics.classes()


def own_output(predictor, image):
    """A model's unperturbed output ``(C, *spatial)``."""
    return Sampler(image, predictor).unperturbed().output


def treat_every_image_as_large(monkeypatch, *, in_slabs=False):
    """With tiles of a few thousand voxels, so that even a test's image has many."""
    monkeypatch.setattr("monai_unc.inferers.statistics.SMALL_VOXELS", 0)
    monkeypatch.setattr("monai_unc.inferers.statistics.values_at_once", lambda _device: 2**13)
    if in_slabs:
        monkeypatch.setattr("monai_unc.inferers.window_runner.WHOLE_OUTPUT_BYTES", 0)
