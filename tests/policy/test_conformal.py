import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from monai_unc.quality import checks

#: A policy holds its cases and no fit, so other values would change what every stored policy says.
FEATURE_RIDGE = 0.1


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
