"""Processes of their own that have imported torch and MONAI already, which saves ten seconds each."""

import multiprocessing
import os
import resource
import runpy
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path

import pytest

from tests.shortcuts import drawing, draws_pictures, nothing_done_twice
from tests.support import ROOT

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded"])


def started(function, *arguments, **settings):
    """A process that calls the function, and draws real pictures if this one does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)  # where the server finds the module to preload
        forkserver.ensure_running()
    process = _CONTEXT.Process(target=_call, args=(draws_pictures(), function, arguments, settings))
    process.start()
    return process


def exit_code(function, *arguments):
    process = started(function, *arguments)
    process.join()
    return process.exitcode


def _call(real_pictures, function, arguments, settings):
    with drawing(real=real_pictures), nothing_done_twice():
        function(*arguments, **settings)


def options(settings):
    return [str(word) for name, value in settings.items() for word in (f"--{name}", value)]


def bundle_run(config, cwd=None, **settings):
    return python_m("monai.bundle", "run", *options({"config_file": config, **settings}), cwd=cwd)


def python_m(module, *words, cwd=None, env=None, most_bytes=None):
    """As ``subprocess.run`` would finish ``python -m module words``. ``env`` adds to the environment."""
    command = [module, *map(str, words)]
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("stdout", "stderr")]
        code = exit_code(_as_main, command, cwd or Path.cwd(), os.environ | (env or {}), streams, most_bytes)
        return subprocess.CompletedProcess(command, code, *(each.read_text() for each in streams))


def _as_main(command, cwd, env, streams, most_bytes):
    if most_bytes:
        resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate(streams, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    sys.argv = command
    try:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
