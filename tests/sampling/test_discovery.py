import numpy as np
import pytest
import torch
from monai.networks import nets

from monai_unc import DropoutWrapper, UncertaintyInferer, load
from monai_unc.inferers.rate import STRONGEST, WEAKEST
from monai_unc.networks import sites
from tests.models.hosts import host
from tests.sampling import unknown_networks as unknown
from tests.support import Threshold, record, save, smooth_noise

IMAGE = torch.from_numpy(smooth_noise((64, 32)))[None, None]


def found(network, placement):
    wrapper = DropoutWrapper(network, placement=placement)
    with torch.no_grad():
        wrapper(IMAGE)
    return wrapper.fired


@pytest.mark.parametrize(
    ("build", "encoder", "decoder"),
    [
        (unknown.dilated_stack, "1 3 5 7", "9 11 13"),
        (unknown.TwoHalves, " ".join(f"encoder.levels.{n}" for n in range(4)), "ups.0 ups.1"),
        (lambda: unknown.Level(3), "down inner.down inner.inner.down inner.inner.inner", "inner.inner.up inner.up"),
        (unknown.NestedUs, "down.0 down.1 down.2 down.3", "up.0 up.1"),
        (unknown.Transformer, "embed blocks.0 blocks.1", "blocks.2 blocks.3 blocks.4"),
        (
            lambda: nets.BasicUNetPlusPlus(2, 1, 3, (4,) * 6),
            "conv_0_0 conv_1_0 conv_2_0 conv_3_0 conv_4_0",
            "upcat_1_1 upcat_2_1 upcat_1_2 upcat_3_1 upcat_2_2 upcat_1_3",
        ),
    ],
)
def test_the_steps_of_an_unknown_network_are_found_and_sampled(build, encoder, decoder):
    torch.manual_seed(0)
    network = build().eval()
    assert (list(found(network, "encoder")), list(found(network, "decoder"))) == (encoder.split(), decoder.split())
    result = UncertaintyInferer(samples=3, tta="none")(IMAGE, network)
    with torch.no_grad():
        own = network(IMAGE)
    torch.testing.assert_close(result.output, (own[0] if isinstance(own, list) else own)[0], atol=1e-4, rtol=1e-4)
    assert result.map("uncertainty").max() > 0


def test_tokens_lie_on_their_grid_without_the_class_token():
    assert found(unknown.Transformer(), "decoder")["blocks.2"] == (1, 8, 16, 8)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nets.UNet(2, 1, 3, (4, 8, 16, 16), (2, 2, 2), num_res_units=2),
        lambda: nets.DynUNet(2, 1, 3, [3] * 4, [1, 2, 2, 2], [2] * 3, [4] * 4),
        lambda: nets.SegResNet(2),
    ],
)
def test_watching_a_known_network_finds_the_decoder_that_is_written_down_for_it(build, monkeypatch):
    written = found(build(), "decoder")
    monkeypatch.setattr(sites, "_FINDERS", {})
    assert found(build(), "decoder") == written


def weighted(share):
    """A threshold on the image, to which a noisy branch adds ``share`` times what dropout does to its features."""

    class Branched(Threshold):
        def __init__(self):
            super().__init__(2)
            self.branch = torch.nn.Sequential(*(torch.nn.Conv2d(2, 2, 1, bias=False) for _ in range(3)))
            for layer in self.branch:
                torch.nn.init.dirac_(layer.weight)

        def forward(self, image):
            logits = self.conv(image)
            return logits + share * (self.branch(logits) - logits)

    return Branched()


@pytest.mark.parametrize(("share", "direction"), [(0.06, 1), (0.5, 0), (8, -1)])
def test_a_rate_that_is_far_too_weak_or_strong_is_brought_within_bounds(share, direction):
    result = UncertaintyInferer(samples=2, tta="none")(IMAGE, weighted(share))
    assert np.sign(result.rate - 0.08) == direction
    own = result.classes[1]
    change = ((own.minimum - own.baseline).abs() + (own.maximum - own.baseline).abs()).sum() / 2
    assert WEAKEST / 2 < change / own.baseline.minimum(1 - own.baseline).sum() < 2 * STRONGEST
    assert UncertaintyInferer(samples=2, tta="none", rate=0.08)(IMAGE, weighted(share)).rate == 0.08


def test_the_case_records_an_adapted_rate_and_a_chosen_rate_or_site_is_kept(tmp_path):
    scan = save(tmp_path / "scan.nii.gz", IMAGE[0, 0, :, :, None].numpy(), np.eye(4))
    for name, settings in {"adapted": {}, "rate": {"rate": 0.08}, "site": {"sites": ["branch.1"]}}.items():
        load(weighted(8), activation="softmax", samples=2, **settings)(scan).save(tmp_path / name)
    assert record(tmp_path / "adapted", "scan")["adapted_rate"] < 0.03
    assert [record(tmp_path / name, "scan")["adapted_rate"] for name in ("rate", "site")] == [None, None]


def test_check_shows_the_sites_that_were_found(cli, tmp_path):
    scan = save(tmp_path / "scan.nii.gz", smooth_noise((12, 10, 8)), np.eye(4))
    printed = cli("check", host(tmp_path / "host"), scan)
    assert "conv (2 x 12 x 10 x 8)" in printed
    assert "found by watching" in printed
