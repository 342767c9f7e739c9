"""Telling which of a network's weights came from a file, and which of the rest matter."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from monai_unc.errors import UncertaintyError
from monai_unc.sampling.predictor import logits_of


class LoadedWeights:
    """A ledger of what was read from checkpoints, and of what ``load_state_dict`` wrote."""

    def __init__(self) -> None:
        self._read: dict[Hashable, set[str]] = defaultdict(set)
        self._written: set[tuple[nn.Module, str]] = set()

    def note_file(self, content: Any, name: str = "") -> None:
        if isinstance(content, Tensor):
            self._read[_fingerprint(content)].add(name)
        elif isinstance(content, Mapping | list | tuple):
            for key, each in content.items() if isinstance(content, Mapping) else enumerate(content):
                self.note_file(each, str(key))

    def note_state(self, module: nn.Module, state: Mapping[str, Any], prefix: str) -> None:
        """Call this before the module takes its tensors. A partial load may hand it its own values back."""
        for name, own in _own_tensors(module):
            given = state.get(prefix + name)
            if not isinstance(given, Tensor) or given is own:
                continue
            old, new = _fingerprint(own), _fingerprint(given)
            # Memory that torch does not own is a file's, as from safetensors or NumPy.
            from_file = new in self._read or not given.untyped_storage().resizable()
            if old != new or (from_file and given.data_ptr() != own.data_ptr()):
                self._written.add((module, name))

    def check(self, network: nn.Module, trial_shapes: Sequence[Sequence[int]]) -> None:
        """Refuse a network whose output depends on a weight that was not loaded.

        Args:
            trial_shapes: inputs ``(C, *spatial)`` of which the network may take one.
        """
        places: dict[Tensor, list[tuple[nn.Module, str, str]]] = defaultdict(list)
        stored = set(network.state_dict())
        for path, module in network.named_modules(remove_duplicate=False):
            for name, tensor in _own_tensors(module):
                if (key := f"{path}.{name}".lstrip(".")) in stored or isinstance(tensor, nn.Parameter):
                    places[tensor].append((module, name, key))
        missing = {
            each[0][2]: tensor for tensor, each in places.items() if not any(self._has(tensor, *at) for at in each)
        }
        if missing and not (self._read or self._written):
            raise UncertaintyError(
                "The bundle loads no weights, so its network is untrained; check that its checkpoint exists and that "
                "`initialize` or `handlers` loads it, with `load_pretrain` on."
            )
        if missing and (used := _used(network, missing, trial_shapes)):
            raise UncertaintyError(
                f"The bundle leaves {len(used)} of its network's {len(places)} weight tensors untrained, such as "
                f"{used[0]}; give it a checkpoint with all of the network's names (without a `module.` prefix) and "
                "shapes, and load that strictly."
            )

    def _has(self, tensor: Tensor, module: nn.Module, name: str, key: str) -> bool:
        if (module, name) in self._written:
            return True
        names = self._read.get(_fingerprint(tensor), set())
        if not _is_constant(tensor):
            return bool(names)
        # Zeros and ones are also what a layer starts with, so only their name can vouch for them.
        return any(f".{each}".endswith(f".{key}") or f".{key}".endswith(f".{each}") for each in names)


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Whole numbers are counters and indices, which training does not fit."""
    for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if (tensor.is_floating_point() or tensor.is_complex()) and (nn.parameter.is_lazy(tensor) or tensor.numel()):
            yield name, tensor


def _sample(tensor: Tensor) -> Tensor:
    values = tensor.detach().as_subclass(Tensor).flatten()
    return values[:: len(values) // 256 | 1].cpu()


def _fingerprint(tensor: Tensor) -> Hashable:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided:
        return id(tensor)
    return tuple(tensor.shape), _sample(tensor).to(torch.complex64).numpy().tobytes()


def _is_constant(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and bool((_sample(tensor) == _sample(tensor)[0]).all())


class _Influence(TorchDispatchMode):
    """Follows some named tensors through every operation. Gradients would miss buffers and frozen layers."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names: dict[int, set[str]] = defaultdict(set)
        for name, tensor in tensors.items():
            self._names[tensor.untyped_storage().data_ptr()].add(name)
        self.left_torch: set[str] = set()

    def on(self, values: Any) -> set[str]:
        tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
        return set().union(*(self._names[each.untyped_storage().data_ptr()] for each in tensors))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names = self.on([args, kwargs])
        result = func(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if isinstance(each, Tensor):
                self._names[each.untyped_storage().data_ptr()] = names
            else:
                self.left_torch |= names
        return result


def _used(network: nn.Module, tensors: Mapping[str, Tensor], shapes: Sequence[Sequence[int]]) -> list[str]:
    """Those of the tensors that reach the prediction; all of them, if the network takes none of the trial inputs."""
    modes = {module: module.training for module in network.modules()}
    like = next(iter(tensors.values()))
    try:
        network.eval()
        for shape in shapes:
            with suppress(Exception), torch.no_grad():
                image = torch.ones(1, *shape, device=like.device)
                with _Influence(tensors) as influence:
                    output = logits_of(network(image))
                reached = influence.on(output) | influence.left_torch
                return [name for name in tensors if name in reached]
        return list(tensors)
    finally:
        for module, training in modes.items():
            module.training = training
