"""``monai-unc download`` against a local server that answers as Zenodo does, and drops connections."""

import hashlib
import io
import json
import random
import time
import zipfile
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from typer.testing import CliRunner

from monai_unc.cli import app
from monai_unc.io import downloads


def zipped(content):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("weights", content)
    return stream.getvalue()


WEIGHTS = random.Random(0).randbytes(300_000)


class Publisher(BaseHTTPRequestHandler):
    """Each request for the file takes the next of ``server.faults``: a status, or the bytes sent before a drop."""

    def do_GET(self):
        server = self.server
        if not self.headers["User-Agent"].startswith("monai-unc/"):
            return self.send_error(403)
        if self.path == "/api/records/7":
            return self.answer(200, json.dumps({"files": server.listing}).encode())
        fault = server.faults.pop(0) if server.faults else {}
        if "status" in fault:
            return self.answer(fault["status"], b"", fault.get("headers", ()))
        body, tag = server.body, f'"{hashlib.sha1(server.body).hexdigest()}"'
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        start *= server.ranges and self.headers.get("If-Range", tag) == tag
        server.starts.append(start)
        if start >= len(body):
            return self.answer(416, b"", {"Content-Range": f"bytes */{len(body)}"})
        part = {"Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"} if start else {}
        self.answer(206 if start else 200, body[start:], part | {"ETag": tag}, fault.get("after"))

    def answer(self, status, body, headers=(), cut=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:cut])

    def log_message(self, *_):
        pass


def publish(server, content):
    server.body = zipped(content)
    server.listing = [{"key": "Task.zip", "checksum": f"md5:{hashlib.md5(server.body).hexdigest()}"}]


@pytest.fixture
def server(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.faults, server.starts, server.ranges = [], [], True
        publish(server, WEIGHTS)
        site = f"http://127.0.0.1:{server.server_port}"
        source = {"url": f"{site}/record/7/files/Task.zip?download=1", "name": "Task.zip", "checksum": None}
        entry = json.loads((downloads.MANIFESTS / "msd_liver_weights.json").read_text()) | {"files": [source]}
        (tmp_path / "task.json").write_text(json.dumps(entry))
        monkeypatch.setattr(downloads, "MANIFESTS", tmp_path)
        monkeypatch.setattr(downloads, "SITE", site)
        monkeypatch.delenv("MONAI_UNC_MIRROR")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_the_official_weights_lie_on_the_site_that_is_asked_for_their_checksums():
    for name in ("medsam_weights", "msd_liver_weights", "msd_prostate_weights"):
        assert downloads.manifest(name).files[0].url.startswith(f"{downloads.SITE}/record")


def fetched():
    return (downloads.cache_folder() / "task" / "weights").read_bytes()


def test_size_and_progress_are_shown_and_dropped_connections_resume(cli, server):
    server.faults = [{"status": 503}, *[{"after": 50_000}] * 4]
    printed = cli("download", "task")
    assert printed.index("Downloading Task.zip: 300.1 kB.") < printed.index("%)") < printed.index("(100%)")
    assert "has the published md5" in printed
    assert server.starts == [0, 50_000, 100_000, 150_000, 200_000]
    assert fetched() == WEIGHTS
    assert not list(downloads.cache_folder().rglob("Task.zip*"))


@pytest.mark.parametrize(("meanwhile", "start"), [("nothing", 70_000), ("new file", 0), ("no ranges", 0)])
def test_the_next_command_resumes_where_it_can(cli, server, meanwhile, start):
    server.faults = [{"after": 70_000}, *[{"status": 502}] * 2]
    assert "run the command again to resume" in cli("download", "task", code=2)
    assert not (downloads.cache_folder() / "task").exists()
    content = WEIGHTS[::-1] if meanwhile == "new file" else WEIGHTS
    publish(server, content)
    server.ranges = meanwhile != "no ranges"
    cli("download", "task")
    assert (server.starts, fetched()) == ([0, start], content)


def test_a_busy_server_gets_the_pause_that_it_asks_for(cli, server, monkeypatch):
    pauses = []
    monkeypatch.setattr(downloads.time, "sleep", pauses.append)
    server.faults = [{"status": 429, "headers": {"Retry-After": "7200"}}]
    assert "asks to wait for 120 minutes" in cli("download", "task", code=2)
    server.faults = [
        {"status": 429, "headers": {"Retry-After": "45"}},
        {"status": 503, "headers": {"Retry-After": formatdate(time.time() + 300, usegmt=True)}},
    ]
    cli("download", "task")
    assert (pauses, fetched()) == ([45, pytest.approx(300, abs=30)], WEIGHTS)


def test_a_server_that_never_gets_further_is_given_up(cli, server):
    server.ranges, server.faults = False, [{"after": 1000}] * 50
    assert "the connection closed" in cli("download", "task", code=2)
    assert len(server.starts) == 3


@pytest.mark.parametrize("extra", [b"", b"more"])
def test_a_file_that_was_here_in_full_ends_the_same(cli, server, monkeypatch, extra):
    monkeypatch.setattr(downloads, "SITE", "elsewhere")  # so that no checksum shows it to be complete
    (downloads.cache_folder() / ".task.received").mkdir(parents=True)
    (downloads.cache_folder() / ".task.received" / "Task.zip").write_bytes(server.body + extra)
    assert "not verified" in cli("download", "task")
    assert (0 in server.starts, fetched()) == (bool(extra), WEIGHTS)


def test_zenodos_md5_is_demanded_in_either_form_of_its_api(cli, server):
    server.listing = []
    assert "lists no MD5" in cli("download", "task", code=2)
    server.listing = [{"filename": "Task.zip", "checksum": hashlib.md5(b"other").hexdigest()}]
    assert "does not have the published md5" in cli("download", "task", code=2)
    server.listing[0]["checksum"] = hashlib.md5(server.body).hexdigest()
    cli("download", "task")
    assert (server.starts, fetched()) == ([0, 0], WEIGHTS)


def test_only_the_folder_goes_to_standard_output(server, caplog):
    assert CliRunner().invoke(app, ["download", "task"]).stdout == f"{downloads.cache_folder() / 'task'}\n"
    assert not caplog.records  # MONAI's loggers write to the real standard output
