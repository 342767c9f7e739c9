"""A batch reads the next scan and stores the last result while the network runs."""

import signal
import threading

import pytest

from monai_unc import Model
from monai_unc.apps.batch import loop
from monai_unc.files import WriteError
from monai_unc.review.writer import RunWriter
from monai_unc.runs.concurrency import overlapped
from tests.batch.deadly import run_until
from tests.batch.test_processes import contents, write_scans
from tests.models.hosts import host
from tests.processes import exit_code
from tests.simulated_gpu import simulated_gpu
from tests.support import record, table

SETTINGS = {"samples": 2, "sites": "conv"}


def test_the_three_steps_run_at_once_and_hold_one_item_each():
    meeting, held, most = threading.Barrier(3, timeout=30), set(), []

    def step(meets_on, before=lambda item: None, after=lambda item: None):
        def run(item):
            before(item)
            most.append(len(held))
            if item == meets_on:
                meeting.wait()
            after(item)
            return item

        return run

    for item in overlapped(range(9), step(4, before=held.add), step(3), step(2, after=held.remove)):
        assert item not in held
    assert (max(most), held) == (3, set())


def test_nothing_is_read_before_an_item_that_goes_alone_is_stored():
    steps = []

    def step(name):
        return lambda item: (steps.append(f"{name}{item}"), item)[1]

    assert list(overlapped(range(5), step("r"), step("p"), step("s"), lambda item: item in (1, 2))) == [0, 1, 2, 3, 4]
    assert steps[steps.index("s1") :][:5] == ["s1", "r2", "p2", "s2", "r3"]


def test_the_files_are_those_of_one_case_after_another(run, scans, tmp_path, monkeypatch):
    (scans / "bad.nii.gz").write_text("no image")
    threads = set(threading.enumerate())
    monkeypatch.setattr(loop, "is_worth_threads", lambda shape: True)
    run(out=tmp_path / "on_cpu", code=1)
    with simulated_gpu():
        printed = run(out=tmp_path / "on_gpu", code=1)
    assert [line.split()[1] for line in printed.splitlines() if line.startswith("[")] == ["a:", "b:", "bad:", "c:"]
    assert set(threading.enumerate()) <= threads
    devices = [record(tmp_path / name, "a")["provenance"]["device"] for name in ("on_cpu", "on_gpu")]
    assert devices == ["cpu", "simulated"]
    serial, overlapping = (contents(tmp_path / name) for name in ("on_cpu", "on_gpu"))
    assert serial.keys() == overlapping.keys()
    assert all(overlapping[name] == content for name, content in serial.items() if name.name.endswith("seg.nii.gz"))
    assert [row["status"] for row in table(tmp_path / "on_gpu").values()].count("ok") == 3


@pytest.mark.parametrize("is_large", [False, True])
def test_on_a_cpu_only_small_scans_overlap(run, monkeypatch, is_large):
    threads, judge = [], Model.judge
    monkeypatch.setattr(loop, "is_worth_threads", lambda shape: is_large)
    monkeypatch.setattr(Model, "judge", lambda *given: (threads.append(threading.current_thread()), judge(*given))[1])
    run()
    assert [thread is threading.current_thread() for thread in threads] == [is_large, is_large, True]


def test_a_full_disk_ends_the_run_and_blames_no_case(run, out, monkeypatch):
    def full(*_):
        raise WriteError("Cannot write: no space left on device.")

    with simulated_gpu():
        with monkeypatch.context() as patch:
            patch.setattr(RunWriter, "add", full)
            assert "no space left" in run(code=2)
        assert "died" not in run("--resume")
    assert list(table(out)) == ["a", "b", "c"]


@pytest.mark.parametrize("step", ["read", "predict", "judge"])
def test_only_the_case_that_kills_the_process_fails(step, tmp_path):
    model, out = str(host(tmp_path / "host")), tmp_path / "out"
    settings = SETTINGS | {"scans": write_scans(tmp_path / "scans", 5), "output": out, "resume": True}
    for _ in range(3):
        exit_code(run_until, step, "scan2", signal.SIGKILL, model, settings)
    statuses = {name: row["status"] for name, row in table(out).items()}
    assert statuses == {f"scan{number}": "failed" if number == 2 else "ok" for number in range(5)}


def test_a_request_to_end_blames_no_case(cli, tmp_path):
    model, out = str(host(tmp_path / "host")), tmp_path / "out"
    settings = SETTINGS | {"scans": write_scans(tmp_path / "scans", 5), "output": out}
    assert exit_code(run_until, "predict", "scan2", signal.SIGTERM, model, settings) == 128 + signal.SIGTERM
    printed = cli("run", model, tmp_path / "scans", "-o", out, "--resume")
    assert "died" not in printed and "[3/3] scan4" in printed
