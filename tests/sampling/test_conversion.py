"""Passes in OpenVINO against plain torch: the same mask, the same samples but for rounding, or a note."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from monai.inferers import SlidingWindowInferer
from monai.networks import nets
from torch import nn
from torch.nn.utils import parametrizations

from monai_unc import UncertaintyInferer, load
from monai_unc.inferers import conversion
from tests.models.nnunet_folders import configuration, v2_folder, write_case
from tests.sampling import unknown_networks
from tests.sampling.stateful import Stateful, Stateless
from tests.support import MAP_STEP, ROOT, small_dynunet

IMAGE = torch.randn(1, 1, 16, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def at_once(monkeypatch):
    for name in ("WORTHWHILE_WORK", "LEAST_WORK"):
        monkeypatch.setattr(conversion, name, 0)


@pytest.fixture
def in_float32(at_once, monkeypatch):
    """The faster precision then fails its proof, so the samples can be compared closely."""
    monkeypatch.setattr(conversion, "_FOR_SAMPLES", 0)


def fast_and_plain(network, image=IMAGE, **settings):
    settings = {"samples": 3, "seed": 3, "rate": 0.08} | settings
    return (UncertaintyInferer(cpu_kernels=on, **settings)(image, network) for on in (True, False))


def assert_alike(fast, plain, samples=1e-4):
    torch.testing.assert_close(fast.output, plain.output, atol=1e-4, rtol=1e-4)
    assert plain.map("std").max() > 1e-3
    for name in ("mean", "std"):
        torch.testing.assert_close(fast.map(name), plain.map(name), atol=samples, rtol=0)


def with_weight_norm():
    network = unknown_networks.dilated_stack()
    parametrizations.weight_norm(network[0])
    return network


@pytest.mark.parametrize(
    ("build", "dims", "settings"),
    [
        (small_dynunet, 3, {"placement": "global"}),
        (lambda: nets.DynUNet(2, 1, 2, [3] * 3, [1, 2, 2], [2, 2], [4, 6, 8], deep_supervision=True), 2, {}),
        (lambda: nets.SegResNet(2, init_filters=4, norm=("group", {"num_groups": 2})), 2, {"dropout": "signal"}),
        (lambda: nets.UNet(2, 1, 2, (4, 10, 8), (2, 2), norm="batch", dropout=0.2), 2, {"dropout": "native"}),
        (lambda: nets.UNet(2, 1, 2, (4, 10, 8), (2, 2), num_res_units=1), 2, {"dropout": "none"}),
        (with_weight_norm, 2, {"rate": 0.3}),
        (unknown_networks.TwoHalves, 2, {"placement": "global"}),
        (unknown_networks.Transformer, 2, {}),
    ],
)
def test_any_network_gives_torchs_own_output_samples_and_features(build, dims, settings, in_float32):
    torch.manual_seed(0)
    network, image = build(), torch.randn(1, 1, *[16] * dims) + 3
    for tensor in network.state_dict().values():  # norms start as the identity
        if tensor.ndim == 1:
            tensor.add_(torch.empty_like(tensor).uniform_(-0.2, 0.2))
    fast, plain = fast_and_plain(network, image, **settings)
    assert (fast.is_converted, fast.notes, plain.is_converted) == (True, [], False)
    with torch.no_grad():
        own = network.eval()(image)
    torch.testing.assert_close(plain.output, (own[0] if isinstance(own, list) else own)[0], atol=1e-6, rtol=0)
    assert_alike(fast, plain)
    assert fast.sites == plain.sites
    torch.testing.assert_close(fast.features, plain.features, atol=1e-4, rtol=1e-3)


def test_samples_take_the_faster_precision_and_the_mask_does_not(at_once):
    fast, plain = fast_and_plain(small_dynunet(2), inferer=SlidingWindowInferer(8, sw_batch_size=4))
    assert_alike(fast, plain, samples=0.02)
    if torch.cpu._is_avx512_bf16_supported():
        assert (fast.map("std") - plain.map("std")).abs().max() > 1e-4


class Unusual(Stateless):
    """Passes the usual output through ``finish``, which also gets the network and the image."""

    def __init__(self, finish):
        super().__init__()
        self.finish, self.norm, self.last = finish, nn.BatchNorm2d(2, track_running_stats=False), 0.0

    def forward(self, image):
        return self.finish(self, image, super().forward(image))


def remembering(network, _image, output):
    network.last, last = output, network.last
    return output + last


def through_a_view(_network, image, output):
    kept = torch.zeros(2)
    kept[:1].copy_(image.mean())
    return output * (2 if kept.sum() > 0 else 1)


@pytest.mark.parametrize(
    ("finish", "cause", "batch"),
    [
        (lambda _, image, output: output * (2 if image.mean() > 0 else 1), "depend on the image's values", 1),
        (lambda _, image, output: output * torch.tensor(np.abs(image.numpy())), "depend on the image's values", 1),
        (lambda _, image, output: output / image.std().item(), "depend on the image's values", 1),
        (through_a_view, "depend on the image's values", 1),
        (lambda network, _, output: network.norm(output), "output would change", 3),
        (remembering, "output would change", 1),
        (lambda _, __, output: torch.special.bessel_j0(output), "OpenVINO cannot do special_bessel_j0", 1),
    ],
)
def test_what_a_trace_would_get_wrong_runs_in_torch_with_a_note(finish, cause, batch, at_once, capfd):
    settings = {"sites": ["site"], "inferer": SlidingWindowInferer(8, sw_batch_size=batch)}
    fast, plain = fast_and_plain(Unusual(finish), **settings)
    assert not fast.is_converted
    assert cause in fast.notes[0]
    assert_alike(fast, plain)
    assert capfd.readouterr() == ("", "")


def test_state_within_one_pass_is_converted_and_a_users_hook_is_still_called(in_float32):
    fast, plain = fast_and_plain(Stateful("stack"), sites=["site"], roi_size=8)
    assert fast.is_converted
    assert_alike(fast, plain)
    network, seen = Stateless(), []
    network.head.register_forward_hook(lambda *_: seen.append(1))
    assert "hooks" in UncertaintyInferer(samples=3, sites=["site"])(IMAGE, network).notes[0]
    assert len(seen) >= 4


def test_a_network_that_has_changed_is_converted_anew_and_is_not_kept_alive(in_float32):
    network = Unusual(lambda network, _, output: output * network.options["gain"])
    network.options = {"gain": 1.0}
    for change in (dict, lambda: network.head.weight.data.mul_(2), lambda: network.options.update(gain=3.0)):  # noqa: F821
        change()
        fast, plain = fast_and_plain(network, sites=["site"])
        assert fast.is_converted
        assert_alike(fast, plain)
    alive = weakref.ref(network)
    del network, fast, plain
    gc.collect()
    assert alive() is None


def test_conversion_waits_until_the_work_on_one_shape_repays_it(monkeypatch):
    network, inferer = Stateless(), UncertaintyInferer(samples=3, sites=["site"])
    assert not any(inferer(IMAGE, network).is_converted for _ in range(3))
    monkeypatch.setattr(conversion, "LEAST_WORK", 0)
    monkeypatch.setattr(conversion, "WORTHWHILE_WORK", 5 * IMAGE.numel() * 3)
    images = [IMAGE, IMAGE[..., 1:], IMAGE, IMAGE[..., 2:], IMAGE]
    assert [inferer(image, network).is_converted for image in images] == [False, False, True, False, True]


@pytest.mark.parametrize("patch", [[8, 16, 12], [16, 12]], ids=["3d", "2d"])
def test_each_fold_of_an_nnunet_runs_with_its_own_weights(patch, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "_FOR_SAMPLES", 0)
    name, stage = "2d" if len(patch) == 2 else "3d_fullres", configuration(patch, [2.0, 1.6, 2.0][-len(patch) :])
    folder, scan = v2_folder(tmp_path, name, configurations={name: stage}, folds=(0, 1)), write_case(tmp_path)
    models = [load(folder, maps="mean", compile=each) for each in (True, False)]
    weights = [tensor.clone() for tensor in models[0].segmenter.predictor.networks[0].parameters()]
    fast, plain = (model(scan) for model in models)
    assert (fast.record.compiled, plain.record.compiled) == (True, False)
    assert all(map(torch.equal, weights, models[0].segmenter.predictor.networks[0].parameters()))
    np.testing.assert_array_equal(fast.mask, plain.mask)
    for name in ("mean", "uncertainty"):
        np.testing.assert_allclose(fast.maps[name], plain.maps[name], atol=MAP_STEP)


_WITHOUT_CONNECTIONS = """
import sys, torch
from monai_unc.inferers.predictor import Predictor
from monai_unc.inferers.recipe import Recipe
from monai_unc.inferers.sampler import Sampler
from tests.sampling.stateful import Stateless

attempts = []

def refuse(event, _):
    if event.startswith(("socket.", "urllib.")) or event in ("subprocess.Popen", "os.fork", "os.posix_spawn"):
        attempts.append(event)
        raise OSError(event)

sys.addaudithook(refuse)
predictor = Predictor((Stateless(),), "softmax", converts_at_once=True)
assert Sampler(torch.randn(1, 16, 16), predictor).sample(Recipe(samples=2, sites=["site"])).is_converted
assert not attempts, attempts
assert "openvino" in sys.modules and "openvino_telemetry" not in sys.modules
try:
    import openvino_telemetry
except OSError:
    assert attempts
else:
    raise AssertionError("the stand-in for the telemetry was not in reach")
"""


def test_openvino_opens_no_connection(tmp_path):
    """The stand-in makes a socket on import, and every socket is refused before it exists."""
    (tmp_path / "openvino_telemetry.py").write_text("import socket\nsocket.socket()\n")
    script = f"import sys; sys.path[:0] = [{str(tmp_path)!r}, {str(ROOT)!r}]\n{_WITHOUT_CONNECTIONS}"
    subprocess.run([sys.executable, "-c", script], check=True)
