"""The models behind ``tests/stored``. Their weights come from NumPy's old generator, whose numbers never change."""

import numpy as np
import torch

from tests.models.hosts import host, step
from tests.models.nnunet_folders import configuration, v1_folder, v1_plans, v1_stage, v2_folder
from tests.models.tiny_sam import tiny_sam

SHAPE = (12, 12, 8)


def dropout_with_the_stored_draws(features, rate, rng, *, axes, preserve_dc, preserve_energy):
    """The paper's plain layer, with the masks that 0.2.0 and 0.3.0 drew. Other masks would give other scores."""
    last = tuple(range(-len(axes), 0))
    maps = features.movedim(tuple(axes), last)
    keep = torch.ones(maps.shape)
    for of_window, own in zip(keep.view(len(rng), -1), rng, strict=True):
        dropped = np.cumsum((own.standard_exponential(len(of_window)) / -np.log1p(-rate)).astype(np.int64) + 1) - 1
        of_window[dropped[dropped < len(of_window)]] = 0
    if preserve_dc:
        keep[..., *[0] * len(axes)] = 1
    result = torch.fft.ifftn(torch.fft.fftn(maps, dim=last) * keep, dim=last).real
    if preserve_energy:
        result *= (maps.square().sum(last, keepdim=True) / result.square().sum(last, keepdim=True)).sqrt()
    return result.movedim(last, tuple(axes))


def fixed(state, seed=0):
    numbers = np.random.RandomState(seed)
    for name, tensor in sorted(state.items()):
        values = numbers.standard_normal(tensor.shape) / np.sqrt(tensor[0].numel() if tensor.ndim > 1 else 100)
        tensor.copy_(torch.from_numpy(values + (tensor.ndim == 1 and name.endswith("weight"))))
    return state


def _rewrite(path, key):
    checkpoint = torch.load(path, weights_only=False)
    fixed(checkpoint[key])
    torch.save(checkpoint, path)


def nnunet_v1(root):
    folder = v1_folder(root, v1_plans([v1_stage((8, 8, 8), [1.0] * 3)], ["nonCT"]))
    _rewrite(folder / "fold_0" / "model_final_checkpoint.model", "state_dict")
    return [folder]


def nnunet_v2(root):
    folder = v2_folder(root, configurations={"3d_fullres": configuration([8, 8, 8], [1.0] * 3)})
    _rewrite(folder / "fold_0" / "checkpoint_final.pth", "network_weights")
    return [folder]


def medsam(root):
    torch.save(fixed(tiny_sam().state_dict()), root / "sam.pth")
    rows = [f"scan{number},4,2,2,10,10" for number in range(12)]
    (root / "boxes.csv").write_text("\n".join(["case,slice,x0,y0,x1,y1", *rows]))
    return [root / "sam.pth", "--preprocess", "medsam", "--boxes", root / "boxes.csv"]


def bundle(root):
    inferer = {"_target_": "SlidingWindowInferer", "roi_size": [8, 8, 8], "sw_batch_size": 2}
    before = [
        step("NormalizeIntensityd"),
        step("Spacingd", pixdim=[1, 1, 0.8]),
        step("Lambdad", func="$lambda x: x * 2"),
    ]
    return [host(root / "bundle", before, inferer=inferer), "--sites", "conv"]


#: Each gives ``MODEL`` and the options that go with it.
FAMILIES = {each.__name__: each for each in (nnunet_v1, nnunet_v2, medsam, bundle)}
