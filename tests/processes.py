"""Processes of their own that have imported torch and MONAI already, which saves ten seconds each."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

forked = multiprocessing.get_context("forkserver")
forked.set_forkserver_preload(["monai.bundle", "monai_unc.batch.run"])


def options(settings):
    return [str(word) for name, value in settings.items() for word in (f"--{name}", value)]


def bundle_run(config, cwd=None, **settings):
    return python_m("monai.bundle", "run", *options({"config_file": config, **settings}), cwd=cwd)


def python_m(module, *words, cwd=None, env=None):
    """As ``subprocess.run`` would finish ``python -m module words``. ``env`` adds to the environment."""
    command = [module, *map(str, words)]
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("stdout", "stderr")]
        process = forked.Process(target=_as_main, args=(command, cwd or Path.cwd(), os.environ | (env or {}), streams))
        process.start()
        process.join()
        return subprocess.CompletedProcess(command, process.exitcode, *(each.read_text() for each in streams))


def _as_main(command, cwd, env, streams):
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
