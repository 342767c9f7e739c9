import shutil

import pytest


@pytest.fixture(scope="session")
def judged(cli, cohort, unlabelled_policy, tmp_path_factory):
    """The cohort's run under a policy, with its files for Slicer."""
    out = shutil.copytree(cohort / "out", tmp_path_factory.mktemp("review") / "out")
    cli("report", out, "--policy", unlabelled_policy, "--export", "slicer")
    return out


@pytest.fixture
def out(judged, tmp_path):
    return shutil.copytree(judged, tmp_path / "out")
