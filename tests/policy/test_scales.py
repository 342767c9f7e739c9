import pytest

from monai_unc.apps.calibration.calibrate import Goals, calibrate
from monai_unc.quality.judge import flagged
from monai_unc.quality.plain_rule import scales_of
from monai_unc.runs.folder import RunFolder


@pytest.mark.parametrize(("name", "worse"), [("fiu_od", 1), ("pairwise_dice", -1)])
def test_the_threshold_of_one_score_is_its_order_statistic_and_is_where_flags_begin(cohort, name, worse):
    policy, _ = calibrate(cohort / "out", goals=Goals(false_alarm=0.2), scores=[name])
    scales = scales_of(policy)
    values, threshold = scales[name]
    assert threshold == pytest.approx(sorted(values)[::worse][-4])  # (1 + 3) / 21 is the last p-value under 0.2
    assert scales["cv"].threshold is None
    new = next(RunFolder(cohort / "out").records()).model_copy(update={"input_sha256": "new"})
    for side in (1, -1):
        moved = new.model_copy(update={"scores": new.scores | {name: threshold + side * 1e-7}})
        assert flagged(policy, moved, {}).review == (side == worse)
