"""A decision is about a mask's voxels, whatever happens to a file's bytes, type or time, and no correction is lost."""

import os
import shutil
from datetime import datetime

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from tests.cohorts import RECIPE, noisy, write_cohort
from tests.review.readers import (
    decide,
    export,
    key,
    outcomes,
    released,
    repack,
    save_again,
    save_list,
    volumes_in,
)
from tests.support import correct_mask, overwrite_mask, save, table, volume

CASE, ANYWAY = "case001", "--include-unchecked"


def mask_file(out):
    return out / CASE / f"{CASE}_seg.nii.gz"


@pytest.mark.parametrize("time", ["%Y-%m-%d", "%Y-%m-%d %H:%M", "2020-01-01", ""])
@pytest.mark.parametrize("decision", ["reject", "edit"])
def test_a_typed_objection_that_may_be_about_either_mask_holds_both_back(cli, small, tmp_path, time, decision):
    original = volume(small.out, CASE, "seg")
    path = save_list(small.out, "case,decision,reader,time", f"{CASE},{decision},Anna,{datetime.now().strftime(time)}")
    os.utime(path, (1e9, 1e9))
    correct_mask(small.out, CASE)
    out = shutil.copytree(small.out, tmp_path / "copy", copy_function=shutil.copy)
    assert "do not say which" in cli("report", out, "--decisions", path)
    assert outcomes(cli, out, ANYWAY)[CASE] == "pending" and "decision of Anna" in released(small.final)[CASE]["note"]
    overwrite_mask(out, CASE, original)
    assert outcomes(cli, out, ANYWAY)[CASE] == "pending"
    correct_mask(out, CASE, place=5)  # this one she cannot have seen
    assert outcomes(cli, out)[CASE] == "corrected"


def test_an_unclear_objection_is_settled_by_its_own_reader_alone(cli, small):
    correct_mask(small.out, CASE)
    decide(cli, small.out, {CASE: "edit"}, reader="Anna")
    for reader, outcome in [("Ben", "pending"), ("Anna", "corrected")]:
        cli("report", small.out, "--decisions", export(small.out, {CASE: "accept"}, reader))
        assert outcomes(cli, small.out)[CASE] == outcome
    assert released(small.final)[CASE]["reader"] == "Anna; Ben"


def test_a_list_changes_nothing_when_it_is_imported_again_but_does_when_it_is_typed_again(cli, small):
    lines = "case,decision,reader", f"{CASE},reject,Anna"
    cli("report", small.out, "--decisions", first := save_list(small.out, *lines))
    correct_mask(small.out, CASE)
    cli("report", small.out, "--decisions", first)
    assert (outcomes(cli, small.out)[CASE], released(small.final)[CASE]["reader"]) == ("corrected", "")
    cli("report", small.out, "--decisions", save_list(small.out, *lines))
    assert outcomes(cli, small.out)[CASE] == "pending"
    cli("report", small.out, "--decisions", save_list(small.out, lines[0], f"{CASE},accept,Anna"))
    assert (outcomes(cli, small.out)[CASE], released(small.final)[CASE]["reader"]) == ("corrected", "")


def test_a_typed_row_accepts_a_new_mask_only_if_it_shows_that_it_is_about_that_one(cli, small):
    write_cohort(small.scans.parent, [1], noisy)
    small("--resume")
    decide(cli, small.out, {CASE: "accept"})
    assert outcomes(cli, small.out)[CASE] == "pending"
    row = f"{CASE},accept,{table(small.out)[CASE]['mask_id']}"
    cli("report", small.out, "--decisions", save_list(small.out, "case,decision,mask_id", row), "--reader", "Ben")
    decide(cli, small.out, {CASE: "accept"}, reader="Cem", time="2099-01-01")
    assert (outcomes(cli, small.out)[CASE], released(small.final)[CASE]["reader"]) == ("accepted", "Ben; Cem")


def test_a_rejected_correction_stays_rejected_in_any_file(cli, small):
    correct_mask(small.out, CASE)
    cli("report", small.out)
    cli("report", small.out, "--decisions", export(small.out, {CASE: "reject"}))
    rejected = volume(small.out, CASE, "seg")
    for dtype in (np.int16, np.float32):
        save_again(mask_file(small.out), dtype)
        assert outcomes(cli, small.out)[CASE] == "rejected"
    correct_mask(small.out, CASE, place=9)
    assert outcomes(cli, small.out)[CASE] == "corrected"
    mirror = nib.affines.from_matvec(np.diag([-1, 1, 1]), [19, 0, 0])
    save(mask_file(small.out), rejected[::-1], mirror)
    assert outcomes(cli, small.out)[CASE] == "rejected" and not list(small.final.glob("*.nii.gz"))


def as_float64(path):
    save_again(path, np.float64)


def with_another_background(path):
    voxels = np.asanyarray(nib.load(path).dataobj).copy()
    voxels[0, 0, 0] -= 0.1
    save(path, voxels)


def in_another_axis_order(path):
    nib.save(nib.load(path).as_reoriented([[1, -1], [0, 1], [2, 1]]), path)


@pytest.mark.parametrize("change", [repack, as_float64, with_another_background, in_another_axis_order])
def test_decisions_stay_when_a_scan_changes_and_its_mask_does_not(cli, small, change):
    decide(cli, small.out, {"case000": "accept", CASE: "reject"})
    for path in small.scans.iterdir():
        change(path)
    assert list(outcomes(cli, small.out, ANYWAY).values()) == ["pending", "rejected", "pending"]
    assert "The scan has changed" in released(small.final)["case000"]["note"]
    small("--resume")
    assert list(outcomes(cli, small.out, ANYWAY).values()) == ["accepted", "rejected", "unread"]


def test_a_correction_stays_when_its_scan_is_repacked(cli, small):
    correct_mask(small.out, CASE)
    repack(small.scans / f"{CASE}.nii.gz")
    small("--resume")
    assert outcomes(cli, small.out)[CASE] == "corrected"


def test_a_rejection_reaches_a_copy_of_the_scan_but_not_another_scan_with_the_same_mask(cli, small):
    decide(cli, small.out, {CASE: "reject"})
    for name, change in [("copy", repack), ("other", with_another_background)]:
        change(shutil.copy(small.scans / f"{CASE}.nii.gz", small.scans / f"{name}.nii.gz"))
    small("--resume")
    assert np.array_equal(volume(small.out, "other", "seg"), volume(small.out, CASE, "seg"))
    found = outcomes(cli, small.out, ANYWAY)
    assert (found["copy"], found["other"]) == ("rejected", "unread")


def test_accepting_one_scans_empty_mask_says_nothing_of_anothers(cli, small):
    for level, outcome in [(0.1, "accepted"), (0.2, "pending")]:
        write_cohort(small.scans.parent, [1], lambda voxels, level=level: level * voxels)
        small("--resume")
        if outcome == "accepted":
            cli("report", small.out, "--decisions", export(small.out, {CASE: "accept"}))
        assert (table(small.out)[CASE]["status"], outcomes(cli, small.out)[CASE]) == ("empty", outcome)


def test_a_given_mask_is_pending_once_it_is_edited_and_stays_rejected_when_repacked(cli, small, tmp_path):
    masks = (tmp_path / "labels").rename(tmp_path / "vendor")
    (masks / "segment_names.json").write_text('{"ball": 1}')
    (masks / "site").mkdir()
    (masks / "case002.nii.gz").rename(masks / "site" / "case002.nii.gz")
    small("--overwrite", "--masks", masks)
    cli(
        "report",
        small.out,
        "--decisions",
        export(small.out, {"case000": "accept", CASE: "reject", "case002": "accept"}),
    )
    save(masks / "case000.nii.gz", np.roll(volume(small.out, "case000", "seg"), 1, axis=0))
    repack(masks / f"{CASE}.nii.gz")
    assert list(outcomes(cli, small.out).values()) == ["pending", "rejected", "accepted"]
    assert "The given mask has changed" in released(small.final)["case000"]["note"]
    small("--resume", "--masks", masks)
    assert list(outcomes(cli, small.out).values()) == ["pending", "rejected", "accepted"]


@pytest.mark.parametrize("again", ["--resume", "--overwrite"])
@pytest.mark.parametrize("damage", [lambda data: data[:-30], lambda data: b"", None], ids=["cut", "empty", "gone"])
def test_an_interrupted_save_loses_no_correction_and_lets_no_other_mask_out(cli, small, damage, again):
    decide(cli, small.out, {CASE: "accept"})
    correct_mask(small.out, CASE)
    good, path = volume(small.out, CASE, "seg"), mask_file(small.out)
    assert outcomes(cli, small.out)[CASE] == "corrected"
    overwrite_mask(small.out, CASE, 9 * good)
    assert (outcomes(cli, small.out)[CASE], table(small.out)[CASE]["mask"]) == ("pending", "unusable")
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert outcomes(cli, small.out)[CASE] == "pending" and key(good) in volumes_in(small.out)
    assert "last good correction" in released(small.final)[CASE]["note"]
    small(again)
    assert outcomes(cli, small.out)[CASE] == "corrected" and volumes_in(small.final) == {key(good)}


def test_a_correction_that_was_moved_away_for_another_scan_stays_away(cli, small, tmp_path):
    correct_mask(small.out, CASE)
    cli("report", small.out)
    mask_file(small.out).rename(tmp_path / "mine.nii.gz")
    write_cohort(tmp_path, [1], noisy)
    small("--resume")
    assert table(small.out)[CASE]["mask"] == "model"


@pytest.mark.parametrize("name", ["_seg.nii", "_seg.mha", "_seg (1).nii.gz", "_fixed.nii.gz", "Segmentation.nrrd"])
def test_a_correction_under_another_name_holds_the_case_back(cli, small, name):
    decide(cli, small.out, {CASE: "accept"})
    path, image = small.out / CASE / (CASE + name), sitk.ReadImage(mask_file(small.out))
    sitk.WriteImage(image, path)
    shutil.copy(small.scans / f"{CASE}.nii.gz", small.out / CASE / "scan.nii.gz")
    assert outcomes(cli, small.out)[CASE] == "accepted"  # a mere copy
    sitk.WriteImage(sitk.BinaryErode(image), path)
    assert outcomes(cli, small.out)[CASE] == "pending" and path.name in released(small.final)[CASE]["note"]
    sitk.WriteImage(sitk.BinaryErode(image), mask_file(small.out))
    assert outcomes(cli, small.out)[CASE] == "corrected"


def test_overwriting_keeps_the_audit_the_release_and_the_only_copy_of_a_released_mask(cli, cohort, small):
    cli("report", small.out, "--audit", 1)
    decide(cli, small.out, dict.fromkeys(before := table(small.out), "accept"))
    outcomes(cli, small.out)
    last = volume(small.out, "case002", "seg")
    for path in small.scans.iterdir():
        repack(path)
    cli("run", cohort / "model", small.scans, "-o", small.out, *RECIPE, "--seed", 4, "--overwrite")
    assert [row["audit"] for row in table(small.out).values()] == [row["audit"] for row in before.values()]
    (small.scans / "case002.nii.gz").unlink()
    small("--overwrite")
    decide(cli, small.out, {CASE: "reject"}, reader="Ben")
    assert "no longer has the released masks of case002" in cli("release", small.out, "-o", small.final)
    assert [path.name for path in small.final.rglob("*.nii.gz")] == ["case000.nii.gz"]
    assert key(last) in volumes_in(small.out / "set_aside")


def test_a_second_file_of_decisions_needs_its_own_option(cli, small):
    first, second = (export(small.out, {CASE: "accept"}) for _ in range(2))
    assert "put --decisions before each" in cli("report", small.out, "--decisions", first, second, code=2)
