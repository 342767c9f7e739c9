"""nnU-Net's output a slab at a time, against the whole of it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg

from monai_unc import load
from monai_unc.inferers.statistics import TOLERANCE
from monai_unc.models.nnunet import resampling
from monai_unc.models.nnunet.resampling import resample
from monai_unc.networks.fast.replay import ReplayProof
from tests.models.nnunet_folders import configuration, v2_folder, write_case
from tests.support import smooth_noise, treat_every_image_as_large

sizes = st.tuples(*[st.integers(1, 11)] * 3)


@given(sizes, sizes, st.sampled_from([None, 0, 1, 2]), st.integers(1, 5), st.sampled_from([None, [3, 1, 4, 2]]))
def test_labels_from_slabs_are_those_of_nnunets_own_resampling(shape, new_shape, thick, rows, regions):
    logits = np.stack([smooth_noise((11, 11, 11), seed)[: shape[0], : shape[1], : shape[2]] for seed in range(4)])
    resized = resample_data_or_seg(logits, new_shape, axis=thick, order=1, do_separate_z=thick is not None)
    expected = resized.argmax(axis=0)
    if regions:
        expected = np.select(list(resized[::-1] > 0), regions[::-1])
    slabs = torch.from_numpy(logits).split(rows, dim=1)
    np.testing.assert_array_equal(resampling.resized_labels(slabs, shape, new_shape, thick, regions), expected)
    np.testing.assert_array_equal(resampling.labels_by_channel(resized, regions), expected)


@given(
    sizes, sizes, st.integers(0, 2), st.sampled_from([None, 0, 1, 2]), st.sampled_from([(3, 0), (1, 0), (3, 1), (5, 3)])
)
def test_an_image_is_resampled_as_by_nnunet(shape, new_shape, long_axis, thick, orders):
    shape, new_shape = ([*sides] for sides in (shape, new_shape))
    shape[long_axis] *= 20  # so that the matrix has several blocks
    new_shape[long_axis] *= 19
    image = np.random.default_rng(0).normal(100, 50, (2, *shape)).astype(np.float32)
    expected = resample_data_or_seg(image, new_shape, False, thick, orders[0], thick is not None, orders[1])
    found = resample(torch.from_numpy(image), new_shape, order=orders[0], thick_axis=thick, thick_order=orders[1])
    np.testing.assert_allclose(found, expected, atol=2e-4)


def test_a_class_that_wins_only_between_two_voxels_is_found():
    logits = torch.tensor([[10.0, -10], [-10, 10], [1, 1]]).view(3, 2, 1, 1)
    assert resampling.resized_labels(logits.split(1, dim=1), (2, 1, 1), (3, 1, 1), None).ravel().tolist() == [0, 2, 1]


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "residual"])
def case(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("slabs")
    stages = {"3d_fullres": configuration([8, 16, 12], [2.0, 1.6, 2.0], residual=request.param)}
    return v2_folder(root, configurations=stages, folds=(0, 1), mirror=(0, 2)), write_case(root)


@pytest.mark.parametrize("settings", [{"samples": 6}, {"dropout": "none", "tta": "flip"}], ids=["light", "flips"])
def test_shared_passes_and_slabs_give_what_plain_passes_give(case, settings, monkeypatch):
    folder, scan = case
    fast = load(folder, maps="mean", **settings)(scan)
    monkeypatch.setattr(ReplayProof, "holds", False)
    plain = load(folder, maps="mean", cpu_kernels=False, **settings)(scan)
    treat_every_image_as_large(monkeypatch, in_slabs=True)
    large = load(folder, maps="mean", **settings)(scan)
    assert fast.maps["uncertainty"].max() > 0.05
    for other, bound in ((plain, 1e-4), (large, 2 * TOLERANCE)):
        assert np.count_nonzero(other.mask != fast.mask) <= 1
        assert other.scores == pytest.approx(fast.scores, abs=2e-3)
        for name in ("mean", "uncertainty"):
            np.testing.assert_allclose(other.maps[name], fast.maps[name], atol=bound)
