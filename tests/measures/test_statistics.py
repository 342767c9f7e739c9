import numpy as np
import pytest
import torch
from scipy.special import entr, expit

from monai_unc.measures.statistics import RunningStatistics


@pytest.mark.parametrize("count", [1, 12, 1000])
def test_compact_statistics_take_less_room_and_stay_right_over_many_samples(count):
    rng = np.random.default_rng(count)
    drift = np.linspace(-1, 1, count)[:, None]
    samples = expit(rng.normal(0, 4, 300) + drift + rng.normal(0, 0.5, (count, 300))).astype(np.float32)
    statistics = RunningStatistics("sigmoid", compact=True)
    for each in samples:
        statistics.update(torch.from_numpy(each))
    found = statistics.result()
    expected = {"minimum": samples.min(axis=0), "maximum": samples.max(axis=0), "entropy_term": entr(samples).mean(0)}
    for name, values in expected.items():
        assert found[name].itemsize == 2 and np.abs(found[name] - values).max() < 3e-4
    assert np.abs(found["entropy"] - (entr(samples) + entr(1 - samples)).mean(axis=0)).max() < 1e-3
    assert np.allclose(found["std"], samples.std(axis=0), atol=1e-5)
