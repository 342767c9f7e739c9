import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.data import MetaTensor
from monai.transforms import LoadImage
from PIL import Image

from monai_unc import UncertaintyError
from monai_unc.io.in_memory import scan_from_image
from monai_unc.io.read import fit_scan, read_image
from monai_unc.io.scan import InputRequirements
from tests.scans.forms import AFFINE, VOXELS, in_unit, mgh, nifti

FLIP = np.diag([-1.0, -1, 1, 1])
FILES = {
    "volume": nifti,
    "channels": lambda path: nifti(path, np.stack([VOXELS, -VOXELS], -1)),
    "flat": lambda path: nifti(path, VOXELS[..., 0], np.diag([0.5, 2, 1, 1]), np.diag([0.5, 2, 1, 1])),
    "thin": lambda path: nifti(path, VOXELS[:3]),
    "metres": lambda path: in_unit(path, 1000, 1),
}
LOADERS = {
    "nibabel": nib.load,
    "itk": sitk.ReadImage,
    "monai": LoadImage(),
    "channel first": LoadImage(ensure_channel_first=True),
}


def assert_same(scan, path):
    expected = read_image(path)
    np.testing.assert_array_equal(scan.data, expected.data, strict=True)
    np.testing.assert_allclose(scan.geometry.affine, expected.geometry.affine, atol=1e-4)
    assert (scan.geometry.dims, scan.geometry.is_picture) == (expected.geometry.dims, expected.geometry.is_picture)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("form", FILES)
def test_a_loaded_image_gives_the_scan_of_its_file(tmp_path, form, loader):
    path = FILES[form](tmp_path / "scan.nii.gz")
    assert_same(scan_from_image(LOADERS[loader](path)), path)


def test_so_do_an_mgh_image_and_a_picture(tmp_path):
    assert_same(scan_from_image(nib.load(mgh(tmp_path / "scan.mgz"))), tmp_path / "scan.mgz")
    Image.fromarray((VOXELS[..., :3] // 2).astype(np.uint8)).save(tmp_path / "scan.png")
    for loader in ("monai", "channel first"):
        assert_same(scan_from_image(LOADERS[loader](tmp_path / "scan.png")), tmp_path / "scan.png")


def test_an_image_made_in_memory_is_placed_and_left_unchanged(tmp_path):
    voxels = VOXELS.copy()
    voxels[0, 0, 0] = np.nan
    tensor, path = torch.from_numpy(voxels), nifti(tmp_path / "scan.nii", voxels)
    moved = nib.Nifti1Image(voxels, np.eye(4))
    moved.affine[:] = AFFINE
    for image in (
        nib.Nifti1Image(voxels, AFFINE),
        moved,
        MetaTensor(tensor, affine=torch.from_numpy(AFFINE)),
        MetaTensor(tensor[None], affine=torch.from_numpy(FLIP @ AFFINE), meta={"space": "LPS"}),
    ):
        scan = scan_from_image(image)
        assert_same(scan, path)
        assert np.isfinite(fit_scan(scan, InputRequirements(1, 3)).data).all()
        assert np.isnan(voxels[0, 0, 0])


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (VOXELS, "no known orientation"),
        (nib.Nifti1Image(VOXELS, None), "no orientation"),
        (MetaTensor(torch.ones(2, 1, 5, 5, 5)), "not a batch"),
    ],
)
def test_an_image_without_one_grid_is_refused(image, cause):
    with pytest.raises(UncertaintyError, match=cause):
        scan_from_image(image)
