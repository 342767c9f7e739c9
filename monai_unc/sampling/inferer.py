"""The sampler as a MONAI inferer, for a script of your own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, get_args

from monai.data import MetaTensor
from monai.inferers import Inferer, SimpleInferer, SliceInferer, SlidingWindowInferer
from torch import Tensor, nn

from monai_unc.errors import UncertaintyError
from monai_unc.measures.statistics import Activation
from monai_unc.sampling.prediction import Prediction
from monai_unc.sampling.predictor import Predictor
from monai_unc.sampling.recipe import Recipe
from monai_unc.sampling.sampler import sample
from monai_unc.sampling.tta import as_axes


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
        self.recipe = Recipe(**settings)

    def __call__(self, inputs: Tensor, network: nn.Module) -> Prediction:  # type: ignore[override]
        """Sample one image ``(1, C, *spatial)``. A `MetaTensor` gives its spacing; a plain tensor's is 1."""
        if inputs.ndim not in (4, 5) or len(inputs) != 1:
            raise UncertaintyError(
                f"The input has shape {tuple(inputs.shape)}, but must be one 2D or 3D image, (1, channels, *spatial)."
            )
        image = inputs[0]
        if isinstance(inputs, MetaTensor):
            image = MetaTensor(inputs.as_tensor()[0], affine=inputs.affine.reshape(inputs.affine.shape[-2:]))
        predictor = monai_predictor(network, self.windows, self.activation, self.mirror_axes)
        return sample(image, replace(predictor, cpu_kernels=self.cpu_kernels), self.recipe)
