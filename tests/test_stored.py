"""Files of each released format version, which every later release must open whole."""

import json
import shutil

import numpy as np
import pytest
from pydantic.fields import FieldInfo

from monai_unc import Recipe, UncertaintyError
from monai_unc.inferers.settings import RecipeSettings
from monai_unc.metrics.scores import SCORES, Score
from monai_unc.models.recipes import read_recipe
from monai_unc.quality.policy import Policy, check_policy_fits
from monai_unc.records.saved import read_maps
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.judging import flagged_from_disk
from tests.review.readers import export, outcomes, released, repack, save_again, volumes_in
from tests.stored_models import FAMILIES, dropout_with_the_stored_draws
from tests.support import ROOT, overwrite_mask, record, table, volume

pytestmark = pytest.mark.pictures

STORED = ROOT / "tests" / "stored"
#: The cases that a migrated policy flags otherwise than its own release did. The others keep their flags.
CHANGED_FLAGS = {
    "v0.2.0/medsam": {"scan11": True, "scan9": True},
    "v0.2.0/nnunet_v1": {"scan9": True},
    "v0.2.0/nnunet_v2": {"scan11": True, "scan9": True},
    "v0.3.0/bundle": {"scan10": False},
    "v0.3.0/nnunet_v1": {"scan9": True},
    "v0.3.0/nnunet_v2": {"scan10": False},
}
#: What only retired rules used, and what a migration converts.
RETIRED = {
    *("format_version", "sha256_as_written", "forecast", "predictors", "rehearsed_with_labels", "volume_unit"),
    *("expected_agreement", "pipeline_sha256", "network_sha256", "transforms_sha256"),
    *("network_source_sha256", "transforms_source_sha256", "probe", "probed_only", "precision"),
}
SCANS = STORED / "v0.2.0" / "scans"


def holds(opened, stored):
    if isinstance(stored, dict):
        return all(holds(opened[key], value) for key, value in stored.items() if key not in RETIRED)
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(holds, opened, stored))
    return opened == stored


def should_be_flagged(root, case):
    return CHANGED_FLAGS.get(root.relative_to(STORED).as_posix(), {}).get(case, record(root / "run", case)["review"])


def policy_opens_whole(path):
    stored = json.loads(path.read_text())
    lowest, policy = stored.pop("min_dice", None), Policy.load(path)
    if stored["format_version"] == 2:
        assert policy.risk.miss_rate is None and set(policy.risk.min_dice.values()) == {lowest or 0.7}
    return holds(policy.model_dump(mode="json"), stored)


@pytest.mark.parametrize(
    "root",
    sorted(path.parent for path in STORED.rglob("policy.json")),
    ids=lambda path: path.relative_to(STORED).as_posix(),
)
def test_stored_files_open_whole_and_change_only_the_known_flags(root):
    folder, policy = RunFolder(root / "run"), Policy.load(root / "policy.json")
    run, records = folder.finished()
    assert holds(run.model_dump(mode="json"), json.loads((folder.path / "run.json").read_text()))
    assert policy_opens_whole(root / "policy.json")
    assert policy.sha256 == run.policy_sha256
    check_policy_fits(policy, run)
    for stored in records:
        as_written = record(folder.path, stored.case)
        assert stored.is_outdated == ("v0.4.0" not in root.parts)
        if stored.is_outdated:
            as_written.pop("findings", None)
            for found in as_written["classes"].values() if "unfamiliar" not in as_written else ():
                del found["expected"]
        assert holds(stored.model_dump(mode="json"), as_written)
        assert read_maps(folder.saved_file(stored.case)).classes[0].std.max() > 0
        again = flagged_from_disk(policy, folder, stored)
        assert again.review == should_be_flagged(root, stored.case)
        if "v0.3.0" not in root.parts:
            assert {name: again.scores[name] for name in stored.scores} == pytest.approx(stored.scores)
            assert again.reasons[len(again.reasons) - len(stored.reasons) :] == stored.reasons


@pytest.mark.parametrize("release", ["v0.2.0", "v0.3.0"])
def test_a_verdict_of_a_retired_rule_is_renewed_once_though_it_has_a_risk(cli, tmp_path, release):
    """Version 0.4.0 gave such verdicts a risk, and kept their rule."""
    out = copy_of(release, "nnunet_v2", tmp_path)
    for case in ("scan9", "scan10", "scan11"):
        stored = record(out, case)
        stored["scores"]["risk"] = 0.123
        (out / case / f"{case}.json").write_text(json.dumps(stored))
    cli("report", out)
    for case, row in table(out).items():
        assert (row["review"] == "true") == should_be_flagged(STORED / release / "nnunet_v2", case)
        assert float(row["risk"]) != 0.123
    assert not any(each.is_outdated for each in RunFolder(out).records())


@pytest.mark.parametrize("damage", [{"cases": 3}, {"cases": [3]}, {"model": []}, {"min_dice": 7}, {"shape_side": None}])
def test_a_damaged_stored_policy_is_refused_in_a_sentence(tmp_path, damage):
    stored = json.loads((STORED / "v0.3.0" / "bundle" / "policy.json").read_text())
    (tmp_path / "policy.json").write_text(json.dumps(stored | damage))
    with pytest.raises(UncertaintyError, match="is damaged or not ours"):
        Policy.load(tmp_path / "policy.json")


def test_a_policy_that_was_changed_after_loading_is_saved_and_hashed_as_changed(tmp_path):
    policy = Policy.load(STORED / "v0.4.0" / "bundle" / "policy.json")
    assert policy.sha256 == policy.model_copy().sha256
    changed = policy.model_copy(update={"false_alarm": 0.2})
    changed.save(tmp_path / "policy.json")
    again = Policy.load(tmp_path / "policy.json")
    assert (again.false_alarm, again.sha256) == (0.2, changed.sha256) and changed.sha256 != policy.sha256


def test_a_stored_recipe_opens_whole():
    root = STORED / "v0.1.0"
    assert holds(Recipe(**read_recipe(root / "recipe.json")).model_dump(), Policy.load(root / "policy.json").recipe)


@pytest.mark.parametrize("release", ["v0.2.0", "v0.3.0"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_stored_run_resumes_with_its_model_and_policy(cli, tmp_path, family, release, monkeypatch):
    monkeypatch.setattr("monai_unc.networks.dropout.frequency_dropout", dropout_with_the_stored_draws)
    stored = STORED / release / family
    out = shutil.copytree(stored / "run", tmp_path / "out")
    shutil.rmtree(out / "scan10")
    model, *options = FAMILIES[family](tmp_path)
    printed = cli("run", model, SCANS, "-o", out, "--resume", "--policy", stored / "policy.json", *options)
    assert "[1/1] scan10" in printed
    assert "Kept masks" not in printed
    for case in ("scan9", "scan10", "scan11"):
        before, now = record(stored / "run", case), record(out, case)
        assert now["review"] == should_be_flagged(stored, case)
        kept = SCORES if release == "v0.3.0" else before["scores"]  # that release's rule had its own p-value
        assert all(now["scores"][name] == pytest.approx(before["scores"][name], abs=0.02) for name in kept)
        assert (volume(out, case, "seg") == volume(stored / "run", case, "seg")).mean() > 0.998
    assert "calibration cases, and flags" in (out / "report.html").read_text()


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
    ("kind", "flagged"), [("min_dice", []), ("without_labels", ["scan10"]), ("without_rehearsal", ["scan10"])]
)
def test_every_kind_of_stored_policy_opens_whole_and_keeps_its_flags(cli, tmp_path, kind, flagged):
    path = STORED / "v0.3.0" / "bundle" / f"policy_{kind}.json"
    assert policy_opens_whole(path)
    out = shutil.copytree(path.parent / "run", tmp_path / "out")
    cli("report", out, "--policy", path)
    assert [case for case, row in table(out).items() if row["review"] == "true"] == flagged


def rows_of(final):
    return {case: (row["outcome"], row["file"]) for case, row in released(final).items()}


def copy_of(release, family, tmp_path, name="out"):
    return shutil.copytree(STORED / release / family / "run", tmp_path / name)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stored_review_gives_its_release_again_and_its_lists_change_nothing(cli, tmp_path, family):
    stored, out = STORED / "v0.4.0" / family, copy_of("v0.4.0", family, tmp_path)
    final, before = shutil.copytree(stored / "release", tmp_path / "final"), table(out)
    for options in ([], ["--decisions", stored / "typed.csv", "--decisions", stored / "exported.csv"]):
        cli("report", out, *options)
        cli("release", out, "-o", final)
        assert rows_of(final) == rows_of(stored / "release") and volumes_in(final) == volumes_in(stored / "release")
        for case, row in table(out).items():
            assert all(row[name] == before[case][name] for name in ("mask", "decision", "readers", "note", "audit"))
    assert len(RunFolder(out).decisions().entries) == 8 and not (out / "set_aside").exists()


@pytest.mark.parametrize("family", FAMILIES)
def test_stored_decisions_hold_when_every_file_is_saved_again_before_the_run_is_opened(cli, tmp_path, family):
    out = copy_of("v0.4.0", family, tmp_path)
    for path in out.glob("*/*_seg.nii.gz"):
        save_again(path)
    assert outcomes(cli, out) == {case: row[0] for case, row in rows_of(STORED / "v0.4.0" / family / "release").items()}


def test_a_stored_review_outlasts_an_interrupted_save_and_a_run_on_repacked_scans(cli, tmp_path):
    stored, out = STORED / "v0.4.0" / "bundle", copy_of("v0.4.0", "bundle", tmp_path)
    scans = shutil.copytree(STORED / "v0.4.0" / "scans", tmp_path / "scans")
    for path in scans.iterdir():
        repack(path)
    (out / "scan2" / "scan2_seg.nii.gz").write_bytes(b"")
    model, *options = FAMILIES["bundle"](tmp_path)
    cli("run", model, scans, "-o", out, "--overwrite", "--policy", stored / "policy.json", *options)
    final = shutil.copytree(stored / "release", tmp_path / "final")
    cli("release", out, "-o", final)
    assert rows_of(final) == rows_of(stored / "release") and volumes_in(final) == volumes_in(stored / "release")


def test_a_stored_objection_to_voxels_that_are_gone_holds_the_case_back(cli, tmp_path):
    out = copy_of("v0.4.0", "bundle", tmp_path)
    save_again(out / "scan3" / "scan3_seg.nii.gz")
    (out / "scan3" / ".corrected.nii.gz").unlink()
    assert outcomes(cli, out)["scan3"] == "pending"
    cli("report", out, "--decisions", export(out, {"scan3": "accept"}))
    assert outcomes(cli, out)["scan3"] == "corrected"


@pytest.mark.parametrize("is_opened_first", [False, True])
def test_a_mask_of_0_3_0_that_was_only_saved_again_keeps_its_decision(cli, tmp_path, is_opened_first):
    out = copy_of("v0.3.0", "bundle", tmp_path)
    if is_opened_first:
        cli("report", out)
    for path in out.glob("*/*_seg.nii.gz"):
        save_again(path)
    assert outcomes(cli, out) == {"scan10": "rejected", "scan11": "pending", "scan9": "accepted"}
    overwrite_mask(out, "scan10", volume(out, "scan10", "seg") * (np.arange(12) < 6)[:, None, None].astype(np.uint8))
    assert outcomes(cli, out)["scan10"] == "corrected"


def test_two_runs_of_0_3_0_share_no_release(cli, tmp_path):
    first, second = (copy_of("v0.3.0", "bundle", tmp_path, name) for name in ("first", "second"))
    cli("release", first, "-o", tmp_path / "final")
    assert "release of another run" in cli("release", second, "-o", tmp_path / "final", code=2)
    cli("release", first.rename(tmp_path / "moved"), "-o", tmp_path / "final")


def test_a_stored_dicom_run_resumes_after_its_series_has_moved(cli, tmp_path):
    stored = STORED / "v0.3.0" / "dicom"
    out = shutil.copytree(stored / "run", tmp_path / "out")
    model, *options = FAMILIES["bundle"](tmp_path)
    assert "[1/" not in cli("run", model, stored / "series", "-o", out, "--resume", *options)
    assert record(out, "series")["scores"] == record(stored / "run", "series")["scores"] | {
        "risk": pytest.approx(0.383, abs=1e-3)
    }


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


def test_a_stored_plain_policy_expects_no_dice(cli, tmp_path):
    out = shutil.copytree(STORED / "v0.2.0" / "bundle" / "run", tmp_path / "out")
    assert record(out, "scan10")["classes"]["class_1"]["expected"]["dice"] > 0.8
    cli("report", out)
    assert (record(out, "scan10")["review"], record(out, "scan10")["classes"]["class_1"]["expected"]) == (True, None)
    assert record(out, "scan11")["classes"]["class_1"]["expected"] is None


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stored_review_is_read_without_writing_to_its_run(family):
    folder = RunFolder(STORED / "v0.4.0" / family / "run")
    reviews, rows = folder.decisions().by_case(folder.records()), table(folder.path)
    decided = {case: row["decision"] for case, row in rows.items() if row["decision"] and "corr" not in row["mask"]}
    assert decided and decided == {case: reviews[case].decision for case in decided}
