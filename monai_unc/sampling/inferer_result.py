"""What `UncertaintyInferer` returns: the logits as a MONAI workflow expects them, with each case's samples behind."""

import copy
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor
from torch.utils.data import default_collate

from monai_unc.errors import UncertaintyError
from monai_unc.measures.summary import Scores
from monai_unc.sampling.prediction import Prediction

#: The entry of ``meta`` that names a case. MONAI splits and joins batches by their metadata, which must be plain.
_CASE_KEY = "uncertainty_case"


@dataclass(frozen=True)
class _Case:
    image: Tensor
    prediction: Prediction

    def __deepcopy__(self, _memo: Any) -> "_Case":
        return self  # MONAI copies a tensor's attributes at every step

    def located(self, found: Tensor) -> Tensor:
        """On the image's device, and with its metadata and history if it has any."""
        values = found.to(self.image.device)
        if not isinstance(self.image, MetaTensor):
            return values
        located = MetaTensor(values).copy_meta_from(self.image)
        located.applied_operations = copy.deepcopy(self.image.applied_operations)
        return located


class InfererResult(MetaTensor):
    """The unperturbed logits ``(B, C, *spatial)``, as any MONAI inferer returns them.

    The attributes below, and those of `Prediction`, describe one case and have no batch axis. They work on a batch of
    one, on ``result[i]``, and on each item that decollation gives. They always lie on the grid of the inferer's input.
    """

    _cases: dict[str, _Case]

    @classmethod
    def of(cls, inputs: Tensor, images: Sequence[Tensor], predictions: Sequence[Prediction]) -> "InfererResult":
        """From a batch, its images, and their predictions."""
        result = cls(torch.stack([each.output for each in predictions]))
        if isinstance(inputs, MetaTensor) and inputs.is_batch:
            result.copy_meta_from(inputs)
        else:
            tracked = [each if isinstance(each, MetaTensor) else MetaTensor(each) for each in images]
            result.copy_meta_from(tracked[0])
            result.meta = default_collate([{k: v for k, v in each.meta.items() if _collates(v)} for each in tracked])
            result.applied_operations = [list(each.applied_operations) for each in tracked]
            result.is_batch = True
        result._cases = {uuid.uuid4().hex: _Case(*each) for each in zip(images, predictions, strict=True)}
        result.meta[_CASE_KEY] = list(result._cases)
        return result

    def _case(self) -> _Case:
        named = self.meta.get(_CASE_KEY)
        names = named if isinstance(named, list) else [named]
        if len(names) > 1:
            raise UncertaintyError(f"The result holds {len(names)} cases, so take one first, as in result[0].mask.")
        if (case := vars(self).get("_cases", {}).get(names[0])) is None:
            raise UncertaintyError("This tensor has lost its samples; take the mask, maps and scores before Invertd.")
        return case

    def __getattr__(self, name: str) -> Any:
        if name not in {"samples", *(field.name for field in fields(Prediction))}:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._case().prediction, name)

    @property
    def output(self) -> Tensor:
        """The unperturbed logits ``(C, *spatial)``."""
        case = self._case()
        return case.located(case.prediction.output)

    @property
    def mask(self) -> Tensor:
        """See `Prediction.mask`."""
        case = self._case()
        return case.located(case.prediction.mask)

    def map(self, name: str) -> Tensor:
        """See `Prediction.map`."""
        case = self._case()
        return case.located(case.prediction.map(name))

    def images(self, *names: str) -> dict[str, Tensor]:
        """The ``mask`` and any maps by name, each with a channel axis, as MONAI's transforms need them."""
        case = self._case()
        found = {name: case.prediction.mask if name == "mask" else case.prediction.map(name) for name in names}
        shape = case.image.shape[1:]
        return {name: case.located(values.reshape(-1, *shape).float()) for name, values in found.items()}

    def scores(self) -> Scores:
        return self._case().prediction.scores()


def _collates(value: Any) -> bool:
    numbers = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return numbers or isinstance(value, Tensor | str | int | float)
