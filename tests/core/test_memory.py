"""Limits on memory, as containers and schedulers lay them out."""

import psutil
import pytest

from monai_unc import machine

JOB = "system.slice/slurmstepd.scope/job_7"


@pytest.mark.parametrize(
    ("groups", "limited", "unlimited"),
    [
        (f"0::/{JOB}/step_0/user/task_0", f"{JOB}/memory.max", f"{JOB}/step_0/user/task_0/memory.max"),
        ("5:cpuset:/\n4:memory:/slurm/job_7/step_0", "memory/slurm/job_7/memory.limit_in_bytes", "other/memory.max"),
        ("0::/", "memory.max", "other/memory.max"),
        ("4:memory:/docker/unseen", "memory/memory.limit_in_bytes", "other/memory.max"),
    ],
    ids=["slurm v2", "slurm v1", "container v2", "container v1"],
)
def test_the_limit_of_any_group_above_the_process_counts(tmp_path, monkeypatch, groups, limited, unlimited):
    limit = psutil.Process().memory_info().rss + 10**8
    for name, text in {"own": groups, limited: limit, unlimited: "max"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "GROUPS", tmp_path)
    assert machine.available_bytes() == pytest.approx(10**8, rel=0.1)
