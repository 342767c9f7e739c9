"""A GPU's rules about devices, on a machine without one. The arithmetic is the CPU's, so it says nothing of speed,
memory or half precision.

A tensor counts as being on the GPU if its storage has been marked so. Only the thread that entered the mode sees that.
"""

import time
from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

#: These give the host a value, or a tensor whose size depends on values, so a real GPU would have to finish first.
_WAITING = {"item", "tolist", "nonzero", "equal", "bincount", "__bool__", "__int__", "__float__", "__index__"}
#: These may take tensors of both devices.
_MIXING = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
_ON_THE_GPU = {"device": torch.device("cuda:0"), "is_cuda": True, "is_cpu": False}


class SimulatedGpu(TorchFunctionMode):
    """Raises where CUDA would, and counts what would slow it down.

    Attributes:
        waits: how often the host had to wait for the device.
        bytes_to_host: copied from the device.
        device_seconds: spent in operations that a GPU would have run.
    """

    def __init__(self):
        super().__init__()
        self.waits = self.bytes_to_host = 0
        self.device_seconds = 0.0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            asked = getattr(func.__self__, "__name__", "")
            return _ON_THE_GPU[asked] if asked in _ON_THE_GPU and _is_marked(args[0]) else func(*args)
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        tensors = _tensors((args, kwargs))
        if str(kwargs.get("device")).startswith("cuda"):
            result = self._timed(func, args, kwargs | {"device": "cpu"})
            return _marked(result.clone() if name == "as_tensor" and not _is_marked(result) else result)
        if name in _MIXING or not any(map(_is_marked, tensors)):
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the GPU cannot become a NumPy array.")
        on_host = [tensor for tensor in tensors if tensor.ndim and not _is_marked(tensor)]
        if on_host and not (name in ("__getitem__", "__setitem__") and _is_marked(args[0])):
            raise RuntimeError(f"{name} mixes tensors on the host and on the GPU.")
        self.waits += name in _WAITING
        result = self._timed(func, args, kwargs)
        return result if kwargs.get("device") else _marked(result)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs) if name == "to" else (name, None, None, None)
        was_there = _is_marked(tensor)
        goes_there = was_there if device is None else str(device).startswith("cuda")
        if args and isinstance(args[0], torch.Tensor):
            goes_there = _is_marked(args[0])
        settings = {"copy": copy or goes_there != was_there, "memory_format": layout or torch.preserve_format}
        result = self._timed(torch.Tensor.to, (tensor, dtype or tensor.dtype), settings)
        if was_there and not goes_there:
            self.waits += 1
            self.bytes_to_host += result.nbytes
        return _marked(result) if goes_there else result

    def _timed(self, func, args, kwargs):
        start = time.perf_counter()
        try:
            return func(*args, **kwargs)
        finally:
            self.device_seconds += time.perf_counter() - start


@contextmanager
def simulated_gpu():
    """Inside, the machine has one GPU, ``cuda``."""
    answers = {"device_count": lambda: 1, "get_device_name": lambda _=None: "simulated", "empty_cache": lambda: None}
    with mock.patch.multiple(torch.cuda, **answers), SimulatedGpu() as gpu:
        yield gpu


def _tensors(values):
    return [
        leaf for leaf in tree_leaves(tuple(values) if isinstance(values, tuple) else values) if torch.is_tensor(leaf)
    ]


def _is_marked(tensor):
    with torch._C.DisableTorchFunction():
        return hasattr(tensor.untyped_storage(), "is_on_the_gpu")


def _marked(result):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(result):
            tensor.untyped_storage().is_on_the_gpu = True
    return result
