import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.preprocessing import scale

from monai_unc.quality import checks, plain_rule

#: A policy holds its cases and no fit, so other values would change what every stored policy says.
FEATURE_RIDGE, DICE_RIDGE = 0.1, 10.0


@given(st.integers(0, 99), st.sampled_from([(12, 3), (6, 20)]))
def test_left_out_distances_equal_those_of_refitting(seed, shape):
    features = np.random.default_rng(seed).standard_t(3, shape)
    rows, count = checks.standardise(features), len(features)
    expected = []
    for index, row in enumerate(rows):
        others = np.delete(rows, index, axis=0)
        expected.append(row @ np.linalg.solve(others.T @ others / count + FEATURE_RIDGE * np.eye(len(row)), row))
    np.testing.assert_allclose(checks.left_out_distances(features), expected, rtol=1e-6)


@given(st.integers(0, 99))
def test_no_place_in_the_pool_is_special(seed):
    """This symmetry is what makes the p-value valid."""
    rng = np.random.default_rng(seed)
    features, order = rng.lognormal(size=(15, 30)), rng.permutation(15)
    features[:, 0] = 0
    straight, shuffled = (checks.feature_extremities({"a": each})["a"] for each in (features, features[order]))
    np.testing.assert_allclose(straight[order], shuffled, atol=1e-8)


def test_a_patients_scans_are_left_out_together():
    features, patients = np.random.default_rng(0).standard_normal((9, 12)), [0, 0, 0, 1, 1, 2, None, None, 3]
    rows = checks.standardise(features)
    others = rows[3:].T @ rows[3:] / 9 + FEATURE_RIDGE * np.eye(12)
    distances = checks.left_out_distances(features, patients)
    np.testing.assert_allclose(distances[:3], [row @ np.linalg.solve(others, row) for row in rows[:3]], rtol=1e-6)
    np.testing.assert_allclose(distances[5:], checks.left_out_distances(features)[5:], rtol=1e-6)


def test_p_values_count_ties_and_empty_cases_as_more_extreme():
    calibration = np.array([1.0, 2.0, 3.0, 4.0])
    assert [checks.p_value(each, calibration) for each in (5, 3, 0)] == [1 / 5, 3 / 5, 1]
    assert checks.p_value(5, calibration, always_flagged=1) == 2 / 6
    assert checks.score_extremity("pairwise_dice", [1.0, 0.9, 0.0, None]).argsort().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("signal", [0.0, 0.1])
def test_intervals_cover_90_percent_whether_or_not_the_scores_predict(signal):
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((40, 4))
    inputs[:3, 1] = np.nan
    targets = (0.7 + signal * inputs[:, 0] - rng.exponential(0.03, 40)).clip(0, 1)
    covered, widths = [], []
    for new in range(40):
        order = np.roll(np.arange(40), -new - 1)
        _, low, high = plain_rule.conformal_interval(inputs[order], targets[order][:-1], np.linspace(0, 1, 2001))
        covered.append(low <= targets[new] <= high)
        widths.append(high - low)
    assert 36 <= sum(covered) <= 38  # over all rotations of one pool, the guarantee is exact
    assert np.median(widths) < 0.2
    assert (plain_rule.explained(inputs, targets) > 0.5) == bool(signal)


def test_the_estimate_is_ridge_regression_on_the_other_cases():
    rng = np.random.default_rng(0)
    inputs, targets = rng.standard_normal((20, 4)), rng.uniform(0.5, 0.9, 20)
    expected = cross_val_predict(Ridge(DICE_RIDGE), scale(inputs), targets, cv=LeaveOneOut())
    assert plain_rule.conformal_interval(inputs, targets[:-1], np.linspace(0, 1, 11)).estimate == pytest.approx(
        expected[-1]
    )
