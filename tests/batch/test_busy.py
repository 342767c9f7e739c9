import ctypes
import os
import time

import pytest
import torch

from monai_unc import machine

pytestmark = pytest.mark.skipif(not hasattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel"), reason="needs GNU OpenMP")


def threads():
    return set(os.listdir("/proc/self/task"))  # noqa: PTH208


def soon(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)


def test_openmp_has_more_threads_than_cores_only_inside_the_block():
    before = threads()
    with machine.without_spinning():
        assert len(threads() - before) > len(os.sched_getaffinity(0))
    assert soon(lambda: not threads() - before)


@pytest.mark.parametrize("name", ["OMP_WAIT_POLICY", "GOMP_SPINCOUNT"])
def test_the_users_own_policy_is_left_alone(monkeypatch, name):
    monkeypatch.setenv(name, "ACTIVE")
    before = threads()
    with machine.without_spinning():
        assert not threads() - before
