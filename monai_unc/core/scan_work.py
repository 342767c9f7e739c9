"""One prepared scan's work on the model's device, which the host takes over if a GPU runs out of memory."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

from monai_unc.core.devices import as_current
from monai_unc.models.segmenter import Prepared
from monai_unc.sampling.baseline import Deliver
from monai_unc.sampling.predictor import Predictor
from monai_unc.sampling.sampler import Sampler

T = TypeVar("T")


class ScanWork:
    """The ``output`` of each of its predictions is the delivered mask.

    Args:
        predictor: the scan's own, or a compiled one.
        many_recipes: as for `Sampler`.
    """

    def __init__(self, prepared: Prepared, predictor: Predictor, deliver: Deliver, *, many_recipes: bool) -> None:
        self.is_compiled = predictor.is_compiled
        self._prepared, self._predictor = prepared, predictor
        self._deliver, self._many_recipes = deliver, many_recipes
        self._device = predictor.device
        self._sampler: Sampler | None = None

    def run(self, work: Callable[[Sampler], T]) -> T:
        """Call ``work``, whose result must be on the host.

        If the GPU's memory runs out, it is called again with only the networks on the GPU. The draws are the same.
        """
        with as_current(self._predictor.device):
            if self._device.type == "cuda":
                with suppress(torch.OutOfMemoryError):
                    return work(self._sampler_on_device())
                self._sampler, self._device = None, torch.device("cpu")
                torch.cuda.empty_cache()
            return work(self._sampler_on_device())

    def _sampler_on_device(self) -> Sampler:
        image, affine = self._prepared.image, self._prepared.affine
        self._sampler = self._sampler or Sampler(
            image.to(self._device), self._predictor, affine, deliver=self._deliver, many_recipes=self._many_recipes
        )
        return self._sampler
