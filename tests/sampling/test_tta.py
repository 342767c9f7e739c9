import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor
from monai.transforms import Compose, Invertd
from scipy import ndimage

import monai_unc as unc
from monai_unc.transforms.views import Grid
from tests.support import smooth_noise


def on_grid(voxels, spacing):
    affine = torch.diag(torch.tensor([*spacing, 1.0, 1.0][:4]))
    return MetaTensor(torch.as_tensor(voxels).float(), affine=affine)


def ramps(shape, spacing):
    """Each channel holds one coordinate in mm from the centre."""
    return on_grid(((np.indices(shape).T - (np.array(shape) - 1) / 2) * spacing).T, spacing)


@given(st.integers(0, 999), st.sampled_from([(1.0, 2.5), (0.8, 1.0, 2.0), (0.5, 4.0, 0.6)]))
def test_a_view_is_scipys_affine_transform_in_physical_space(seed, spacing):
    image = on_grid(smooth_noise((13, 10, 9)[: len(spacing)])[None], spacing)
    rng, grid = np.random.default_rng(seed), Grid.of(image, image.affine.numpy(), mirror_axes=(0, 1))
    view = unc.TTAFlip().draw(rng, grid).then(unc.TTARotate(30).draw(rng, grid)).then(unc.TTAScale().draw(rng, grid))
    matrix = np.diag(1 / np.array(spacing)) @ np.linalg.inv(view.matrix) @ np.diag(spacing)
    centre = (np.array(image.shape[1:]) - 1) / 2
    expected = ndimage.affine_transform(image[0].numpy(), matrix, centre - matrix @ centre, order=1, mode="nearest")
    np.testing.assert_allclose(view.apply(image.as_tensor(), spacing)[0], expected, atol=1e-4)


@pytest.mark.parametrize("spacing", [(1.0, 2.5), (0.8, 1.0, 2.0)])
def test_rotation_keeps_distances_in_mm_on_an_anisotropic_grid(spacing):
    image = ramps((21,) * len(spacing), spacing)
    rotated = unc.TTARotate(20).set_random_state(1)(image)
    middle = (slice(8, 13),) * len(spacing)
    assert not torch.allclose(rotated, image, atol=0.05)
    np.testing.assert_allclose(rotated.norm(dim=0)[middle], image.norm(dim=0)[middle], atol=1e-4)


@pytest.mark.parametrize("transform", [unc.TTARotate, unc.TTAScale])
def test_thick_slices_are_never_mixed(transform):
    image = ramps((12, 6, 12), (0.6, 3.6, 0.6))
    moved = transform().set_random_state(0)(image)
    np.testing.assert_allclose(moved[1], image[1], atol=1e-4)
    assert not torch.allclose(moved[0], image[0], atol=0.01)


@pytest.mark.parametrize("spacing", [(1.0, 1.5), (1.0, 1.5, 2.0)])
def test_invertd_brings_a_prediction_back(spacing):
    image = ramps((24,) * len(spacing), spacing)
    chain = Compose([unc.TTAFlipd("image"), unc.TTARotated("image"), unc.TTAScaled("image", fraction=0.15)])
    shown = chain.set_random_state(3)({"image": image})
    assert not torch.allclose(shown["image"], image, atol=0.1)
    back = Invertd("pred", chain, orig_keys="image", nearest_interp=False)({**shown, "pred": shown["image"] * 2})
    middle = (slice(None), *[slice(8, 16)] * len(spacing))
    np.testing.assert_allclose(back["pred"][middle], image[middle] * 2, atol=1e-3)
    assert back["pred"].applied_operations == image.applied_operations == []


def test_all_keys_share_a_draw_and_labels_stay_whole():
    labels = on_grid(smooth_noise((16, 16))[None] > 0, (1.0, 1.0))
    transform = unc.TTARotated(["image", "label"], mode=["bilinear", "nearest"], degrees=40).set_random_state(0)
    result = transform({"image": labels, "label": labels})
    assert result["label"].unique().tolist() == [0, 1]
    assert (result["image"].round() == result["label"]).float().mean() > 0.95


def test_noise_and_gamma_follow_each_channels_own_scale():
    image = torch.from_numpy(np.stack([smooth_noise((60, 60)), 100 * smooth_noise((60, 60), 1)]))
    noise = unc.TTANoise(0.1).set_random_state(0)(image) - image
    assert noise.std((1, 2)).tolist() == pytest.approx([0.1, 10], rel=0.05)
    ramp = torch.tensor([[[-2.0, -1.0, 0.0, 2.0]]])
    low, quarter, half, high = unc.TTAGamma(0.5).set_random_state(0)(ramp).flatten().tolist()
    assert (low, high) == (-2, 2)
    assert half != 0
    assert (quarter + 2) / 4 == pytest.approx(((half + 2) / 4) ** 2)


@pytest.mark.parametrize("transform", [unc.TTANoise(), unc.TTAGamma()])
def test_prompt_channels_keep_their_values(transform):
    image = torch.rand(2, 8, 8)
    shown = transform.draw(np.random.default_rng(0), Grid.of(image, image_channels=1)).apply(image, (1, 1))
    assert torch.equal(shown[1], image[1])
    assert not torch.equal(shown[0], image[0])


def test_only_allowed_axes_are_mirrored():
    grid, rng = Grid.of(torch.ones(1, 4, 4, 4), mirror_axes=(1,)), np.random.default_rng(0)
    assert {tuple(unc.TTAFlip().draw(rng, grid).matrix.diagonal()) for _ in range(20)} == {(1, 1, 1), (1, -1, 1)}
    with pytest.raises(unc.UncertaintyError, match=r"allows only \[1\]"):
        unc.TTAFlip([0]).draw(rng, grid)
