"""Several cases at once: beside a GPU, and for a tiny network on a CPU."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from monai_unc import Model
from monai_unc.files import WriteError
from monai_unc.review.writer import RunWriter
from monai_unc.runs.concurrency import overlapped
from tests.batch.deadly import run_until
from tests.batch.test_processes import contents, write_scans
from tests.models.hosts import host
from tests.models.nnunet_folders import v2_folder
from tests.processes import exit_code
from tests.simulated_gpu import simulated_gpu
from tests.support import table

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


def test_the_files_are_those_of_one_case_after_another(run, scans, tmp_path):
    (scans / "bad.nii.gz").write_text("no image")
    threads = set(threading.enumerate())
    run(out=tmp_path / "on_cpu", code=1)
    with simulated_gpu():
        printed = run(out=tmp_path / "on_gpu", code=1)
    assert [line.split()[1] for line in printed.splitlines() if line.startswith("[")] == ["a:", "b:", "bad:", "c:"]
    assert set(threading.enumerate()) <= threads
    serial, overlapping = (contents(tmp_path / name) for name in ("on_cpu", "on_gpu"))
    assert serial.keys() == overlapping.keys()
    assert all(overlapping[name] == content for name, content in serial.items() if name.name.endswith("seg.nii.gz"))
    assert [row["status"] for row in table(tmp_path / "on_gpu").values()].count("ok") == 3


def test_a_tiny_nnunet_takes_two_cases_at_once_on_a_cpu_with_the_same_results(cli, tmp_path, monkeypatch):
    model, scans, before = v2_folder(tmp_path), write_scans(tmp_path / "scans", 4), torch.get_num_threads()
    meeting, predict = threading.Barrier(2, timeout=30), Model.predict
    try:
        torch.set_num_threads(1)
        cli("run", model, scans, "-o", tmp_path / "one", "--samples", 2)
        torch.set_num_threads(2)
        monkeypatch.setattr(Model, "predict", lambda *arguments: (meeting.wait(), predict(*arguments))[1])
        cli("run", model, scans, "-o", tmp_path / "two", "--samples", 2)
        with ThreadPoolExecutor() as pool:
            assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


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
