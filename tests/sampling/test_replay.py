"""Replay must never change a result, and must still save the encoder's time."""

import time

import pytest
import torch
from monai.inferers import SlidingWindowInferer
from torch import nn

from monai_unc import Recipe, UncertaintyInferer
from monai_unc.inferers import sampler
from monai_unc.inferers.predictor import Predictor
from tests.sampling.stateful import WAYS, Encoder, Stateful, Stateless

IMAGE = torch.randn(1, 1, 16, 16, generator=torch.Generator().manual_seed(0))
SETTINGS = {"roi_size": 8, "samples": 3, "sites": ["site"], "tta": "none"}


def assert_alike(network, reference, image=IMAGE, **settings):
    result, expected = (UncertaintyInferer(**SETTINGS | settings)(image, each) for each in (network, reference))
    torch.testing.assert_close(result.output, expected.output)
    for name in ("mean", "std"):
        torch.testing.assert_close(result.map(name), expected.map(name))


@pytest.mark.parametrize("way", WAYS)
def test_a_network_with_state_gets_the_maps_of_its_stateless_twin(way):
    network = Stateful(way)
    assert_alike(network, Stateless(), IMAGE[..., :8, :8])  # one window shows no stale state, and must not clear it
    assert_alike(network, Stateless())
    assert_alike(Stateful(way), Stateless(), tta="full", views=1)


def test_at_rate_0_the_samples_are_the_models_own_output():
    network, image = Stateful("attribute"), IMAGE.clone()
    image[..., :8, :] = 0  # the first windows are blank
    windows = SlidingWindowInferer(8, overlap=0.5, mode="gaussian")
    recipe = Recipe(samples=3, sites=["site"], tta="none", rate=0.0)
    result = sampler.Sampler(image[0], Predictor((network,), "softmax", windows)).sample(recipe)
    with torch.no_grad():
        expected = windows(image, network)[0]
    torch.testing.assert_close(result.map("mean"), expected.softmax(0))


def test_a_network_that_gains_state_is_proved_again():
    network, reference = Stateful("attribute"), Stateless()
    network.forward = lambda image: Stateless.forward(network, image)
    assert_alike(network, reference)
    del network.forward
    assert_alike(network, reference)


class NotesBlanks(Encoder):
    def forward(self, image):
        self.blank = not image.any()
        return super().forward(image)


class Gated(Stateless):
    def __init__(self, keeps_state):
        super().__init__()
        self.encoder, self.keeps_state = NotesBlanks(), keeps_state

    def forward(self, image):
        output = super().forward(image)
        return output * (0.1 if (self.encoder.blank if self.keeps_state else not image.any()) else 1)


def test_state_that_only_some_windows_change():
    image = IMAGE.clone()
    image[..., 8:, :] = 0
    assert_alike(Gated(True), Gated(False), image)


class Slow(nn.Module):
    SECONDS = 0.3

    def forward(self, image):
        time.sleep(self.SECONDS)
        return image


def test_a_slow_encoder_costs_one_pass_a_scan_and_one_for_the_proof(monkeypatch):
    monkeypatch.setattr(sampler, "DRAW_BUDGET", 1)  # as for a large volume, whose draws do not fit in one batch
    weights, inferer = Stateless(), UncertaintyInferer(samples=8, sites=["1.site"], tta="none")
    for passes in (2, 1):
        start = time.perf_counter(), time.process_time()
        inferer(IMAGE * passes, nn.Sequential(Slow(), weights))  # wrapped anew for each scan, as MedSAM is
        assert time.perf_counter() - start[0] < (passes + 0.9) * Slow.SECONDS + 3 * (time.process_time() - start[1])
