import copy
import json

import pytest
import torch
from monai.data import MetaTensor
from monai.inferers import SliceInferer, SlidingWindowInferer
from monai.transforms import AsDiscreted

from monai_unc import (
    DropoutWrapper,
    Recipe,
    Site,
    TTAFlip,
    TTANoise,
    TTARotate,
    UncertaintyError,
    UncertaintyInferer,
    load,
)
from monai_unc.inferers import sampler
from monai_unc.inferers.predictor import Predictor
from tests.support import Threshold, save, small_dynunet, smooth_noise

IMAGE = torch.from_numpy(smooth_noise((20, 16, 12)))[None, None]


def uncertainty(network, image=IMAGE, **settings):
    return UncertaintyInferer(**{"samples": 4, **settings})(image, network).map("uncertainty")


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_the_statistics_are_those_of_a_plain_loop(activation):
    network = small_dynunet().eval()
    result = UncertaintyInferer(activation=activation, samples=5, tta="none", seed=7)(IMAGE, network)
    with torch.no_grad():
        logits = torch.cat([DropoutWrapper(network, seed=7)(IMAGE, key=(number, 0)) for number in range(5)])
    samples = logits.softmax(1) if activation == "softmax" else logits.sigmoid()
    torch.testing.assert_close(result.map("mean"), samples.mean(0))
    torch.testing.assert_close(result.map("std"), samples.std(0, correction=0))


@pytest.mark.parametrize(
    ("dims", "windows"), [(3, SlidingWindowInferer((8, 8, 16), 2)), (2, SliceInferer(1, roi_size=(12, 12)))]
)
def test_the_mask_is_the_models_own_whatever_the_recipe(dims, windows):
    network = small_dynunet(dims).eval()
    result = UncertaintyInferer(inferer=windows, samples=2, rate=0.5, placement="global")(IMAGE, network)
    with torch.no_grad():
        assert torch.equal(result.mask, windows(IMAGE, network)[0].argmax(0))
    assert result.map("error_probability").shape == IMAGE.shape[2:]


def test_the_seed_decides_and_the_global_generator_does_not():
    network = small_dynunet()
    first = uncertainty(network, seed=1)
    torch.manual_seed(99)
    assert torch.equal(uncertainty(network, seed=1), first)
    assert not torch.equal(uncertainty(network, seed=2), first)
    assert not torch.equal(uncertainty(network, seed=1, tta="none"), uncertainty(network, seed=2, tta="none"))


def test_batching_does_not_change_the_result(monkeypatch):
    network = small_dynunet()
    together = uncertainty(network, inferer=SlidingWindowInferer(12, sw_batch_size=4), views=2)
    monkeypatch.setattr(sampler, "DRAW_BUDGET", 1)
    torch.testing.assert_close(uncertainty(network, inferer=SlidingWindowInferer(12), views=2), together)


class DeadEnd(Threshold):
    """Has a branch for training, which it runs and then ignores."""

    def __init__(self):
        super().__init__()
        self.aside = torch.nn.Dropout(0.5)

    def forward(self, image):
        self.aside(image)
        return self.conv(image)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"tta": [TTAFlip()]}, "set mirror_axes"),
        ({"tta": [TTAFlip()], "mirror_axes": []}, "use dropout"),
        ({"tta": []}, "use dropout"),
        ({"tta": [TTARotate(0), TTANoise(0)]}, "use dropout"),
        ({"tta": "full", "views": 1}, "use dropout"),
        ({"tta": "flip", "mirror_axes": [2]}, "use dropout"),
        ({"tta": [TTAFlip([0])], "inferer": SliceInferer(0, roi_size=(16, 1))}, "use dropout"),
        ({"tta": "none", "dropout": "signal", "sites": ["conv"], "rate": 0}, "use dropout"),
        ({"tta": "none", "dropout": "signal", "sites": ["aside"]}, "other sites"),
        ({"tta": "none", "dropout": "native"}, "does not change the network's output"),
    ],
)
def test_samples_that_cannot_vary_are_refused(settings, advice):
    with pytest.raises(UncertaintyError, match=f"nothing varies between samples.*{advice}"):
        uncertainty(DeadEnd(), IMAGE[..., :1], **{"dropout": "none"} | settings)


def test_a_loaded_model_refuses_dropout_that_never_reaches_its_output(tmp_path):
    model = load(DeadEnd(), postprocessing=AsDiscreted("pred", argmax=True), samples=2, dropout="native", tta="none")
    with pytest.raises(UncertaintyError, match="nothing varies between samples"):
        model(save(tmp_path / "scan.nii.gz", IMAGE[0, 0].numpy()))


def test_an_equivariant_network_gets_no_uncertainty_from_flips():
    for settings in ({"dropout": "none"}, {"sites": ["conv"], "rate": 0.0}):
        assert uncertainty(Threshold(), tta="flip", mirror_axes=(0, 1, 2), **settings).max() < 1e-6
    assert uncertainty(small_dynunet(), tta="flip", mirror_axes=(0,), dropout="none").max() > 0.01


def test_a_constant_network_gets_no_uncertainty_from_rotation():
    network = Threshold(gain=0.0)
    network.conv.bias.data[1] = 1.5
    assert uncertainty(network, dropout="none", tta=[TTARotate(45)]).max() < 1e-6


def test_voxels_moved_out_of_view_take_the_unperturbed_prediction():
    recipe = Recipe(samples=2, views=1, dropout="none", tta=[TTARotate(45)], seed=1)
    result = sampler.Sampler(IMAGE[0, ..., 0], Predictor((Threshold(2),), "softmax")).sample(recipe)
    same = result.map("mean")[1] == result.output.softmax(0)[1]
    assert same[0, 0] and same[-1, -1] and not same[5:-5, 5:-5].any()


@pytest.mark.parametrize(
    ("fft_axes", "spacing", "mixes"), [("auto", 4, 0), ("auto", 1, 1), ("all", 4, 1), ("in_plane", 1, 0)]
)
def test_frequency_dropout_stays_within_thick_slices(fft_axes, spacing, mixes):
    image = MetaTensor(IMAGE.clone(), affine=torch.diag(torch.tensor([1.0, 1, spacing, 1])))
    image[..., 5] = 0
    spread = uncertainty(Threshold(), image, sites=["conv"], tta="none", fft_axes=fft_axes)
    assert (spread[..., 5].max() > 1e-4) == bool(mixes)


def test_samples_take_the_folds_in_turn_and_flips_reuse_the_masks_passes():
    folds = (Threshold(level=-1.0), Threshold(level=1.0))
    predictor = Predictor(folds, "softmax", mirror_axes=(0, 2), averages_mirrors=True)
    spread = (torch.sigmoid(4 * IMAGE + 4) - torch.sigmoid(4 * IMAGE - 4))[0, 0] / 2
    flips = sampler.Sampler(IMAGE[0], predictor).sample(Recipe(dropout="none", tta="flip"))
    assert flips.samples == 8
    for result in (flips, sampler.Sampler(IMAGE[0], predictor).sample(Recipe(samples=6, dropout="none", tta="none"))):
        torch.testing.assert_close(result.map("uncertainty"), spread)
        torch.testing.assert_close(result.output[1], 4 * IMAGE[0, 0])


@pytest.mark.parametrize("fails", [False, True])
def test_weights_modes_and_hooks_are_as_before(fails):
    network, calls = small_dynunet(norm_name="batch"), []
    network.bottleneck.eval()

    def count(*_):
        calls.append(1)
        if fails and len(calls) == 3:
            raise KeyboardInterrupt

    def state():
        modules = list(network.modules())
        return [
            (each.training, len(each._forward_hooks), len(each._forward_pre_hooks), *vars(each)) for each in modules
        ]

    network.output_block.register_forward_hook(count)
    before, weights = state(), copy.deepcopy(network.state_dict())
    if fails:
        with pytest.raises(KeyboardInterrupt):
            uncertainty(network, placement="global", views=1)
    else:
        uncertainty(network, placement="global", views=1)
    assert state() == before
    torch.testing.assert_close(network.state_dict(), weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"samples": 1}, "samples is 1, but should be greater than or equal to 2"),
        ({"samples": 10**6}, "less than or equal to 1000"),
        ({"samples": True}, "valid integer"),
        ({"rate": 8}, "rate is 8, but should be less than 1"),
        ({"views": 31}, "cannot exceed samples"),
        ({"placement": "middle"}, "'encoder', 'decoder' or 'global'"),
        ({"tta": "some"}, "must be light, full, flip, none"),
        ({"tta": [{"_target_": "os.system"}]}, "takes only TTAFlip"),
        ({"tta": "flip"}, "mirror_axes is not set"),
        ({"sample": 3}, "no setting 'sample'"),
        ({"activation": "relu"}, "softmax or sigmoid"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(UncertaintyError, match=message):
        UncertaintyInferer(**settings)(IMAGE, small_dynunet())


def test_outputs_that_cannot_be_right_are_refused():
    with pytest.raises(UncertaintyError, match="must be sigmoid"):
        uncertainty(small_dynunet(out_channels=1))
    with pytest.raises(UncertaintyError, match="not finite"):
        uncertainty(Threshold(gain=float("nan")), dropout="none")


def test_a_recipe_with_transforms_survives_json():
    recipe = Recipe(tta=[TTARotate(5), TTANoise()])
    assert Recipe(**recipe.model_dump(mode="json")) == recipe
    assert recipe.transforms()[0].degrees == 5


class ChannelsLast(Threshold):
    def __init__(self):
        super().__init__()
        self.last = torch.nn.Identity()

    def forward(self, image):
        return self.last(self.conv(image).movedim(1, -1)).movedim(-1, 1)


def test_a_site_keeps_its_layout():
    expected = uncertainty(ChannelsLast(), sites=["conv"])
    torch.testing.assert_close(uncertainty(ChannelsLast(), sites=[Site("last", channels_last=True)]), expected)


def test_a_recipe_stores_names_as_names_and_layouts_as_objects():
    assert Recipe(sites=["a", Site("b")]).model_dump()["sites"] == Recipe(sites="a, b").sites == ["a", "b"]
    recipe = Recipe(sites=["a", Site("b", item=1, tokens=(4, 6))])
    assert Recipe(**json.loads(recipe.model_dump_json())) == Recipe(**recipe.model_dump()) == recipe
    for wrong, message in (({"module": "a", "last": True}, "no setting 'last'"), ({"item": 1}, "module is missing")):
        with pytest.raises(UncertaintyError, match=message):
            Recipe(sites=[wrong])


class FullPrecision(Threshold):
    def forward(self, image):
        with torch.autocast("cpu", enabled=False):
            return self.conv(image)


def test_autocast_reaches_the_network_and_nothing_else():
    inferer, network = UncertaintyInferer(samples=4, sites=["conv"]), small_dynunet().eval()
    expected = inferer(IMAGE, FullPrecision())
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        result = inferer(IMAGE, FullPrecision())
        assert torch.equal(result.map("uncertainty"), expected.map("uncertainty"))
        assert result.scores().case == expected.scores().case
        halved = UncertaintyInferer(samples=2)(IMAGE, network)
        assert torch.equal(halved.output, network(IMAGE)[0].float())
        assert halved.map("mean").dtype == torch.float32
