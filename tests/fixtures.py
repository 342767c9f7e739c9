"""Fixtures for every test."""

import gc
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from hypothesis import settings
from typer.testing import CliRunner

from monai_unc.cli import app
from monai_unc.io import downloads
from monai_unc.quality.evaluation import metrics
from tests.cohorts import RECIPE, write_cohort
from tests.models.hosts import host
from tests.shortcuts import drawing, nothing_done_twice

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def cli():
    """Runs ``monai-unc`` in this process, checks its exit code, and returns what it printed."""

    def invoke(*words, code=0):
        result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return invoke


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path):
    """No test reaches a publisher's server or the user's cache."""
    monkeypatch.setenv("MONAI_UNC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MONAI_UNC_MIRROR", (tmp_path / "nothing").as_uri())
    monkeypatch.setattr(downloads, "WAITS", (0, 0))


@pytest.fixture(autouse=True, scope="session")
def remembered_work():
    with nothing_done_twice():
        yield


@pytest.fixture(autouse=True, scope="module")
def pictures_where_marked(request):
    with drawing(real=request.node.get_closest_marker("pictures") is not None):
        yield


@pytest.fixture(autouse=True, scope="session")
def quick_garbage_collection():
    """Torch and MONAI have made a million objects by now, and searching them again and again is slow."""
    gc.freeze()


@pytest.fixture
def few_resamples(monkeypatch):
    """For a test that evaluates, but does not look at the intervals."""
    monkeypatch.setattr(metrics, "RESAMPLES", 20)


@pytest.fixture
def mirror(monkeypatch, tmp_path, no_downloads):
    """A folder that a local server offers as the mirror of every download."""
    folder = tmp_path / "mirror"
    folder.mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("MONAI_UNC_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


@pytest.fixture(scope="session")
def cohort(cli, tmp_path_factory):
    """A ``model``, 20 ordinary scans with their ``labels``, and the finished run ``out`` on them."""
    root = tmp_path_factory.mktemp("cohort")
    with drawing(real=True):  # whichever module asks first
        cli("run", host(root / "model"), write_cohort(root, range(20)), "-o", root / "out", *RECIPE)
    return root


@pytest.fixture(scope="session")
def labelled_policy(cli, cohort, tmp_path_factory):
    """The cohort's policy, with its labels."""
    folder = tmp_path_factory.mktemp("policy")
    cli("calibrate", cohort / "out", "--labels", cohort / "labels", "-o", folder)
    return folder / "policy.json"


@pytest.fixture(scope="session")
def unlabelled_policy(cli, cohort, tmp_path_factory):
    """The cohort's policy, without labels."""
    folder = tmp_path_factory.mktemp("policy")
    cli("calibrate", cohort / "out", "-o", folder)
    return folder / "policy.json"


@pytest.fixture
def no_collector():
    """Whatever is freed only by chance then stays."""
    gc.freeze()  # which also makes the collections that the code asks for quick
    gc.disable()
    yield
    gc.enable()
    gc.unfreeze()


@pytest.fixture
def single_windows(monkeypatch):
    """Send the tests' tiny windows one by one, as those of a real size are."""
    for device in ("CPU", "GPU"):
        monkeypatch.setattr(f"monai_unc.models.nnunet.windows._BATCH_ON_{device}", 1)
