"""Files of each released format version, which every later release must open whole."""

import json

import pytest

from monai_unc import Recipe
from monai_unc.decision.policy import Policy
from monai_unc.engine.settings import read_recipe
from monai_unc.io.run_folder import RunFolder
from monai_unc.io.saved import read_maps
from tests.support import ROOT


def holds(opened, stored):
    if isinstance(stored, dict):
        return all(holds(opened[key], value) for key, value in stored.items() if key != "format_version")
    return opened == stored


@pytest.mark.parametrize("root", sorted((ROOT / "tests" / "stored").iterdir()), ids=lambda path: path.name)
def test_stored_files_open_whole_and_give_the_same_flag(root):
    folder, policy = RunFolder(root / "run"), Policy.load(root / "policy.json")
    run, (record,) = folder.finished()
    for opened, path in ((run, root / "run" / "run.json"), (record, folder.record_file(record.case))):
        assert holds(opened.model_dump(mode="json"), json.loads(path.read_text()))
    assert Recipe(**read_recipe(root / "recipe.json")).model_dump() == policy.recipe
    assert read_maps(folder.saved_file(record.case))[1]["std"].max() > 0
    policy.check(run)
    again = policy.judge_saved(folder, record)
    assert (again.review, again.scores) == (record.review, pytest.approx(record.scores))
