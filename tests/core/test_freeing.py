"""A scan's arrays are freed when its call returns. Python's collector of cycles may not come by for many scans."""

import gc

import numpy as np
import pytest
import torch

from monai_unc import load
from tests.core.test_devices import medsam, nnunet_v1, nnunet_v2
from tests.models.hosts import host
from tests.support import save, smooth_noise, treat_every_image_as_large


def bundle(root):
    inferer = {"_target_": "SlidingWindowInferer", "roi_size": 16}
    return host(root / "host", inferer=inferer), save(root / "scan.nii.gz", smooth_noise((20, 18, 16)), np.eye(4)), {}


def arrays_left_in_cycles(call):
    """By a second call, as the first may push an earlier test's model out of a cache."""
    call()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        call()
        gc.collect()
        held = gc.get_referents(*gc.garbage)
        return [tuple(each.shape) for each in held if isinstance(each, np.ndarray | torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.parametrize("is_large", [False, True], ids=["small", "large"])
@pytest.mark.parametrize("family", [nnunet_v2, nnunet_v1, bundle, medsam])
def test_a_scan_leaves_no_array_for_the_collector(family, is_large, tmp_path, monkeypatch):
    if is_large:
        treat_every_image_as_large(monkeypatch, in_slabs=True)
    model, scan, settings = family(tmp_path)
    loaded = load(model, device="cpu", samples=3, **settings)
    assert arrays_left_in_cycles(lambda: loaded(scan).save(tmp_path / "out")) == []
