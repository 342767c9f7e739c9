"""Masks that are plainly broken: a gap in an organ, or an island far from it."""

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monai_unc import load
from monai_unc.quality.judge import flagged
from monai_unc.quality.policy import Policy
from tests.models.hosts import host
from tests.support import SHARED, needs_shared, record, save, table

SHAPE, AFFINE = (64, 48, 24), np.diag([2.0, 2.0, 4.0, 1.0])
PLACES = np.indices(SHAPE).T


def ball(centre, radius):
    return (np.linalg.norm((PLACES - centre) * (1, 1, 2), axis=-1) < radius).T


def without(mask, axis, start, count=1):
    mask = mask.copy()
    np.moveaxis(mask, axis, 0)[start : start + count] = 0
    return mask


LEFT, RIGHT, FAR = ball((16, 24, 12), 10), ball((47, 24, 12), 10), ball((40, 4, 3), 2.5)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return host(tmp_path_factory.mktemp("broken") / "model")


@pytest.fixture(scope="module")
def judged(bundle):
    """Gives the record of a mask that the model finds, and is sure of."""
    models = {}

    def judge(mask, name="organ", affine=AFFINE, given=None):
        if name not in models:
            models[name] = load(bundle, samples=2, sites=["conv"], tta="none", classes={"background": 0, name: 1})
        return models[name](nib.Nifti1Image(4 * mask.astype(np.float32) - 1.5, affine), mask=given).record

    return judge


def kinds(found):
    return [finding.kind for finding in found.findings]


@given(st.sampled_from([1, 2]), st.integers(-2, 1), st.integers(1, 2), st.booleans())
def test_missing_slices_are_flagged_also_in_one_of_a_pair(judged, axis, offset, count, is_paired):
    found = judged(without(LEFT, axis, SHAPE[axis] // 2 + offset, count) | (RIGHT & is_paired))
    assert found.review and found.classes["organ"].review and found.scores["risk"] >= 0.5
    assert found.reasons[0] == f"organ stops abruptly, and goes on after {count} empty slice(s)."


def test_an_island_is_flagged_with_its_distance_in_any_axis_order(judged):
    between = np.linalg.norm((np.argwhere(LEFT)[:, None] - np.argwhere(FAR)) * (2, 2, 4), axis=-1).min()
    for order in ((0, 1, 2), (2, 0, 1)):
        (finding,) = judged((LEFT | RIGHT | FAR).transpose(order), affine=AFFINE[:, [*order, 3]]).findings
        assert finding.kind == "island" and 10 < finding.value < between
    assert judged(LEFT | FAR).findings[0].value == pytest.approx(between, abs=0.1)


def test_a_small_island_that_the_model_doubts_is_flagged_only_in_a_given_mask(judged):
    faint, larger = LEFT + 0.51 * FAR, LEFT + 0.51 * ball((50, 5, 4), 4.5)
    assert judged(faint).classes["organ"].voxels == (LEFT | FAR).sum()
    assert "island" not in kinds(judged(faint)) and "island" in kinds(judged(larger))
    assert "island" in kinds(judged(faint, given=np.roll(LEFT, 2, 0).astype(np.uint8) | FAR))


@pytest.mark.parametrize(
    "mask",
    [
        LEFT,
        LEFT | RIGHT,
        LEFT | ball((47, 24, 12), 5),  # a shrunken kidney
        without(ball((32, 24, 12), 20), 0, 31, 2),  # the halves of a brain
        ball((32, 24, 5), 8) | ball((32, 24, 16), 8),  # two that taper
        LEFT | ball((29, 24, 12), 2.5),  # a piece close by
        LEFT | ball((60, 4, 3), 0.5),  # a speck
        without(without(without(ball((32, 24, 12), 22), 2, 8), 2, 12), 2, 16),  # a spine
        np.any([ball((x, y, 12), 2 + 5 * (x + y < 20)) for x in (8, 32, 56) for y in (8, 24, 40)], axis=0),  # nuclei
    ],
)
def test_what_comes_in_pieces_by_nature_is_not_flagged(judged, mask):
    assert kinds(judged(mask)) == []


@pytest.mark.parametrize("name", ["tumour", "MS lesions", "Glioma", "WMH", "haemorrhage"])
def test_nor_is_a_lesion(judged, name):
    assert kinds(judged(without(LEFT, 2, 12) | FAR, name)) == []


@pytest.mark.parametrize("name", ["stomach", "masseter"])
def test_an_organ_is_no_lesion_for_a_part_of_its_name(judged, name):
    assert kinds(judged(LEFT | FAR, name)) == ["island"]


def test_a_given_mask_is_checked_in_place_of_the_models(judged):
    assert kinds(judged(LEFT, given=np.uint8(LEFT | FAR))) == ["island"]
    assert "island" not in kinds(judged(LEFT | FAR, given=np.uint8(LEFT)))


def test_a_policy_flags_them_too_unless_its_masks_often_had_the_same(cli, cohort, labelled_policy, tmp_path):
    scan = nib.load(cohort / "images" / "case003.nii.gz").get_fdata(dtype=np.float32)
    save(tmp_path / "scans" / "gap.nii.gz", without(scan, 2, 8))
    cli("run", cohort / "model", tmp_path / "scans", "-o", tmp_path / "out", "--policy", labelled_policy)
    assert "stops abruptly" in table(tmp_path / "out")["gap"]["reasons"]
    assert all(part["expected"] is None for part in record(tmp_path / "out", "gap")["classes"].values())
    policy = Policy.load(labelled_policy)
    for case in policy.cases[:5]:
        case.evidence.broken["class_1"] = "gap"
    result = load(cohort / "model", policy=policy)(tmp_path / "scans" / "gap.nii.gz")
    assert "gap" not in kinds(result.record) and "gap" in kinds(flagged(None, result.record, {}))


@needs_shared
def test_an_experts_heart_without_two_middle_slices(judged):
    labels = nib.load(sorted((SHARED / "acdc" / "labels").iterdir())[0])
    wall = np.asanyarray(labels.dataobj) == 2
    assert kinds(judged(wall, affine=labels.affine)) == []
    assert kinds(judged(without(wall, 2, wall.shape[2] // 2 - 1, 2), affine=labels.affine)) == ["gap"]
