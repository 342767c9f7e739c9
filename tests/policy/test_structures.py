"""``--structures``, and what a run says of each structure without it."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest

from monai_unc import UncertaintyError, load
from monai_unc.quality.policy import Policy
from tests import organs
from tests.review.readers import decide, outcomes, released
from tests.support import overwrite_mask, record, save, table, volume

PANCREAS = "Pancreas head"
pytestmark = pytest.mark.usefixtures("few_resamples")


@pytest.fixture(scope="module")
def root(cli, tmp_path_factory):
    """Twenty scans, of which the first has a bad liver too, with the run ``whole`` and a policy for the liver."""
    root = tmp_path_factory.mktemp("organs")
    for seed in range(20):
        organs.write_scan(root, seed, liver=1.2 if seed else 0.48)
    printed = cli("run", organs.model(root / "model"), root / "images", "-o", root / "whole", *organs.OPTIONS)
    (root / "printed").write_text(printed)
    cli("calibrate", root / "whole", "--labels", root / "labels", "--structures", "liver", "-o", root)
    return root


@pytest.fixture
def out(root, tmp_path):
    return shutil.copytree(root / "whole", tmp_path / "out")


def flagged_cases(out):
    return [case for case, row in table(out).items() if row["review"] == "true"]


def test_without_it_a_run_lists_the_flags_by_structure(root):
    printed = (root / "printed").read_text()
    assert f"Flagged: {PANCREAS} in 20, liver in 1.\nIf you do not need {PANCREAS}, name" in printed
    assert [row["flagged_structures"] for row in table(root / "whole").values()][:2] == [f"liver; {PANCREAS}", PANCREAS]


def test_and_so_does_a_policy_of_a_model_that_fails_on_one(cli, root, out):
    printed = cli("calibrate", out, "--labels", root / "labels", "-o", out.parent)
    assert f"bad for: {PANCREAS} in 20, liver in 1." in printed and "--structures" in printed
    cli("report", out, "--policy", out.parent / "policy.json")
    assert [case for case, row in table(out).items() if "liver" in row["flagged_structures"]] == ["case000"]


def test_a_run_about_the_liver_keeps_the_whole_mask_and_equals_one_that_was_narrowed_later(cli, root, out, tmp_path):
    direct = tmp_path / "direct"
    printed = cli("run", root / "model", root / "images", "-o", direct, *organs.OPTIONS, "--structures", " LIVER,")
    assert "Only these structures are judged: liver.\n1 of 20 cases need review" in printed
    cli("report", out, "--structures", "liver")
    assert table(direct) == table(out) and flagged_cases(out) == ["case000"]
    found = record(direct, "case005")
    for key in ("regions", "slices", "scores", "classes"):
        assert found[key] == record(out, "case005")[key]
    assert np.array_equal(volume(direct, "case005", "seg"), volume(root / "whole", "case005", "seg"))
    assert found["scores"]["fiu_od"] == found["classes"]["liver"]["fiu_od"]
    assert found["classes"][PANCREAS]["risk"] is None and found["classes"][PANCREAS]["voxels"]
    assert {region["class"] for region in found["regions"]} <= {"liver"}
    assert table(out)["case005"]["structures"] == "liver" and 'id="structures"' in (out / "report.html").read_text()


def test_a_policy_for_the_liver_bounds_its_misses_and_the_release_says_so(cli, root, out):
    policy = Policy.load(root / "policy.json")
    assert (policy.structures, policy.risk.miss_rate, policy.model_fails) == (["liver"], 0.05, False)
    cli("report", out, "--policy", root / "policy.json")
    assert flagged_cases(out) == ["case000"]
    assert "Only these structures are judged: liver." in cli("release", out, "-o", out.parent / "final")
    row = released(out.parent / "final")["case007"]
    assert (row["outcome"], row["bound"], row["structures"]) == ("unread", "policy", "liver")
    result = load(root / "model", classes=organs.CLASSES, policy=policy)(root / "images" / "case007.nii.gz")
    assert result.review is False and result.record.scores == pytest.approx(record(out, "case007")["scores"])


def test_labels_of_the_chosen_structures_are_enough(cli, root, out):
    for path in (root / "labels").iterdir():
        save(out.parent / "livers" / path.name, np.asanyarray(nib.load(path).dataobj) % 2)
    cli("calibrate", out, "--labels", out.parent / "livers", "--structures", "liver", "-o", out.parent)
    assert Policy.load(out.parent / "policy.json").sha256 == Policy.load(root / "policy.json").sha256


def test_evaluate_counts_those_alone(cli, root, out):
    def evaluated(*options):
        printed = cli("evaluate", out, "--labels", root / "labels", *options)
        tables = json.loads((out / "evaluation.json").read_text())["tables"]
        return printed, tables["masks"], {name: row["value"] for name, row in tables["flag"].items()}

    _, whole, flag = evaluated()
    assert (flag["bad masks flagged"]["total"], flag["bad structures flagged"]["total"]) == (20, 21)
    printed, masks, flag = evaluated("--structures", "liver")
    assert "about liver alone" in printed and PANCREAS not in printed
    assert masks["all classes"]["dice"]["value"] == whole["liver"]["dice"]["value"]
    assert (flag["bad masks flagged"]["count"], flag["good masks flagged"]["total"]) == (1, 19)


def test_the_audit_takes_no_correction_of_another_structure_for_a_bad_mask(cli, out):
    cli("report", out, "--structures", "liver", "--audit", 3)
    audited = [case for case, row in table(out).items() if row["audit"] == "true"]
    for case, label in zip(audited, (2, 1), strict=False):
        mask = volume(out, case, "seg")
        overwrite_mask(out, case, mask * (mask != label))
    assert "and 1 of them (33.3%) had a bad mask" in decide(cli, out, {audited[2]: "accept"})


def test_a_run_is_never_widened_and_a_policy_serves_its_own_structures_alone(cli, root, out):
    running = "run", root / "model", root / "images", "-o", out, *organs.OPTIONS, "--resume"
    cli("calibrate", out, "-o", out.parent / "all.json")
    cli(*running, "--structures", "liver")
    assert flagged_cases(out) == ["case000"]
    decide(cli, out, dict.fromkeys(table(out), "accept"))
    before = outcomes(cli, out)
    for words in (
        running,
        ("report", out, "--structures", PANCREAS),
        ("report", out, "--policy", out.parent / "all.json"),
    ):
        assert "cannot be widened" in cli(*words, code=2)
    assert "promises nothing" in cli(*running, "--policy", root / "policy.json", "--structures", PANCREAS, code=2)
    assert "about liver alone" in cli("calibrate", out, "--structures", PANCREAS, "-o", out.parent / "other.json")
    assert outcomes(cli, out) == before


def test_names_are_checked_and_a_chosen_structure_that_is_absent_is_flagged(root, tmp_path):
    def loaded(structures, classes=organs.CLASSES):
        return load(root / "model", samples=4, sites=["conv"], tta="none", classes=classes, structures=structures)

    organs.write_scan(tmp_path, 1, pancreas=0)
    scan = tmp_path / "images" / "case001.nii.gz"
    assert loaded(None)(scan).review is None
    assert loaded(["liver", "pancreas_head"])(scan).reasons == [
        f"{PANCREAS} is among the chosen structures, but not in the mask."
    ]
    for wrong in ("livr", "liver,spleen", "background", ","):
        with pytest.raises(UncertaintyError, match="--structures"):
            loaded(wrong)
    with pytest.raises(UncertaintyError, match="the classes are class_1"):
        loaded("class_1,liver", None)(scan)
