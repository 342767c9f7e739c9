"""The exported objects, as other people's tools see them: dciodvfy, dcmqi and Orthanc."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from monai_unc import load
from tests.cohorts import RECIPE, write_cohort
from tests.dicom_series import AXIAL, PATIENT, ball_frames, write_series
from tests.support import SHARED, correct_mask, needs_shared, record, table, volume

NAME = "Läsion 肝"
OBJECTS = ("seg", "uncertainty", "report")


def program(name):
    path = shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"]))
    if path is None and not os.environ.get("CI"):
        pytest.skip(f"needs {name}")
    return path


def objects(out, case):
    return {path.stem: path for path in (out / case / "dicom").glob("*.dcm")}


def items(node):
    for each in node.get("ContentSequence", []):
        yield each
        yield from items(each)


@pytest.fixture(scope="module")
def run(cli, cohort, tmp_path_factory):
    root = tmp_path_factory.mktemp("exported")
    oblique = Rotation.from_euler("xyz", (25, -10, 15), degrees=True).apply(AXIAL)
    write_series(root / "scans" / "oblique", directions=oblique, step=-2 * np.cross(*oblique), spacing=(0.8, 1.2))
    write_series(root / "scans" / "sagittal", directions=np.array([[0, 1, 0], [0, 0, -1.0]]), MRAcquisitionType="3D")
    tilted = Rotation.from_euler("x", 15, degrees=True).apply(AXIAL)
    write_series(root / "scans" / "tilted", directions=tilted, step=np.array([0, 0, 2.0]), Modality="CT")
    write_series(root / "scans" / "empty", ball_frames() // 10)
    write_series(root / "scans" / "no_frame", FrameOfReferenceUID=None)
    write_cohort(root / "scans", [1])
    shutil.rmtree(root / "scans" / "labels")
    classes = json.dumps({"background": 0, NAME: 1})
    cli("run", cohort / "model", root / "scans", "-o", root / "out", *RECIPE, "--classes", classes, "--export", "dicom")
    return root


def errors_in(paths):
    printed = [subprocess.run([program("dciodvfy"), path], capture_output=True).stderr for path in paths]
    return {line for each in printed for line in each.decode(errors="replace").splitlines() if "Error" in line}


def test_dciodvfy_finds_no_error(run):
    paths = sorted(run.glob("out/*/dicom/*.dcm"))
    assert (len(paths), errors_in(paths)) == (4 * len(OBJECTS), set())


def read_back(tool, path, folder):
    """The voxels that dcmqi finds, and their places in RAS."""
    subprocess.run([program(tool), "--inputDICOM", path, "--outputDirectory", folder], capture_output=True, check=True)
    image = sitk.ReadImage(next(folder.glob("*.nrrd")))
    values = sitk.GetArrayFromImage(image).T
    places = [image.TransformIndexToPhysicalPoint(each) for each in np.argwhere(values).tolist()]
    return values[values != 0], np.multiply(places, [-1, -1, 1])


def assert_same_voxels(out, case, folder):
    mask = nib.load(out / case / f"{case}_seg.nii.gz")
    _, places = read_back("segimage2itkimage", objects(out, case)["seg"], folder)
    indices = nib.affines.apply_affine(np.linalg.inv(mask.affine), places)
    assert np.abs(indices - indices.round()).max() < 0.02
    assert sorted(indices.round().astype(int).tolist()) == np.argwhere(mask.get_fdata()).tolist() != []


@pytest.mark.parametrize("case", ["oblique", "sagittal"])
def test_dcmqi_reads_the_mask_back_to_the_same_voxels_in_the_same_place(run, case, tmp_path):
    assert_same_voxels(run / "out", case, tmp_path)


@pytest.mark.parametrize("case", ["oblique", "sagittal", "tilted"])
@pytest.mark.parametrize("kind", ["seg", "uncertainty"])
def test_each_frame_holds_the_values_of_its_own_place(run, case, kind):
    found, ours = (
        pydicom.dcmread(objects(run / "out", case)[kind]),
        nib.load(run / "out" / case / f"{case}_{kind}.nii.gz"),
    )
    shared, slope = found.SharedFunctionalGroupsSequence[0], 1
    directions = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))[::-1]
    offsets = np.indices((found.Rows, found.Columns)).reshape(2, -1).T * shared.PixelMeasuresSequence[0].PixelSpacing
    if kind != "seg":
        slope = shared.RealWorldValueMappingSequence[0].RealWorldValueSlope
    for frame, pixels in zip(found.PerFrameFunctionalGroupsSequence, found.pixel_array, strict=True):
        places = (frame.PlanePositionSequence[0].ImagePositionPatient + offsets @ directions) * [-1, -1, 1]
        indices = nib.affines.apply_affine(np.linalg.inv(ours.affine), places).round().astype(int)
        np.testing.assert_allclose(slope * pixels.ravel(), ours.get_fdata()[*indices.T], atol=1e-4)
    assert found.pixel_array.any()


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
    load(cohort / "model", samples=2, tta="none")(folder, name="a").save(tmp_path / "out", export="dicom")
    assert_same_voxels(tmp_path / "out", "a", tmp_path)
    assert errors_in(objects(tmp_path / "out", "a").values()) <= errors_in(list(folder.iterdir())[:1])


def test_the_objects_belong_to_the_study_and_say_what_the_case_says(run):
    source, case = pydicom.dcmread(next((run / "scans" / "oblique").iterdir())), record(run / "out", "oblique")
    seg, uncertainty, report = (pydicom.dcmread(objects(run / "out", "oblique")[name]) for name in OBJECTS)
    for each in (seg, uncertainty, report):
        assert (each.StudyInstanceUID, each.PatientName) == (source.StudyInstanceUID, PATIENT["PatientName"])
    assert seg.FrameOfReferenceUID == uncertainty.FrameOfReferenceUID == source.FrameOfReferenceUID
    assert (seg.SegmentSequence[0].SegmentLabel, seg.SegmentSequence[0].SegmentAlgorithmType) == (NAME, "AUTOMATIC")
    stated = {each.ConceptNameCodeSequence[0].CodeMeaning: each for each in items(report)}
    numbers = [stated[name].MeasuredValueSequence[0].NumericValue for name in ("Volume", "FIU-OD")]
    assert numbers == pytest.approx([case["classes"][NAME]["volume_ml"], case["scores"]["fiu_od"]], rel=1e-5)
    answers = [stated[name].ConceptCodeSequence[0].CodeMeaning for name in ("Needs review", "Observer Type")]
    assert (answers, stated["Reason"].TextValue) == (["Undetermined", "Device"], case["reasons"][0])
    assert pydicom.dcmread(objects(run / "out", "empty")["report"]).SeriesDescription.endswith("REVIEW")


def test_a_scan_that_cannot_be_referenced_keeps_its_results_and_says_why(run):
    for case, why in {"no_frame": "without its FrameOfReferenceUID", "case001": "did not come as DICOM"}.items():
        assert (table(run / "out")[case]["status"], objects(run / "out", case)) == ("ok", {})
        assert why in table(run / "out")[case]["reasons"] and volume(run / "out", case, "seg").any()


def test_resuming_makes_no_second_copy_and_another_policy_renews_only_what_it_changes(cli, cohort, tmp_path):
    out, scans = tmp_path / "out", write_series(tmp_path / "a")[0].parent

    def contents():
        return {name: path.read_bytes() for name, path in objects(out, "a").items()}

    def uids():
        return {name: pydicom.dcmread(path).SOPInstanceUID for name, path in objects(out, "a").items()}

    cli("run", cohort / "model", scans, "-o", out, *RECIPE)
    cli("run", cohort / "model", scans, "-o", out, "--resume", "--export", "dicom")
    first, first_uids = contents(), uids()
    cli("run", cohort / "model", scans, "-o", out, "--resume")
    assert (contents(), set(first)) == (first, set(OBJECTS))
    cli("run", cohort / "model", scans, "-o", out, *RECIPE, "--overwrite", "--export", "dicom")
    assert uids() == first_uids
    first = contents()
    correct_mask(out, "a")
    cli("calibrate", cohort / "out", "--minutes", 0, "-o", tmp_path)
    cli("report", out, "--policy", tmp_path / "policy.json")
    assert {name for name, content in contents().items() if content != first.get(name)} == {
        "report",
        "calibrated_error",
    }
    assert (uids()["report"] != first_uids["report"], errors_in(objects(out, "a").values())) == (True, set())
    assert pydicom.dcmread(objects(out, "a")["report"]).SeriesDescription.endswith("REVIEW")
    cli("run", cohort / "model", scans, "-o", out, *RECIPE, "--overwrite")
    assert not (out / "a" / "dicom").exists()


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
    assert statuses == ["Success"] * (len(sources) + 3) + ["AlreadyStored"] * 3
    query = {"Level": "Study", "Query": {"StudyInstanceUID": pydicom.dcmread(sources[0]).StudyInstanceUID}}
    (study,) = orthanc("tools/find", json.dumps(query).encode())
    modalities = sorted(each["MainDicomTags"]["Modality"] for each in orthanc(f"studies/{study}/series"))
    assert (modalities, len(orthanc("patients"))) == (["MR", "OT", "SEG", "SR"], 1)
