import numpy as np
import pytest
import torch
from scipy import stats

from monai_unc.measures.maps import SAMPLE_MAPS, error_probability
from monai_unc.measures.statistics import RunningStatistics


def streamed(samples, activation):
    statistics = RunningStatistics(activation)
    for sample in samples:
        statistics.update(sample)
    return statistics


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_streamed_maps_equal_those_of_the_stacked_samples(activation):
    logits = torch.randn(7, 3, 5, 6, generator=torch.Generator().manual_seed(0)) * 20
    samples = logits.softmax(1) if activation == "softmax" else logits.sigmoid()
    stack = samples.double().numpy()
    mean = stack.mean(axis=0)
    if activation == "softmax":
        entropy = stats.entropy(mean)
        information = entropy - stats.entropy(stack, axis=1).mean(axis=0)
    else:
        entropy = stats.bernoulli.entropy(mean).max(axis=0)
        information = (stats.bernoulli.entropy(mean) - stats.bernoulli.entropy(stack).mean(axis=0)).max(axis=0)
    expected = {
        "uncertainty": stack.std(axis=0).max(axis=0),
        "mean": mean,
        "std": stack.std(axis=0),
        "entropy": entropy,
        "mutual_information": information,
        "range": np.ptp(stack, axis=0).max(axis=0),
    }
    statistics = streamed(samples, activation)
    for name, compute in SAMPLE_MAPS.items():
        np.testing.assert_allclose(compute(statistics), expected[name], atol=3e-6, err_msg=name)


def test_a_small_spread_near_one_is_not_lost():
    samples = torch.tensor([0.9999, 0.99992] * 50).view(-1, 1, 1)
    assert streamed(samples, "sigmoid").std.item() == pytest.approx(1e-5, rel=0.02)


def test_error_probability_follows_the_delivered_mask():
    mean = np.array([[0.2, 0.1], [0.7, 0.6], [0.1, 0.3]], np.float32)
    mask = np.array([[1, 0], [0, 1], [0, 0]], bool)  # postprocessing removed the first voxel
    assert error_probability(zip(mean, mask, strict=True), "softmax") == pytest.approx([0.8, 0.4])
    mean[2, 1] = 0.45
    assert error_probability(zip(mean[1:], mask[1:], strict=True), "sigmoid") == pytest.approx([0.7, 0.45])
