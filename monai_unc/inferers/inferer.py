"""`UncertaintyInferer`, a MONAI inferer that also draws Monte-Carlo samples, and its result."""

import copy
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, get_args

import numpy as np
import torch
from monai.data import MetaTensor, decollate_batch
from monai.inferers import Inferer, SimpleInferer, SliceInferer, SlidingWindowInferer
from torch import Tensor, nn
from torch.utils.data import default_collate

from monai_unc.errors import UncertaintyError
from monai_unc.inferers.prediction import Prediction
from monai_unc.inferers.predictor import Predictor
from monai_unc.inferers.recipe import Recipe, check_recipe, check_variation, check_varied, rate_is_untried
from monai_unc.inferers.sampler import Sampler
from monai_unc.metrics.scores import Scores
from monai_unc.metrics.statistics import Activation
from monai_unc.networks.dropout import DropoutWrapper
from monai_unc.transforms.tta import affine_of
from monai_unc.transforms.views import as_axes

#: The entry of ``meta`` that names a case. MONAI splits and joins batches by their metadata, which must be plain.
_CASE_KEY = "uncertainty_case"


@dataclass(frozen=True)
class SampledImage:
    """One image of a batch, with its prediction and how that was made."""

    image: Tensor
    prediction: Prediction
    predictor: Predictor
    recipe: Recipe

    def __deepcopy__(self, _memo: Any) -> "SampledImage":
        return self  # MONAI copies a tensor's attributes at every step

    def located(self, tensor: Tensor) -> Tensor:
        """Put a tensor on the image's device, and give it the image's metadata and history if there are any."""
        values = tensor.to(self.image.device)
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

    _cases: dict[str, SampledImage]

    @classmethod
    def of(cls, inputs: Tensor, cases: Sequence[SampledImage]) -> "InfererResult":
        """Build the result from a batch and its sampled images."""
        result = cls(torch.stack([case.prediction.output for case in cases]))
        if isinstance(inputs, MetaTensor) and inputs.is_batch:
            result.copy_meta_from(inputs)
        else:
            tracked = [case.image if isinstance(case.image, MetaTensor) else MetaTensor(case.image) for case in cases]
            result.copy_meta_from(tracked[0])
            metadata = [{key: value for key, value in image.meta.items() if _collates(value)} for image in tracked]
            result.meta = default_collate(metadata)
            result.applied_operations = [list(image.applied_operations) for image in tracked]
            result.is_batch = True
        result._cases = {uuid.uuid4().hex: case for case in cases}
        result.meta[_CASE_KEY] = list(result._cases)
        return result

    @property
    def cases(self) -> list[SampledImage]:
        """The images of the inferer's call, in their order."""
        return list(self._cases.values())

    def _case(self) -> SampledImage:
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
        """The network's own mask; see `Prediction.mask`."""
        case = self._case()
        return case.located(case.prediction.mask)

    def map(self, name: str) -> Tensor:
        """Return a voxel map by its name; see `Prediction.map`."""
        case = self._case()
        return case.located(case.prediction.map(name))

    def images(self, *names: str) -> dict[str, Tensor]:
        """Return the ``mask`` and any maps by name, each with a channel axis, as MONAI's transforms need them."""
        case = self._case()
        volumes = {name: case.prediction.mask if name == "mask" else case.prediction.map(name) for name in names}
        shape = case.image.shape[1:]
        return {name: case.located(values.reshape(-1, *shape).float()) for name, values in volumes.items()}

    def scores(self) -> Scores:
        """Return FIU-OD and the other scores of each foreground class."""
        return self._case().prediction.scores()


def _collates(value: Any) -> bool:
    """Whether torch's ``default_collate`` can batch this value of an image's metadata."""
    numbers = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return numbers or isinstance(value, Tensor | str | int | float)


def monai_predictor(
    network: nn.Module, inferer: Callable[..., Any], activation: Activation, mirror_axes: Sequence[int] | None
) -> Predictor:
    """Build the `Predictor` for a network that is run through a MONAI inferer."""
    if activation not in get_args(Activation):
        raise UncertaintyError(f"activation is {activation!r}, but must be softmax or sigmoid.")
    if not isinstance(network, nn.Module):
        raise UncertaintyError(f"The network is a {type(network).__name__}, but must be a torch.nn.Module.")
    if any(isinstance(module, DropoutWrapper) for module in network.modules()):
        raise UncertaintyError(
            "The network holds a DropoutWrapper, which would change the mask; give the plain network, and the "
            "dropout as settings."
        )
    return Predictor(
        (network,),
        activation,
        windows=inferer,
        mirror_axes=None if mirror_axes is None else as_axes("mirror_axes", mirror_axes),
        slice_axis=inferer.spatial_dim if isinstance(inferer, SliceInferer) else None,
    )


class UncertaintyInferer(Inferer):
    """Gives a network's usual output together with the statistics of its Monte-Carlo samples.

    If the network is a `DropoutWrapper`, the samples get its dropout, and the usual output gets none.

    Args:
        roi_size: the size of the sliding windows, which overlap by half and are blended with Gaussian weights.
        inferer: your own inferer instead, such as a `SlidingWindowInferer` or `SliceInferer`. With neither, the
            network sees the whole image.
        activation: ``softmax`` or ``sigmoid``. The network must return logits.
        mirror_axes: the spatial axes that the network was trained to see mirrored. By default TTA mirrors none.
        cpu_kernels: on a CPU, allow faster kernels, which change the output by rounding.
        settings: the `Recipe`: ``samples``, ``dropout``, ``placement``, ``rate``, ``tta``, ``seed`` and so on.
            ``tta`` takes a preset's name, or any MONAI transforms that change only values or can be inverted.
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
        self._settings = settings

    def __call__(self, inputs: Tensor | np.ndarray, network: Any, *args: Any, **kwargs: Any) -> InfererResult:
        """Sample each image of ``(B, C, *spatial)``. A `MetaTensor` gives its spacing; otherwise that is 1."""
        if args or kwargs:
            raise UncertaintyError("UncertaintyInferer passes only the image on; bind other inputs in a module.")
        batch, settings, recipe = _as_batch(inputs), self._settings, self.recipe
        if isinstance(network, DropoutWrapper):
            settings, network = _with_dropout_of(network, settings), network.network
            recipe = Recipe(**settings | {"tta": recipe.tta})
        predictor = monai_predictor(network, self.windows, self.activation, self.mirror_axes)
        predictor = replace(predictor, cpu_kernels=self.cpu_kernels)
        images = _images(batch)
        recipe = recipe.model_copy(update={"adapt_rate": True} if rate_is_untried(network, settings) else {})
        check_recipe(predictor, recipe)
        check_variation(predictor, recipe)
        cases = []
        for image in images:
            prediction = Sampler(image.as_subclass(Tensor), predictor, affine_of(image)).sample(recipe)
            check_varied(predictor, recipe, prediction)
            cases.append(SampledImage(image, prediction, predictor, recipe))
        return InfererResult.of(batch, cases)


def _with_dropout_of(wrapper: DropoutWrapper, settings: dict[str, Any]) -> dict[str, Any]:
    """Add a wrapper's settings to the inferer's, which must not contradict them."""
    names = ("dropout", "placement", "rate", "preserve_dc", "preserve_energy", "seed")
    own = {name: getattr(wrapper, name) for name in names} | {"sites": wrapper.chosen_sites}
    own = {name: value for name, value in own.items() if value is not None}
    if wrapper.axes is not None:
        raise UncertaintyError("A DropoutWrapper's `axes` do not apply in sampling; give the inferer `fft_axes`.")
    if clashes := [name for name, value in own.items() if settings.get(name, value) != value]:
        raise UncertaintyError(f"The inferer and the DropoutWrapper differ in {clashes[0]}; set it on the wrapper.")
    return settings | own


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
    """Split a batch into images, each with its own metadata.

    A `MetaTensor` that no loader collated, such as ``image[None]``, has one set of metadata for all.
    """
    if not isinstance(batch, MetaTensor):
        return list(batch.detach())
    if batch.is_batch:
        return decollate_batch(batch)
    images = [MetaTensor(values).copy_meta_from(batch) for values in batch.as_tensor().detach()]
    for image, affine in zip(images, batch.affine.expand(len(batch), -1, -1), strict=True):
        image.affine = affine
    return list(images)
