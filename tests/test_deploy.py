"""The example application under the real SDK. ``make test-deploy`` installs that for this test alone."""

import importlib.util
import os
import shutil
import subprocess
import sys

import pydicom
import pytest

from tests.dicom_series import write_series
from tests.support import ROOT, record, volume


def test_the_example_goes_from_a_series_to_a_seg_and_a_flag(cli, cohort, tmp_path):
    if importlib.util.find_spec("monai.deploy") is None and not os.environ.get("NEEDS_DEPLOY"):
        pytest.skip("needs the deploy extra; run `make test-deploy`")
    model, out = shutil.copytree(cohort / "model", tmp_path / "model"), tmp_path / "out"
    cli("calibrate", cohort / "out", "--minutes", 0, "-o", model)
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
