"""Files of each released format version, which every later release must open whole."""

import json
import shutil

import pytest
from pydantic.fields import FieldInfo

from monai_unc import Recipe, UncertaintyError
from monai_unc.core.settings import read_recipe
from monai_unc.measures.scores import SCORES, Score
from monai_unc.policy.saved_cases import check_policy_fits, flagged_from_disk
from monai_unc.policy.stored import Policy
from monai_unc.records.settings import RecipeSettings
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.saved import read_maps
from tests.stored_models import FAMILIES, dropout_with_the_stored_draws
from tests.support import ROOT, record, table, volume

pytestmark = pytest.mark.pictures

STORED = ROOT / "tests" / "stored"
REWORDED = {
    "The image is further out than any that the rehearsal showed to be harmless.": (
        "The image is more unusual than any on which the model was seen to work."
    )
}
SCANS = STORED / "v0.2.0" / "scans"


def holds(opened, stored):
    if isinstance(stored, dict):
        about_the_file = ("format_version", "sha256_as_written")
        return all(holds(opened[key], value) for key, value in stored.items() if key not in about_the_file)
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(holds, opened, stored))
    return opened == stored


def should_be_flagged(case):
    """A stored policy keeps its flags, and adds those for a low expected Dice."""
    classes = case["classes"].values()
    expects_little = any(found["expected"] and found["expected"]["dice"] < 0.7 for found in classes)
    return case["review"] or expects_little


@pytest.mark.parametrize(
    "root",
    sorted(path.parent for path in STORED.rglob("policy.json")),
    ids=lambda path: path.relative_to(STORED).as_posix(),
)
def test_stored_files_open_whole_and_keep_their_flags(root):
    folder, policy = RunFolder(root / "run"), Policy.load(root / "policy.json")
    run, records = folder.finished()
    for opened, path in [(run, folder.path / "run.json"), (policy, root / "policy.json")]:
        assert holds(opened.model_dump(mode="json"), json.loads(path.read_text()))
    assert policy.sha256 == run.policy_sha256
    check_policy_fits(policy, run)
    for stored in records:
        assert holds(stored.model_dump(mode="json"), record(folder.path, stored.case))
        assert read_maps(folder.saved_file(stored.case)).classes[0].std.max() > 0
        again = flagged_from_disk(policy, folder, stored)
        assert {name: again.scores[name] for name in stored.scores} == pytest.approx(stored.scores)
        assert again.review == should_be_flagged(stored.model_dump())
        reasons = [REWORDED.get(reason, reason) for reason in stored.reasons]
        assert again.reasons[len(again.reasons) - len(reasons) :] == reasons


def test_a_stored_recipe_opens_whole():
    root = STORED / "v0.1.0"
    assert holds(Recipe(**read_recipe(root / "recipe.json")).model_dump(), Policy.load(root / "policy.json").recipe)


@pytest.mark.parametrize("release", ["v0.2.0", "v0.3.0"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_stored_run_resumes_with_its_model_and_policy(cli, tmp_path, family, release, monkeypatch):
    monkeypatch.setattr("monai_unc.sampling.dropout.frequency_dropout", dropout_with_the_stored_draws)
    stored = STORED / release / family
    out = shutil.copytree(stored / "run", tmp_path / "out")
    shutil.rmtree(out / "scan10")
    model, *options = FAMILIES[family](tmp_path)
    printed = cli("run", model, SCANS, "-o", out, "--resume", "--policy", stored / "policy.json", *options)
    assert "[1/1] scan10" in printed
    assert "Kept masks" not in printed
    for case in ("scan9", "scan10", "scan11"):
        before, now = record(stored / "run", case), record(out, case)
        assert now["review"] == should_be_flagged(before)
        assert now["scores"] == pytest.approx(before["scores"] | {"risk": now["scores"]["risk"]}, abs=0.02)
        assert (volume(out, case, "seg") == volume(stored / "run", case, "seg")).mean() > 0.998
    assert "calibration cases, and flags at most" in (out / "report.html").read_text()


@pytest.mark.parametrize("family", FAMILIES)
def test_stored_decisions_and_true_dice_reach_a_new_table_and_page(cli, tmp_path, family):
    stored = STORED / "v0.3.0" / family
    out = shutil.copytree(stored / "run", tmp_path / "out")
    before = table(out)
    assert [row["decision"] for row in before.values()] == ["reject", "", "accept"]
    (out / "scores.csv").unlink()
    cli("report", out)
    for case, row in table(out).items():
        assert all(row[column] == before[case][column] for column in ("decision", "note", "true_dice", "fiu_od"))
    assert "Too large, at the top" in (out / "report.html").read_text()


@pytest.mark.parametrize(
    ("kind", "flagged"), [("min_dice", []), ("without_labels", []), ("without_rehearsal", ["scan10"])]
)
def test_every_kind_of_stored_policy_opens_whole_and_keeps_its_flags(cli, tmp_path, kind, flagged):
    path = STORED / "v0.3.0" / "bundle" / f"policy_{kind}.json"
    assert holds(Policy.load(path).model_dump(mode="json"), json.loads(path.read_text()))
    out = shutil.copytree(path.parent / "run", tmp_path / "out")
    cli("report", out, "--policy", path)
    assert [case for case, row in table(out).items() if row["review"] == "true"] == flagged


def judged_under(change, tmp_path):
    """Judge an unflagged case of 0.3.0 under its policy, with some of the stored forecast changed."""
    root = STORED / "v0.3.0" / "bundle"
    stored, folder = json.loads((root / "policy.json").read_text()), RunFolder(root / "run")
    stored["forecast"] |= change(stored["forecast"])
    (tmp_path / "policy.json").write_text(json.dumps(stored))
    (case,) = (each for each in folder.records() if each.case == "scan9")
    assert (case.review, case.classes["class_1"].expected.dice > 0.7) == (False, True)
    return flagged_from_disk(Policy.load(tmp_path / "policy.json"), folder, case)


def test_a_stored_policy_flags_a_mask_that_its_own_expected_dice_calls_bad(tmp_path):
    def as_for_a_weaker_model(forecast):
        return {"usual": {"class_1": 0.5}, "lowest": [*forecast["lowest"][:-1], 0], "tolerated": {"class_1": 0.4}}

    found = judged_under(as_for_a_weaker_model, tmp_path)
    assert (found.review, found.classes["class_1"].expected.dice < 0.6, found.scores["risk"] > 0.5) == (True,) * 3
    assert found.reasons[0].startswith("The chance that class_1 has a Dice under 0.70 is")


def test_a_stored_policy_expects_no_dice_of_a_mask_beyond_all_that_it_rehearsed(tmp_path):
    def of_far_larger_masks(forecast):
        return {end: [*forecast[end][:2], size, *forecast[end][3:]] for end, size in (("lowest", 2), ("highest", 3))}

    assert judged_under(of_far_larger_masks, tmp_path).classes["class_1"].expected is None


def test_a_stored_dicom_run_resumes_after_its_series_has_moved(cli, tmp_path):
    stored = STORED / "v0.3.0" / "dicom"
    out = shutil.copytree(stored / "run", tmp_path / "out")
    model, *options = FAMILIES["bundle"](tmp_path)
    assert "[1/" not in cli("run", model, stored / "series", "-o", out, "--resume", *options)
    assert record(out, "series")["scores"] == record(stored / "run", "series")["scores"] | {"risk": None}


def test_a_new_setting_score_or_policy_field_leaves_stored_files_as_they_were(cli, tmp_path, monkeypatch):
    implied = FieldInfo(annotation=int, default=3, json_schema_extra={"implied": 1})
    monkeypatch.setitem(RecipeSettings.__pydantic_fields__, "rounds", implied)
    monkeypatch.setitem(SCORES, "peak", Score("Peak", "The highest probability.", lambda each: each.maximum.max()))

    class Later(Policy):
        more: int = 0

    stored = STORED / "v0.2.0" / "bundle"
    out = shutil.copytree(stored / "run", tmp_path / "out")
    policy, run = Later.load(stored / "policy.json"), RunFolder(out).run_record()
    assert (policy.sha256, policy.recipe["rounds"]) == (run.policy_sha256, 1)
    check_policy_fits(policy, run.model_copy(update={"recipe": run.recipe | {"rounds": 1}}))
    with pytest.raises(UncertaintyError, match="rounds was 1 and is 3"):
        check_policy_fits(policy, run.model_copy(update={"recipe": run.recipe | {"rounds": 3}}))
    assert "3 cases calibrate" in cli("calibrate", out, "--false-alarm", 0.3, "-o", tmp_path)
    cli("report", out, "--policy", tmp_path / "policy.json")
    assert "run it again" in cli("calibrate", out, "--false-alarm", 0.3, "--scores", "peak", "-o", out, code=2)


def test_a_stored_policy_expects_no_dice_of_a_mask_that_it_knows_nothing_about(cli, tmp_path):
    out = shutil.copytree(STORED / "v0.2.0" / "bundle" / "run", tmp_path / "out")
    assert record(out, "scan10")["classes"]["class_1"]["expected"]["dice"] > 0.8
    cli("report", out)
    assert (record(out, "scan10")["review"], record(out, "scan10")["classes"]["class_1"]["expected"]) == (True, None)
    assert record(out, "scan11")["classes"]["class_1"]["expected"]["dice"] > 0.8
