"""SAM as an ordinary segmentation network, whose boxes arrive as extra channels of the image.

That way a box follows whatever TTA does to the image, and sampling needs no notion of a prompt.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer
from PIL import Image
from skimage.transform import resize
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from monai_unc.networks.sites import Blocks, RandomInput, Site

#: The logit of a class where it has no box.
ABSENT = -30.0

#: ImageNet's mean and standard deviation for each colour, on the scale of 0 to 255.
_IMAGENET = torch.tensor([[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]]).view(2, 3, 1, 1)


class MedSamInput(nn.Module):
    """MedSAM's preprocessing: a slice is stretched to a square with cubic splines, and scaled to 0..1.

    It takes ``(C, H, W)`` with values from 0 to 255, and gives ``(1, 3, side, side)``.
    """

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def shown_size(self, size: Sequence[int]) -> tuple[int, int]:
        """Return the height and width that a slice of this size takes up in the encoder's input."""
        return self.side, self.side

    def forward(self, image: Tensor) -> Tensor:
        picture = image.movedim(0, -1).squeeze(-1).double().cpu().numpy()
        square = resize(picture, (self.side, self.side), order=3, preserve_range=True, anti_aliasing=True)
        pixels = torch.from_numpy(np.atleast_3d(square).clip(0, 255).astype(np.uint8))
        pixels = pixels.movedim(-1, 0).to(image.device, torch.float32)
        pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp_min(1e-8)
        return pixels.expand(1, 3, -1, -1)

    def back(self, logits: Tensor, size: Sequence[int]) -> Tensor:
        """Resize the decoder's logits ``(P, 1, h, w)`` to the slice's size, as probabilities, like MedSAM itself."""
        return interpolate(logits.sigmoid(), tuple(size), mode="bilinear").logit(eps=1e-7)


class SamInput(MedSamInput):
    """SAM's preprocessing: the longer side is resized, and the slice is normalised as for ImageNet and padded."""

    def shown_size(self, size: Sequence[int]) -> tuple[int, int]:
        height, width = (max(int(length * self.side / max(size) + 0.5), 1) for length in size)
        return height, width

    def forward(self, image: Tensor) -> Tensor:
        height, width = self.shown_size(image.shape[1:])
        planes = image.round().clamp(0, 255).byte().cpu().numpy()
        resized = [Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR) for plane in planes]
        pixels = (torch.from_numpy(np.array(resized)) - _IMAGENET[0]) / _IMAGENET[1]
        return pad(pixels, (0, self.side - width, 0, self.side - height))[None].to(image.device)

    def back(self, logits: Tensor, size: Sequence[int]) -> Tensor:
        """Resize the decoder's logits ``(P, 1, h, w)`` to the slice's size, without the padding."""
        height, width = self.shown_size(size)
        padded = interpolate(logits, (self.side, self.side), mode="bilinear")
        return interpolate(padded[..., :height, :width], tuple(size), mode="bilinear")


class Embedding(nn.Module):
    """Resizing and encoding as one module, so that draws which share it keep only its small output."""

    def __init__(self, pixels: nn.Module, encoder: nn.Module) -> None:
        super().__init__()
        self.pixels = pixels
        self._encode = encoder.__call__  # not a child: its weights belong to the SAM beside this module

    def forward(self, image: Tensor) -> Tensor:
        return self._encode(self.pixels(image)).last_hidden_state


class BoxJitter(RandomInput):
    """Moves each side of each box ``(P, 4)`` by up to ``fraction`` of the box's size."""

    def __init__(self, fraction: float) -> None:
        super().__init__()
        self.fraction = fraction

    def draw(self, values: Tensor, rng: np.random.Generator) -> Tensor:
        shifts = torch.from_numpy(rng.uniform(-self.fraction, self.fraction, values.shape)).to(values)
        return values + shifts * (values[:, 2:] - values[:, :2]).repeat(1, 2)


def boxes_of(masks: Tensor) -> Tensor:
    """Return the corners x0, y0, x1, y1 of the rectangles with the masks' centre and spread.

    The masks are ``(P, H, W)``, and the result is ``(P, 4)``. This is exact for an upright box. For a rotated one
    it is the box around its inscribed ellipse, which fits an organ better than the box around its corners.
    """
    centres, halves = [], []
    for profile in (masks.sum(dim=1).double(), masks.sum(dim=2).double()):
        weights = profile / profile.sum(dim=1, keepdim=True)
        places = torch.arange(profile.shape[1], device=masks.device) + 0.5
        centres.append((weights * places).sum(dim=1))
        halves.append((3 * (weights * (places - centres[-1][:, None]) ** 2).sum(dim=1) + 1 / 4).sqrt())
    centre, half = torch.stack(centres, dim=1), torch.stack(halves, dim=1)
    return torch.cat([centre - half, centre + half], dim=1).float()


class BoxPrompted(nn.Module):
    """SAM as a network from ``(1, image channels + boxes, H, W)`` to the logits ``(1, classes, H, W)``.

    Args:
        owners: the class of each box channel. A class gets the highest logit of its boxes.
    """

    def __init__(self, sam: Any, pixels: MedSamInput, jitter: float, owners: Sequence[int] = (0,)) -> None:
        super().__init__()
        self.sam = sam
        self.pixels = pixels
        self.owners = list(owners)
        self.embedding = Embedding(pixels, sam.vision_encoder)
        self.jitter = BoxJitter(jitter) if jitter else nn.Identity()
        tokens = (sam.config.prompt_encoder_config.image_embedding_size,) * 2
        decoder = "sam.mask_decoder"
        self.dropout_blocks = Blocks(
            tuple(
                Site(f"sam.vision_encoder.layers.{n}", channels_last=True)
                for n in range(len(sam.vision_encoder.layers))
            ),
            (
                *(
                    Site(f"{decoder}.transformer.layers.{n}", item=1, tokens=tokens)
                    for n in range(len(sam.mask_decoder.transformer.layers))
                ),
                Site(f"{decoder}.activation", first_call=True),  # the one module ends both upscaling steps
            ),
        )

    def forward(self, window: Tensor) -> Tensor:
        image, prompts = window[0, : -len(self.owners)], window[0, -len(self.owners) :]
        size = image.shape[1:]
        embedding = self.embedding(image)
        present = prompts.flatten(1).any(dim=1).nonzero()[:, 0].tolist()
        # TTA may move every box out of view. The decoder then runs on a stand-in whose mask is not used.
        boxes = self.jitter(boxes_of(prompts[present] if present else torch.ones_like(prompts[:1])))
        height, width = self.pixels.shown_size(size)
        boxes = boxes * boxes.new_tensor([width / size[1], height / size[0]] * 2)
        masks = self.sam(image_embeddings=embedding, input_boxes=boxes[None], multimask_output=False).pred_masks
        logits = window.new_full((max(self.owners) + 1, *size), ABSENT)
        for channel, box_logits in zip(present, self.pixels.back(masks[0].float(), size), strict=False):
            logits[self.owners[channel]] = torch.maximum(logits[self.owners[channel]], box_logits[0])
        return logits[None]


class PromptedSlices(Inferer):
    """Feeds ``(1, C, slices, H, W)`` to the network slice by slice, and skips the slices without a box."""

    def __init__(self, image_channels: int, boxes: int) -> None:
        self.prompts = slice(image_channels, image_channels + boxes)

    def __call__(self, inputs: Tensor, network: Callable[[Tensor], Tensor]) -> Tensor:
        prompted = [k for k in range(inputs.shape[2]) if inputs[0, self.prompts, k].any()] or [0]
        result = inputs.new_empty(0)
        for k in prompted:
            output = network(inputs[:, :, k])
            if not result.numel():
                result = output.new_full((*output.shape[:2], *inputs.shape[2:]), ABSENT)
            result[:, :, k] = output
        return result
