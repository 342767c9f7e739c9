"""A network whose plain passes differ is named as such, and no other is."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from monai.inferers import SlidingWindowInferer
from monai.transforms import AsDiscreted
from torch.nn import functional

from monai_unc import load
from monai_unc.quality.policy import Policy
from monai_unc.runs.folder import RunFolder
from monai_unc.runs.judging import flagged_from_disk
from tests.cohorts import RECIPE
from tests.models.hosts import host
from tests.support import Threshold, save, smooth_noise, table

SAID = "The network is random"


class Forgetful(Threshold):
    def forward(self, image):
        return self.conv(functional.dropout(image, 0.2))


class Seldom(Threshold):
    """Shifts its input in one pass of two, by NumPy's global generator."""

    def forward(self, image):
        return self.conv(image + np.random.randint(2))


class Rounding(Threshold):
    def forward(self, image):
        return self.conv(image) * (1 + 1e-6 * torch.randn(()))


class Careful(Threshold):
    def forward(self, image):
        return self.conv(functional.dropout(image, 0.2, training=self.training))


def model_of(network):
    settings = {"inferer": SlidingWindowInferer(8), "postprocessing": AsDiscreted("pred", argmax=True)}
    return load(network, **settings, samples=2, sites="conv", tta="none")


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    noise = smooth_noise((16, 8, 8))
    return [save(folder / "a.nii.gz", noise * (np.arange(16) > 8)[:, None, None]), save(folder / "b.nii.gz", noise)]


def test_each_case_of_a_random_bundle_says_so_whatever_the_policy(cli, labelled_policy, scans, tmp_path):
    bundle = host(tmp_path / "model", network={"_target_": f"{__name__}.Forgetful"})
    assert SAID in cli("run", bundle, scans[0].parent, "-o", tmp_path / "out", *RECIPE)
    rows, folder = table(tmp_path / "out"), RunFolder(tmp_path / "out")
    assert [(row["review"], row["reasons"].count(SAID)) for row in rows.values()] == [("true", 1)] * 2
    for stored in folder.records():
        judged = flagged_from_disk(Policy.load(labelled_policy), folder, stored)
        assert (judged.review, judged.findings[0].kind) == (True, "random_network")


@pytest.mark.parametrize("network", [Forgetful, Seldom])
def test_it_is_found_from_a_blank_window_and_from_any_thread(scans, network):
    np.random.seed(4)
    model = model_of(network())
    with ThreadPoolExecutor(2) as pool:
        assert all(result.review and SAID in result.reasons[0] for result in pool.map(model, [scans[0]] * 2))


@pytest.mark.parametrize("network", [Careful, Rounding])
def test_training_mode_rounding_and_another_threads_draws_raise_no_alarm(scans, network):
    done = threading.Event()

    def draw():
        while not done.wait(1e-4):
            torch.rand(1)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(draw)
        try:
            assert SAID not in str(model_of(network().train())(scans[1]).reasons)
        finally:
            done.set()


class OfOneSize(Forgetful):
    def forward(self, image):
        return super().forward(image.view(1, 1, 70, 4, 4))


def test_it_is_found_in_a_network_that_takes_only_its_own_large_window(tmp_path):
    model = load(OfOneSize(), postprocessing=AsDiscreted("pred", argmax=True), samples=2, sites="conv", tta="none")
    assert SAID in model(save(tmp_path / "long.nii.gz", smooth_noise((70, 4, 4)))).reasons[0]


def test_an_ordinary_network_pays_two_windows_once(scans):
    network, calls = Threshold(), []
    network.register_forward_hook(lambda *_: calls.append(1))
    model, counts = model_of(network), []
    for _ in range(3):
        calls.clear()
        model(scans[1])
        counts.append(len(calls))
    assert counts[1] == counts[2] < counts[0] <= counts[1] + 4  # replay's proof takes two as well
