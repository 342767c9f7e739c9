"""No result is deleted unasked, and no passing trouble is recorded as lasting."""

import os
import shutil
import signal
from pathlib import Path

import torch

from monai_unc.apps.batch.run import run_batch
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.ledger import Owner
from tests.cohorts import RECIPE, write_cohort
from tests.models.hosts import host
from tests.processes import exit_code
from tests.support import save, smooth_noise, table


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def test_resuming_keeps_the_result_of_a_scan_that_was_replaced(run, scans, out):
    run()
    for number, seed in enumerate((7, 8), 1):
        before = files_of(out / "b")
        save(scans / "b.nii.gz", smooth_noise((12, 10, 8), seed))
        kept = out / "set_aside" / str(number) / "b"
        assert f"b: The earlier result no longer stands, and is kept in {kept}." in run("--resume")
        assert files_of(kept) == before != files_of(out / "b")
    assert list(table(out)) == ["a", "b", "c"]


def test_resuming_keeps_a_result_whose_record_is_damaged_and_whose_scan_is_gone(run, scans, out):
    run()
    (scans / "b.nii.gz").unlink()
    (out / "b" / "b.json").write_text("{")
    before = files_of(out / "b")
    run("--resume")
    assert files_of(out / "set_aside" / "1" / "b") == before


def test_an_evaluation_stands_until_one_of_its_masks_is_replaced(cli, cohort, tmp_path, few_resamples):
    out = tmp_path / "out"
    resume = ["run", cohort / "model", write_cohort(tmp_path, range(3)), "-o", out, *RECIPE, "--resume"]
    cli(*resume)
    cli("evaluate", out, "--labels", tmp_path / "labels")
    evaluation, rows = (out / "evaluation.json").read_bytes(), table(out)
    cli(*resume)
    assert table(out) == rows
    write_cohort(tmp_path, [3])
    (out / "case000" / "case000.npz").unlink()
    cli(*resume)
    assert (out / "evaluation.json").read_bytes() == evaluation
    assert [row["true_dice"] for row in table(out).values()] == [*(row["true_dice"] for row in rows.values()), ""]

    shutil.copy(cohort / "images" / "case009.nii.gz", tmp_path / "images" / "case001.nii.gz")
    assert "The evaluation covered this case" in cli(*resume)
    assert "true_dice" not in table(out)["case001"]
    assert (out / "set_aside" / "1" / "evaluation.json").read_bytes() == evaluation


def run_until_signalled(model, number, settings):
    torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: os.kill(os.getpid(), number))
    run_batch(model, **settings)


def test_a_case_that_a_scheduler_ended_twice_is_run_again(cli, tmp_path, scans):
    model, out = str(host(tmp_path / "host")), tmp_path / "out"
    settings = {"scans": scans, "output": out, "samples": 2, "sites": "conv", "resume": True}
    for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGUSR2):
        assert exit_code(run_until_signalled, model, number, settings) == 128 + number
    assert "died" not in cli("run", model, scans, "-o", out, "--resume")
    assert [row["status"] for row in table(out).values()] == ["ok"] * 3
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_every_file_is_on_record_at_the_moment_that_it_appears(run, out, monkeypatch):
    """So a kill can leave no file of ours that a later run would take for the user's."""
    replace, owners = Path.replace, {}

    def watched(self, target):
        placed = replace(self, target)
        if not target.name.startswith("."):
            owners.setdefault(target.name, set()).add(RunFolder(out).owner(target))
        return placed

    monkeypatch.setattr(Path, "replace", watched)
    run()
    assert {"run.json", "a.json", "a_seg.nii.gz", "scores.csv"} <= owners.keys()
    assert all(found == {Owner.US} for found in owners.values())
