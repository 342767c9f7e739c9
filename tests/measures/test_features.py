import numpy as np
import pytest
import torch
from scipy import ndimage

from monai_unc import UncertaintyInferer
from monai_unc.metrics import features as measured
from tests.support import small_dynunet

IMAGE = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(1, 64, 200)), (0, 0.6, 0), mode="wrap")
FINEST_BAND, JAGGED_SPECTRUM, UNEVEN_STEPS = 4, 5, 6


def image_features(image, axes):
    return measured.image_features(torch.from_numpy(image), axes)


def change(altered):
    return image_features(altered, [0])["spectrum"] - image_features(IMAGE, [0])["spectrum"]


def test_a_ghost_makes_the_spectrum_jagged():
    """A copy at half the field of view and half the strength scales the power by 2.25 and 0.25 in turn."""
    features = image_features(IMAGE + 0.5 * np.roll(IMAGE, 32, axis=1), [0])["spectrum"]
    assert np.exp(features[JAGGED_SPECTRUM]) == pytest.approx(2 * np.log(9), rel=0.05)
    assert np.exp(image_features(IMAGE, [0])["spectrum"][JAGGED_SPECTRUM]) < 0.3


def test_noise_blur_and_repeated_slices_show_and_brightness_does_not():
    assert change(IMAGE + np.random.default_rng(1).normal(size=IMAGE.shape))[FINEST_BAND] > 0.5
    assert change(ndimage.gaussian_filter1d(IMAGE, 1, axis=1))[FINEST_BAND] < -2
    assert change(IMAGE[:, ::2].repeat(2, axis=1))[UNEVEN_STEPS] > 2
    np.testing.assert_allclose(change(100 * IMAGE + 7), 0, atol=1e-3)


def test_the_encoder_features_are_each_stages_moments_averaged_over_windows():
    network, image = small_dynunet(2).eval(), torch.randn(1, 1, 8, 12)
    windows, expected = torch.cat([image[..., :8], image[..., 4:]]), []
    with torch.no_grad():
        for stage in (network.input_block, network.downsamples[0], network.bottleneck):
            windows = stage(windows)
            expected += [windows.mean((2, 3)).mean(0), windows.std((2, 3), correction=0).mean(0)]
    for tta in ("none", "full"):
        result = UncertaintyInferer(8, samples=2, placement="encoder", rate=0.5, tta=tta)(image, network)
        np.testing.assert_allclose(result.features["encoder"], torch.cat(expected), atol=1e-4)
