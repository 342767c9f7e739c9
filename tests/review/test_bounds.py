"""A mask that nobody has read goes out only under a bound, and only while its inputs are as they were."""

import shutil
from collections import Counter

import numpy as np
import pytest

from tests.cohorts import RECIPE, noisy, write_cohort
from tests.dicom_series import ball_frames, rewrite, write_series
from tests.review.readers import decide, flag_only, outcomes, released
from tests.stored_models import medsam
from tests.support import overwrite_mask, record, save, smooth_noise, table, volume

ANYWAY = "--include-unchecked"


def audited(cli, out, size):
    cli("report", out, "--audit", size)
    return [case for case, row in table(out).items() if row["audit"] == "true"]


def bounds(cli, out, *options):
    outcomes(cli, out, *options)
    return Counter(row["bound"] or row["outcome"] for row in released(out.parent / "final").values())


def test_without_a_policy_an_unread_mask_is_pending_unless_it_is_asked_for_unchecked(cli, small):
    printed = cli("release", small.out, "-o", small.final)
    assert "0 of 3 masks are released" in printed and printed.count("--include-unchecked") == 1
    assert "report --audit N" in released(small.final)["case000"]["note"]
    assert "3 unread masks go out unchecked" in cli("release", small.out, "-o", small.final, ANYWAY)
    assert bounds(cli, small.out, ANYWAY) == {"unchecked": 3} and len(list(small.final.glob("*.nii.gz"))) == 3
    assert bounds(cli, small.out) == {"pending": 3} and not list(small.final.glob("*.nii.gz"))


def test_an_audit_frees_the_unread_masks_once_it_is_read(cli, out):
    flag_only(out, set())
    last, *others = audited(cli, out, 6)
    decide(cli, out, dict.fromkeys(others, "accept"))
    assert bounds(cli, out) == {"accepted": 5, "pending": 15}  # this policy has no labels
    assert bounds(cli, out, ANYWAY) == {"accepted": 5, "pending": 1, "unchecked": 14}
    voxels = volume(out, last, "seg")
    voxels[tuple(np.argwhere(voxels)[: round(voxels.sum() / 4)].T)] = 0
    overwrite_mask(out, last, voxels)
    printed = cli("release", out, "-o", out.parent / "final")
    assert "0 of them (0.0%) had a bad mask.\nReaders corrected 1 of them" in printed and "by up to 25%" in printed
    assert "With 95% confidence" in printed and "nothing bounds" not in printed.lower()
    assert bounds(cli, out) == {"accepted": 5, "corrected": 1, "audit": 14}


@pytest.mark.parametrize("has_a_bound", [True, False])
def test_an_audit_that_finds_too_many_bad_masks_holds_all_unread_ones_back(cli, out, labelled_policy, has_a_bound):
    if has_a_bound:
        cli("report", out, "--policy", labelled_policy)
    flag_only(out, set())
    first, *others = audited(cli, out, 8)
    decide(cli, out, {first: "reject"})
    if has_a_bound:  # one bad mask is within the promise, and the open cases of the audit wait
        assert bounds(cli, out) == {"rejected": 1, "pending": 7, "policy": 12}
    decide(cli, out, dict.fromkeys(others, "reject"))
    assert bounds(cli, out, ANYWAY) == {"rejected": 8, "pending": 12}
    assert "The audit found 8 of 8 masks bad" in cli("release", out, "-o", out.parent / "final")


def test_a_policy_bounds_nothing_once_its_copy_is_gone(cli, out, labelled_policy):
    cli("report", out, "--policy", labelled_policy)
    flag_only(out, set())
    assert "at most 5% of scans" in cli("release", out, "-o", out.parent / "final")
    (out / "applied_policy.json").unlink()
    assert bounds(cli, out) == {"pending": 20}


def test_a_replaced_scan_makes_its_case_pending_and_a_deleted_one_does_not(cli, small):
    decide(cli, small.out, dict.fromkeys(table(small.out), "accept"))
    write_cohort(small.scans.parent, [1], noisy)
    (small.scans / "case002.nii.gz").unlink()
    assert list(outcomes(cli, small.out).values()) == ["accepted", "pending", "accepted"]
    assert "--resume" in released(small.final)["case001"]["note"] and not (small.final / "case001.nii.gz").exists()


def test_a_dicom_series_has_changed_once_a_slice_is_replaced_or_arrives(cli, cohort, tmp_path):
    series = {name: write_series(tmp_path / "pacs" / name, ball_frames(seed)) for seed, name in enumerate("abcd")}
    late = series["c"][-1].rename(tmp_path / "late")
    cli("run", cohort / "model", tmp_path / "pacs", "-o", out := tmp_path / "out", *RECIPE)
    decide(cli, out, dict.fromkeys("abcd", "accept"))
    (series["a"][0].parent / "notes.txt").write_text("no slice")
    rewrite(series["b"][3], pixels=ball_frames(9)[3])
    late.rename(series["c"][-1])
    shutil.rmtree(series["d"][0].parent)
    assert outcomes(cli, out) == {"a": "accepted", "b": "pending", "c": "pending", "d": "accepted"}


def test_changed_boxes_make_only_their_own_case_pending(cli, tmp_path):
    model, *options = medsam(tmp_path)
    for number in range(3):
        save(tmp_path / "scans" / f"scan{number}.nii.gz", smooth_noise((12, 12, 8), number))
    cli("run", model, tmp_path / "scans", "-o", out := tmp_path / "out", "--samples", 2, *options)
    decide(cli, out, dict.fromkeys(table(out), "accept"))
    (tmp_path / "boxes.csv").write_text("case,slice,x0,y0,x1,y1\nscan0,4,2,2,10,10\nscan1,5,2,2,10,10")
    assert outcomes(cli, out) == {"scan0": "accepted", "scan1": "pending", "scan2": "accepted"}
    assert (
        record(out, "scan1")["prompts_sha256"] and "boxes have changed" in released(tmp_path / "final")["scan1"]["note"]
    )
