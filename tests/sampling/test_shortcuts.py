"""Each shortcut against the plain path."""

import numpy as np
import pytest
import torch

from monai_unc import UncertaintyInferer
from monai_unc.inferers.statistics import TOLERANCE
from tests.models.hosts import QUICK, host, step
from tests.support import (
    Threshold,
    oblique_affine,
    record,
    save,
    smooth_noise,
    treat_every_image_as_large,
    volume,
)

MAPS = ("uncertainty", "error_probability", "mean", "std", "range", "entropy", "mutual_information")


def two_balls(shape=(48, 40, 24)):
    distances = [np.linalg.norm(np.indices(shape).T - centre, axis=-1).T for centre in ((10, 12, 9), (14, 26, 12))]
    return torch.tensor(np.clip(5 - np.minimum(*distances), -3, 3) + 0.1 * smooth_noise(shape)).float()[None, None]


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("settings", [{}, {"tta": "flip"}], ids=["full", "flips"])
def test_statistics_on_possible_foreground_equal_those_on_all(monkeypatch, activation, settings):
    network = Threshold()
    network.conv.bias.data[0] = -20.0 * (activation == "sigmoid")
    common = {"activation": activation, "samples": 12, "dropout": "none", "mirror_axes": (0, 1)}
    everywhere = UncertaintyInferer(16, **common | settings)(two_balls(), network)
    treat_every_image_as_large(monkeypatch)
    sparse = UncertaintyInferer(16, **common | settings)(two_balls(), network)
    assert len(sparse.classes[1].voxels) < len(everywhere.classes[1].voxels) / 10
    assert torch.equal(sparse.mask, everywhere.mask)
    for name in MAPS:
        bound = 0.01 if name in ("entropy", "mutual_information") else TOLERANCE
        torch.testing.assert_close(sparse.map(name), everywhere.map(name), atol=bound, rtol=0)
    assert sparse.scores().case == pytest.approx(everywhere.scores().case, abs=1e-4)


def test_an_image_of_certain_background_has_no_uncertainty_and_no_score(monkeypatch):
    treat_every_image_as_large(monkeypatch)
    result = UncertaintyInferer(samples=3, dropout="none")(torch.full((1, 1, 8, 8, 8), -9.0), Threshold())
    assert (result.map("uncertainty").max(), result.scores().case["fiu_od"]) == (0, None)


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
