import numpy as np
import pytest
import torch
from scipy import stats

from monai_unc.metrics.statistics import SAMPLE_MAPS, class_error
from tests.support import class_statistics


@pytest.mark.parametrize(("sparse", "bound"), [(False, 3e-6), (True, 0.015)], ids=["dense", "sparse"])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_streamed_maps_equal_those_of_the_stacked_samples(activation, sparse, bound):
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
    classes = class_statistics(samples, samples[0], activation, sparse=sparse)
    for name, compute in SAMPLE_MAPS.items():
        np.testing.assert_allclose(compute(classes, activation), expected[name], atol=bound, err_msg=name)
    for own, mean, std in zip(classes, expected["mean"], expected["std"], strict=True):
        np.testing.assert_allclose(own.voxels.whole(own.mean, own.rest), mean, atol=min(bound, 1e-3))
        np.testing.assert_allclose(own.voxels.whole(own.std), std, atol=min(bound, 1e-3))


def test_a_small_spread_near_one_is_not_lost():
    samples = torch.tensor([0.9999, 0.99992] * 50).view(-1, 1, 1, 1)
    assert class_statistics(samples, samples[0], "sigmoid")[0].std.item() == pytest.approx(1e-5, rel=0.02)


def test_error_probability_follows_the_delivered_mask():
    mean = torch.tensor([[0.2, 0.1], [0.7, 0.6], [0.1, 0.3]])
    mask = torch.tensor([[1, 0], [0, 1], [0, 0]]).bool()  # postprocessing removed the first voxel
    assert class_error(mean, mask, "softmax").amax(0).tolist() == pytest.approx([0.8, 0.4])
    mean[2, 1] = 0.45
    assert class_error(mean[1:], mask[1:], "sigmoid").amax(0).tolist() == pytest.approx([0.7, 0.45])
