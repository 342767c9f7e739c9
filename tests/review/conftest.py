import shutil

import pytest

from tests.cohorts import RECIPE, write_cohort


@pytest.fixture(scope="session")
def judged(cli, cohort, unlabelled_policy, tmp_path_factory):
    """The cohort's run under a policy, with its files for Slicer."""
    out = shutil.copytree(cohort / "out", tmp_path_factory.mktemp("review") / "out")
    cli("report", out, "--policy", unlabelled_policy, "--export", "slicer")
    return out


@pytest.fixture
def out(judged, tmp_path):
    return shutil.copytree(judged, tmp_path / "out")


@pytest.fixture
def small(cli, cohort, tmp_path):
    """A new run ``out`` on three scans of its own, in ``images``. Call it with options to run it again."""

    def run(*options, code=0):
        return cli("run", cohort / "model", run.scans, "-o", run.out, *RECIPE, *options, code=code)

    run.scans, run.out, run.final = write_cohort(tmp_path, range(3)), tmp_path / "out", tmp_path / "final"
    run()
    return run
