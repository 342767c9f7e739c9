"""Exports follow their case: its results, its policy, and what reviewers and editors have done."""

import json
import shutil

import highdicom
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from monai_unc.review.export.cases import export_case
from monai_unc.runs.folder import RunFolder
from tests.cohorts import RECIPE
from tests.dicom_series import PATIENT, PRIVATE_WORDS, write_series
from tests.export.readers import errors_in, headers, objects, uids
from tests.support import correct_mask, overwrite_mask, record, volume

OBJECTS = {"seg", "uncertainty", "report", "summary"}
SHOWING_THE_MASK = ("a.seg.nrrd", "a_regions.mrk.json")


@pytest.fixture(scope="module")
def exported(cli, cohort, tmp_path_factory):
    root = tmp_path_factory.mktemp("renewal")
    write_series(root / "a")
    cli("run", cohort / "model", root / "a", "-o", root / "out", *RECIPE, "--export", "dicom,slicer")
    return root


@pytest.fixture
def out(exported, tmp_path):
    """A run of its own with the one case ``a``, and both exports."""
    return shutil.copytree(exported / "out", tmp_path / "out")


def update(out, **changes):
    """Bring the exports up to date as commands do, and return the notes on them."""
    folder = RunFolder(out)
    (found,) = folder.records()
    return export_case(folder, found.model_copy(update=changes), ["dicom", "slicer"]).export_notes


def decide(cli, out, decision, day=1):
    (out.parent / "decisions.csv").write_text(f"case,decision,reader,time\na,{decision},Ann,2026-03-0{day}T10:00:00Z\n")
    return cli("report", out, "--decisions", out.parent / "decisions.csv")


def contents(out):
    return {name: path.read_bytes() for name, path in objects(out, "a").items()}


def renewed(before, after):
    return {name for name in after if after[name] != before.get(name)}


def test_an_export_that_is_up_to_date_is_left_alone_and_needs_no_series(out):
    before = contents(out)
    assert update(out, series_files=[[str(out / "gone")]]) == {}
    assert (contents(out), set(before)) == (before, OBJECTS)


def test_the_same_results_keep_their_uids_and_another_recipe_gives_others(cli, cohort, exported, out):
    before, run = uids(out, "a"), ["run", cohort / "model", exported / "a", "-o", out, *RECIPE, "--overwrite"]
    cli(*run, "--export", "dicom")
    assert uids(out, "a") == before
    provenance = next(RunFolder(out).records()).provenance
    update(out, provenance=provenance.model_copy(update={"recipe": provenance.recipe | {"seed": 1}}))
    assert renewed(before, uids(out, "a")) == {"uncertainty", "report", "summary"}
    cli(*run)
    assert not (out / "a" / "dicom").exists()


def test_a_map_that_differs_in_its_last_digits_as_on_a_gpu_gets_another_uid(out):
    before, path = uids(out, "a"), out / "a" / "a_uncertainty.nii.gz"
    image = nib.load(path)
    with RunFolder(out).writing(path) as staged:
        nib.save(nib.Nifti1Image(np.float32(image.get_fdata() * (1 + 1e-6)), image.affine), staged)
    update(out)
    assert renewed(before, uids(out, "a")) == {"uncertainty", "report", "summary"}


def test_a_policy_renews_the_objects_that_state_its_verdict(cli, cohort, out, tmp_path):
    before = uids(out, "a")
    cli("calibrate", cohort / "out", "-o", tmp_path)
    cli("report", out, "--policy", tmp_path / "policy.json")
    assert record(out, "a")["review"]
    assert renewed(before, uids(out, "a")) == {"seg", "calibrated_error", "report", "summary"}


def test_the_mask_keeps_its_uid_under_a_verdict_that_is_no_warning(out):
    before = uids(out, "a")
    update(out, review=False)
    assert renewed(before, uids(out, "a")) == {"report", "summary"}
    assert headers(out, "a")["summary"].SeriesDescription.startswith("Not flagged:")


def test_the_exports_show_a_corrected_mask_until_it_is_the_models_again(cli, out):
    before, mask = uids(out, "a"), (out / "a" / "a_seg.nii.gz").read_bytes()
    corrected = correct_mask(out, "a")
    printed = cli("report", out, "--export", "dicom")
    assert "now holds the corrected mask" in printed and "PACS before the correction are outdated" in printed
    assert (out / "a" / "a_seg.nii.gz").read_bytes() == corrected
    found = headers(out, "a")
    assert set(found) == renewed(before, uids(out, "a")) == {"seg", "report"}
    assert found["seg"].SeriesDescription == "CORRECTED: mask by an algorithm, edited by a person"
    assert found["seg"].SegmentSequence[0].SegmentAlgorithmType == "SEMIAUTOMATIC"
    assert not errors_in(objects(out, "a").values())
    in_slicer = sitk.GetArrayFromImage(sitk.ReadImage(out / "a" / "a.seg.nrrd")).T
    assert np.array_equal(in_slicer, volume(out, "a", "seg"))
    (out / "a" / "a_seg.nii.gz").write_bytes(mask)
    assert (update(out), uids(out, "a")) == ({}, before)
    assert not np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(out / "a" / "a.seg.nrrd")).T, in_slicer)
    assert "correct" not in json.dumps(record(out, "a")["reasons"])


def test_a_release_holds_a_segmentation_that_says_who_checked_it(cli, out, tmp_path):
    final = tmp_path / "final"

    def released():
        cli("release", out, "-o", final, "--include-unchecked")  # it goes on with DICOM once asked
        return pydicom.dcmread(final / "a.dcm")

    cli("release", out, "-o", final, "--export", "dicom", "--include-unchecked")
    assert released().SOPInstanceUID == uids(out, "a")["seg"]
    decide(cli, out, "accept")
    assert released().SeriesDescription == "Mask by an algorithm, accepted by a reader"
    voxels = volume(out, "a", "seg")
    voxels[:, :, : voxels.shape[2] // 2] = 0
    overwrite_mask(out, "a", voxels)
    edited, written = released(), (final / "a.dcm").stat().st_mtime_ns
    assert edited.ContentDescription == "Made by an algorithm, and edited by a person"
    assert (edited.pixel_array.sum(), errors_in([final / "a.dcm"])) == (voxels.sum(), set())
    assert (released().SOPInstanceUID, (final / "a.dcm").stat().st_mtime_ns) == (edited.SOPInstanceUID, written)


def test_a_rejection_withdraws_the_exports_but_no_file_that_someone_changed(cli, out):
    (out / "a" / "a.seg.nrrd").write_text("corrected in Slicer")
    (out / "a" / "dicom" / "seg.dcm").write_text("corrected in a viewer")
    (out / "a" / "dicom" / "mine.txt").write_text("mine")
    decide(cli, out, "reject")
    assert ["withdrawn, because the mask was rejected" in note for note in update(out).values()] == [True, True]
    assert (objects(out, "a"), (out / "a" / "a_regions.mrk.json").exists()) == ({}, False)
    kept = [out / "a" / "a.seg.nrrd", *out.glob("set_aside/*/a/dicom/seg.dcm"), out / "a" / "dicom" / "mine.txt"]
    assert [path.read_text() for path in kept] == ["corrected in Slicer", "corrected in a viewer", "mine"]


def test_a_mask_to_edit_says_so_until_it_is_accepted(cli, out):
    before = uids(out, "a")
    decide(cli, out, "edit")
    assert "PACS are outdated" in update(out)["dicom"] and (out / "a" / "a.seg.nrrd").exists()
    found = headers(out, "a")
    assert {name for name in found if found[name].SeriesDescription.startswith("TO EDIT:")} == OBJECTS - {"uncertainty"}
    decide(cli, out, "accept", day=2)
    assert (update(out), uids(out, "a")) == ({}, before)


def test_a_mask_that_reviewers_disagree_about_says_so(cli, out):
    (out.parent / "both.csv").write_text("case,decision,reader\na,accept,Ann\na,reject,Ben\n")
    cli("report", out, "--decisions", out.parent / "both.csv")
    assert "the reviewers disagree" in update(out)["dicom"]
    assert [headers(out, "a")[name].SeriesDescription[:9] for name in ("seg", "summary")] == ["DISPUTED:"] * 2


def test_without_its_series_an_old_verdict_is_set_aside_and_the_mask_stays(out):
    before = contents(out)
    notes = update(out, series_files=[[str(out / "gone")]], review=True)
    assert "the series has moved" in notes["dicom"]
    assert contents(out) == {name: before[name] for name in ("seg", "uncertainty")}
    assert next(out.glob("set_aside/*/a/dicom/report.dcm")).read_bytes() == before["report"]


def test_a_damaged_object_and_one_of_an_earlier_release_are_made_again(out):
    before, found = uids(out, "a"), objects(out, "a")
    found["uncertainty"].write_bytes(found["uncertainty"].read_bytes()[:-100])
    earlier = pydicom.dcmread(found["seg"])
    earlier.SOPInstanceUID = "2.25.1"
    with RunFolder(out).writing(found["seg"]) as staged:
        earlier.save_as(staged, enforce_file_format=True)
    assert (update(out), uids(out, "a")) == ({}, before)
    assert pydicom.dcmread(found["uncertainty"]).pixel_array.any()


def test_a_missing_result_is_named_without_its_folder_and_its_object_stays(out):
    before = contents(out)
    (out / "a" / "a_uncertainty.nii.gz").unlink()
    for note in update(out).values():
        assert "not made: a_uncertainty.nii.gz is missing" in note and str(out) not in note
    assert contents(out)["uncertainty"] == before["uncertainty"]


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (ValueError(f"No room for {PATIENT['PatientName']}, born '{PATIENT['PatientBirthDate']}'."), "No room for"),
        (MemoryError(), "not enough memory"),
        (PermissionError(13, "Permission denied", f"/scans/{PATIENT['PatientID']}"), "Permission denied"),
    ],
)
def test_a_failure_names_its_cause_and_nothing_of_the_patient(out, monkeypatch, error, cause):
    def fail(*_arguments, **_options):
        raise error

    monkeypatch.setattr(highdicom.seg, "Segmentation", fail)
    objects(out, "a")["seg"].unlink()
    note = update(out)["dicom"]
    assert cause in note and [word for word in (*PRIVATE_WORDS, type(error).__name__) if word in note] == []
