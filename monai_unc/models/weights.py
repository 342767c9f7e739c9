"""Reading checkpoints and pickles without running any code from them."""

import collections
import pickle
import re
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy._core import multiarray
from torch import nn

from monai_unc.errors import UncertaintyError, first_line

# nnU-Net stores NumPy scalars and arrays beside its weights. NumPy 2 renamed the module that rebuilds them.
_PLAIN_DATA: dict[str, Any] = {
    "collections.OrderedDict": collections.OrderedDict,
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    **{
        f"numpy.{core}.multiarray.{name}": getattr(multiarray, name)
        for core in ("core", "_core")
        for name in ("_reconstruct", "scalar")
    },
}
_NUMBER_TYPES = list({type(np.dtype(code)) for code in "?bBhHiIlLqQefd"})
#: Torch has one list of allowed classes for the whole process, and the first load to end would empty it for the others.
_ALLOWING = threading.Lock()


def _refusal(path: Path, name: str) -> UncertaintyError:
    return UncertaintyError(f"{path} is refused: it holds {name}, which is not plain data and could run code.")


def load_checkpoint(path: Path) -> Any:
    """Read a file from ``torch.save`` onto the CPU. A file that holds more than plain data is refused."""
    allowed: list[Any] = [(value, name) for name, value in _PLAIN_DATA.items()] + _NUMBER_TYPES
    try:
        with _ALLOWING:
            already_allowed = torch.serialization.get_safe_globals()
            with torch.serialization.safe_globals([entry for entry in allowed if entry not in already_allowed]):
                # Not by the name `torch.load`, which leads here while a bundle is being opened.
                return torch.serialization.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise UncertaintyError(f"The checkpoint {path} does not exist.") from None
    except Exception as error:
        if refused := re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error)):
            raise _refusal(path, refused[1] or refused[2]) from None
        raise UncertaintyError(f"{path} is damaged, or not a PyTorch checkpoint.") from error


def load_pickle(path: Path) -> Any:
    """Read a pickle of built-in and NumPy values. One that names any other class or function is refused."""

    class PlainData(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in _PLAIN_DATA:
                raise _refusal(path, f"{module}.{name}")
            return _PLAIN_DATA[f"{module}.{name}"]

    try:
        with path.open("rb") as stream:
            return PlainData(stream).load()
    except UncertaintyError:
        raise
    except Exception as error:
        raise UncertaintyError(f"Cannot read {path}: {first_line(error)}.") from None


def build_with_weights(build: Callable[[], nn.Module], state: Mapping[str, Any], source: Path) -> nn.Module:
    """Build a network without initialising it, which would take time and draw random numbers, and load its weights."""
    with torch.device("meta"):
        network = build()
    return load_weights(network, state, source, assign=True).float()


def load_weights(network: nn.Module, state: Mapping[str, Any], source: Path, *, assign: bool = False) -> nn.Module:
    """Load a state dict strictly, and return the network in evaluation mode.

    The prefixes that DDP and ``torch.compile`` add to names are dropped. If the weights do not fit, the error names
    their file, ``source``, and one of the tensors.
    """
    state = {re.sub(r"^(module\.|_orig_mod\.)+|\b_orig_mod\.", "", name): tensor for name, tensor in state.items()}
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    misfits = [name for name in {**shapes, **state} if shapes.get(name) != getattr(state.get(name), "shape", ())]
    if misfits:
        raise UncertaintyError(
            f"The weights in {source} do not fit the network: {len(misfits)} tensors are missing, extra or of "
            f"another shape, such as {misfits[0]}."
        )
    network.load_state_dict(state, assign=assign)
    return network.eval()


def load_file(network: nn.Module, path: Path) -> None:
    """Load a file that holds a plain state dict into the network."""
    load_weights(network, load_checkpoint(path), path)
