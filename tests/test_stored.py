"""Files of each released format version, which every later release must open whole."""

import json
import shutil

import pytest

from monai_unc import Recipe
from monai_unc.core.settings import read_recipe
from monai_unc.decision.policy import Policy
from monai_unc.flagging.apply import check_policy_fits, flagged_from_disk
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.saved import read_maps
from tests.stored_models import FAMILIES
from tests.support import ROOT, record, volume

STORED = ROOT / "tests" / "stored"


def holds(opened, stored):
    if isinstance(stored, dict):
        return all(holds(opened[key], value) for key, value in stored.items() if key != "format_version")
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(holds, opened, stored))
    return opened == stored


@pytest.mark.parametrize(
    "root", sorted(path.parent for path in STORED.rglob("policy.json")), ids=lambda path: path.name
)
def test_stored_files_open_whole_and_give_the_same_flags(root):
    folder, policy = RunFolder(root / "run"), Policy.load(root / "policy.json")
    run, records = folder.finished()
    for opened, path in [(run, folder.path / "run.json"), (policy, root / "policy.json")]:
        assert holds(opened.model_dump(mode="json"), json.loads(path.read_text()))
    assert policy.sha256 == run.policy_sha256
    check_policy_fits(policy, run)
    for stored in records:
        assert holds(stored.model_dump(mode="json"), record(folder.path, stored.case))
        assert read_maps(folder.saved_file(stored.case))[1]["std"].max() > 0
        again = flagged_from_disk(policy, folder, stored)
        assert (again.review, again.reasons, again.scores) == (
            stored.review,
            stored.reasons,
            pytest.approx(stored.scores),
        )


def test_a_stored_recipe_opens_whole():
    root = STORED / "v0.1.0"
    assert holds(Recipe(**read_recipe(root / "recipe.json")).model_dump(), Policy.load(root / "policy.json").recipe)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stored_run_resumes_with_its_model_and_policy(cli, tmp_path, family):
    stored = STORED / "v0.2.0" / family
    out = shutil.copytree(stored / "run", tmp_path / "out")
    shutil.rmtree(out / "scan10")
    model, *options = FAMILIES[family](tmp_path)
    printed = cli(
        "run", model, stored.parent / "scans", "-o", out, "--resume", "--policy", stored / "policy.json", *options
    )
    assert "[1/1] scan10" in printed
    assert "Kept masks" not in printed
    for case in ("scan9", "scan10", "scan11"):
        before, now = record(stored / "run", case), record(out, case)
        assert (now["review"], now["scores"]) == (before["review"], pytest.approx(before["scores"], abs=0.02))
        assert (volume(out, case, "seg") == volume(stored / "run", case, "seg")).mean() > 0.998
    assert "calibration cases, and flags at most" in (out / "report.html").read_text()
