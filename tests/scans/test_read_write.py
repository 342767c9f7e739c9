import gzip
import itertools

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from monai_unc import UncertaintyError
from monai_unc.io.case import Case
from monai_unc.io.labels import Labels
from monai_unc.io.read import read_image, read_scan
from monai_unc.io.scan import InputRequirements
from monai_unc.metrics.interpolation import regrid
from tests.scans.forms import AFFINE, REFUSED, SAME, VOXELS, nifti, write_outputs
from tests.support import SHARED, assert_overlays, needs_shared, oblique_affine, save, smooth_noise

VOLUME = InputRequirements(1, 3)
GREY = (smooth_noise((6, 9)) * 30 + 120).astype(np.uint8)


@pytest.mark.parametrize("name", SAME)
def test_every_way_to_save_a_scan_reads_the_same_and_its_outputs_overlay(tmp_path, name):
    path = SAME[name](tmp_path / name)
    scan = read_scan([path], VOLUME)
    np.testing.assert_allclose(scan.data[0], VOXELS, atol=0.01)
    np.testing.assert_allclose(scan.geometry.affine, AFFINE, atol=1e-4)
    write_outputs(tmp_path, scan)
    assert_overlays(tmp_path / "map.nii.gz", path)
    assert np.array_equal(nib.load(tmp_path / "map.nii.gz").get_fdata(), scan.data[0])
    assert b"SECRET" not in gzip.decompress((tmp_path / "map.nii.gz").read_bytes())


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, name):
    make, cause = REFUSED[name]
    with pytest.raises(UncertaintyError, match=f"{name}: .*{cause}"):
        read_scan([make(tmp_path / name)], VOLUME)


def test_gantry_tilt_is_kept(tmp_path):
    tilted = np.diag([0.8, 0.8, 3.0, 1.0])
    tilted[1, 2] = 1.0
    scan = read_scan([nifti(tmp_path / "tilted.nii.gz", qform=tilted, sform=tilted)], VOLUME)
    write_outputs(tmp_path, scan)
    assert_overlays(tmp_path / "map.nii.gz", tmp_path / "tilted.nii.gz")
    assert scan.geometry.voxel_ml == pytest.approx(0.8 * 0.8 * 3 / 1000)


def test_channels_may_be_a_fourth_axis_a_fifth_a_vector_or_files(tmp_path):
    both = np.stack([VOXELS, -VOXELS])
    files = [nifti(tmp_path / f"scan_{number:04}.nii.gz", each) for number, each in enumerate(both)]
    images = [sitk.ReadImage(path) for path in files]
    sitk.WriteImage(sitk.Compose(images), tmp_path / "vector.nrrd")
    sitk.WriteImage(sitk.JoinSeries(images), tmp_path / "series.mha")
    fourth = nifti(tmp_path / "4d.nii.gz", np.moveaxis(both, 0, -1))
    fifth = nifti(tmp_path / "5d.nii.gz", np.moveaxis(both, 0, -1)[:, :, :, None])
    for form in (files, [fourth], [fifth], [tmp_path / "vector.nrrd"], [tmp_path / "series.mha"]):
        scan = read_scan(form, InputRequirements(2, 3))
        assert np.array_equal(scan.data, both)
        np.testing.assert_allclose(scan.geometry.affine, AFFINE, atol=1e-4)
    save(files[1], VOXELS, AFFINE + np.eye(4, k=3))
    with pytest.raises(UncertaintyError, match="does not lie on the grid of scan_0000"):
        read_scan(files, InputRequirements(2, 3))


def test_nan_is_filled_and_noted(tmp_path):
    holed = VOXELS.copy()
    holed[0, 0, :3] = np.nan
    scan = read_scan([nifti(tmp_path / "scan.nii.gz", holed)], VOLUME)
    assert (scan.data[0, 0, 0, :3] == np.nanmin(holed)).all()
    assert scan.notes[0].startswith("3 voxels were NaN")


@pytest.mark.parametrize("mode", ["L", "LA", "I;16", "RGB", "RGBA", "P", "turned"])
def test_a_grey_picture_is_read_as_a_viewer_shows_it(tmp_path, mode):
    picture, exif = Image.fromarray(GREY), Image.Exif()
    if mode == "P":
        picture = Image.fromarray(255 - GREY)
        picture.putpalette([255 - index for index in range(256) for _ in range(3)])
    elif mode == "turned":
        picture, exif[0x0112] = picture.transpose(Image.Transpose.ROTATE_90), 6
    else:
        picture = picture.convert(mode)
    picture.save(tmp_path / "scan.png", exif=exif)
    for channels in (1, 3):
        scan = read_scan([tmp_path / "scan.png"], InputRequirements(channels))
        assert np.array_equal(scan.data[..., 0], [GREY.T] * channels)
    write_outputs(tmp_path, scan)
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "map.nii.gz")), GREY)
    if mode not in ("turned", "LA"):  # ITK ignores the rotation, and cannot read grey with alpha
        assert_overlays(tmp_path / "map.nii.gz", tmp_path / "scan.png")


def test_a_picture_that_does_not_fit_is_refused(tmp_path):
    Image.fromarray(np.stack([GREY, GREY // 2, GREY], -1)).save(tmp_path / "scan.jpg")
    for needs, cause in ((InputRequirements(1), "in colour"), (VOLUME, "2D picture")):
        with pytest.raises(UncertaintyError, match=cause):
            read_scan([tmp_path / "scan.jpg"], needs)


@given(st.sampled_from(list(itertools.permutations(range(3)))), st.integers(0, 999), st.sampled_from([0, 0.05]))
def test_regridding_is_linear_interpolation_with_nothing_outside(order, seed, tilt):
    rng = np.random.default_rng(seed)
    values = smooth_noise((6, 7, 5), seed)
    linear = np.diag(rng.uniform(0.4, 1.6, 3) * rng.choice([-1, 1], 3))[list(order)] + tilt
    matrix = nib.affines.from_matvec(linear, rng.uniform(1, 4, 3))
    points = nib.affines.apply_affine(matrix, np.moveaxis(np.indices((8, 8, 8)), 0, -1))
    expected = ndimage.map_coordinates(values, np.moveaxis(points, -1, 0), order=1, mode="nearest")
    beyond = (np.maximum(-points, points - values.shape + 1) - 0.5 - np.abs(linear).sum(axis=1) / 2).max(axis=-1)
    result = regrid(torch.from_numpy(values), matrix, (8, 8, 8), fill=9).numpy()
    np.testing.assert_allclose(result[beyond < -0.01], expected[beyond < -0.01], atol=1e-3)
    assert (result[beyond > 0] == 9).all()


def test_labels_are_matched_by_case_and_checked_against_the_scan(tmp_path):
    labels = (VOXELS > 300).astype(np.uint8)
    geometry = read_image(nifti(tmp_path / "scan.nii.gz")).geometry
    turned = nib.Nifti1Image(labels, AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]])
    save(tmp_path / "labels" / "site_a" / "scan_seg.nii.gz", np.asanyarray(turned.dataobj), turned.affine)
    save(tmp_path / "labels" / "site_b" / "scan.nii.gz", labels, oblique_affine([0.8, 1.0, 3.0]))
    save(tmp_path / "labels" / "blurred.nii.gz", labels / 2, AFFINE)
    folder = Labels(tmp_path / "labels")
    assert np.array_equal(folder.read(Case("site_a_scan", ()), geometry), labels)
    refusals = {"site_b_scan": "does not lie on", "scan": "Both", "other": "no label image", "blurred": "whole numbers"}
    for name, cause in refusals.items():
        with pytest.raises(UncertaintyError, match=cause):
            folder.read(Case(name, ()), geometry)


@needs_shared
def test_other_projects_files_are_read_as_their_own_libraries_read_them(tmp_path):
    paths = sorted((SHARED / "public_files").iterdir())
    assert len(paths) == 9
    for path in paths:
        scan = read_image(path)
        own = nib.load(path).get_fdata() if "nibabel" in path.name else sitk.GetArrayFromImage(sitk.ReadImage(path)).T
        np.testing.assert_allclose(np.moveaxis(scan.data, 0, -1).reshape(own.shape), own, rtol=1e-6)
        write_outputs(tmp_path, scan)
        assert_overlays(tmp_path / "map.nii.gz", path)
