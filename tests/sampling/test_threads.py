"""The user's network is never touched, so threads may share it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from monai.inferers import SliceInferer
from torch import nn

from monai_unc import DropoutWrapper, Recipe, UncertaintyError, UncertaintyInferer
from monai_unc.inferers.predictor import Predictor
from monai_unc.inferers.sampler import Sampler
from tests.sampling.stateful import WAYS, Stateful, Stateless
from tests.support import own_output, small_dynunet

IMAGES = torch.randn(3, 1, 1, 8, 8, generator=torch.Generator().manual_seed(0))


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        return [each.result() for each in [threads.submit(call) for call in calls]]


@pytest.mark.parametrize("way", WAYS)
def test_threads_that_are_inside_the_network_at_once_keep_their_own_state(way):
    network, meeting = Stateful(way), threading.Barrier(3, timeout=10)
    network.site.register_forward_pre_hook(lambda _, inputs: (meeting.wait(), inputs)[1])
    wrapper, reference = (DropoutWrapper(each, sites=["site"]) for each in (network, Stateless()))
    results = together(
        lambda: wrapper(IMAGES[0], key=(0, 0)), lambda: wrapper(IMAGES[1], key=(1, 0)), lambda: network(IMAGES[2])
    )
    expected = [reference(IMAGES[0], key=(0, 0)), reference(IMAGES[1], key=(1, 0)), Stateless()(IMAGES[2])]
    torch.testing.assert_close(results, expected)


def test_sampling_from_threads_while_the_user_trains():
    network, done = small_dynunet(2, deep_supervision=True), threading.Event()
    predictor = Predictor((network,), "softmax", SliceInferer(2, roi_size=(8, 8)), slice_axis=2)
    volumes, usual = torch.randn(3, 1, 8, 8, 2), network(IMAGES[0])

    def run(number):
        return Sampler(volumes[number], predictor).sample(Recipe(samples=4, views=2, seed=number)).map("std")

    def train():
        while not done.is_set():
            output = network(IMAGES[0])
            assert output.requires_grad and torch.equal(output, usual)  # in train mode, with the extra heads

    expected = [run(number) for number in range(3)]
    with ThreadPoolExecutor(4) as threads:
        user = threads.submit(train)
        try:
            torch.testing.assert_close(list(threads.map(run, range(3))), expected, atol=0, rtol=0)
        finally:
            done.set()
        user.result()


def test_nothing_is_touched_even_during_a_pass_and_the_users_hooks_still_run():
    network, windows, seen = small_dynunet(2, norm_name="batch"), SliceInferer(2, roi_size=(8, 8)), []

    def state():
        held = [vars(each) for each in (*network.modules(), windows)]
        return [{k: list(v) if isinstance(v, dict) else id(v) for k, v in each.items()} for each in held]

    watch = threading.local()  # not a closure over the network, which would be given the copy
    watch.state = state
    network.output_block.register_forward_hook(lambda *_: seen.append(watch.state()))
    before = state()
    UncertaintyInferer(inferer=windows, samples=2, tta="none")(torch.randn(1, 1, 8, 8, 2), network)
    DropoutWrapper(network)(IMAGES[0])
    output = own_output(Predictor((network,), "softmax"), IMAGES[0, 0])
    assert seen and all(each == before for each in [*seen, state()])
    torch.testing.assert_close(output, network.eval()(IMAGES[0])[0], atol=1e-4, rtol=0)


def test_a_hook_that_names_the_network_as_a_global():
    script = {"network": Stateful("attribute")}
    script["network"].encoder.put = None
    script["network"].encoder.first.register_forward_hook(eval("lambda _, __, x: network.encoder.keep(x)", script))
    script["network"](IMAGES[1])
    torch.testing.assert_close(DropoutWrapper(script["network"], dropout="none")(IMAGES[0]), Stateless()(IMAGES[0]))


class MergesInEvalMode(nn.Conv2d):
    def train(self, mode=True):
        self.weight.data += self.training - mode
        return super().train(mode)


def test_a_module_that_changes_its_weights_for_eval_mode_keeps_them():
    network = nn.Sequential(MergesInEvalMode(1, 2, 1))
    wrapper = DropoutWrapper(network, dropout="none")
    torch.testing.assert_close([wrapper(IMAGES[0]), wrapper(IMAGES[0])], [network.eval()(IMAGES[0])] * 2)


def test_gradients_reach_the_users_weights():
    network = Stateless()
    DropoutWrapper(network, sites=["site"], dropout="signal")(IMAGES[0]).sum().backward()
    assert network.encoder.first.weight.grad.any()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda network: torch.jit.trace(network, IMAGES[0])])
def test_torchscript_runs_in_eval_mode_and_stays_in_its_own(convert):
    plain = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2))
    scripted = convert(plain.train(convert is torch.jit.script))
    mode, inferer = scripted.training, UncertaintyInferer(samples=4, views=2, dropout="none")
    torch.testing.assert_close(*(inferer(IMAGES[0], each).map("mean") for each in (scripted, plain)))
    assert scripted.training == mode
    with pytest.raises(UncertaintyError, match="TorchScript"):
        DropoutWrapper(scripted, sites=["0"])
