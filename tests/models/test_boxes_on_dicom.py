"""Boxes on DICOM, against SimpleITK's series reader, which numbers voxels as ITK-SNAP does."""

import json

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch
from pydicom.uid import EnhancedMRImageStorage
from scipy.spatial.transform import Rotation

from monai_unc import find_cases, load, load_medsam
from monai_unc.files import hash_files, hash_json
from monai_unc.io.case import read_case
from tests.dicom_series import write_series
from tests.models.tiny_sam import tiny_sam
from tests.support import record, volume

SAGITTAL, CORONAL = np.array([[0, 1.0, 0], [0, 0, -1]]), np.array([[1.0, 0, 0], [0, 0, -1]])
OBLIQUE = Rotation.from_euler("xyz", [25, -35, 20], degrees=True).apply(SAGITTAL)
BOX = {"slice": 1, "x0": 2, "y0": 1, "x1": 9, "y1": 6}
#: Every voxel has its own value, so a value tells where a voxel came from.
FRAMES = np.random.default_rng(0).permutation(5 * 12 * 14).reshape(5, 12, 14).astype(np.uint16)
PLAIN = {"RescaleSlope": 1, "RescaleIntercept": 0, "spacing": (0.8, 1.1)}
LAYOUTS = {
    "axial": {},
    "descending": {"step": np.array([0, 0, -2.0])},
    "tilted": {"step": np.array([0, 0.7, 2.0])},
    "coronal": {"directions": CORONAL},
    "coronal_3d": {"directions": CORONAL, "MRAcquisitionType": "3D", "step": np.array([0, -2.0, 0])},
    "sagittal_3d": {"directions": SAGITTAL, "MRAcquisitionType": "3D"},
    "oblique_3d": {"directions": OBLIQUE, "MRAcquisitionType": "3D"},
}


@pytest.fixture(scope="module")
def pth(tmp_path_factory):
    path = tmp_path_factory.mktemp("sam") / "sam.pth"
    torch.save(tiny_sam().state_dict(), path)
    return path


@pytest.fixture(scope="module")
def model(pth):
    return load(pth, preprocess="medsam", window="420,840", samples=2, device="cpu")


def in_itk(folder):
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder))
    return sitk.ReadImage(files if len(files) > 1 else files[0])


def join_frames(paths):
    """Replace the files by one enhanced file, which has their images in this order."""

    def group(**tags):
        item = pydicom.Dataset()
        item.update(tags)
        return [item]

    images = [pydicom.dcmread(path) for path in paths]
    joined, positions = images[0], [image.ImagePositionPatient for image in images]
    joined.PixelData, joined.NumberOfFrames = b"".join(image.PixelData for image in images), len(images)
    joined.SOPClassUID = joined.file_meta.MediaStorageSOPClassUID = EnhancedMRImageStorage
    joined.SharedFunctionalGroupsSequence = group(
        PlaneOrientationSequence=group(ImageOrientationPatient=joined.ImageOrientationPatient),
        PixelMeasuresSequence=group(PixelSpacing=joined.PixelSpacing, SliceThickness=2),
    )
    joined.PerFrameFunctionalGroupsSequence = [
        group(PlanePositionSequence=group(ImagePositionPatient=position))[0] for position in positions
    ]
    del joined.ImagePositionPatient, joined.ImageOrientationPatient, joined.PixelSpacing
    for path in paths:
        path.unlink()
    joined.save_as(paths[0])


def write_rough_mask(image, path):
    mask = sitk.Image(image.GetSize(), sitk.sitkUInt8)
    mask.CopyInformation(image)
    mask[BOX["x0"] : BOX["x1"], BOX["y0"] : BOX["y1"], BOX["slice"] : BOX["slice"] + 1] = 1
    sitk.WriteImage(mask, path)
    return path


def check_against_itk(model, folder, boxes):
    """The model must treat each voxel of the series as it treats that voxel of ITK's image."""
    image, (case,) = in_itk(folder), find_cases(folder)
    found, expected = model(folder, boxes=boxes), model(image, boxes=[BOX])
    ours, itks = (
        read_case(case, model.segmenter.needs).data.argsort(None),
        sitk.GetArrayFromImage(image).T.argsort(None),
    )
    assert 0 < np.count_nonzero(expected.volumes["seg"]) < FRAMES[0].size
    assert np.array_equal(found.volumes["seg"].ravel()[ours], expected.volumes["seg"].ravel()[itks])
    looked_at = [result.volumes["uncertainty"].ravel() > 0 for result in (found, expected)]
    assert np.array_equal(looked_at[0][ours], looked_at[1][itks])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_box_lands_where_itk_has_its_indices(model, tmp_path, layout):
    write_series(tmp_path / "scan", FRAMES, **PLAIN, **LAYOUTS[layout])
    check_against_itk(model, tmp_path / "scan", [BOX])


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [4, 3, 2, 1, 0], [0, 2, 4, 1, 3]], ids=str)
def test_an_enhanced_files_slices_count_in_their_stored_order(model, tmp_path, order):
    paths = write_series(tmp_path / "scan", FRAMES, **PLAIN, **LAYOUTS["sagittal_3d"])
    join_frames([paths[number] for number in order])
    check_against_itk(model, tmp_path / "scan", [BOX])


@pytest.mark.parametrize("layout", ["descending", "oblique_3d"])
def test_a_rough_mask_gives_boxes_on_the_series_own_images(model, tmp_path, layout):
    write_series(tmp_path / "scan", FRAMES, **PLAIN, **LAYOUTS[layout])
    check_against_itk(model, tmp_path / "scan", write_rough_mask(in_itk(tmp_path / "scan"), tmp_path / "rough.nrrd"))


@pytest.mark.parametrize(("layout", "was_right"), [("axial", True), ("sagittal_3d", False)])
def test_a_rough_mask_keeps_its_hash_where_its_boxes_have_not_moved(pth, tmp_path, layout, was_right):
    write_series(tmp_path / "scan", FRAMES, **PLAIN, **LAYOUTS[layout])
    rough, (case,) = write_rough_mask(in_itk(tmp_path / "scan"), tmp_path / "rough.nrrd"), find_cases(tmp_path / "scan")
    assert (load_medsam(pth, boxes=rough, preprocess="medsam").hash_prompts(case) == hash_files([rough])) == was_right


def test_resuming_runs_a_series_again_whose_boxes_were_mirrored(cli, pth, tmp_path):
    write_series(tmp_path / "scans" / "series", FRAMES, **PLAIN)
    nib.save(nib.Nifti1Image(FRAMES.T, np.eye(4)), tmp_path / "scans" / "file.nii.gz")
    (tmp_path / "boxes.json").write_text(json.dumps([BOX | {"case": name} for name in ("series", "file")]))
    out = tmp_path / "out"
    options = ["--boxes", tmp_path / "boxes.json", "--preprocess", "medsam", "--samples", 2, "--device", "cpu"]
    as_in_0_3_0 = hash_json(
        [
            "Box(kind=OutputClass(name='foreground', labels=(1,)), k={}, x0={}, y0={}, x1={}, y1={})".format(
                *BOX.values()
            )
        ]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("monai_unc.models.medsam.boxes.ListedBoxes.digest", lambda *_: as_in_0_3_0)
        cli("run", pth, tmp_path / "scans", "-o", out, *options)
    assert "[1/1] series" in cli("run", pth, tmp_path / "scans", "-o", out, "--resume", *options)
    assert record(out, "file")["prompts_sha256"] == as_in_0_3_0
    assert np.array_equal(volume(out, "series", "seg")[:, ::-1], volume(out, "file", "seg"))
