"""The exported objects, as other people's tools see them: dciodvfy, dcmqi and Orthanc."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from monai_unc import load
from monai_unc.records.results import Expected
from monai_unc.review.export.cases import export_case
from monai_unc.review.export.segments import colour
from monai_unc.runs.folder import RunFolder
from tests.cohorts import RECIPE, write_cohort
from tests.dicom_series import AXIAL, PATIENT, ball_frames, write_series
from tests.export.readers import (
    as_slicer_loads,
    assert_dcmqi_reads_back,
    dcmqi,
    errors_in,
    headers,
    objects,
    program,
    report_items,
)
from tests.export.spoilt_series import write_enhanced_series, write_spoilt_series
from tests.models.hosts import convolution, host
from tests.models.nnunet_folders import v2_folder
from tests.support import SHARED, needs_shared, record, table, volume

NAME = "Läsion 肝"
OBJECTS = {"seg", "uncertainty", "calibrated_error", "report", "summary"}
LONG_NAME = "Константинопольская^Александра^Владимировна"
SEEDS = range(6)
UPRIGHT = ["oblique", "enhanced", *(f"spoilt{seed}" for seed in SEEDS)]


@pytest.fixture(scope="module")
def run(cli, cohort, tmp_path_factory):
    """A folder with ``scans``, the fields ``expected`` of the spoilt ones, and a run with a policy in ``out``."""
    root = tmp_path_factory.mktemp("exported")
    scans = root / "scans"
    oblique = Rotation.from_euler("xyz", (25, -10, 15), degrees=True).apply(AXIAL)
    write_series(scans / "oblique", directions=oblique, step=-2 * np.cross(*oblique), spacing=(0.8, 1.2))
    tilted = Rotation.from_euler("x", 15, degrees=True).apply(AXIAL)
    write_series(scans / "tilted", directions=tilted, step=np.array([0, 0, 2.0]), Modality="CT")
    write_series(scans / "empty", ball_frames() // 10)
    write_series(scans / "no_frame", FrameOfReferenceUID=None)
    write_series(scans / "cyrillic", SpecificCharacterSet="ISO_IR 144", PatientName=LONG_NAME)
    with pydicom.config.disable_value_validation():
        write_series(scans / "old_uids", SeriesInstanceUID="1.2.004", StudyInstanceUID="1.2.03")
    write_enhanced_series(scans / "enhanced", frames_per_file=5)
    expected = [write_spoilt_series(scans / f"spoilt{seed}", seed) for seed in SEEDS]
    (root / "expected").write_text(json.dumps(expected))
    write_cohort(scans, [1])
    shutil.rmtree(scans / "labels")
    cli("calibrate", cohort / "out", "-o", root)
    options = ["--policy", root / "policy.json", "--export", "dicom"]
    cli("run", cohort / "model", scans, "-o", root / "out", *RECIPE, *options)
    return root


@pytest.mark.parametrize("case", [*UPRIGHT, "tilted", "empty", "cyrillic"])
def test_every_series_gets_all_objects_and_dciodvfy_finds_no_error(run, case):
    found = objects(run / "out", case)
    assert (record(run / "out", case)["export_notes"], set(found), errors_in(found.values())) == ({}, OBJECTS, set())


@pytest.mark.parametrize("case", [*UPRIGHT, "old_uids"])
def test_dcmqi_reads_back_the_voxels_their_place_and_their_values(run, case):
    assert_dcmqi_reads_back(run / "out", case)


@pytest.mark.parametrize("seed", SEEDS)
def test_spoilt_fields_are_mended_or_emptied(run, seed):
    expected = json.loads((run / "expected").read_text())[seed]
    for header in headers(run / "out", f"spoilt{seed}").values():
        assert {keyword: header.get(keyword) for keyword in expected} == expected


def test_a_long_name_and_invalid_uids_stay_as_they_are_so_that_a_pacs_files_the_objects_rightly(run):
    assert {str(header.PatientName) for header in headers(run / "out", "cyrillic").values()} == {LONG_NAME}
    with pydicom.config.disable_value_validation():
        assert {header.StudyInstanceUID for header in headers(run / "out", "old_uids").values()} == {"1.2.03"}


def test_a_map_has_the_very_cosines_of_its_series_without_which_ohif_refuses_it(run):
    stated = pydicom.dcmread(next((run / "scans" / "oblique").iterdir())).ImageOrientationPatient
    shared = headers(run / "out", "oblique")["uncertainty"].SharedFunctionalGroupsSequence[0]
    assert list(map(float, shared.PlaneOrientationSequence[0].ImageOrientationPatient)) == list(map(float, stated))


def source_positions(folder):
    """Map each image's UID, with the frame's number in a multi-frame file, to its position."""
    positions = {}
    for image in map(pydicom.dcmread, folder.iterdir()):
        if "ImagePositionPatient" in image:
            positions[image.SOPInstanceUID, None] = image.ImagePositionPatient
        for number, groups in enumerate(image.get("PerFrameFunctionalGroupsSequence", []), 1):
            positions[image.SOPInstanceUID, number] = groups.PlanePositionSequence[0].ImagePositionPatient
    return positions


@pytest.mark.parametrize("case", ["oblique", "enhanced", "tilted"])
@pytest.mark.parametrize("kind", ["seg", "uncertainty"])
def test_each_frame_holds_the_values_of_its_own_place_and_refers_to_the_image_there(run, case, kind):
    """Viewers such as OHIF go by these references, and show the stored values without any slope."""
    found, sources = pydicom.dcmread(objects(run / "out", case)[kind]), source_positions(run / "scans" / case)
    ours, shared = nib.load(run / "out" / case / f"{case}_{kind}.nii.gz"), found.SharedFunctionalGroupsSequence[0]
    directions = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))[::-1]
    offsets = np.indices((found.Rows, found.Columns)).reshape(2, -1).T * shared.PixelMeasuresSequence[0].PixelSpacing
    for frame, pixels in zip(found.PerFrameFunctionalGroupsSequence, found.pixel_array, strict=True):
        position = frame.PlanePositionSequence[0].ImagePositionPatient
        places = (position + offsets @ directions) * [-1, -1, 1]
        indices = nib.affines.apply_affine(np.linalg.inv(ours.affine), places).round().astype(int)
        np.testing.assert_allclose(pixels.ravel(), ours.get_fdata()[*indices.T], atol=1e-7)
        reference = frame.DerivationImageSequence[0].SourceImageSequence[0]
        assert sources[reference.ReferencedSOPInstanceUID, reference.get("ReferencedFrameNumber")] == position
    listed = [image.ReferencedSOPInstanceUID for image in found.ReferencedSeriesSequence[0].ReferencedInstanceSequence]
    assert sorted(listed) == sorted({uid for uid, _ in sources}) and found.pixel_array.any()


@needs_shared
@pytest.mark.parametrize("name", ["prostatex_0000/adc", "mr_enhanced_siemens"])
def test_real_series_are_exported(cohort, name, tmp_path):
    folder = shutil.copytree(SHARED / "dicom" / name, tmp_path / "series")
    for path in folder.iterdir():  # the enhanced file has lost its frame of reference; the values suit our model
        image = pydicom.dcmread(path)
        image.FrameOfReferenceUID = image.get("FrameOfReferenceUID") or "1.2.3"
        image.PixelData = np.uint16(image.pixel_array > np.quantile(image.pixel_array, 0.98)).tobytes()
        path.chmod(0o644)
        image.save_as(path)
    load(cohort / "model", samples=2, tta="none", device="cpu")(folder, name="a").save(tmp_path / "out", export="dicom")
    assert_dcmqi_reads_back(tmp_path / "out", "a")
    assert errors_in(objects(tmp_path / "out", "a").values()) == set()


def test_the_objects_belong_to_the_study_and_say_what_the_case_says(run):
    source, case = pydicom.dcmread(next((run / "scans" / "oblique").iterdir())), record(run / "out", "oblique")
    found = headers(run / "out", "oblique")
    for header in found.values():
        assert (header.StudyInstanceUID, header.PatientName) == (source.StudyInstanceUID, PATIENT["PatientName"])
    assert found["seg"].FrameOfReferenceUID == found["uncertainty"].FrameOfReferenceUID == source.FrameOfReferenceUID
    assert found["seg"].SegmentSequence[0].SegmentAlgorithmType == "AUTOMATIC"
    items = list(report_items(found["report"]))
    assert [item.TextValue for name, item in items if name == "Reason"] == case["reasons"] != []
    stated = dict(reversed(items))
    answers = [stated[name].ConceptCodeSequence[0].CodeMeaning for name in ("Needs review", "Observer Type")]
    assert (answers, stated["Verdict"].TextValue[:7]) == (["Yes", "Device"], "REVIEW:")
    assert float(stated["FIU-OD of the whole mask"].TextValue) == pytest.approx(case["scores"]["fiu_od"], rel=1e-5)


@pytest.mark.parametrize("case", ["oblique", "empty"])
def test_the_flag_comes_first_in_the_series_descriptions(run, case):
    found = headers(run / "out", case)
    assert [found[name].SeriesDescription[:7] for name in ("seg", "report", "summary")] == ["REVIEW:"] * 3


def test_the_summary_shows_the_slice_of_the_first_region_as_the_scanner_stored_it(cohort, tmp_path):
    """The only foreground is a block in the top right of one slice, and the only doubtful voxels are in it."""
    frames = np.full((9, 20, 40), 0, np.uint16)
    frames[6, 2:6, 30:36] = 1600
    write_series(tmp_path / "a", frames, spacing=(2.0, 1.0), MRAcquisitionType="3D", step=np.array([0, 0, -2.0]))
    model = load(cohort / "model", samples=4, tta="none", sites="conv", device="cpu")
    model(tmp_path / "a", name="a").save(tmp_path / "out", export="dicom")
    found = headers(tmp_path / "out", "a")
    assert found["summary"].SOPClassUID == pydicom.uid.SecondaryCaptureImageStorage
    assert found["summary"].SeriesDescription.startswith("REVIEW:")  # the built-in estimate doubts so faint a block
    picture = pydicom.dcmread(objects(tmp_path / "out", "a")["summary"]).pixel_array
    left_half = picture[:, : picture.shape[1] // 2]
    boxes = ndimage.find_objects(ndimage.label((left_half == 255).all(axis=2))[0])
    rows, columns = max(boxes, key=lambda box: left_half[box].size)  # the region's box, and no letter of its colour
    outline = np.argwhere((left_half[: rows.stop + 100] == colour(0)).all(axis=2))
    (top, left), (bottom, right) = outline.min(axis=0), outline.max(axis=0)
    assert (bottom - top) / (right - left) == pytest.approx(8 / 6, rel=0.05)
    assert left > 0.7 * left_half.shape[1] and bottom < picture.shape[0] / 2
    assert np.median(left_half[top:bottom, left:right]) > 200
    assert top < (rows.start + rows.stop) / 2 < bottom and left < (columns.start + columns.stop) / 2 < right


def test_slicer_names_and_measures_the_segments_rightly_where_classes_are_empty(tmp_path):
    model = host(tmp_path / "model", network=convolution(classes=5) | {"bias": True, "kernel_size": 1})
    weights, biases = torch.tensor([0.0, 0, 10, 0, 20]), torch.tensor([0.0, -9, -5, -9, -15])
    torch.save({"conv.weight": weights.view(5, 1, 1, 1, 1), "conv.bias": biases}, model / "model.pt")
    classes = {"background": 0, "absent": 1, NAME: 2, "gone": 3, "bright": 4}
    write_series(tmp_path / "a")
    result = load(model, samples=2, tta="none", sites="conv", classes=classes, device="cpu")(tmp_path / "a", name="a")
    result.save(out := tmp_path / "out", export="dicom")
    assert_dcmqi_reads_back(out, "a")
    assert dict(report_items(headers(out, "a")["report"]))["Not in the mask"].TextValue == "absent, gone"

    expected = Expected(dice=0.75, dice_interval=(0.5, 0.9), voxels_interval=(1, 2), volume_ml_interval=None)
    only_one = {NAME: result.record.classes[NAME].model_copy(update={"expected": expected})}
    export_case(
        RunFolder(out), result.record.model_copy(update={"classes": result.record.classes | only_one}), ["dicom"]
    )
    assert list(as_slicer_loads(out, "a")) == [NAME, "bright"]
    groups = dcmqi("tid1500reader", objects(out, "a")["report"])[1]["Measurements"]
    texts = [
        {item["conceptCode"]["CodeMeaning"]: item["conceptValue"] for item in group["qualitativeEvaluations"]}
        for group in groups
    ]
    assert [text["Expected Dice"] for text in texts] == ["0.75", "not known"]


def test_an_empty_mask_has_a_volume_of_zero_in_a_report_that_slicer_does_not_take_for_a_table(run):
    (image,), _ = dcmqi("segimage2itkimage", objects(run / "out", "empty")["seg"])
    (group,) = dcmqi("tid1500reader", objects(run / "out", "empty")["report"])[1]["Measurements"]
    assert (sitk.GetArrayFromImage(image).any(), float(group["measurementItems"][0]["value"])) == (False, 0)
    assert "ContentTemplateSequence" not in headers(run / "out", "empty")["report"]
    assert headers(run / "out", "oblique")["report"].ContentTemplateSequence[0].TemplateIdentifier == "1500"


def test_classes_that_overlap_are_segments_that_overlap(tmp_path):
    dataset = {"labels": {"background": 0, "whole": [1, 2], "core": 2}, "regions_class_order": [1, 2]}
    model = load(v2_folder(tmp_path, dataset=dataset), samples=2, tta="none", device="cpu")
    write_series(tmp_path / "a")
    model(tmp_path / "a", name="a").save(tmp_path / "out", export="dicom")
    assert_dcmqi_reads_back(tmp_path / "out", "a")
    assert headers(tmp_path / "out", "a")["seg"].SegmentsOverlap == "YES"


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_a_thickness_that_is_no_number_costs_neither_the_series_nor_its_export(cohort, tmp_path):
    for path in write_series(tmp_path / "a", SliceThickness="7.77"):
        path.write_bytes(path.read_bytes().replace(b"7.77", b"n/a "))
    load(cohort / "model", samples=2)(tmp_path / "a").save(out := tmp_path / "out", export="dicom")
    assert (record(out, "a")["export_notes"], record(out, "a")["spacing"]) == ({}, [1, 1, 2])
    assert_dcmqi_reads_back(out, "a")


def test_a_single_slice_is_exported_with_its_own_thickness(tmp_path):
    write_series(tmp_path / "a", ball_frames()[5:6], SliceThickness=3)
    model = load(host(tmp_path / "model", dims=2), samples=2, tta="none", sites="conv", device="cpu")
    model(tmp_path / "a", name="a").save(out := tmp_path / "out", export="dicom")
    assert (record(out, "a")["export_notes"], errors_in(objects(out, "a").values())) == ({}, set())
    (image,), _ = dcmqi("segimage2itkimage", objects(out, "a")["seg"])
    assert (sitk.GetArrayFromImage(image).sum(), image.GetSpacing()) == (volume(out, "a", "seg").sum(), (1, 1, 3))


def test_a_scan_that_cannot_be_referenced_keeps_its_results_and_says_why(run):
    for case, why in {"no_frame": "without its FrameOfReferenceUID", "case001": "did not come as DICOM"}.items():
        assert (table(run / "out")[case]["status"], objects(run / "out", case)) == ("ok", {})
        assert why in table(run / "out")[case]["reasons"] and volume(run / "out", case, "seg").any()


@pytest.fixture
def orthanc(tmp_path):
    """Calls a server of this test's own, which listens for HTTP alone and answers only this machine."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = {
        "HttpPort": port,
        "DicomServerEnabled": False,
        "RemoteAccessAllowed": False,
        "AuthenticationEnabled": False,
    }
    settings |= {"HttpBindAddresses": ["127.0.0.1"], "StorageDirectory": str(tmp_path), "IndexDirectory": str(tmp_path)}
    (tmp_path / "orthanc.json").write_text(json.dumps(settings))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(path, body=None):
        with direct.open(f"http://127.0.0.1:{port}/{path}", body, timeout=20) as answer:
            return json.load(answer)

    with subprocess.Popen([program("Orthanc"), tmp_path / "orthanc.json"], stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                with suppress(OSError):
                    call("system")
                    break
                time.sleep(0.1)
            yield call
        finally:
            server.kill()


def test_a_pacs_files_the_results_under_the_study(run, orthanc):
    sources, results = list((run / "scans" / "oblique").iterdir()), list(objects(run / "out", "oblique").values())
    statuses = [orthanc("instances", path.read_bytes())["Status"] for path in sources + results + results]
    assert statuses == ["Success"] * (len(sources) + len(OBJECTS)) + ["AlreadyStored"] * len(OBJECTS)
    query = {"Level": "Study", "Query": {"StudyInstanceUID": pydicom.dcmread(sources[0]).StudyInstanceUID}}
    (study,) = orthanc("tools/find", json.dumps(query).encode())
    modalities = sorted(each["MainDicomTags"]["Modality"] for each in orthanc(f"studies/{study}/series"))
    assert (modalities, len(orthanc("patients"))) == (["MR", "OT", "OT", "OT", "SEG", "SR"], 1)
