"""The sampler as a MONAI inferer, for a script of your own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import torch
from monai.data import MetaTensor, decollate_batch
from monai.inferers import Inferer, SimpleInferer, SliceInferer, SlidingWindowInferer
from torch import Tensor, nn

from monai_unc.errors import UncertaintyError
from monai_unc.measures.statistics import Activation
from monai_unc.sampling.augmentations import as_axes
from monai_unc.sampling.inferer_result import InfererResult
from monai_unc.sampling.predictor import Predictor
from monai_unc.sampling.recipe import Recipe
from monai_unc.sampling.sampler import Sampler
from monai_unc.sampling.schedule import rate_is_untried
from monai_unc.sampling.tta import affine_of


def monai_predictor(
    network: nn.Module, inferer: Callable[..., Any], activation: Activation, mirror_axes: Sequence[int] | None
) -> Predictor:
    """A network that is run through a MONAI inferer."""
    if activation not in get_args(Activation):
        raise UncertaintyError(f"activation is {activation!r}, but must be softmax or sigmoid.")
    if not isinstance(network, nn.Module):
        raise UncertaintyError(f"The network is a {type(network).__name__}, but must be a torch.nn.Module.")
    return Predictor(
        (network,),
        activation,
        windows=inferer,
        mirror_axes=None if mirror_axes is None else as_axes("mirror_axes", mirror_axes),
        slice_axis=inferer.spatial_dim if isinstance(inferer, SliceInferer) else None,
    )


class UncertaintyInferer(Inferer):
    """Gives a network's usual output together with the statistics of its Monte-Carlo samples.

    Args:
        roi_size: the size of the sliding windows, which overlap by half and are blended with Gaussian weights.
        inferer: your own inferer instead, such as a `SlidingWindowInferer` or `SliceInferer`. With neither, the
            network sees the whole image.
        activation: ``softmax`` or ``sigmoid``. The network must return logits.
        mirror_axes: the spatial axes that the network was trained to see mirrored. By default TTA mirrors none.
        cpu_kernels: on a CPU, allow faster kernels, which change the output by rounding.
        settings: the `Recipe`: ``samples``, ``dropout``, ``placement``, ``rate``, ``tta``, ``seed`` and so on.
    """

    def __init__(
        self,
        roi_size: Sequence[int] | int | None = None,
        *,
        inferer: Inferer | None = None,
        activation: Activation = "softmax",
        mirror_axes: Sequence[int] | None = None,
        cpu_kernels: bool = True,
        **settings: Any,
    ) -> None:
        if roi_size is not None:
            if inferer is not None:
                raise UncertaintyError("Give either roi_size or inferer, not both.")
            inferer = SlidingWindowInferer(roi_size, overlap=0.5, mode="gaussian")
        self.windows = inferer or SimpleInferer()
        self.activation = activation
        self.mirror_axes = mirror_axes
        self.cpu_kernels = cpu_kernels
        self.recipe, self._settings = Recipe(**settings), settings

    def __call__(self, inputs: Tensor | np.ndarray, network: Any, *args: Any, **kwargs: Any) -> InfererResult:
        """Sample each image of ``(B, C, *spatial)``. A `MetaTensor` gives its spacing; otherwise that is 1."""
        if args or kwargs:
            raise UncertaintyError("UncertaintyInferer passes only the image on; bind other inputs in a module.")
        batch = _as_batch(inputs)
        predictor = monai_predictor(network, self.windows, self.activation, self.mirror_axes)
        predictor, images = replace(predictor, cpu_kernels=self.cpu_kernels), _images(batch)
        recipe = self.recipe.model_copy(update={"adapt_rate": True} if rate_is_untried(network, self._settings) else {})
        samplers = (Sampler(image.as_subclass(Tensor), predictor, affine_of(image)) for image in images)
        return InfererResult.of(batch, images, [sampler.sample(recipe) for sampler in samplers])


def _as_batch(inputs: Any) -> Tensor:
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf":
        inputs = torch.from_numpy(np.array(inputs, np.float32, order="C"))
    if not isinstance(inputs, Tensor):
        raise UncertaintyError(
            f"UncertaintyInferer takes a preprocessed tensor or array of numbers, not this {type(inputs).__name__}; "
            "for a file, a SimpleITK image or a nibabel image, use monai_unc.load."
        )
    if inputs.ndim not in (4, 5) or not inputs.numel():
        raise UncertaintyError(
            f"The input has shape {tuple(inputs.shape)}, but must be 2D or 3D images, (batch, channels, *spatial)."
        )
    return inputs


def _images(batch: Tensor) -> list[Tensor]:
    """Each with its own metadata. A `MetaTensor` that no loader collated, such as ``image[None]``, has one for all."""
    if not isinstance(batch, MetaTensor):
        return list(batch.detach())
    if batch.is_batch:
        return decollate_batch(batch)
    images = [MetaTensor(each).copy_meta_from(batch) for each in batch.as_tensor().detach()]
    for image, affine in zip(images, batch.affine.expand(len(batch), -1, -1), strict=True):
        image.affine = affine
    return list(images)
