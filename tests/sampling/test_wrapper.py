import pytest
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from monai.networks import nets
from torch import nn

from monai_unc import DropoutWrapper, FrequencyDropout, SignalDropout, Site, UncertaintyError, UncertaintyInferer
from tests.support import small_dynunet


def staged(kind):
    return kind(1, 3, [4, 6, 8], nn.Conv3d, 3, [1, 2, 2], 1, 2, 1, norm_op=nn.InstanceNorm3d, nonlin=nn.ReLU)


#: Each network, and the width of the maps at its encoder and decoder sites for an input 32 wide.
NETWORKS = {
    "PlainConvUNet": (lambda: staged(PlainConvUNet), [32, 16, 8], [16]),
    "ResidualEncoderUNet": (lambda: staged(ResidualEncoderUNet), [32, 16, 8], [16]),
    "UNet": (lambda: nets.UNet(3, 1, 2, (2, 4, 6, 8), (2, 2, 2), num_res_units=1), [16, 8, 4, 4], [8, 16]),
    "DynUNet": (small_dynunet, [32, 16, 8], [16]),
    "SegResNet": (lambda: nets.SegResNet(), [32, 16, 8, 4], [8, 16]),
    "SegResNetDS": (lambda: nets.SegResNetDS(init_filters=2, blocks_down=(1, 1, 1)), [32, 16, 8], [16]),
    "BasicUNet": (lambda: nets.BasicUNet(features=(2,) * 6), [32, 16, 8, 4, 2], [4, 8, 16]),
    "AttentionUnet": (lambda: nets.AttentionUnet(3, 1, 2, (4, 4, 6, 8), (2, 2, 2)), [32, 16, 8, 4], [8, 16]),
    "UNETR": (lambda: nets.UNETR(1, 2, 32, 2, hidden_size=12, mlp_dim=8, num_heads=2), [2] * 12, [4, 8, 16]),
    "SwinUNETR": (lambda: nets.SwinUNETR(1, 2, feature_size=12, norm_name="batch"), [8, 4, 2, 1, 1], [2, 4, 8, 16]),
    "DynUNet inside another module": (lambda: nn.Sequential(small_dynunet(), nn.Identity()), [32, 16, 8], [16]),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_blocks_of_known_networks_fire_and_change_the_output(name):
    build, encoder, decoder = NETWORKS[name]
    network, image = build().eval(), torch.randn(1, 1, 32, 32, 32)
    with torch.no_grad():
        usual = network(image)
        for placement, widths in {"encoder": encoder, "decoder": decoder, "global": encoder + decoder}.items():
            wrapper = DropoutWrapper(network, placement=placement)
            assert not torch.equal(wrapper(image), usual)
            assert [shape[-1] for shape in wrapper.fired.values()] == widths


@pytest.mark.parametrize("placement", ["encoder", "decoder"])
@pytest.mark.parametrize("name", NETWORKS)
def test_replayed_draws_equal_whole_passes(name, placement):
    assert_samples_are_whole_passes(NETWORKS[name][0](), torch.randn(1, 1, 32, 32, 32), placement=placement)


def assert_samples_are_whole_passes(network, image, **settings):
    result = UncertaintyInferer(samples=2, tta="none", **settings)(image, network)
    with torch.no_grad():
        samples = torch.cat([DropoutWrapper(network, seed=0, **settings)(image, key=(n, 0)) for n in range(2)]).softmax(
            1
        )
    torch.testing.assert_close(result.map("mean"), samples.mean(0), atol=1e-4, rtol=0)
    torch.testing.assert_close(result.map("std"), samples.std(0, correction=0), atol=1e-4, rtol=0)


class InPlace(nn.Module):
    """Changes cached tensors, ignores a result, and calls one module on both sides of the site."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.site, self.last = (nn.Conv2d(2, 2, 1) for _ in range(4))
        self.relu = nn.ReLU(inplace=True)
        self.inner = nn.Conv2d(2, 2, 1)
        self.untouched = nn.Sequential(self.inner)

    def forward(self, image):
        kept = self.untouched(image)
        features = self.first(kept)
        self.relu(features)
        skip = self.second(features)
        skip += self.site(skip)
        return self.last(self.relu(skip)) + features + kept


def test_replay_minds_in_place_changes():
    assert_samples_are_whole_passes(InPlace(), torch.randn(1, 2, 6, 6), sites=["site"], rate=0.3)


def test_the_skip_connection_carries_the_perturbed_map():
    network, seen = small_dynunet(), {}
    network.downsamples[0].register_forward_pre_hook(lambda _, inputs: seen.update(down=inputs[0]))
    network.upsamples[-1].register_forward_pre_hook(lambda _, inputs: seen.update(skip=inputs[1]))
    DropoutWrapper(network, dropout="signal", placement="encoder", rate=0.5)(torch.randn(1, 1, 8, 8, 8))
    assert torch.equal(seen["down"], seen["skip"])
    assert (seen["skip"] == 0).float().mean() == pytest.approx(0.5, abs=0.05)


def test_a_key_repeats_a_draw_and_calls_without_one_differ():
    wrapper, image = DropoutWrapper(small_dynunet(2)), torch.randn(1, 1, 16, 16)
    assert torch.equal(wrapper(image, key=(3, 1)), wrapper(image, key=(3, 1)))
    assert not torch.equal(wrapper(image, key=(3, 1)), wrapper(image, key=(3, 2)))
    assert not torch.equal(wrapper(image), wrapper(image))


@pytest.mark.parametrize("layer", [nn.Dropout, nn.Dropout2d])
def test_native_dropout_acts_as_in_training_while_batch_norm_does_not(layer):
    network = nn.Sequential(nn.BatchNorm2d(2000, eps=1e-12), layer(0.2))
    state = torch.get_rng_state()
    result = DropoutWrapper(network, dropout="native", seed=0)(torch.ones(1, 2000, 2, 2))
    assert result.unique().tolist() == [0, 1.25]
    assert result.mean().item() == pytest.approx(1, abs=0.04)
    assert (result.std((2, 3)) == 0).all() == (layer is nn.Dropout2d)
    assert network[0].num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), state)


def test_tokens_are_transformed_on_their_grid():
    maps = torch.randn(1, 5, 4, 6)
    network = nn.Sequential(nn.Identity())
    expected = DropoutWrapper(network, sites=["0"], rate=0.3, seed=0)(maps)
    tokens = DropoutWrapper(network, sites=[Site("0", tokens=(4, 6))], rate=0.3, seed=0)(
        maps.flatten(2).transpose(1, 2)
    )
    torch.testing.assert_close(tokens, expected.flatten(2).transpose(1, 2))


class Unknown(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.spare = nn.Conv2d(1, 2, 1), nn.Conv2d(1, 2, 1)

    def forward(self, image):
        return self.body(image)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sites": ["head"]}, "no module 'head'; candidates are body, spare"),
        ({"sites": ["body", "spare"]}, "never calls spare"),
        ({"dropout": "native"}, "no dropout layers"),
        ({"dropout": "fourier"}, "must be one of frequency, signal"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(UncertaintyError, match=message):
        DropoutWrapper(Unknown(), **settings)(torch.ones(1, 1, 4, 4))


@pytest.mark.parametrize("kind", ["wrapper", "signal", "frequency"])
def test_dropout_without_a_seed_follows_torchs(kind):
    wrapper = DropoutWrapper(torch.nn.Sequential(torch.nn.Identity()), sites=["0"], rate=0.3)
    layer = {"wrapper": wrapper, "signal": SignalDropout(0.3), "frequency": FrequencyDropout(0.3)}[kind]
    image, outputs = torch.randn(1, 2, 8, 8), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outputs.append(torch.stack([layer(image), layer(image)]))
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])
    assert not torch.equal(*outputs[0])


def test_each_site_drops_independently():
    network = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Identity())
    kept = DropoutWrapper(network, dropout="signal", sites=["0", "1"], rate=0.5, seed=0)(torch.ones(1, 1, 100, 100))
    assert float(kept.mean()) == pytest.approx(0.25, abs=0.02)  # with the same mask at both sites, half would be kept
