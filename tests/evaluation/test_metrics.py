import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import accuracy_score, roc_auc_score, roc_curve

from monai_unc.io.label_matching import TrueMask
from monai_unc.quality.evaluation import metrics
from monai_unc.quality.evaluation.metrics import case_figures
from monai_unc.quality.truth import Truth
from monai_unc.records.saved import SavedClass, SavedMaps

TIED = st.lists(st.sampled_from([0.0, 0.1, 0.5, 0.7, 1.0]), min_size=2, max_size=12).map(np.array)


@given(st.integers(0, 99))
def test_uce_equals_its_literal_version(seed):
    rng = np.random.default_rng(seed)
    values, errors = np.append(rng.random(200), [0, 0, 1, 1]), rng.random(204) < 0.3
    bins = [(values >= k / 15) & ((values < (k + 1) / 15) | (k == 14)) for k in range(15)]
    expected = sum(each.mean() * abs(values[each].mean() - errors[each].mean()) for each in bins if each.any())
    assert metrics.uce(values, errors) == pytest.approx(expected)
    padded = np.append(values, np.zeros(50)), np.append(errors, np.arange(50) < 7)
    assert metrics.uce(values, errors, 50, 7) == pytest.approx(metrics.uce(*padded))


def test_uce_at_the_ends_and_beyond_float32s_integers():
    assert metrics.uce(np.array([0.0, 1.0]), np.array([False, True])) == 0
    assert metrics.uce(np.array([0.0, 1.0]), np.array([True, False])) == 1
    errors = np.zeros(2**24 + 2**22, bool)
    errors[::10] = True
    assert metrics.uce(np.full(errors.shape, 0.25, np.float16), errors) == pytest.approx(0.15, abs=1e-9)


@given(TIED, TIED, st.sampled_from([0.5, 0.8, 1.0]))
def test_detection_metrics_equal_scikit_learns(familiar, unfamiliar, rate):
    positive, scores = np.repeat([1, 0], [len(familiar), len(unfamiliar)]), -np.append(familiar, unfamiliar)
    assert metrics.auroc(familiar, unfamiliar) == pytest.approx(roc_auc_score(positive, scores))
    false, true, thresholds = roc_curve(positive, scores, drop_intermediate=False)
    first = np.argmax(true >= rate)
    expected = accuracy_score(positive, scores >= thresholds[first]), false[first]
    assert metrics.at_pass_rate(familiar, unfamiliar, rate) == pytest.approx(expected)


def test_empty_and_failed_cases_never_pass():
    familiar, unfamiliar = np.array([0.1, np.inf]), np.array([np.inf, 0.0])
    assert metrics.auroc(familiar, unfamiliar) == 1.5 / 4
    assert metrics.at_pass_rate(familiar, unfamiliar, 1.0) == (0.5, 0.5)


def test_aurc_is_the_mean_over_all_orders_of_ties():
    doubt, risk = np.array([0.3, 0.1, 0.3, np.inf]), np.array([0.2, 0.0, 0.6, 1.0])
    orders = [
        order for order in itertools.permutations(range(4)) if (np.diff(doubt[list(order)].clip(0, 9)) >= 0).all()
    ]
    expected = np.mean([risk[list(order[:count])].mean() for order in orders for count in range(1, 5)])
    assert metrics.aurc(doubt, risk) == pytest.approx(expected) == pytest.approx((0 + 0.2 + 0.8 / 3 + 0.45) / 4)


def test_rank_statistics_equal_scipys():
    first, second = np.random.default_rng(0).integers(5, size=(2, 30)) / 4
    assert metrics.spearman(first, second) == pytest.approx(stats.spearmanr(first, second).statistic)
    assert np.isnan(metrics.spearman(first, first * 0))
    assert metrics.paired_p(first, second, np.arange(30)) == stats.wilcoxon(first, second).pvalue
    assert (
        metrics.paired_p(first.repeat(2), second.repeat(2), np.arange(30).repeat(2))
        == stats.wilcoxon(first, second).pvalue
    )
    assert metrics.average_precision(np.array([1, 0.5, 0.4, 0]), np.array([1, 0, 1, 0], bool)) == pytest.approx(5 / 6)


def test_the_bootstrap_resamples_whole_patients():
    values = np.random.default_rng(0).standard_normal(100)
    copies = values.repeat(5)
    resampled = metrics.bootstrap(lambda cases: copies[cases].mean(), np.arange(100).repeat(5))
    assert resampled.std() == pytest.approx(stats.sem(values), rel=0.1)
    assert metrics.bootstrap_p(np.ones(999)) == 0.002
    assert metrics.bootstrap_p(np.zeros(999)) == 1


def test_a_cases_figures_worked_by_hand():
    mask, labels = np.zeros((2, 20, 1, 1), np.uint8)
    mask[5:8], labels[6:10] = 1, 1  # wrong at 5, 8 and 9; near the structure are 2 to 12
    column = np.array([0.5, 0, 0, 0.25]).reshape(4, 1, 1)
    maps = dict.fromkeys(["error_probability", "uncertainty", "one_pass"], column)
    organ = SavedClass(np.arange(4), column.ravel(), mask[5:9].ravel() > 0, labels[5:9].ravel() > 0)
    saved = SavedMaps(np.s_[5:9, 0:1, 0:1], maps, [organ])
    figures, _ = case_figures(Truth.against(mask, TrueMask(labels), {"organ": [1]}), saved)
    assert figures["dice/organ"] == pytest.approx(4 / 7)
    assert figures["drift"] == pytest.approx(6 / 7 - 4 / 7)
    assert figures["uce/all_zero"] == pytest.approx(3 / 20)
    assert figures["uce_class_std"] == pytest.approx((0.5 + 0.75 + 1) / 20)
    assert figures["uce_near/error_probability"] == pytest.approx((0.5 + 0.75 + 1) / 11)
    assert figures["average_precision_near/error_probability"] == pytest.approx((2 + 3 / 11) / 3)


def test_the_curves_have_the_areas_and_points_of_their_definitions():
    familiar, unfamiliar = np.array([1, 2, 2, 5, np.inf]), np.array([2, 4, np.inf])
    passed_unfamiliar, passed_familiar = metrics.roc(familiar, unfamiliar)
    assert np.trapezoid(passed_familiar, passed_unfamiliar) == pytest.approx(metrics.auroc(familiar, unfamiliar))
    assert metrics.risk_coverage(np.array([3, 1, 2]), np.array([0.6, 0.0, 0.3])) == pytest.approx([0, 0.15, 0.3])
    bins = metrics.binned(np.array([0.0, 0.02, 0.5, 1.0]), np.array([False, True, False, True]))
    np.testing.assert_allclose(metrics.reliability(bins), [[0.01, 0.5, 1], [0.5, 0, 1]])
