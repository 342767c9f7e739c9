"""Opening and calling bundles leaves the process as it was, and other threads undisturbed."""

import logging
import os
import random
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import ITKReader

from monai_unc import load
from monai_unc.models.weights import load_checkpoint
from tests.models.hosts import host, step
from tests.support import smooth_noise

NOISY = """
import logging, os, sys, warnings
logging.basicConfig(level=logging.DEBUG, force=True)
warnings.simplefilter("error")
sys.path.append(os.path.dirname(__file__))
os.chdir(os.path.dirname(__file__))
print("the bundle prints")
logging.getLogger("bundle").error("the bundle logs")
warnings.warn("the bundle warns")

def scale(x):
    return x * {}
"""


def noisy_bundle(root, factor=1, **ids):
    host(root, [step("Lambdad", func="$scale")], imports=["$from scripts.noisy import scale"], **ids)
    (root / "scripts").mkdir()
    (root / "scripts" / "noisy.py").write_text(NOISY.format(factor))
    return root


def process_state():
    return {
        "streams": (sys.stdout, sys.stderr),
        "logging": (logging.root.manager.disable, logging.root.level, list(logging.root.handlers)),
        "functions": (torch.load, torch.jit.load, torch.nn.Module._load_from_state_dict, ITKReader.__init__),
        "more functions": (os.chdir, logging.Logger.handle, logging.basicConfig, warnings.simplefilter),
        "imports": (list(sys.path), sys.dont_write_bytecode, "scripts" in sys.modules),
        "filters": list(warnings.filters),
        "folder": Path.cwd(),
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "allowed classes": set(torch.serialization.get_safe_globals()),
    }


def test_threads_that_load_and_call_bundles_leave_the_process_as_it_was(tmp_path):
    voxels, factors = smooth_noise((8, 8, 8)), (1, 2, 4, -1)
    for factor in factors:
        noisy_bundle(tmp_path / str(factor), factor, initialize=["$monai.utils.set_determinism(seed=1)"])

    def mask(factor):
        model = load(tmp_path / str(factor), sites="conv", samples=2, device="cpu")
        return model(nib.Nifti1Image(voxels, np.eye(4))).volumes["seg"]

    mask(1)  # packages add warnings filters as they are first imported
    before = process_state()
    with ThreadPoolExecutor(4) as threads:
        masks = list(threads.map(mask, factors))
    assert process_state() == before
    assert np.array_equal(masks, [voxels * factor > 0.5 for factor in factors])


def test_other_threads_are_heard_while_a_bundle_loads(tmp_path, capsys, caplog, monkeypatch):
    meeting = threading.Barrier(2, timeout=60)
    monkeypatch.setitem(sys.modules, "pause", SimpleNamespace(wait=meeting.wait))
    monkeypatch.setattr(sys, "path", list(sys.path))
    bundle = noisy_bundle(tmp_path / "bundle", initialize=["$[__import__('pause').wait() for _ in range(2)]"])
    torch.save(SimpleNamespace(epoch=3), tmp_path / "users.pt")
    with pytest.warns(UserWarning) as warned, ThreadPoolExecutor(1) as thread:
        loading = thread.submit(load, bundle, sites="conv", device="cpu")
        meeting.wait()
        print("the user prints")
        logging.getLogger("user").error("the user logs")
        warnings.warn("the user warns", stacklevel=1)
        sys.path.append("/the/users/code")
        checkpoint = torch.load(tmp_path / "users.pt", weights_only=False)
        meeting.wait()
        loading.result()
    assert capsys.readouterr().out == "the user prints\n"
    assert caplog.messages == ["the user logs"]
    assert [str(warning.message) for warning in warned] == ["the user warns"]
    assert (sys.path[-1], checkpoint.epoch) == ("/the/users/code", 3)


def test_threads_read_checkpoints_at_once_and_the_users_allowed_classes_stay(tmp_path):
    torch.save([np.arange(3.0) + number for number in range(300)], tmp_path / "arrays.pt")
    with torch.serialization.safe_globals([np.dtypes.Float64DType]), ThreadPoolExecutor(4) as threads:
        before = process_state()
        loaded = list(threads.map(load_checkpoint, [tmp_path / "arrays.pt"] * 12))
        assert process_state() == before
    assert [arrays[-1][0] for arrays in loaded] == [299] * 12
