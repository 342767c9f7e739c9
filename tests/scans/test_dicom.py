"""DICOM series against dcm2niix, and the series that are no volume."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
from pydicom import uid
from scipy.spatial.transform import Rotation

from monai_unc import UncertaintyError, find_cases, load
from monai_unc.io.case import read_case
from monai_unc.io.scan import InputRequirements
from tests.cohorts import RECIPE
from tests.dicom_series import AXIAL, PRIVATE_WORDS, ball_frames, write_series
from tests.models.nnunet_folders import configuration, v2_folder
from tests.support import SHARED, needs_shared, record, table, volume


def read(path, series=()):
    (case,) = find_cases(path, series=series)
    return read_case(case, InputRequirements())


def by_dcm2niix(folder, output):
    subprocess.run([Path(sys.executable).with_name("dcm2niix"), "-f", "x", "-o", output, folder], capture_output=True)
    return output / "x.nii"


@pytest.mark.parametrize("seed", range(16))
def test_any_plane_slice_order_and_compression_gives_what_dcm2niix_gives(tmp_path, seed):
    rng = np.random.default_rng(seed)
    directions = Rotation.random(random_state=seed).as_matrix()[:2]
    tags = [{"Modality": "CT"}, {"MRAcquisitionType": "2D"}, {"MRAcquisitionType": "3D"}][seed % 3]
    tags |= {"ScanningSequence": "EP"} if seed % 6 == 5 else {}
    step = rng.choice([-1, 1]) * rng.uniform(0.5, 4) * np.cross(*directions)
    paths = write_series(tmp_path / "s", directions=directions, step=step, spacing=(0.7, 1.1), **tags)
    theirs = nib.load(by_dcm2niix(tmp_path / "s", tmp_path))
    for path in paths if seed % 4 else ():
        image = pydicom.dcmread(path)
        if seed % 4 == 1:  # as old archives have it: implicit, and without a preamble
            image.preamble, image.file_meta = None, pydicom.dataset.FileMetaDataset()
            pydicom.dcmwrite(path, image, implicit_vr=True, little_endian=True, force_encoding=True)
        else:
            image.compress(uid.JPEGLSLossless if seed % 4 == 2 else uid.RLELossless)
            image.save_as(path)
    ours = read(tmp_path / "s")
    np.testing.assert_allclose(ours.geometry.affine, theirs.affine, atol=1e-3)
    np.testing.assert_allclose(ours.data[0], theirs.get_fdata(), atol=1e-5)


@needs_shared
def test_every_real_series_matches_dcm2niix_or_fails_with_its_cause():
    causes = {"ct_tilt_uneven_ge": "uneven", "prostatex_0000/dwi_3_b_values": "4D"}
    causes |= {"prostatex_0001_localizer": "localiser", "prostatex_missing_slice": "a slice is missing"}
    expected = json.loads((SHARED / "dicom" / "expected.json").read_text())
    assert len(find_cases(SHARED / "dicom")) == len(expected)
    for name, found in expected.items():
        if name in causes:
            with pytest.raises(UncertaintyError, match=causes[name]):
                read(SHARED / "dicom" / name)
            continue
        scan, theirs = read(SHARED / "dicom" / name), found["dcm2niix"]["x.nii"]
        assert (list(scan.geometry.shape), scan.data.sum(dtype=float)) == (
            theirs["shape"],
            pytest.approx(theirs["sum"]),
        )
        np.testing.assert_allclose(scan.geometry.affine, theirs["affine"], atol=1e-3)


def test_each_voxel_of_a_tilted_series_lies_where_its_header_says(tmp_path):
    directions = Rotation.from_euler("x", 18, degrees=True).apply(AXIAL)
    frames = ball_frames()
    frames[7, 3, 5] = 9000
    paths = write_series(tmp_path, frames, directions=directions, step=np.array([0, 0, 2.5]), spacing=(0.5, 0.8))
    scan = read(tmp_path)
    in_lps = np.array(pydicom.dcmread(paths[7]).ImagePositionPatient) + [5 * 0.8, 3 * 0.5] @ directions
    index = np.unravel_index(scan.data.argmax(), scan.geometry.shape)
    np.testing.assert_allclose(nib.affines.apply_affine(scan.geometry.affine, index) * [-1, -1, 1], in_lps, atol=1e-3)


@pytest.mark.parametrize(
    ("heights", "cause"),
    [
        ([0, 2, 6, 8], "a slice is missing: there is a gap of 4 mm after slice 2"),
        ([0, 2, 4, 7], "uneven, from 2 to 3 mm"),
        ([0, 2, 0, 2], "4 images at 2 positions"),
    ],
)
def test_slices_that_are_not_regular_are_never_stacked(tmp_path, heights, cause):
    write_series(tmp_path, ball_frames()[:4], positions=np.outer(heights, [0, 0, 1]))
    with pytest.raises(UncertaintyError, match=cause):
        read(tmp_path)


@pytest.mark.parametrize("length", [0, 200, -100])
def test_a_last_slice_that_is_cut_short_fails_its_series(tmp_path, length):
    last = write_series(tmp_path)[-1]
    last.rename(tmp_path / "last.dcm").write_bytes(last.with_name("last.dcm").read_bytes()[:length])
    with pytest.raises(UncertaintyError, match=r"last\.dcm: .*cut short"):
        read(tmp_path)


def test_a_tree_is_sorted_by_its_headers_and_all_else_is_accounted_for(tmp_path):
    for patient in "ab":
        write_series(tmp_path / patient / "t2")
    for key in "xy":
        write_series(tmp_path / "flat", key=key)
    spread = write_series(tmp_path / "spread" / "1")
    (tmp_path / "spread" / "2").mkdir()
    spread[4].rename(tmp_path / "spread" / "2" / "moved")
    shutil.copy(spread[0], spread[0].with_name("twice"))
    write_series(tmp_path / "anonymous", SeriesInstanceUID="", StudyInstanceUID=None, FrameOfReferenceUID=None)
    write_series(tmp_path / "scout", ball_frames()[:1], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series(tmp_path / "dose", ball_frames()[:1], SOPClassUID=uid.SecondaryCaptureImageStorage)
    cases = find_cases(tmp_path)
    assert [case.name[:5] for case in cases] == ["a_t2", "anony", "b_t2", "flat_", "flat_", "sprea"]
    assert {read_case(case, InputRequirements()).geometry.shape for case in cases} == {(20, 18, 12)}
    assert [each.reason[:14] for each in cases.left_out] == ["DICOM objects ", "DICOM localise", "copies of a DI"]
    (tmp_path / "cases.csv").write_text("case,image\nmine,a/t2\nunclear,flat\n")
    mine, unclear = find_cases(tmp_path / "cases.csv")
    assert (mine.name, mine.series, "holds 2 DICOM scans" in unclear.problem) == ("mine", cases[0].series, True)


@pytest.fixture
def study(tmp_path):
    """A T2, and an ADC on a coarser grid whose values are its position from left to right."""
    root, same = tmp_path / "study", {"study": "one", "RescaleSlope": 1, "RescaleIntercept": 0}
    write_series(root / "a", SeriesDescription="t2_tse_tra Müller 2026-02-14", **same)
    write_series(root / "b", SeriesDescription="t2_tse_sag", SeriesNumber=4, **same)
    ramp = np.uint16(np.zeros((12, 10, 11)) + 20 * np.arange(11))
    write_series(root / "c", ramp, spacing=(2, 2), SeriesDescription="ep2d_diff_tra_ADC", SeriesNumber=7, **same)
    return root


def test_series_are_chosen_by_description_and_brought_to_the_first_ones_grid(study):
    scan = read(study, ["T2_tse_TRA", "adc"])
    np.testing.assert_allclose(scan.data[1], np.zeros((20, 18, 12)) + 10 * np.arange(20)[:, None, None], atol=1e-3)
    assert scan.notes == ["Channel 1 was resampled to the grid of the first."]
    assert np.array_equal(read(study, ["#3"]).data[0], scan.data[0])
    listing = r'#3 "t2_tse_tra \* \*" \(12 files\), #4 "t2_tse_sag" .*, #7 "ep2d'
    for series, cause in {("t2", "adc"): "'t2' matches 2 series", ("t1",): "matches no series"}.items():
        with pytest.raises(UncertaintyError, match=f"{cause}.*{listing}"):
            read(study, series)


def test_a_series_is_chosen_by_a_word_that_is_also_in_the_patients_name_and_no_message_shows_it(tmp_path):
    root, same = tmp_path / "study", {"study": "one", "PatientName": "Prostate-Okafor^Ada"}
    wanted = write_series(root / "ward 7", SeriesDescription="Prostate T2 okafor", **same)
    write_series(root / "ward 8", SeriesDescription="pelvis T2", SeriesNumber=4, **same)
    for text in ("prostate", "Prostate T2", "* T2 *"):
        (case,) = find_cases(root, series=[text])
        assert (set(case.all_files), case.problem) == (set(wanted), "")
        assert "okafor" not in f"{case!r} {case.study} {case.series}".lower()
    (case,) = find_cases(root, series=["t2"])
    said = case.problem.removeprefix(f"{case.files[0]}: ")
    assert '#3 "* T2 *" (12 files), #4 "pelvis T2" (12 files)' in said
    assert not [word for word in ("prostate", "okafor", "ward", "/") if word in said.lower()]


def prostate_model(root, spacing=(6.0, 4.0, 4.0)):
    stage = configuration([8, 16, 16], list(spacing), channels=2)
    return v2_folder(root, configurations={"3d_fullres": stage}, channels=2, mirror=None)


def test_the_prostate_model_needs_its_two_series_in_order(cli, study, tmp_path):
    run = ["run", "msd_prostate", study, "--model-dir", prostate_model(tmp_path / "model"), "--samples", 2, "-o"]
    assert "pass --series once for each. The study has #3" in cli(*run, tmp_path / "out", code=1)
    assert "are ADC, T2, but" in cli(*run, tmp_path / "out", "--series", "adc", "--series", "#3", code=2)
    cli(*run, tmp_path / "out", "--series", "#3", "--series", "adc")
    assert list(table(tmp_path / "out")) == ["study"]
    assert not any("dcm2niix" in each for each in record(tmp_path / "out", "study")["reasons"])


@needs_shared
def test_the_prostate_model_runs_on_a_real_study(cli, tmp_path):
    model = prostate_model(tmp_path / "model", [12.0, 8.0, 8.0])
    options = ["--model-dir", model, "--samples", 2, "--series", "t2", "--series", "adc"]
    cli("run", "msd_prostate", SHARED / "dicom" / "prostatex_0000", "-o", tmp_path / "out", *options)
    (case,) = table(tmp_path / "out")  # the folder has the patient's ID
    assert case.startswith("case_") and volume(tmp_path / "out", case, "seg").shape == (384, 384, 19)


def test_a_scan_has_one_mask_as_dicom_and_as_nifti_and_the_patient_stays_in_the_header(cli, cohort, study, tmp_path):
    directions = Rotation.from_euler("xz", (20, 10), degrees=True).apply(AXIAL)
    paths = write_series(tmp_path / "scans" / "ball", directions=directions)
    write_series(tmp_path / "scans" / "gap", SeriesDescription="for Zoë, MRN4471993")[5].unlink()
    printed = cli("run", cohort / "model", tmp_path / "scans", "-o", tmp_path / "out", *RECIPE, code=1)
    printed += cli("run", cohort / "model", study, "-o", tmp_path / "out2", "--series", "t2", *RECIPE, code=1)
    model = load(cohort / "model", samples=2)
    theirs = model(by_dcm2niix(tmp_path / "scans" / "ball", tmp_path)).mask
    assert theirs.any() and np.array_equal(volume(tmp_path / "out", "ball", "seg"), theirs)
    assert all(np.array_equal(model(each).mask, theirs) for each in (paths[0].parent, paths[3], paths, [paths]))
    assert "as dcm2niix would: LAS." in record(tmp_path / "out", "ball")["reasons"][-1]
    texts = [path.read_text() for path in tmp_path.glob("out*/**/*") if path.suffix in (".json", ".csv", ".html")]
    assert not [word for word in PRIVATE_WORDS if word in "".join([printed, *texts])]


def test_resuming_redoes_a_series_that_grew_and_keeps_another_patients_result(cli, cohort, tmp_path):
    scans, out = tmp_path / "scans", tmp_path / "out"
    held = {path: path.read_bytes() for path in write_series(scans)[7:]}
    for path in held:
        path.unlink()
    cli("run", cohort / "model", scans, "-o", out, *RECIPE)
    for path, content in held.items():
        path.write_bytes(content)
    cli("run", cohort / "model", scans, "-o", out, "--resume")
    assert (list(table(out)), volume(out, "scans", "seg").shape) == (["scans"], (20, 18, 12))
    assert "[1/" not in cli("run", cohort / "model", scans.rename(tmp_path / "moved"), "-o", out, "--resume")
    write_series(scans, ball_frames(1), key="someone else")
    cli("run", cohort / "model", scans, "-o", out, "--resume")
    assert len(table(out)) == 2
