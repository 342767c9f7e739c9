"""The conditions under which someone else's bundle builds its parts and loads its weights."""

import os
import re
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

import torch
from monai.data import ITKReader, NrrdReader
from torch import nn
from torch.overrides import TorchFunctionMode

from monai_unc.models.bundle.loaded import LoadedWeights
from monai_unc.models.weights import load_checkpoint


class Loading:
    """From its creation until `close`, in the thread that made it:

    - ``torch.load`` reads plain data only, onto the CPU, and `weights` learns what was loaded;
    - without a GPU, ``cuda`` means the CPU;
    - MONAI's readers can be built without their packages, since only their options are used.

    A bundle's config calls torch and MONAI directly, so this stands in for their functions meanwhile.
    """

    _open: ClassVar["Loading | None"] = None

    def __init__(self) -> None:
        Loading.close_any()
        Loading._open = self
        self.weights = LoadedWeights()
        self._undo = ExitStack()
        load_script, load_state = torch.jit.load, nn.Module._load_from_state_dict

        def load(f: Any, *_: Any, **__: Any) -> Any:
            if isinstance(f, str | os.PathLike):
                Path(f).open("rb").close()  # a path from a config is best explained by the system's own error
            content = load_checkpoint(f)
            self.weights.note_file(content)
            return content

        def load_torchscript(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
            network = load_script(f, map_location if torch.cuda.is_available() else "cpu", *args, **kwargs)
            self.weights.note_file(network.state_dict())
            return network

        def load_module(module: nn.Module, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
            self.weights.note_state(module, state_dict, prefix)
            load_state(module, state_dict, prefix, *args, **kwargs)

        self._replace(torch, "load", load)
        self._replace(torch.jit, "load", load_torchscript)
        self._replace(nn.Module, "_load_from_state_dict", load_module)
        for reader in (ITKReader, NrrdReader):
            self._replace(reader, "__init__", vars(reader)["__init__"].__wrapped__)
        if not torch.cuda.is_available():
            self._undo.enter_context(_CudaIsCpu())

    def _replace(self, owner: Any, name: str, ours: Callable[..., Any]) -> None:
        theirs, thread = getattr(owner, name), threading.current_thread()

        def either(*args: Any, **kwargs: Any) -> Any:
            return (ours if Loading._open is self and threading.current_thread() is thread else theirs)(*args, **kwargs)

        setattr(owner, name, either)
        self._undo.callback(setattr, owner, name, theirs)

    def close(self) -> None:
        self._undo.close()
        if Loading._open is self:
            Loading._open = None

    @staticmethod
    def close_any() -> None:
        """For a workflow that ended before its segmenter was used."""
        if Loading._open:
            Loading._open.close()


class _CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.device and args and args[0] == "cuda":
            return func("cpu")
        return func(*map(_on_cpu, args), **{name: _on_cpu(each) for name, each in (kwargs or {}).items()})


def _on_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and re.fullmatch(r"cuda(:\d+)?", str(value)) else value
