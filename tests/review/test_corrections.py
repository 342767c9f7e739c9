"""A mask that was corrected in place, or saved from Slicer, is the case's final mask."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from tests.review.readers import decide, flag_only, released
from tests.support import dice, overwrite_mask, record, table, volume

CASE = "case003"


def halved(out):
    voxels = volume(out, CASE, "seg")
    voxels[10:] = 0
    return voxels


def save_from_slicer(out, voxels, name=None):
    """As Slicer saves it: cropped to what is drawn, and with a label value of its own choice."""
    path = out / CASE / f"{CASE}.seg.nrrd"
    ours = sitk.ReadImage(path)
    whole = sitk.GetImageFromArray(np.uint8(7 * voxels.T))
    whole.CopyInformation(ours)
    cropped = whole[tuple(slice(int(along.min()), int(along.max()) + 1) for along in np.nonzero(voxels))]
    fields = {key: ours.GetMetaData(key) for key in ours.GetMetaDataKeys() if key.startswith("Segment")}
    fields |= {"Segment0_LabelValue": "7", "Segment0_Name": name or fields["Segment0_Name"]}
    for key, value in fields.items():
        cropped.SetMetaData(key, value)
    sitk.WriteImage(cropped, path, useCompression=True)


@pytest.mark.parametrize("how", ["in place", "from Slicer"])
def test_the_table_and_the_release_have_the_corrected_mask_and_the_models_can_still_be_had(cli, out, tmp_path, how):
    original, corrected = volume(out, CASE, "seg"), halved(out)
    overwrite_mask(out, CASE, corrected) if how == "in place" else save_from_slicer(out, corrected)
    cli("release", out, "-o", tmp_path / "final")
    (name,) = record(out, CASE)["classes"]
    for row in (table(out)[CASE], released(tmp_path / "final")[CASE]):
        assert float(row[f"volume_ml_{name}"]) == pytest.approx(corrected.sum() / 1000)
        assert float(row[f"dice_to_model_{name}"]) == pytest.approx(dice(original > 0, corrected > 0))
    assert float(table(out)[CASE][f"model_volume_ml_{name}"]) == pytest.approx(original.sum() / 1000)
    assert (table(out)[CASE]["mask"], released(tmp_path / "final")[CASE]["outcome"]) == ("corrected", "corrected")
    final = nib.load(tmp_path / "final" / f"{CASE}.nii.gz")
    assert np.array_equal(final.dataobj, corrected) and np.array_equal(final.affine, np.eye(4))
    assert np.array_equal(volume(out, CASE, "model_seg" if how == "in place" else "seg"), original)


@pytest.mark.parametrize("how", ["in place", "from Slicer"])
def test_a_correction_outlasts_a_copy_of_the_run_without_its_hidden_files(cli, out, tmp_path, how):
    corrected = halved(out)
    overwrite_mask(out, CASE, corrected) if how == "in place" else save_from_slicer(out, corrected)
    cli("report", out)
    copy = shutil.copytree(out, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"), copy_function=shutil.copy)
    cli("release", copy, "-o", tmp_path / "final")
    assert np.array_equal(nib.load(tmp_path / "final" / f"{CASE}.nii.gz").dataobj, corrected)


def test_a_correction_changes_neither_the_models_evaluation_nor_its_flag(cli, cohort, out, few_resamples):
    cli("evaluate", out, "--labels", cohort / "labels")
    before, flag = json.loads((out / "evaluation.json").read_text())["cases"], record(out, CASE)["scores"]
    overwrite_mask(out, CASE, halved(out))
    cli("evaluate", out, "--labels", cohort / "labels")
    assert (json.loads((out / "evaluation.json").read_text())["cases"], record(out, CASE)["scores"]) == (before, flag)


def test_a_file_that_was_only_saved_again_is_no_correction(cli, out, tmp_path):
    decide(cli, out, {CASE: "edit"})
    save_from_slicer(out, volume(out, CASE, "seg"))
    overwrite_mask(out, CASE, volume(out, CASE, "seg").astype(np.int16))
    cli("release", out, "-o", tmp_path / "final")
    assert (table(out)[CASE]["mask"], released(tmp_path / "final")[CASE]["outcome"]) == ("model", "pending")


@pytest.mark.parametrize(
    ("fault", "words"),
    [("label", "label 9"), ("grid", "grid"), ("both", "they differ"), ("cut", "cannot be read"), ("name", "kidney")],
)
def test_a_change_that_cannot_be_used_holds_the_case_back_and_says_why(cli, out, tmp_path, fault, words):
    flag_only(out, set())
    voxels, path = halved(out), out / CASE / f"{CASE}.seg.nrrd"
    if fault == "label":
        overwrite_mask(out, CASE, 9 * voxels)
    elif fault == "grid":
        nib.save(nib.Nifti1Image(voxels, np.diag([2, 1, 1, 1])), out / CASE / f"{CASE}_seg.nii.gz")
    elif fault == "cut":
        path.write_bytes(path.read_bytes()[:-30])
    else:
        save_from_slicer(out, voxels, "kidney" if fault == "name" else None)
    if fault == "both":
        overwrite_mask(out, CASE, np.roll(voxels, 1, axis=1))
    printed = cli("release", out, "-o", tmp_path / "final")
    row = released(tmp_path / "final")[CASE]
    assert (row["outcome"], (tmp_path / "final" / f"{CASE}.nii.gz").exists()) == ("pending", False)
    assert words in row["note"] and words in printed and str(out) not in row["note"]
    if fault == "both":
        (out / CASE / f"{CASE}_seg.nii.gz").unlink()
        cli("release", out, "-o", tmp_path / "final")
        assert np.array_equal(nib.load(tmp_path / "final" / f"{CASE}.nii.gz").dataobj, voxels)
