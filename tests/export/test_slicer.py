"""The files for Slicer and ITK-SNAP, read by ITK as both do."""

import json
import shlex

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from tests.cohorts import RECIPE, write_cohort
from tests.models.hosts import host
from tests.models.nnunet_folders import v2_folder, write_case
from tests.support import oblique_affine, record, smooth_noise, volume

NAME = 'a "b"\nspace: none'


@pytest.mark.parametrize("is_picture", [False, True])
def test_a_finished_run_gets_named_segments_markups_and_a_label_file(cli, tmp_path, is_picture):
    scan = write_cohort(tmp_path, [1], affine=oblique_affine([1, 2, 3])) / "case001.nii.gz"
    if is_picture:
        Image.fromarray(np.uint8(smooth_noise((30, 40)) > 0)).save(scan := tmp_path / "case001.png", dpi=(50, 50))
    out, classes = tmp_path / "out", json.dumps({"background": 0, NAME: 1})
    cli("run", host(tmp_path / "model", dims=3 - is_picture), scan, "-o", out, *RECIPE, "--classes", classes)
    cli("report", out, "--export", "slicer")
    found, source = sitk.ReadImage(out / "case001" / "case001.seg.nrrd"), sitk.ReadImage(scan)
    assert np.array_equal(sitk.GetArrayFromImage(found).T.squeeze(), volume(out, "case001", "seg"))
    assert found.GetMetaData("Segment0_Name") == 'a "b" space: none'
    points = json.loads((out / "case001" / "case001_regions.mrk.json").read_text())["markups"][0]["controlPoints"]
    regions, dims = record(out, "case001")["regions"], source.GetDimension()
    assert len(points) == len(regions) > 0
    for point, region in zip(points, regions, strict=True):
        for image in (found, source):
            place = image.TransformIndexToPhysicalPoint(region["centre_voxel"][: image.GetDimension()])
            np.testing.assert_allclose(point["position"][:dims], place[:dims], atol=1e-3)
    label, *rgb, _, _, _, name = shlex.split((out / "case001" / "case001_labels.txt").read_text().splitlines()[-1])
    assert (label, name) == ("1", "a 'b' space: none")
    np.testing.assert_allclose(np.float64(found.GetMetaData("Segment0_Color").split()) * 255, np.int64(rgb), atol=0.1)

    (out / "case001" / "case001.seg.nrrd").write_text("corrected in Slicer")
    cli("report", out, "--export", "slicer")
    assert (out / "case001" / "case001.seg.nrrd").read_text() == "corrected in Slicer"


def test_classes_that_overlap_get_a_layer_each(cli, tmp_path):
    dataset = {"labels": {"background": 0, "whole": [1, 2], "core": 2}, "regions_class_order": [1, 2]}
    model, (scan,) = v2_folder(tmp_path, dataset=dataset), write_case(tmp_path / "scans")
    cli("run", model, scan, "-o", tmp_path / "out", "--samples", 2, "--export", "slicer")
    (folder,) = (path.parent for path in tmp_path.glob("out/*/*.seg.nrrd"))
    found, mask = (
        sitk.ReadImage(next(folder.glob("*.seg.nrrd"))),
        nib.load(next(folder.glob("*_seg.nii.gz"))).get_fdata(),
    )
    assert np.array_equal(sitk.GetArrayFromImage(found).T, [mask > 0, mask == 2]) and mask.any()
    assert [found.GetMetaData(f"Segment1_{key}") for key in ("Name", "Layer", "LabelValue")] == ["core", "1", "1"]
    lines = next(folder.glob("*_labels.txt")).read_text().splitlines()[2:]
    assert [(line[0], shlex.split(line)[-1]) for line in lines] == [("1", "whole"), ("2", "core")]


def test_an_unknown_export_is_refused_before_anything_runs(cli, cohort, tmp_path):
    refusal = cli("run", cohort / "model", cohort / "images", "-o", tmp_path / "out", "--export", "rtstruct", code=2)
    assert ("takes only dicom and slicer" in refusal, (tmp_path / "out").exists()) == (True, False)
