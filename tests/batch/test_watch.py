"""``run --watch``, as scans arrive whole, in halves and broken."""

import json
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from monai_unc import load
from monai_unc.apps.batch.watch import Inbox, Watch
from tests.cohorts import RECIPE, write_cohort
from tests.dicom_series import ball_frames, write_series
from tests.review.readers import decide, outcomes, repack
from tests.support import record, table, volume


def eventually(condition):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        with suppress(OSError, KeyError):
            if condition():
                return
        time.sleep(0.02)
    pytest.fail("it did not happen in time")


def statuses(out):
    return {name: row["status"] for name, row in table(out).items()}


@contextmanager
def watching(cohort, root, settle=0.3, series=(), kind=Watch, samples=2, **flags):
    (root / "in").mkdir(exist_ok=True)
    model = load(cohort / "model", samples=samples, tta="none")
    inbox = Inbox(root / "in", root / "out", series, settle)
    watch = kind(model, inbox, root / "out", resume="overwrite" not in flags, **flags)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(watch.run)
        try:
            yield root / "in", root / "out"
        finally:
            watch.stop.set()
            running.result()


def test_files_are_taken_as_they_come_and_a_bad_one_stops_nothing(cli, cohort, tmp_path):
    whole = (write_cohort(tmp_path, [1, 2]) / "case001.nii.gz").read_bytes()
    with watching(cohort, tmp_path) as (inbox, out):
        (inbox / "a.nii.gz").write_bytes(whole[:5000])
        (inbox / "notes.txt").write_text("hello")
        eventually(lambda: statuses(out) == {"a": "failed"})
        (inbox / "a.nii.gz").write_bytes(whole)
        eventually(lambda: statuses(out) == {"a": "ok"})
        first = record(out, "a")
        (inbox / "a.nii.gz").unlink()
        (inbox / "more").mkdir()
        shutil.copy(tmp_path / "images" / "case002.nii.gz", inbox / "more" / "a.nii.gz")
        eventually(lambda: list(statuses(out).values()) == ["ok", "ok"])
        eventually(lambda: (out / "report.html").read_text().count("<tr data-index") == 2)
    assert record(out, "a") == first
    assert [each["source"][-9:] for each in json.loads((out / "run.json").read_text())["left_out"]] == ["notes.txt"]
    assert "The report is in" in cli("report", out)


def test_a_rejected_mask_is_not_released_under_the_name_of_its_repacked_scan(cli, cohort, tmp_path):
    write_cohort(tmp_path, [1])
    with watching(cohort, tmp_path) as (inbox, out):
        scan = shutil.copy(tmp_path / "images" / "case001.nii.gz", inbox / "a.nii.gz")
        eventually(lambda: statuses(out) == {"a": "ok"})
        decide(cli, out, {"a": "reject"})
        repack(scan)
        eventually(lambda: list(statuses(out).values()) == ["ok", "ok"])
    assert list(outcomes(cli, out, "--include-unchecked").values()) == ["rejected", "rejected"]


def test_half_a_series_yields_no_result_that_stays_and_clearing_it_away_loses_none(cohort, tmp_path, capsys):
    paths = write_series(tmp_path / "pacs")
    with watching(cohort, tmp_path, export="dicom") as (inbox, out):
        for path in paths[:7]:
            shutil.copy(path, inbox)
        eventually(lambda: len(table(out)) == 1)
        (name,) = table(out)
        for path in paths[7:]:
            shutil.copy(path, inbox)
        eventually(
            lambda: volume(out, name, "seg").shape == (20, 18, 12) and (out / name / "dicom/summary.dcm").exists()
        )
        whole = record(out, name)
        assert "has been withdrawn" in capsys.readouterr().err
        assert "delete them from the PACS" in whole["reasons"][-1]
        assert (out / "set_aside" / "1" / name / "dicom" / "seg.dcm").is_file()
        for path in paths[:5]:
            (inbox / path.name).unlink()
        write_series(inbox, ball_frames(2), key="next patient")
        eventually(lambda: len(table(out)) == 2)
    with watching(cohort, tmp_path) as (inbox, out):
        write_series(inbox, ball_frames(3), key="after a restart")
        eventually(lambda: len(table(out)) == 3)
    assert (record(out, name), len(list(out.glob("*/dicom/seg.dcm")))) == (whole, 3)


def test_each_scan_that_arrives_under_the_same_name_keeps_its_result(cli, cohort, tmp_path):
    scans = sorted(write_cohort(tmp_path, range(3)).iterdir())
    records = {}
    for arrivals in (scans[:2], scans[2:]):  # the same command is started again
        with watching(cohort, tmp_path, settle=0.1, overwrite=True) as (inbox, out):
            for scan in arrivals:
                shutil.copy(scan, inbox / "scan.nii.gz")
                eventually(lambda: list(statuses(out).values()) == ["ok"] * (len(records) + 1))
                (new,) = table(out).keys() - records.keys()
                records[new] = record(out, new)
    assert "[1/" not in cli("run", cohort / "model", inbox, "-o", out, "--resume")
    assert {name: record(out, name) for name in table(out)} == records
    assert len({each["input_sha256"] for each in records.values()}) == 3

    with watching(cohort, tmp_path, settle=0.1, overwrite=True, samples=3):
        eventually(lambda: record(out, "scan")["samples"] == 3)
    assert {name: record(out / "set_aside" / "1", name) for name in records} == records


def test_decisions_are_kept_while_the_watcher_runs_a_case(cli, cohort, tmp_path):
    first, second = sorted(write_cohort(tmp_path, range(2)).iterdir())
    (tmp_path / "decisions.csv").write_text("case,decision\ncase000,reject\n")

    class WithAReader(Watch):
        def sample_done(self, done, total):
            if done == 1 and (tmp_path / "in" / second.name).exists():
                cli("report", tmp_path / "out", "--decisions", tmp_path / "decisions.csv")

    with watching(cohort, tmp_path, settle=0.1) as (inbox, out):
        shutil.copy(first, inbox)
        eventually(lambda: len(table(out)) == 1)
    shutil.copy(second, inbox)
    with watching(cohort, tmp_path, settle=0, kind=WithAReader):
        eventually(lambda: len(table(out)) == 2)
    assert [(row["status"], row["decision"]) for row in table(out).values()] == [("ok", "reject"), ("ok", "")]


def test_a_series_is_left_alone_while_it_grows_and_a_study_until_it_has_the_series(cohort, tmp_path):
    paths = write_series(tmp_path / "pacs", ball_frames()[3:9], study="s", SeriesDescription="t2")
    with watching(cohort, tmp_path, settle=1.5, series=["t2"]) as (inbox, out):
        write_series(inbox, study="s", SeriesDescription="t1")
        for path in paths:
            time.sleep(0.3)
            assert not list(out.glob("*/*"))
            shutil.copy(path, inbox)
        eventually(lambda: list(statuses(out).values()) == ["ok"])
    assert volume(out, *table(out), "seg").shape == (20, 18, 6)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_stops_cleanly_on_a_signal_and_resumes(cli, cohort, tmp_path, number):
    scans, out = write_cohort(tmp_path, range(4)), tmp_path / "out"

    def stop():
        try:
            eventually(lambda: list(out.glob("*/case00?.json")))
        finally:
            os.kill(os.getpid(), number)

    threading.Thread(target=stop).start()
    printed = cli("run", cohort / "model", scans, "-o", out, *RECIPE, "--watch", "--settle", 0)
    done = statuses(out)
    assert ("Watching" in printed, set(done.values()), (out / "report.html").is_file()) == (True, {"ok"}, True)
    again = cli("run", cohort / "model", scans, "-o", out, "--resume")
    assert (again.count("FIU-OD"), "died" in again, len(table(out))) == (4 - len(done), False, 4)
