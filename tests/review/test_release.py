"""``monai-unc release``: which masks go out, and what releasing again may touch."""

import csv
import hashlib
import shutil
from pathlib import Path

import pytest

from tests.cohorts import RECIPE
from tests.review.readers import decide, flag_only, released
from tests.support import correct_mask

ANYWAY = "--include-unchecked"
LATER = "2099-01-01T10:00:00Z"


def masks(final):
    return {path.name.removesuffix(".nii.gz"): path.read_bytes() for path in final.glob("[!.]*.nii.gz")}


def test_every_case_is_accounted_for_and_only_usable_masks_go_out(cli, cohort, unlabelled_policy, out, tmp_path):
    (broken := tmp_path / "broken.nii.gz").write_text("no scan")
    cli("run", cohort / "model", broken, "-o", out, "--resume", "--policy", unlabelled_policy, *RECIPE, code=1)
    flag_only(out, {"broken", "case000", "case001", "case002"})
    first = {"case001": "accept", "case003": "reject", "case004": "edit", "case005": "edit", "case006": "accept"}
    decide(cli, out, first | {"case007": "reject", "case008": "edit"})
    decide(cli, out, {"case006": "reject"}, reader="=Ben")
    for case in ("case002", "case005", "case007", "case008"):
        correct_mask(out, case)
    decide(cli, out, {"case008": "reject"}, time=LATER)
    printed = cli("release", out, ANYWAY, "-o", final := tmp_path / "final")
    rows = released(final)
    expected = ["pending", "accepted", "corrected", "rejected", "pending", "corrected", "pending", "corrected"]
    assert [row["outcome"] for row in rows.values()] == ["failed", *expected, "rejected", *["unread"] * 11]
    usable = {case for case, row in rows.items() if row["outcome"] in ("accepted", "corrected", "unread")}
    assert set(masks(final)) == usable == {case for case, row in rows.items() if row["file"]}
    assert masks(final)["case001"] == (out / "case001" / "case001_seg.nii.gz").read_bytes()
    assert (rows["case001"]["reader"], rows["case001"]["time"]) == ("Ann", "2026-03-01T10:00:00Z")
    assert rows["case006"]["reader"].startswith("'=Ben") and all(row["time"] for row in rows.values())
    assert not any(cell for name, cell in rows["case003"].items() if name.startswith("volume"))
    assert "15 of 21 masks are released: 1 accepted, 3 corrected, 11 unread" in printed


def test_releasing_again_follows_the_review_and_keeps_what_is_the_users(cli, out, tmp_path):
    flag_only(out, set())
    cli("release", out, ANYWAY, "-o", final := tmp_path / "final")
    (final / "notes.txt").write_text("mine")
    (final / "case001.nii.gz").write_text("edited in the release")
    lines = (final / "released.csv").read_text().splitlines()
    (final / "released.csv").write_text(mine := "".join(f"{line},mine\n" for line in lines))
    untouched = (final / "case009.nii.gz").stat().st_mtime_ns
    cli("release", out, ANYWAY, "-o", final)
    assert (final / "released.csv").read_text() == mine
    decide(cli, out, {"case002": "reject"})
    assert "set_aside" in cli("release", out, ANYWAY, "-o", final)
    assert ("case002" in masks(final), released(final)["case002"]["outcome"]) == (False, "rejected")
    kept = {path.read_text() for path in final.glob("set_aside/*/*")}
    assert (kept, (final / "notes.txt").read_text()) == ({"edited in the release", mine}, "mine")
    assert (final / "case009.nii.gz").stat().st_mtime_ns == untouched


def test_a_release_goes_into_no_run_and_over_nobodys_files(cli, cohort, out, tmp_path):
    flag_only(out, set())
    assert "folder of its own" in cli("release", out, ANYWAY, "-o", out / "final", code=2)
    (final := tmp_path / "final").mkdir()
    (final / "case004.nii.gz").write_text("mine")
    assert "belongs to no run of ours" in cli("release", out, ANYWAY, "-o", final, code=2)
    assert [path.name for path in final.iterdir()] == ["case004.nii.gz"]
    (final / "case004.nii.gz").unlink()
    cli("release", shutil.move(out, tmp_path / "moved"), ANYWAY, "-o", final)
    cli("run", cohort / "model", cohort / "images" / "case004.nii.gz", "-o", tmp_path / "other", *RECIPE)
    before = masks(final)
    assert "release of another run" in cli("release", tmp_path / "other", "-o", final, code=2)
    assert masks(final) == before
    assert "is a release" in cli("calibrate", cohort / "out", "--labels", final, "-o", tmp_path, code=2)


def test_a_damaged_mask_is_held_back(cli, out, tmp_path):
    flag_only(out, set())
    (path := out / "case004" / "case004_seg.nii.gz").write_bytes(path.read_bytes()[:-20])
    assert "case004_seg.nii.gz is missing or damaged" in cli("release", out, ANYWAY, "-o", tmp_path / "final")
    assert released(tmp_path / "final")["case004"]["outcome"] == "pending" and len(masks(tmp_path / "final")) == 19


def test_at_no_moment_does_the_table_disagree_with_the_masks(cli, out, tmp_path):
    """A kill leaves the folder as it is between two changes, so every such state is looked at."""
    final, states = tmp_path / "final", []

    def state():
        if not (final / "released.csv").exists():
            return None
        with (final / "released.csv").open() as stream:
            listed = {row["case"]: row["outcome"] for row in csv.DictReader(stream) if row["file"]}
        return listed, {case: hashlib.sha256(content).hexdigest() for case, content in masks(final).items()}

    def watched(change):
        def changed(path, *arguments, **options):
            result = change(path, *arguments, **options)
            if path.parent == final:
                states.append(state())
            return result

        return changed

    flag_only(out, {"case000"})
    cli("release", out, ANYWAY, "-o", final)
    before = state()
    decide(cli, out, {"case000": "accept", "case001": "reject"})
    correct_mask(out, "case002")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(Path, name, watched(getattr(Path, name)))
        cli("release", out, ANYWAY, "-o", final)
    assert None in states and before != state() and set(state()[0]) == set(state()[1])
    assert all(found in (None, before, state()) for found in states)
