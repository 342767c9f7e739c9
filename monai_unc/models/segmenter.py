"""The one model abstraction. Every family of models is a loader that returns a `Segmenter`."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from monai_unc.devices import CudaIsCpu
from monai_unc.errors import UncertaintyError
from monai_unc.inferers.predictor import Predictor
from monai_unc.inferers.window_runner import join_slabs
from monai_unc.io.case import Case
from monai_unc.io.scan import InputRequirements, Scan
from monai_unc.records.results import LeftOut, ModelRecord


class ChannelError(UncertaintyError):
    """One ``channel`` of a scan does not suit the model, so it is that channel's file that a message must name."""

    def __init__(self, message: str, channel: int = 0) -> None:
        super().__init__(message)
        self.channel = channel


@dataclass(frozen=True)
class OutputClass:
    """One output channel: its name, and the labels of the delivered mask that belong to it."""

    name: str
    labels: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Prepared:
    """A scan on the network's grid, with everything that is needed to sample it and to come back.

    Attributes:
        image: ``(C, *spatial)``, on the host or on the network's device.
        affine: from its voxel indices to mm.
        from_scan: the 4 x 4 matrix from a voxel index of the scan to one of ``image``. A 2D image has a third index, 0.
        classes: one for each output channel. Empty if the model does not name them.
        deliver: the model's own postprocessing, from the unperturbed output ``(C, *spatial)`` to the mask on the
            scan's grid: labels ``(i, j, k)``, or ``(C, i, j, k)`` of 0 and 1 where classes may overlap.
        takes_slabs: ``deliver`` wants the output as an iterator of slabs ``(C, rows, *rest)`` instead of whole.
        fell_back: the GPU's memory ran out when the scan was first prepared.
    """

    image: Tensor
    affine: np.ndarray
    from_scan: np.ndarray
    predictor: Predictor
    classes: tuple[OutputClass, ...]
    deliver: Callable[[Any], np.ndarray]
    takes_slabs: bool = False
    fell_back: bool = False

    def mask_of(
        self, slabs: Iterable[Tensor], guard: AbstractContextManager[Any] | None = None, on_host: bool = False
    ) -> np.ndarray:
        """Return the delivered mask, from slabs ``(C, rows, *rest)`` of the unperturbed output.

        The slabs may be changed. Postprocessing of a whole output runs within ``guard``, and if ``on_host`` puts
        nothing on a GPU.
        """
        if self.takes_slabs:
            return self.deliver(slabs)
        output = join_slabs(slabs, self.image.shape[1])
        with guard or nullcontext(), CudaIsCpu() if on_host else nullcontext():
            return self.deliver(output)


@dataclass(eq=False, kw_only=True)
class Segmenter(ABC):
    """A segmentation model: its networks, with the preprocessing and postprocessing that belong to them.

    Attributes:
        family: names the loader in the records.
        needs: the channels and dimensions that a scan must have.
        predictor: the networks, their windows and their mirrors.
        classes: one for each output channel. Empty if they are not known before a scan has run.
        recipe_defaults: settings that suit this model better than the general defaults.
        ignore_label: the value that marks the voxels of a reference which nobody annotated.
    """

    family: str
    needs: InputRequirements
    predictor: Predictor
    classes: tuple[OutputClass, ...] = ()
    recipe_defaults: dict[str, Any] = field(default_factory=dict)
    ignore_label: int | None = None
    #: False for a family whose networks are of classes that we know.
    runs_users_code: ClassVar[bool] = True

    def __post_init__(self) -> None:
        # Instance normalisation restores the energy that dropout takes. Batch normalisation cannot, so masks shrink.
        batch_norms = nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
        if any(isinstance(module, batch_norms) for module in self.predictor.networks[0].modules()):
            self.recipe_defaults = {"preserve_energy": True} | self.recipe_defaults

    @abstractmethod
    def prepare(self, scan: Scan, case: Case) -> Prepared:
        """Run the model's own preprocessing on a scan."""

    def prepare_on_host(self, scan: Scan, case: Case) -> Prepared:
        """As `prepare`, but whatever the preprocessing would put on a GPU stays on the host."""
        with CudaIsCpu():
            return self.prepare(scan, case)

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Return everything beside the weights that decides the output, as JSON values."""

    @property
    def reorients(self) -> bool:
        """Whether every scan is brought to one axis order."""
        return False

    @property
    def follows_stored_order(self) -> bool:
        """Whether the model gets each scan in its stored axis order, with nothing else that relies on that order."""
        return not self.reorients and not self.takes_prompts

    @property
    def takes_prompts(self) -> bool:
        """Whether the model is told where to look, in the voxel indices of the scan as it is stored."""
        return False

    def check_axis_orders(self, cases: Sequence[Case], earlier: Mapping[str, str]) -> None:  # noqa: B027
        """Refuse cases whose stored axis orders cannot all be right.

        ``earlier`` maps each axis order seen so far to the name of a case that has it.
        """

    def check_batch(self, cases: Sequence[Case]) -> None:  # noqa: B027 - most families take any batch
        """Refuse cases that cannot be run together."""

    def unused_prompts(self, cases: Sequence[Case]) -> list[LeftOut]:
        """Return the rows of a list of prompts that none of these cases takes."""
        return []

    def hash_prompts(self, case: Case) -> str | None:
        """Hash whatever the model reads for this case beside its scan. None if there is nothing."""
        return None

    def with_boxes(self, boxes: Any, case: Case) -> "Segmenter":
        """Return the same model with these box prompts for one case."""
        raise UncertaintyError("Only MedSAM takes boxes; leave them out for this model.")

    def converting(self, wanted: bool) -> Self:
        """Return a shallow copy of the model whose passes on a CPU run in OpenVINO from the first scan on, or never."""
        changed = copy.copy(self)
        changed.predictor = replace(self.predictor, cpu_kernels=wanted, converts_at_once=wanted)
        return changed

    def record(self) -> ModelRecord:
        """Return the record that identifies this model in results. Call this only once the weights are loaded."""
        weights = hash_weights(network.state_dict() for network in self.predictor.networks)
        return ModelRecord(
            family=self.family, weights_sha256=weights, reorients=self.reorients, settings=self.settings()
        )


def hash_weights(states: Iterable[Mapping[str, Any]]) -> str:
    """Return the SHA-256 of the state dicts' tensors, so that neither the file's format nor the device matters."""
    digest = hashlib.sha256()
    for state in states:
        for name in sorted(state):
            if isinstance(tensor := state[name], Tensor):
                digest.update(name.encode())
                digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def as_bool(name: str, value: Any) -> bool:
    """Read a setting that is true or false. ``monai.bundle run`` hands ``false`` on as text, which counts as true."""
    if str(value).lower() not in ("true", "false"):
        raise UncertaintyError(f"{name} is {value!r}, but must be true or false.")
    return str(value).lower() == "true"


def numbered_classes(names: Iterable[str], first: int = 0) -> tuple[OutputClass, ...]:
    """Make one class for each name, with labels from ``first`` on. Names that repeat get their label appended."""
    listed = list(names)
    return tuple(
        OutputClass(name if listed.count(name) == 1 else f"{name}_{label}", (label,))
        for label, name in enumerate(listed, first)
    )
