import numpy as np
import pytest
import torch
from scipy.special import entr, expit

from monai_unc.metrics.statistics import RunningStatistics


@pytest.mark.parametrize("count", [1, 12, 1000])
def test_compact_statistics_take_less_room_and_stay_right_over_many_samples(count):
    rng = np.random.default_rng(count)
    drift = np.linspace(-1, 1, count)[:, None]
    samples = expit(rng.normal(0, 4, 300) + drift + rng.normal(0, 0.5, (count, 300))).astype(np.float32)
    statistics = RunningStatistics("sigmoid", torch.device("cpu"), compact=True)
    statistics.extend(torch.zeros(300))
    for each in samples:
        statistics.update(torch.from_numpy(each))
    found = {name: values.numpy() for name, values in statistics.result().items()}
    expected = {"minimum": samples.min(axis=0), "maximum": samples.max(axis=0), "entropy_term": entr(samples).mean(0)}
    for name, values in expected.items():
        assert found[name].itemsize == 2 and np.abs(found[name] - values).max() < 3e-4
    assert np.abs(found["entropy"] - (entr(samples) + entr(1 - samples)).mean(axis=0)).max() < 1e-3
    assert np.allclose(found["std"], samples.std(axis=0), atol=1e-5)


@pytest.mark.parametrize("rest", [0.0, 1.0])
def test_elements_that_join_late_count_as_certain_in_the_earlier_samples(rest):
    samples, lengths = np.random.default_rng(0).random((4, 12), np.float32), [3, 3, 7, 10]
    statistics = RunningStatistics("softmax", torch.device("cpu"))
    for each, before, length in zip(samples, [0, *lengths], lengths, strict=False):
        each[length:] = rest
        statistics.extend(torch.full([length - before], rest))
        statistics.update(torch.from_numpy(each[:length]))
    statistics.extend(torch.full([2], rest))
    found = statistics.result()
    for name, figure in {"minimum": np.min, "maximum": np.max, "mean": np.mean, "std": np.std}.items():
        np.testing.assert_allclose(found[name], figure(samples, axis=0), atol=1e-6, err_msg=name)
