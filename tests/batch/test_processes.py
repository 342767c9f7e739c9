"""What only separate processes can show."""

import gzip
import json
import os
import random
import sys
import time
from importlib.util import find_spec

import pytest
import torch

from monai_unc.apps.batch.run import run_batch
from monai_unc.errors import CasesFailed
from tests.models.hosts import OVERLAY, QUICK, host
from tests.processes import exit_code, options, python_m, started
from tests.scans.forms import claiming
from tests.support import ROOT, record, save, smooth_noise, table

pytestmark = pytest.mark.pictures


def contents(out):
    """Every file under a final name, less its time and duration and the folder's name in the report."""
    files = {}
    for path in out.rglob("[!.]*.*"):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if path.suffix == ".html":
            content = content.replace(f"<bdi>{out.name}<".encode(), b"").replace(f": {out.name}<".encode(), b"")
        files[path.relative_to(out)] = (
            json.loads(content) | {"seconds": 0, "time": 0, "cases": 0} if path.suffix == ".json" else content
        )
    return files


def write_scans(folder, count):
    for seed in range(count):
        save(folder / f"scan{seed}.nii.gz", smooth_noise((24, 20, 16), seed))
    return folder


def test_a_run_killed_at_random_moments_resumes_to_the_same_results(tmp_path):
    model, rng = str(host(tmp_path / "host")), random.Random(0)
    settings = {"scans": write_scans(tmp_path / "scans", 30), "samples": 2, "sites": "conv", "resume": True}
    run_batch(model, output=tmp_path / "unbroken", **settings)
    expected, out, kills = contents(tmp_path / "unbroken"), tmp_path / "out", 0
    while kills < 8:
        done = len(list(out.glob("*/scan*_seg.nii.gz")))
        process = started(run_batch, model, output=out, **settings)
        while process.is_alive() and len(list(out.glob("*/scan*_seg.nii.gz"))) <= done:
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.08))
        process.kill()
        process.join()
        if process.exitcode >= 0 or done >= 30 - 2 * kills:  # the last cases to run are those that died, as failed
            break
        kills += 1
        assert all(content == expected[name] for name, content in contents(out).items())
    assert kills >= 3
    run_batch(model, output=out, **settings)
    assert contents(out) == expected
    assert not list(out.rglob("*.partial"))


def run_where_one_scan_kills(model, settings):
    def kill(_module, inputs):
        if inputs[0].shape[-1] == 5:
            os.kill(os.getpid(), 9)

    torch.nn.modules.module.register_module_forward_pre_hook(kill)
    try:
        run_batch(model, **settings)
    except CasesFailed:
        sys.exit(1)


def test_a_scan_that_kills_the_process_fails_by_name_and_the_rest_finish(tmp_path):
    scans, out = write_scans(tmp_path / "scans", 3), tmp_path / "out"
    save(scans / "scan1.nii.gz", smooth_noise((5, 5, 5)))
    model = str(host(tmp_path / "host"))
    settings = {"scans": scans, "output": out, "samples": 2, "sites": "conv", "resume": True}
    assert exit_code(run_where_one_scan_kills, model, settings) == -9
    for expected in (-9, 1, 1):  # the first death could have been a power cut, so the scan gets one more try, last
        assert exit_code(run_where_one_scan_kills, model, settings) == expected
        assert [row["status"] for row in table(out).values()] == ["ok", "failed", "ok"]
        assert "scan1.nii.gz: the process was killed" in (out / "report.html").read_text()
    run_batch(model, retry=True, **settings)
    assert record(out, "scan1")["status"] == "ok"


@pytest.mark.parametrize("cases", [3, 1])
def test_two_torchrun_ranks_give_the_files_of_one_process(cli, tmp_path, cases):
    bundle, scans = host(tmp_path / "host"), write_scans(tmp_path / "scans", cases)
    cli("run", bundle, scans, "-o", tmp_path / "one", *QUICK)
    configs = str([str(bundle / "configs" / "inference.json"), str(OVERLAY)])
    settings = {"config_file": configs, "dataset_dir": scans, "output_dir": tmp_path / "two"}
    settings |= {"uncertainty#samples": 2, "uncertainty#sites": "conv"}
    words = ["--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    words += ["--start-method=fork", "--run-path", find_spec("monai.bundle.__main__").origin, "run", *options(settings)]
    # The number of threads changes how sums are rounded, and torchrun would set it to 1.
    same = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "GLOO_SOCKET_IFNAME": "lo"}
    result = python_m("torch.distributed.run", *words, cwd=ROOT, env=same)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("] scan") == cases
    assert "[1/1] scan" in result.stderr
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


def test_a_header_that_claims_30000_cubed_is_refused_under_a_memory_cap(tmp_path):
    scan = claiming(tmp_path / "huge.nii.gz", 30000)
    result = python_m(
        "monai_unc", "run", "hippocampus", scan, "-o", tmp_path / "out", "--device", "cpu", most_bytes=2**32
    )
    assert result.returncode == 1, result.stderr
    assert "claims 30000 x 30000 x 30000 voxels" in record(tmp_path / "out", "huge")["reasons"][0]
