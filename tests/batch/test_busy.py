import itertools
import os
import time

import pytest
import torch

from monai_unc import machine

pytestmark = pytest.mark.skipif(not hasattr(machine._torch(), "GOMP_parallel"), reason="needs Linux and GNU OpenMP")


def threads():
    return set(os.listdir("/proc/self/task"))  # noqa: PTH208


def soon(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.fixture
def waits(monkeypatch):
    """Its one entry is the time that the threads wait between two looks."""
    step = [0.0]
    clock = itertools.accumulate(iter(lambda: step[0], None))
    monkeypatch.setattr(machine, "_seconds_waited", lambda: next(clock))
    monkeypatch.setattr(machine, "_LOOK_EVERY_SECONDS", 0.005)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    return step


def test_openmp_has_more_threads_than_cores_only_while_the_machine_is_busy(waits):
    before, cores = threads(), len(os.sched_getaffinity(0))
    with machine.sparing_a_busy_machine():
        waits[0] = 1.0
        assert soon(lambda: len(threads() - before) > cores + 1)
        waits[0] = 0.0
        assert soon(lambda: len(threads() - before) == 1)
        waits[0] = 1.0
        assert soon(lambda: len(threads() - before) > cores + 1)
    assert soon(lambda: not threads() - before)


@pytest.mark.parametrize("name", ["OMP_WAIT_POLICY", "GOMP_SPINCOUNT"])
def test_the_users_own_policy_is_left_alone(waits, monkeypatch, name):
    monkeypatch.setenv(name, "ACTIVE")
    before, waits[0] = threads(), 1.0
    with machine.sparing_a_busy_machine():
        assert not threads() - before
