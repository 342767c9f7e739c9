"""Each shortcut against the plain path."""

import weakref

import numpy as np
import pytest
import torch
from monai.inferers import SlidingWindowInferer
from monai.networks import nets
from torch.nn.utils import parametrizations, prune

from monai_unc import UncertaintyInferer
from monai_unc.inferers import sampler
from monai_unc.inferers.predictor import Predictor
from monai_unc.inferers.statistics import TOLERANCE
from tests.models.hosts import QUICK, host, step
from tests.support import (
    Threshold,
    oblique_affine,
    record,
    save,
    small_dynunet,
    smooth_noise,
    treat_every_image_as_large,
    volume,
)

MAPS = ("uncertainty", "error_probability", "mean", "std", "range", "entropy", "mutual_information")


def two_balls(shape=(48, 40, 24)):
    distances = [np.linalg.norm(np.indices(shape).T - centre, axis=-1).T for centre in ((10, 12, 9), (14, 26, 12))]
    return torch.tensor(np.clip(5 - np.minimum(*distances), -3, 3) + 0.1 * smooth_noise(shape)).float()[None, None]


@pytest.mark.parametrize(
    "build",
    [
        small_dynunet,
        lambda: small_dynunet(2),
        lambda: nets.DynUNet(
            3, 1, 2, [3, 3, 3], [1, [1, 2, 2], 2], [[1, 2, 2], 2], [12, 20, 9], res_block=True, trans_bias=True
        ),
        lambda: nets.SegResNet(init_filters=4, norm=("group", {"num_groups": 2})),
        lambda: nets.UNet(3, 1, 2, (4, 10, 8), (2, 2), num_res_units=1, norm="batch"),
    ],
)
def test_cpu_kernels_and_shared_skips_give_torchs_own_result(build):
    network = build()
    for tensor in network.state_dict().values():  # norms start as the identity
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
    image = torch.randn(1, 1, *[16] * getattr(network, "spatial_dims", 3)) + 3
    assert Predictor((network,), "softmax").uses_cpu_kernels
    fast, plain = (
        UncertaintyInferer(samples=4, views=1, seed=3, cpu_kernels=on)(image, network) for on in (True, False)
    )
    with torch.no_grad():
        assert torch.equal(plain.output, network.eval()(image)[0])
    torch.testing.assert_close(fast.output, plain.output, atol=1e-4, rtol=1e-4)
    for name in ("mean", "std"):
        torch.testing.assert_close(fast.map(name), plain.map(name), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "derive",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        torch.nn.utils.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    ],
    ids=["weight_norm", "spectral_norm", "hook", "pruning"],
)
def test_weights_that_each_pass_derives_anew_are_not_kept(derive, monkeypatch):
    network, image = small_dynunet(2).eval(), torch.randn(1, 1, 16, 16)
    layers = [module for module in network.modules() if isinstance(module, torch.nn.Conv2d)]
    for layer in layers:
        derive(layer)
    convolve, copies, alive = torch.mkldnn_convolution, [], []

    def counting(features, kernels, *settings):
        copies.append(weakref.ref(kernels))
        alive.append(len({id(copy()) for copy in copies if copy() is not None}))
        return convolve(features, kernels, *settings)

    monkeypatch.setattr(torch, "mkldnn_convolution", counting)
    fast, plain = (UncertaintyInferer(samples=6, views=1, cpu_kernels=on)(image, network) for on in (True, False))
    assert 0 < max(alive) <= 2 * len(layers) < len(copies)
    for name in ("mean", "std"):
        torch.testing.assert_close(fast.map(name), plain.map(name), atol=1e-4, rtol=0)


def test_a_predictor_says_when_the_cpu_kernels_do_not_apply():
    assert not Predictor((small_dynunet(),), "softmax", cpu_kernels=False).uses_cpu_kernels
    assert not Predictor((small_dynunet().double(),), "softmax").uses_cpu_kernels
    assert not Predictor((Threshold(),), "softmax").uses_cpu_kernels


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("settings", [{}, {"tta": "flip"}, {"probe": 3}], ids=["full", "flips", "probing"])
def test_statistics_on_possible_foreground_equal_those_on_all(monkeypatch, activation, settings):
    network = Threshold()
    network.conv.bias.data[0] = -20.0 * (activation == "sigmoid")
    common = {"activation": activation, "samples": 12, "dropout": "none", "mirror_axes": (0, 1)}
    everywhere = UncertaintyInferer(16, **common | settings | {"probe": 0})(two_balls(), network)
    treat_every_image_as_large(monkeypatch)
    sparse = UncertaintyInferer(16, **common | settings)(two_balls(), network)
    assert len(sparse.classes[1].voxels) < len(everywhere.classes[1].voxels) / 10
    assert torch.equal(sparse.mask, everywhere.mask)
    for name in MAPS:
        bound = 0.01 if "probe" in settings or name in ("entropy", "mutual_information") else TOLERANCE
        torch.testing.assert_close(sparse.map(name), everywhere.map(name), atol=bound, rtol=0)
    assert sparse.scores().case == pytest.approx(everywhere.scores().case, abs=1e-4)
    assert (sparse.probed_only > 0.9) == ("probe" in settings)


def test_an_image_of_certain_background_has_no_uncertainty_and_no_score():
    result = UncertaintyInferer(samples=3, probe=1, dropout="none")(torch.full((1, 1, 8, 8, 8), -9.0), Threshold())
    assert (result.map("uncertainty").max(), result.scores().case["fiu_od"]) == (0, None)


def test_skipped_windows_do_not_change_the_draws_of_the_others(monkeypatch):
    monkeypatch.setattr(sampler, "DRAW_BUDGET", 2**20)
    settings = {"inferer": SlidingWindowInferer(12, 3), "samples": 8, "sites": ["conv"], "rate": 0.01, "views": 2}
    every, probing = (UncertaintyInferer(probe=probe, **settings)(two_balls(), Threshold(gain=9.0)) for probe in (0, 5))
    assert probing.probed_only > 0.5
    own = probing.classes[1]
    np.testing.assert_allclose(own.std, every.map("std")[1].flatten()[own.voxels.index], atol=TOLERANCE)


def test_a_large_scans_files_equal_those_of_the_dense_path(cli, tmp_path, monkeypatch):
    scan = save(tmp_path / "scan.nii.gz", two_balls()[0, 0].numpy(), oblique_affine([-1, 1.2, 1.5]))
    bundle = host(
        tmp_path / "host", [step("Orientationd", axcodes="SAR", labels=None), step("Spacingd", pixdim=[1.3] * 3)]
    )
    options = [*QUICK, "--dropout", "none", "--maps", "mean"]
    cli("run", bundle, scan, "-o", tmp_path / "dense", *options)
    treat_every_image_as_large(monkeypatch)
    cli("run", bundle, scan, "-o", tmp_path / "sparse", *options)
    for kind in ("seg", "uncertainty", "error_probability", "mean"):
        np.testing.assert_allclose(
            *(volume(tmp_path / out, "scan", kind) for out in ("dense", "sparse")), atol=TOLERANCE
        )
    assert record(tmp_path / "sparse", "scan")["scores"] == pytest.approx(
        record(tmp_path / "dense", "scan")["scores"], abs=1e-4
    )
