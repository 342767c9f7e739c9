"""The conditions under which someone else's bundle builds its parts, imports its scripts and loads its weights.

A bundle's config calls torch and MONAI directly, and offers no hook. Hence the unusual means here:

- `Loading` replaces their functions in one thread, to read checkpoints safely and to see which weights get loaded.
- `Scripts` swaps entries of ``sys.modules``, because different bundles give their modules the same names.
- `nearest_caller` walks the stack, because MONAI does not tell a component which parser or workflow builds it.
- `as_refusal` reads tracebacks and messages, because MONAI wraps the errors of a config in general ones.
"""

import importlib
import inspect
import os
import pkgutil
import pydoc
import re
import sys
import threading
import traceback
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch
from monai.bundle import ConfigExpression, ConfigParser
from monai.data import ITKReader, NrrdReader
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from monai_unc.devices import CudaIsCpu, gpu_is_full, gpu_too_small, has_gpu
from monai_unc.errors import UncertaintyError, first_line, root_cause
from monai_unc.models.weights import load_checkpoint
from monai_unc.networks.sites import logits_of
from monai_unc.per_thread import replaced

_T = TypeVar("_T")

#: Held by the one thread that is opening a bundle or running the modules of one.
TURN = threading.RLock()
#: Holds what ends the `Loading` that each thread began last.
_LATEST = threading.local()


class LoadedWeights:
    """A ledger of what was read from checkpoints, and of what ``load_state_dict`` wrote."""

    def __init__(self) -> None:
        self._read: dict[Hashable, set[str]] = defaultdict(set)
        self._written: set[tuple[nn.Module, str]] = set()

    def note_file(self, content: Any, name: str = "") -> None:
        """Note every tensor in a checkpoint's content, under the last key that leads to it."""
        if isinstance(content, Tensor):
            self._read[_fingerprint(content)].add(name)
        elif isinstance(content, Mapping | list | tuple):
            for key, item in content.items() if isinstance(content, Mapping) else enumerate(content):
                self.note_file(item, str(key))

    def note_state(self, module: nn.Module, state: Mapping[str, Any], prefix: str) -> None:
        """Note which of a module's tensors a state dict is about to write. Call this before the module takes them.

        A partial load may hand the module its own values back, which does not count.
        """
        for name, current in _own_tensors(module):
            given = state.get(prefix + name)
            if not isinstance(given, Tensor) or given is current:
                continue
            old, new = _fingerprint(current), _fingerprint(given)
            # Memory that torch does not own is a file's, as from safetensors or NumPy.
            from_file = new in self._read or not given.untyped_storage().resizable()
            if old != new or (from_file and given.data_ptr() != current.data_ptr()):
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
        missing = {}
        for tensor, uses in places.items():  # a tied weight has several
            if not any(self._is_loaded(tensor, *use) for use in uses):
                _, _, first_key = uses[0]
                missing[first_key] = tensor
        if missing and not (self._read or self._written):
            raise UncertaintyError(
                "The bundle loads no weights, so its network is untrained; check that its checkpoint exists and that "
                "`initialize` or `handlers` loads it, with `load_pretrain` on."
            )
        if missing and (used := _reaching_output(network, missing, trial_shapes)):
            raise UncertaintyError(
                f"The bundle leaves {len(used)} of its network's {len(places)} weight tensors untrained, such as "
                f"{used[0]}; give it a checkpoint with all of the network's names (without a `module.` prefix) and "
                "shapes, and load that strictly."
            )

    def _is_loaded(self, tensor: Tensor, module: nn.Module, name: str, key: str) -> bool:
        """Whether a tensor was written by ``load_state_dict``, or has the values of one that was read from a file."""
        if (module, name) in self._written:
            return True
        names = self._read.get(_fingerprint(tensor), set())
        if not _is_constant(tensor):
            return bool(names)
        # Zeros and ones are also what a layer starts with, so only their name can vouch for them.
        return any(f".{read_name}".endswith(f".{key}") or f".{key}".endswith(f".{read_name}") for read_name in names)


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters and buffers that a module holds itself, and that training may have fitted.

    Those of whole numbers are counters and indices, and are left out.
    """
    for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if (tensor.is_floating_point() or tensor.is_complex()) and (nn.parameter.is_lazy(tensor) or tensor.numel()):
            yield name, tensor


def _sample(tensor: Tensor) -> Tensor:
    """Return a few hundred evenly spaced values of a tensor at most, on the CPU."""
    values = tensor.detach().as_subclass(Tensor).flatten()
    return values[:: len(values) // 256 | 1].cpu()


def _fingerprint(tensor: Tensor) -> Hashable:
    """Return a key for a tensor's shape and values, or for its identity if they cannot be read."""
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
        #: The names of those that reached a result other than a tensor, where they cannot be followed.
        self.left_torch: set[str] = set()

    def on(self, values: Any) -> set[str]:
        """Return the names of the followed tensors that any of these values depends on."""
        tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
        return set().union(*(self._names[leaf.untyped_storage().data_ptr()] for leaf in tensors))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names = self.on([args, kwargs])
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                self._names[leaf.untyped_storage().data_ptr()] = names
            else:
                self.left_torch |= names
        return result


def _reaching_output(network: nn.Module, tensors: Mapping[str, Tensor], shapes: Sequence[Sequence[int]]) -> list[str]:
    """Return the names of the tensors that reach the prediction; all, if the network takes none of the shapes."""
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


class Loading:
    """The time during which a bundle loads its weights.

    From its creation until `close`, in the thread that made it:

    - ``torch.load`` reads plain data only, onto the CPU, and `weights` learns what was loaded;
    - without a GPU, ``cuda`` means the CPU;
    - MONAI's readers can be built without their packages, since only their options are used.

    A bundle's config calls torch and MONAI directly, so this stands in for their functions meanwhile.
    """

    def __init__(self) -> None:
        if earlier := getattr(_LATEST, "undo", None):  # of a workflow that ended before its segmenter was used
            earlier.close()
        self.weights = LoadedWeights()
        self._undo = _LATEST.undo = ExitStack()
        for owner, name, replacement in (
            (torch, "load", self._load),
            (torch.jit, "load", self._load_torchscript),
            (nn.Module, "_load_from_state_dict", self._load_module),
            (ITKReader, "__init__", _without_package_check),
            (NrrdReader, "__init__", _without_package_check),
        ):
            self._undo.enter_context(replaced(owner, name, replacement))
        if not has_gpu():
            self._undo.enter_context(CudaIsCpu())

    def close(self) -> None:
        self._undo.close()

    def _load(self, _original: Any, f: Any, *_: Any, **__: Any) -> Any:
        if isinstance(f, str | os.PathLike):
            Path(f).open("rb").close()  # a path from a config is best explained by the system's own error
        content = load_checkpoint(f)
        self.weights.note_file(content)
        return content

    def _load_torchscript(self, original: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        network = original(f, map_location if has_gpu() else "cpu", *args, **kwargs)
        self.weights.note_file(network.state_dict())
        return network

    def _load_module(
        self, original: Any, module: nn.Module, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        self.weights.note_state(module, state_dict, prefix)
        original(module, state_dict, prefix, *args, **kwargs)


def _without_package_check(constructor: Any, *args: Any, **kwargs: Any) -> None:
    """Call a reader's constructor from under MONAI's decorator, which demands the reader's package."""
    constructor.__wrapped__(*args, **kwargs)


class Scripts:
    """The Python modules in a bundle's folder, which are kept apart from others of the same names."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.modules: dict[str, ModuleType] = {}
        names = {module.name for module in pkgutil.iter_modules([str(folder)])}
        self._names = (names | {"scripts"} if (folder / "scripts").is_dir() else names) - sys.stdlib_module_names

    def _pop_modules(self) -> dict[str, ModuleType]:
        """Remove the modules with these names from ``sys.modules``, and return them."""
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self._names}

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Make the modules importable by their names. Afterwards ``sys.path`` and those names are as before."""
        with TURN:
            others = self._pop_modules()
            old_path = Counter(sys.path)
            no_bytecode = sys.dont_write_bytecode
            sys.modules.update(self.modules)
            sys.path.insert(0, str(self._folder))
            sys.dont_write_bytecode = True
            importlib.invalidate_caches()
            try:
                yield
            finally:
                self.modules = self._pop_modules()
                sys.modules.update(others)
                sys.dont_write_bytecode = no_bytecode
                for entry in (Counter(sys.path) - old_path).elements():
                    if self._was_added_by_bundle(entry):
                        sys.path.remove(entry)

    def _was_added_by_bundle(self, entry: str) -> bool:
        """Whether a new entry of ``sys.path`` is one that bundles add, and not another thread's."""
        folder = Path(entry).resolve()
        return folder.is_relative_to(self._folder.resolve()) or folder == Path.cwd()


def nearest_caller(kind: type[_T]) -> _T | None:
    """Return the innermost object of this kind that has a method on the call stack, if there is one."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def expressions_of(parser: ConfigParser | None) -> list[str]:
    """Return the text of a config's expressions as MONAI has evaluated them.

    Without a parser, those of the config that is running are returned, if there is one.
    """
    if parser is None and (parser := nearest_caller(ConfigParser)) is None:
        return []
    items = parser.ref_resolver.items.values()
    return [item.get_config().removeprefix(item.prefix) for item in items if isinstance(item, ConfigExpression)]


def as_refusal(error: BaseException) -> UncertaintyError | None:
    """Explain a workflow's error as a mistake of the user's, such as a missing file or package, or return None."""
    cause = root_cause(error)
    if isinstance(cause, UncertaintyError):
        return cause
    if gpu_is_full(cause):
        return gpu_too_small(cause)
    if isinstance(cause, pydoc.ErrorDuringImport):  # how MONAI imports a bundle's scripts
        if not isinstance(cause.value, ImportError):
            return UncertaintyError(f"The bundle's code cannot be imported ({first_line(cause)}); correct it.")
        cause = cause.value
    if isinstance(cause, OSError) and cause.filename:
        return UncertaintyError(f"Cannot open {cause.filename}: {cause.strerror}.")
    if isinstance(cause, ImportError):
        return UncertaintyError(f"The bundle needs a package that is not installed: {first_line(cause)}.")
    if isinstance(cause, RuntimeError) and "in loading state_dict" in str(cause):
        return UncertaintyError("The bundle's weights do not fit the network that its config describes.")
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(cause.__traceback__)}
    if "monai.handlers.checkpoint_loader" in modules:
        return UncertaintyError(f"The bundle's checkpoint does not suit its CheckpointLoader: {first_line(cause)}.")
    if part := _failed_part(error):
        return UncertaintyError(
            f"The bundle's {part} fails ({type(cause).__name__}: {first_line(cause)}); correct that in its config."
        )
    return None


def _failed_part(error: BaseException) -> str | None:
    """Name the component or expression of a config that raised the error, unless it only leads into our own code."""
    part = None
    while error.__cause__ is not None:
        if missing := re.match(r"the referring item `(\S+)` is not defined", str(error)):
            return f"reference {missing[1]}"
        if component := re.match(r"Failed to instantiate component '(\S+)'", str(error)):
            part = None if component[1].startswith("monai_unc.") else component[1].rpartition(".")[2]
        elif expression := re.match(r"Failed to evaluate ConfigExpression:\s*(.*)", str(error), re.DOTALL):
            code = re.sub(r"__local_refs\[\\?'(.*?)\\?'\]", r"@\1", " ".join(expression[1].split()))
            part = None if re.search(r"\.run\(|launch\.", code) else f"expression {code}"
        error = error.__cause__
    return part
