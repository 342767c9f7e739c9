"""A batch always gets to its end."""

import json
import shutil

import pytest

from monai_unc.review.page import pictures
from monai_unc.runs import folder as run_folder
from tests.scans.forms import cut, damaged
from tests.support import as_written_by_0_2_0, record, save, smooth_noise, table

pytestmark = pytest.mark.pictures


def results(out):
    return {path.name: path.read_bytes() for path in out.glob("?/?*") if path.suffix in (".gz", ".npz", ".png")}


@pytest.mark.parametrize("old", [False, True], ids=["now", "0.2.0"])
@pytest.mark.parametrize("damage", [cut, lambda _: b""], ids=["cut", "empty"])
def test_a_damaged_result_is_redone(run, cli, out, damage, old):
    run()
    expected = results(out), table(out)
    for names in (
        ["a/a_seg.nii.gz", "b/b.npz", "c/c_uncertainty.nii.gz"],
        ["a/a.json", "b/b_views.json"],
        ["run.json"],
    ):
        if old:
            as_written_by_0_2_0(out)
        for name in names:
            damaged(out / name, damage)
        if names[0].endswith(".json"):
            assert "again with --resume" in cli("report", out, code=2)
            assert "rate was 0.08" in run("--resume", "--rate", 0.2, code=2)
        run("--resume")
        assert (results(out), table(out)) == expected
        cli("report", out)


def test_an_error_in_one_cases_pictures_costs_only_those(run, out, monkeypatch):
    draw = pictures.draw_preview
    monkeypatch.setattr(
        pictures, "draw_preview", lambda record, views: 1 / (record.case != "b") and draw(record, views)
    )
    run()
    assert [row["status"] for row in table(out).values()] == ["ok"] * 3
    assert sorted(path.name for path in out.glob("*/*.png")) == ["a_preview.png", "c_preview.png"]
    assert "The pictures cannot be shown: division by zero." in (out / "report.html").read_text()


def test_a_report_that_was_stopped_at_any_file_is_finished_by_the_next(run, cli, out, tmp_path, monkeypatch):
    run()
    cli("calibrate", out, "--false-alarm", 0.5, "-o", tmp_path)
    writing = run_folder.RunFolder.writing
    for stop in ("applied_policy.json", "run.json", "b.json", "scores.csv", "report.html"):
        copy = shutil.copytree(out, tmp_path / stop / "out")
        with monkeypatch.context() as patch:
            patch.setattr(
                run_folder.RunFolder,
                "writing",
                lambda self, path, stop=stop: 1 / (path.name != stop) and writing(self, path),
            )
            with pytest.raises(ZeroDivisionError):
                cli("report", copy, "--policy", tmp_path / "policy.json")
        cli("report", copy)
        flags = {case: {None: "", True: "true", False: "false"}[record(copy, case)["review"]] for case in "abc"}
        assert {case: row["review"] for case, row in table(copy).items()} == flags
        assert len({record(copy, case)["policy_sha256"] for case in "abc"}) == 1


def test_a_scan_keeps_its_name_when_namesakes_come_and_go(run, tmp_path):
    root, out = tmp_path / "patients", tmp_path / "results"

    def sources():
        return {case: record(out, case)["source"].removeprefix(f"{root}/") for case in table(out)}

    save(root / "pat1" / "t1.nii.gz", smooth_noise((8, 8, 8), 1))
    run(source=root, out=out)
    save(root / "pat2" / "t1.nii.gz", smooth_noise((8, 8, 8), 2))
    run("--resume", source=root, out=out)
    assert sources() == {"t1": "pat1/t1.nii.gz", "pat2_t1": "pat2/t1.nii.gz"}
    save(root / "t1.nii.gz", smooth_noise((8, 8, 8), 3))
    run("--resume", source=root, out=out)
    three = sources()
    assert sorted(three.values()) == ["pat1/t1.nii.gz", "pat2/t1.nii.gz", "t1.nii.gz"]
    assert "[1/" not in run("--resume", source=root / "pat2", out=out)
    assert "[1/" not in run("--resume", source=root.rename(tmp_path / "moved"), out=out)
    assert sources() == three


def test_the_terminal_and_the_runs_record_account_for_everything(run, scans, out):
    save(scans / "a_seg.nii.gz", (smooth_noise((12, 10, 8)) > 0).astype("uint8"))
    (scans / "slice1.dcm").write_text("DICM")
    (scans / "d.nii.gz").write_text("no image")
    printed = run(code=1)
    stored = json.loads((out / "run.json").read_text())
    assert stored["cases"] == {"a": "ok", "b": "ok", "c": "ok", "d": "failed"}
    assert [each["source"] for each in stored["left_out"]] == [str(scans / "a_seg.nii.gz"), str(scans / "slice1.dcm")]
    for each in stored["left_out"]:
        assert f"Left out {each['reason']} (1): {each['source']}\n" in printed
    assert printed.count(record(out, "d")["reasons"][0]) == 1


@pytest.mark.parametrize(
    "options",
    [
        ["--dropout", "none", "--tta", "none"],
        ["--rate", 0, "--tta", "none"],
        ["--dropout", "none", "--tta", "full", "--views", 1],
    ],
)
def test_a_recipe_under_which_nothing_varies_is_refused(run, out, options):
    (line,) = run(*options, code=2).splitlines()
    assert "nothing varies" in line
    assert not out.exists()


def test_a_refusal_during_a_run_is_printed_once(run, caplog, capfd):
    run()
    printed = run(code=2) + caplog.text + "".join(capfd.readouterr())
    assert printed.count("already holds results") == 1


def test_a_run_of_0_2_0_resumes_without_its_own_record(run, out):
    run()
    as_written_by_0_2_0(out)
    (out / "run.json").unlink()
    assert "[1/" not in run("--resume")
    assert list(table(out)) == ["a", "b", "c"]
