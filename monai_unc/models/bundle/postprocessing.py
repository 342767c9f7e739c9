"""A bundle's postprocessing, which turns the unperturbed output into the delivered mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai import transforms
from monai.data import MetaTensor

from monai_unc.errors import UncertaintyError
from monai_unc.measures.statistics import Activation, hard_masks
from monai_unc.models.bundle.preprocessing import Preprocessed, apply_step, describe, steps_of

KEY = "pred"


class Postprocessing:
    """The bundle's own transforms, less its savers, and with an ``Invertd`` that undoes spatial steps only."""

    def __init__(self, pipeline: Any, activation: Activation | None) -> None:
        savers = (transforms.SaveImaged, transforms.SaveClassificationd)
        self.steps = [step for step in steps_of(pipeline) if not isinstance(step, savers)]
        self.activation = activation or self._find_activation()
        self.renumbers = any(isinstance(step, transforms.MapLabelValued) for step in self.steps)
        self.description = [
            ["Invertd", step.nearest_interp] if isinstance(step, transforms.Invertd) else describe(step)
            for step in self.steps
        ]

    def _setting(self, kind: type, name: str) -> bool:
        """Whether a step of this kind has the named switch on for the prediction."""
        steps: list[Any] = [step for step in self.steps if isinstance(step, kind)]
        return any(getattr(step, name)[step.keys.index(KEY)] for step in steps if KEY in step.keys)

    def _find_activation(self) -> Activation:
        if self._setting(transforms.Activationsd, "sigmoid"):
            return "sigmoid"
        if self._setting(transforms.Activationsd, "softmax") or self._setting(transforms.AsDiscreted, "argmax"):
            return "softmax"
        raise UncertaintyError(
            "The bundle's postprocessing does not show whether its outputs are softmax or sigmoid; set `activation`."
        )

    def __call__(self, logits: torch.Tensor, source: Preprocessed) -> np.ndarray:
        """Labels ``(*spatial)`` on the scan's grid, or ``(C, *spatial)`` for several sigmoid channels.

        The steps may change the logits.
        """
        data = {**source.data, KEY: MetaTensor(logits.cpu()).copy_meta_from(source.image)}
        inverted = False
        for step in self.steps:
            if not isinstance(step, transforms.Invertd):
                data = apply_step(step, data, source.absent)
            elif KEY in step.keys:
                nearest = step.nearest_interp[step.keys.index(KEY)] or _is_whole(data[KEY])
                data[KEY], inverted = source.invert(data[KEY], nearest=nearest), True
        result = torch.as_tensor(data[KEY])
        if result.ndim < logits.ndim:
            result = result[None]
        if not inverted:
            result = source.invert(result, nearest=_is_whole(result))
        result = result.as_subclass(torch.Tensor).float()
        if not _is_whole(result):
            result = self._discretise(result, len(logits))
        if self.activation == "softmax" and len(result) > 1:  # one-hot
            result = result.max(dim=0, keepdim=True).indices
        if result.min() < 0:
            raise UncertaintyError("The bundle's postprocessing gives negative labels.")
        return source.layout.restore(result.squeeze(0).cpu().numpy().astype(np.min_scalar_type(int(result.max()))))

    def label_of(self, channels: Sequence[bool], dims: int) -> int | None:
        """The label for voxels in which just these sigmoid channels are on, if the steps merge them into one."""
        logits = torch.tensor([10.0 if on else -10.0 for on in channels]).view(-1, *[1] * dims).repeat(1, *[16] * dims)
        data = {KEY: MetaTensor(logits)}
        for step in self.steps:
            if not isinstance(step, transforms.Invertd):
                try:
                    data = step(data)
                except Exception:  # the step needs a real case
                    return None
        result = torch.as_tensor(data[KEY])
        return int(result.max()) if result.numel() == logits[0].numel() else None

    def _discretise(self, result: torch.Tensor, channels: int) -> torch.Tensor:
        """For a bundle that stops at logits or probabilities."""
        if len(result) != channels:
            raise UncertaintyError("The bundle's postprocessing gives neither whole labels nor a value for each class.")
        if self.activation == "sigmoid" and not self._setting(transforms.Activationsd, "sigmoid"):
            return result > 0
        return hard_masks(result, self.activation).to(torch.uint8)


def _is_whole(values: Any) -> bool:
    tensor = torch.as_tensor(values).as_subclass(torch.Tensor)
    return not tensor.is_floating_point() or all(torch.equal(each, each.round()) for each in tensor)
