"""What ``calibrate`` makes of labels or a review by which the masks are bad."""

import shutil

import nibabel as nib
import numpy as np
import pytest

from monai_unc.quality.policy import Policy
from monai_unc.quality.risk import lowered_min_dice
from tests.review.readers import decide, flag_only
from tests.support import save, table


@pytest.fixture
def out(cohort, tmp_path):
    return shutil.copytree(cohort / "out", tmp_path / "out")


def calibrated(cli, out, *options):
    printed = cli("calibrate", out, "-o", out.parent, *options)
    return printed, Policy.load(out.parent / "policy.json")


def assert_passes_nothing(cli, out, printed, policy):
    assert "The model fails" in printed and "at most" not in printed
    assert policy.model_fails and policy.risk.miss_rate is None
    cli("report", out, "--policy", out.parent / "policy.json")
    assert all(row["review"] == "true" and "passes none" in row["reasons"] for row in table(out).values())


@pytest.mark.parametrize(("drawn", "unread"), [(8, 0), (12, 3)])
def test_an_audit_of_bad_masks_shows_that_the_model_fails(cli, out, drawn, unread):
    flag_only(out, set())
    cli("report", out, "--audit", drawn)
    audited = [case for case, row in table(out).items() if row["audit"] == "true"]
    decide(cli, out, dict.fromkeys(audited[unread:], "reject"))
    assert_passes_nothing(cli, out, *calibrated(cli, out))


@pytest.mark.parametrize(("labelled", "bad"), [(3, 2), (20, 20), (20, 11)])
def test_so_do_labels_and_no_limit_is_lowered_to_suit_them(cli, cohort, out, labelled, bad):
    for number, path in enumerate(sorted((cohort / "labels").iterdir())[:labelled]):
        voxels = np.asanyarray(nib.load(path).dataobj)
        save(out.parent / "labels" / path.name, np.roll(voxels, 6 * (number < bad), axis=0))
    printed, policy = calibrated(cli, out, "--labels", out.parent / "labels")
    assert f"bad in {bad} of the {labelled}" in printed and set(policy.risk.min_dice.values()) == {0.7}
    as_lowered_before = policy.model_dump(mode="json") | {"format_version": 3}
    as_lowered_before["risk"]["min_dice"] = dict.fromkeys(policy.risk.min_dice, 0.0)
    assert Policy.from_stored(as_lowered_before).model_fails
    assert_passes_nothing(cli, out, printed, policy)


def test_a_few_answers_raise_the_risk_where_half_are_bad(cli, out):
    flag_only(out, set())
    cli("report", out, "--audit", 7)
    audited = [case for case, row in table(out).items() if row["audit"] == "true"]
    decide(cli, out, dict.fromkeys(audited, "accept") | dict.fromkeys(audited[:3], "reject"))
    policy = calibrated(cli, out)[1]
    cli("report", out, "--policy", out.parent / "policy.json")
    assert not policy.model_fails and policy.risk.miss_rate is None
    assert 0.25 < np.mean([float(row["risk"]) for row in table(out).values()]) < 0.6


def test_a_class_that_is_always_missed_keeps_its_limit_among_many():
    dice = {f"organ{number}": [0.9] * 10 for number in range(12)}
    assert lowered_min_dice(dice | {"liver": [0.0] * 10, "duct": [0.2, 0.8] * 5}) == {"duct": 0.3}
