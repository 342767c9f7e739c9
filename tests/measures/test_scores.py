import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from monai_unc import ape, cv, depth_groups, fiu_od, fiu_sq, fuzzy_band, pairwise_dice, soft_dice
from monai_unc.metrics.scores import summarise
from monai_unc.metrics.statistics import foreground_channels
from tests.support import class_statistics


def literal_groups(region, spacing):
    inside, outside = np.argwhere(region), np.argwhere(~region)
    depths = [min(math.dist(voxel * spacing, other * spacing) for other in outside) for voxel in inside]
    groups = {}
    for voxel, depth in zip(inside, depths, strict=True):
        share = round(depth / max(depths), 9)
        groups.setdefault(next(k for k in range(1, 11) if (k - 1) / 10 < share <= k / 10), []).append(tuple(voxel))
    return list(groups.values())


def literal_scores(samples, baseline, spacing):
    """The definitions, voxel by voxel, for one sigmoid channel."""
    mean, masks, mask = samples.mean(axis=0), samples > 0.5, baseline > 0.5
    region = mean > 0.5 if (mean > 0.5).any() else mask
    groups = literal_groups(region, spacing)
    widths = [np.mean([np.ptp(samples[:, *voxel]) for voxel in group]) for group in groups]
    means = [np.mean([mean[voxel] for voxel in group]) for group in groups]
    volumes = [each.sum() for each in masks]
    pairs = itertools.combinations(masks, 2)
    return {
        "fiu_od": np.mean(widths),
        "cv": math.sqrt(np.mean([(each - np.mean(volumes)) ** 2 for each in volumes])) / np.mean(volumes),
        "ape": np.mean([-p * math.log(p) for voxel in np.argwhere(region) for p in samples[:, *voxel]]),
        "fiu_sq": 1 - math.sqrt(np.mean([(2 * each - 1) ** 2 for each in means])),
        "pairwise_dice": np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) if (a | b).any() else 1 for a, b in pairs]),
        "soft_dice": 2 * (baseline * mask).sum() / (baseline.sum() + mask.sum()),
    }


def summary(samples, baseline, spacing, activation="sigmoid"):
    classes = class_statistics(samples, baseline, activation)
    return summarise({n: classes[n] for n in foreground_channels(len(classes), activation)}, spacing)


@given(st.integers(0, 999), st.sampled_from([(9, 11), (7, 6, 5), (8, 1, 9)]), st.integers(2, 6))
def test_every_score_equals_its_literal_version(seed, shape, count):
    rng = np.random.default_rng(seed)
    spacing = rng.choice([0.5, 1.0, 1.7, 3.0], len(shape))
    radius = np.linalg.norm(np.indices(shape).T - np.array(shape) // 2, axis=-1).T
    baseline, *samples = 1 / (1 + np.exp(radius - 3 + rng.normal(0, 0.7, (count + 1, *shape))))
    found = summary(np.array(samples)[:, None], baseline[None], spacing).case
    assert found == pytest.approx(literal_scores(np.array(samples), baseline, spacing), abs=1e-6)


def test_worked_values():
    region = np.array([[0, 1, 1, 1, 0]], bool)
    groups = depth_groups(region, (1, 1))
    assert groups.tolist() == [[0, 5, 10, 5, 0]]
    lowest, highest = np.array([[0, 0.4, 0.9, 0.6, 0]]), np.array([[1, 0.8, 1.0, 1.0, 1]])
    assert np.allclose(fuzzy_band(lowest, highest, groups), [[0.5, 1.0], [0.5, 0.9], [0.9, 1.0]])
    assert fiu_od(lowest, highest, groups) == pytest.approx((0.4 + 0.1) / 2)
    assert fiu_sq(np.array([[0, 0.7, 0.9, 0.9, 0]]), groups) == pytest.approx(1 - math.sqrt((0.36 + 0.64) / 2))
    assert ape(np.array([[9, 0.1, 0.2, 0.3, 9]]), region) == pytest.approx(0.2)
    assert cv([8, 12]) == pytest.approx(0.2)
    assert pairwise_dice(np.array([[1, 1, 0], [1, 0, 0], [0, 0, 0], [0, 0, 0]], bool)) == pytest.approx((2 / 3 + 1) / 6)
    assert soft_dice(np.array([0.9, 0.7, 0.4]), np.array([True, True, False])) == pytest.approx(3.2 / 4)


def test_a_region_that_fills_the_image_is_measured_from_the_edge():
    assert depth_groups(np.ones((1, 3, 3), bool), (1, 1, 1)).tolist() == [[[5, 5, 5], [5, 10, 5], [5, 5, 5]]]


def test_the_edge_does_not_count_where_background_exists():
    assert depth_groups(np.array([1, 1, 0], bool), (1,)).tolist() == [10, 5, 0]


def test_an_absent_class_has_no_score_and_leaves_the_mean_alone():
    present = np.array([[[0.1, 0.9, 0.1]], [[0.1, 0.7, 0.1]]])
    samples = np.concatenate([present, np.full_like(present, 0.01)], axis=1)
    scores = summary(samples, samples[0], (1,))
    assert scores.classes[1].scores == dict.fromkeys(["fiu_od", "cv", "ape", "fiu_sq", "soft_dice"]) | {
        "pairwise_dice": 1
    }
    assert scores.case["fiu_od"] == pytest.approx(0.2)


def test_a_class_that_sampling_erases_keeps_its_score():
    samples = np.array([[[0, 0.1, 0]], [[0, 0.7, 0]]])
    assert summary(samples, np.array([[0, 0.9, 0]]), (1,)).case["fiu_od"] == pytest.approx(0.6)


def test_softmax_masks_are_the_argmax_and_the_background_is_not_scored():
    samples = np.array([[[0.3, 0.9], [0.4, 0.05], [0.3, 0.05]]] * 2)
    scores = summary(samples, samples[0], (1,), "softmax")
    assert list(scores.classes) == [1, 2]
    assert scores.classes[1].scores["cv"] == 0


@pytest.mark.parametrize("seed", range(3))
def test_a_scattered_region_has_the_depths_of_the_distance_transform(seed):
    rng, spacing = np.random.default_rng(seed), (0.7, 1.0, 2.5)
    region = rng.random((50, 40, 30)) < 0.002
    region[:9, 10:18, 5:10] = region[-1, -1, -1] = True
    depth = ndimage.distance_transform_edt(region, spacing)
    assert np.array_equal(depth_groups(region, spacing), np.ceil(depth / depth.max() * 10 - 1e-5))
