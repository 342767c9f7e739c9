import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor
from monai.transforms import Flip

from monai_unc import FrequencyDropout, SignalDropout, UncertaintyError
from monai_unc.networks import dropout


def plain(features, keep, axes, preserve_dc=True):
    """The paper's layer: a mask on the full complex spectrum."""
    if preserve_dc:
        keep[tuple(0 if axis in axes else slice(None) for axis in range(keep.ndim))] = 1
    return torch.fft.ifftn(torch.fft.fftn(features, dim=axes) * keep, dim=axes).real


@given(
    st.lists(st.integers(1, 8), min_size=2, max_size=3),
    st.sets(st.integers(0, 2), min_size=1),
    st.sampled_from([0.01, 0.3, 0.9]),
    st.booleans(),
    st.integers(0, 99),
)
def test_the_fast_layer_equals_the_plain_one_under_the_same_mask(shape, chosen, rate, preserve_dc, seed):
    """An impulse shows the mask, averaged with its mirror's. Taking the plain layer's real part does the same."""
    axes = sorted({2 + axis % len(shape) for axis in chosen})
    features = torch.randn(2, 3, *shape, generator=torch.Generator().manual_seed(seed))
    impulse = torch.zeros_like(features)
    impulse[tuple(0 if axis in axes else slice(None) for axis in range(impulse.ndim))] = 1
    response, fast = (
        FrequencyDropout(rate, axes=axes, preserve_dc=preserve_dc, seed=seed)(image) for image in (impulse, features)
    )
    gains = torch.fft.fftn(response, dim=axes)
    keep = (gains.real * 2).round().clip(0, 2) / 2
    torch.testing.assert_close(gains, keep.cfloat(), atol=1e-5, rtol=0)
    torch.testing.assert_close(fast, plain(features, keep, axes, preserve_dc), atol=1e-5, rtol=0)


@pytest.mark.parametrize("shape", [(4, 6), (5, 3), (4, 5), (3, 4, 4), (2, 3, 5)])
def test_gains_are_distributed_as_the_plain_layers(shape):
    rate, axes = 0.3, tuple(range(2, len(shape) + 2))
    impulse = torch.zeros(1, 20000, *shape)
    impulse[:, :, *[0] * len(shape)] = 1
    keep = torch.rand(impulse.shape, generator=torch.Generator().manual_seed(0)) >= rate
    shares = []
    for output in (FrequencyDropout(rate, seed=0)(impulse), plain(impulse, keep, axes)):
        gains = torch.fft.fftn(output, dim=axes).real[0]
        shares.append(torch.stack([((gains - gain).abs() < 1e-4).float().mean(0) for gain in (0, 0.5, 1)]))
    torch.testing.assert_close(*shares, atol=0.02, rtol=0)
    assert shares[0][:, *[1] * len(shape)].tolist() == pytest.approx([0.09, 0.42, 0.49], abs=0.015)
    assert shares[0][:, *[0] * len(shape)].tolist() == [0, 0, 1]


@pytest.mark.parametrize("rate", [0.001, 0.12, 0.5, 0.9])
def test_masks_are_independent_draws_at_the_rate(rate):
    size, layer = 2**20, SignalDropout(rate, seed=0)
    first, second = (1 - layer(torch.ones(size)).double() for _ in range(2))
    assert first.mean() == pytest.approx(rate, abs=4 * (rate * (1 - rate) / size) ** 0.5)
    for other in (second, *(first.roll(lag) for lag in (1, 2, 64, 4096, 2**16))):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.005


def test_chunks_do_not_change_the_result(monkeypatch):
    features = torch.randn(2, 5, 6, 7)
    whole = FrequencyDropout(0.2, seed=1)(features)
    monkeypatch.setattr(dropout, "CPU_CHUNK", 130)
    torch.testing.assert_close(FrequencyDropout(0.2, seed=1)(features), whole)


def test_energy_is_kept_on_request():
    features = torch.randn(1, 4, 9, 8)
    result = FrequencyDropout(0.4, preserve_energy=True, seed=0)(features)
    torch.testing.assert_close(result.square().sum((2, 3)), features.square().sum((2, 3)))


def test_signal_dropout_zeroes_without_rescaling_in_eval_mode():
    features = torch.full((2, 3, 100, 100), 2.0)
    result = SignalDropout(0.25, seed=0).eval()(features)
    assert result.unique().tolist() == [0, 2]
    assert (result == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert (features == 2).all()


@pytest.mark.parametrize("layer", [FrequencyDropout, SignalDropout])
def test_rates_and_types(layer):
    features = torch.randn(1, 2, 5, 6, 7)
    assert torch.equal(layer(0.0)(features), features)
    assert layer(0.1)(features.bfloat16()).dtype == torch.bfloat16
    with pytest.raises(UncertaintyError, match="rate is 8"):
        layer(8)


@pytest.mark.parametrize("layer", [FrequencyDropout(0.2, seed=0), SignalDropout(0.2, seed=0)])
def test_a_layer_keeps_the_affine_and_history_of_a_metatensor(layer):
    image = Flip(0)(MetaTensor(torch.randn(2, 6, 5, 4), affine=torch.diag(torch.tensor([2.0, 3, 4, 1]))))
    dropped = layer(image[None])[0]
    assert torch.equal(dropped.affine, image.affine) and len(dropped.applied_operations) == 1
    assert not torch.equal(dropped, image)
