"""Each page's shell commands, in order, in a folder where their placeholders are tiny models and scans."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from monai_unc.files import BUNDLES
from monai_unc.io.downloads import Checksum
from monai_unc.runs.folder import RunFolder
from tests.dicom_series import ball_frames, write_series
from tests.models.hosts import random_host
from tests.models.nnunet_folders import configuration, v1_folder, v1_plans, v1_stage, v2_folder
from tests.models.tiny_sam import in_hub_format, tiny_sam
from tests.processes import python_m
from tests.review.readers import released
from tests.support import ROOT, SHARED, needs_shared, save, smooth_noise, table

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
#: ``.ci/run`` runs the first, ``tests/benchmarks`` the second at toy size, and ``test_deploy.py`` the third.
ELSEWHERE = ("make ", "python -m benchmarks", "ulimit ")
TUTORIAL = ROOT / "docs" / "tutorial.md"
SHAPE = (8, 8, 8)
SETS = {"SCANS": 1, "TUNING_SCANS": 1, "CALIBRATION_SCANS": 19, "TEST_SCANS": 2, "ODD_SCANS": 2, "CT_SCANS": 1}
pytestmark = pytest.mark.usefixtures("few_resamples")


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    return [line for line in "".join(blocks).replace("\\\n", "").splitlines() if not line.startswith(ELSEWHERE)]


def in_the_shell(line):
    """The shell expands the words. Python's and torchrun's own process is forked, and torchrun starts new ones."""
    starts = {"python -m ": "", "torchrun ": "torch.distributed.run "}
    start = next(filter(line.startswith, starts), None)
    if start is None:
        return subprocess.run(line, shell=True, capture_output=True, text=True)
    words = subprocess.check_output(rf"printf '%s\0' {starts[start]}{line.removeprefix(start)}", shell=True, text=True)
    return python_m(*words.split("\0")[:-1])


def write_scans(root):
    seeds = iter(range(99))
    for folder, count in (SETS | {"PROSTATE_SCANS": 1}).items():
        for seed in [next(seeds) for _ in range(count)]:
            voxels = 100 + 30 * smooth_noise(SHAPE, seed)
            save(root / "LABELS" / f"scan{seed}.nii.gz", np.uint8(voxels > 100) + (voxels > 130))
            save(root / folder / f"scan{seed}.nii.gz", np.stack([voxels, voxels.T], -1) if "PROS" in folder else voxels)
    shutil.copy(root / "SCANS" / "scan0.nii.gz", root / "one_scan.nii.gz")
    for name in ("t2_tse", "ep2d_adc"):
        write_series(root / "PACS_EXPORT" / name, ball_frames(shape=(4, 8, 8)), study="one", SeriesDescription=name)
    (root / "decisions.csv").write_text("case,decision\nscan0,accept\n")
    (root / "boxes.csv").write_text("case,slice,x0,y0,x1,y1\nscan0,4,1,1,6,6\n")
    save(root / "ROUGH_MASKS" / "scan0.nii.gz", np.pad(np.ones((4, 4, 1), np.uint8), [(2, 2), (2, 2), (3, 4)]))


def write_models(root, cache):
    model = v2_folder(root, mirror=None, configurations={"3d_fullres": configuration(list(SHAPE), [1.0] * 3)})
    for name in ("MODEL", "MY_MODEL"):
        (root / name).symlink_to(model)
    for task, channels in (("prostate", ["nonCT"] * 2), ("liver", ["CT"])):
        folder = v1_folder(cache / f"msd_{task}_weights", v1_plans([v1_stage(SHAPE, [1.0] * 3)], channels))
        path = folder / "fold_0" / "model_final_checkpoint.model"
        state = torch.load(path, weights_only=False)
        state["state_dict"]["module.seg_outputs.1.weight"][0] = -1  # so that no mask is empty
        torch.save(state, path)
    network = {"_target_": "UNet", "spatial_dims": 3, "in_channels": 1, "out_channels": 2}
    random_host(root / "spleen", network | {"channels": [2, 4, 4], "strides": [2, 2]})
    (cache / "medsam_weights").mkdir()
    torch.save(tiny_sam().state_dict(), root / "my_medsam.pth")
    shutil.copy(root / "my_medsam.pth", cache / "medsam_weights" / "medsam_vit_b.pth")
    in_hub_format(root / "my_medsam.pth", root / "facebook" / "sam-vit-base")


def interrupt_when(path):
    deadline = time.monotonic() + 60
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGINT)


@pytest.fixture(scope="module")
def placeholders(tmp_path_factory):
    root = tmp_path_factory.mktemp("docs")
    (root / "bundles").symlink_to(BUNDLES)
    write_scans(root)
    write_models(root, root / "cache")
    return root


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) and page != TUTORIAL], ids=lambda page: page.name
)
def test_the_commands_of_a_page_run(page, placeholders, cli, tmp_path, monkeypatch):
    for each in placeholders.iterdir():
        (tmp_path / each.name).symlink_to(each)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(Checksum, "matches", lambda _, path: path.name == "medsam_vit_b.pth")
    if page.name == "report.md":  # it takes a policy as given
        cli("run", "MODEL", "CALIBRATION_SCANS", "-o", "calibration")
        cli("calibrate", "calibration")
    for line in commands(page):
        line = line.replace("liver,spleen", "inner")
        output = re.search(r" run .*(?:-o|--output_dir) (\w+)", line)
        if output:  # each such line is an example of its own
            shutil.rmtree(output[1], ignore_errors=True)
        if "--watch" in line:
            threading.Thread(target=interrupt_when, args=(tmp_path / output[1] / "report.html",)).start()
        if line.startswith("monai-unc"):
            cli(*shlex.split(line, comments=True)[1:])
        else:
            done = in_the_shell(line)
            assert done.returncode == 0, done.stderr
        if output:
            assert all(each.samples > 1 for each in RunFolder(Path(output[1])).finished()[1])
            assert Path(output[1], "report.html").is_file()
            assert "--export dicom" not in line or len(list(Path(output[1]).glob("*/dicom/*.dcm"))) == 4


@needs_shared
def test_the_tutorial_ends_as_it_says(cli, tmp_path, monkeypatch):
    (cached := tmp_path / "cache" / "msd_hippocampus").mkdir(parents=True)
    (cached / "Task04_Hippocampus").symlink_to(SHARED / "msd_hippocampus")
    (tmp_path / "monai_unc").symlink_to(ROOT / "monai_unc")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for line in commands(TUTORIAL):
        if "--decisions" in line:
            read = [
                name for name, row in table(Path("tutorial/results")).items() if "true" in (row["review"], row["audit"])
            ]
            names = [f"{name},{'reject' if name == 'cerebellum' else 'accept'}" for name in read]
            Path("tutorial/decisions.csv").write_text("\n".join(["case,decision", *names]))
        if line.startswith("monai-unc"):
            printed = cli(*shlex.split(line)[1:], *["--samples", 2] * line.endswith("-o tutorial/calibration"))
        else:
            subprocess.run(line, shell=True, check=True)
    rows = table(Path("tutorial/results"))
    assert (rows.pop("cerebellum")["review"], "flag against decisions" in printed) == ("true", True)
    assert sum(row["review"] == "true" for row in rows.values()) <= 1 < len(rows)
    outcomes = {name: row["outcome"] for name, row in released(Path("tutorial/final")).items()}
    assert (outcomes["cerebellum"], outcomes["hippocampus_290"]) == ("rejected", "corrected")
    assert (
        set(outcomes.values()) == {"rejected", "corrected", "accepted", "unread"} and "With 95% confidence" in printed
    )
    assert all(abs(float(row["true_dice"]) - 0.85) < 0.1 for row in rows.values())
