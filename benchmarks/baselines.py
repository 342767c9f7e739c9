"""What a user would write today."""

import math

import torch
from monai.data import MetaTensor, TestTimeAugmentation
from monai.inferers import sliding_window_inference
from monai.transforms import Compose, RandAffined, RandFlipd
from torch import Tensor, nn

WINDOW = (40, 56, 40)


def plain_layer(features: Tensor, rate: float = 0.08) -> Tensor:
    axes = tuple(range(2, features.ndim))
    keep = torch.rand(features.shape, device=features.device) >= rate
    return torch.fft.ifftn(torch.fft.fftn(features, dim=axes) * keep, dim=axes).real


@torch.no_grad()
def plain_loop(image: Tensor, network: nn.Module, samples: int) -> Tensor:
    hooks = [
        stage.register_forward_hook(lambda _, __, output: plain_layer(output)) for stage in network.decoder.stages[:-1]
    ]
    outputs = [sliding_window_inference(image[None], WINDOW, 1, network, 0.5, "gaussian") for _ in range(samples)]
    for hook in hooks:
        hook.remove()
    return torch.stack(outputs).softmax(2).std(0)


@torch.no_grad()
def monai_tta(image: Tensor, network: nn.Module, samples: int) -> Tensor:
    """In batches of five, which is faster on a CPU than one at a time."""
    flips = [RandFlipd("image", prob=0.5, spatial_axis=axis) for axis in range(3)]
    ranges = {"rotate_range": [math.radians(10) / math.sqrt(3)] * 3, "scale_range": [0.1] * 3}
    augment = TestTimeAugmentation(
        Compose([*flips, RandAffined("image", prob=1.0, padding_mode="border", **ranges)]),
        batch_size=5,
        inferrer_fn=lambda batch: sliding_window_inference(batch, WINDOW, 5, network, 0.5, "gaussian").softmax(1),
        device=image.device,
        orig_key="image",
        nearest_interp=False,
        progress=False,
    )
    return augment({"image": MetaTensor(image)}, num_examples=samples)[2]
