"""The conditions under which someone else's bundle builds its parts and loads its weights."""

import os
import re
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from monai.data import ITKReader, NrrdReader
from torch import nn
from torch.overrides import TorchFunctionMode

from monai_unc.models.bundle.loaded import LoadedWeights
from monai_unc.models.weights import load_checkpoint
from monai_unc.per_thread import replaced

#: Holds what ends the `Loading` that each thread began last.
_LATEST = threading.local()


class Loading:
    """From its creation until `close`, in the thread that made it:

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
        if not torch.cuda.is_available():
            self._undo.enter_context(_CudaIsCpu())

    def close(self) -> None:
        self._undo.close()

    def _load(self, _original: Any, f: Any, *_: Any, **__: Any) -> Any:
        if isinstance(f, str | os.PathLike):
            Path(f).open("rb").close()  # a path from a config is best explained by the system's own error
        content = load_checkpoint(f)
        self.weights.note_file(content)
        return content

    def _load_torchscript(self, original: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        network = original(f, map_location if torch.cuda.is_available() else "cpu", *args, **kwargs)
        self.weights.note_file(network.state_dict())
        return network

    def _load_module(
        self, original: Any, module: nn.Module, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        self.weights.note_state(module, state_dict, prefix)
        original(module, state_dict, prefix, *args, **kwargs)


def _without_package_check(constructor: Any, *args: Any, **kwargs: Any) -> None:
    constructor.__wrapped__(*args, **kwargs)


class _CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.device and args and args[0] == "cuda":
            return func("cpu")
        return func(*map(_on_cpu, args), **{name: _on_cpu(each) for name, each in (kwargs or {}).items()})


def _on_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and re.fullmatch(r"cuda(:\d+)?", str(value)) else value
