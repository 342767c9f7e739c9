"""The operator under a mock of the SDK, and the example under the real one, which ``make test-deploy`` installs."""

import importlib.util
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pydicom
import pytest

from monai_unc import load
from tests.dicom_series import ball_frames, write_series
from tests.support import ROOT, record, volume


@pytest.fixture
def operator_class(monkeypatch):
    """Our operator, over a stand-in for the SDK's base class."""
    core = Mock(Operator=type("Operator", (), {"__init__": lambda *_, **__: None}))
    monkeypatch.setitem(sys.modules, "monai.deploy.core", core)
    monkeypatch.setitem(sys.modules, "holoscan", Mock(__spec__=Mock()))
    spec = importlib.util.spec_from_file_location("mocked_operator", ROOT / "monai_unc" / "deploy.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.UncertaintyOperator


def selected(*series):
    """A study as the SDK's selector passes it on, from each series' files."""

    def instances(paths):
        return [Mock(**{"get_native_sop_instance.return_value": pydicom.dcmread(path)}) for path in paths]

    chosen = [SimpleNamespace(series=Mock(**{"get_sop_instances.return_value": instances(paths)})) for paths in series]
    return SimpleNamespace(selected_series=chosen)


def test_a_study_with_a_localiser_runs_and_a_series_in_distant_folders_is_whole(operator_class, cohort, tmp_path):
    scout = write_series(tmp_path / "in" / "scout", ball_frames()[:2], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    gap = write_series(tmp_path / "in" / "gap")
    gap.pop(4).unlink()
    spread = write_series(tmp_path / "in" / "spread" / "monday" / "1")
    (later := tmp_path / "in" / "spread" / "tuesday" / "1").mkdir(parents=True)
    spread[7:] = [path.rename(later / path.name) for path in spread[7:]]
    model, out, output = load(cohort / "model", samples=2), tmp_path / "out", Mock()
    received = Mock(**{"receive.return_value": [selected(scout, spread, gap)]})
    operator_class(None, model=model, output_folder=out).compute(received, output, None)
    cases, port = output.emit.call_args.args
    assert (port, {case["case"]: case["status"] for case in cases}) == ("cases", {"spread": "ok", "gap": "failed"})
    assert np.array_equal(volume(out, "spread", "seg"), model(write_series(tmp_path / "whole")).mask)
    assert sorted(record(out, "spread")["series_files"][0]) == sorted(map(str, spread))
    assert (out / "run.json").read_text().count("DICOM localisers") == 2


def test_the_example_goes_from_a_series_to_a_seg_and_a_flag(cli, cohort, tmp_path):
    if importlib.util.find_spec("monai.deploy") is None and not os.environ.get("NEEDS_DEPLOY"):
        pytest.skip("needs the deploy extra; run `make test-deploy`")
    model, out = shutil.copytree(cohort / "model", tmp_path / "model"), tmp_path / "out"
    cli("calibrate", cohort / "out", "-o", model)
    write_series(tmp_path / "in" / "whole")
    write_series(tmp_path / "in" / "gap")[4].unlink()
    app = [sys.executable, ROOT / "examples" / "deploy_app.py", "-i", tmp_path / "in", "-o", out, "-m", model]
    done = subprocess.run(
        ["bash", "-c", 'ulimit -s 32768; "$@"', "-", *app], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    assert f"whole: review {record(out, 'whole')['review']}." in done.stdout and record(out, "whole")["policy_sha256"]
    assert "gap: review True." in done.stdout and "a slice is missing" in done.stdout
    assert (
        pydicom.dcmread(out / "whole" / "dicom" / "seg.dcm").pixel_array.sum() == volume(out, "whole", "seg").sum() > 0
    )
