"""A GPU's rules about devices, memory and autocast, on a machine without one. It says nothing of speed.

A tensor counts as being on the GPU if its storage has been marked so. Only the thread that entered the mode sees that.
Memory is that of the operations' results, without their workspaces. Half precision rounds a product's factors and its
result, and adds in float32, as tensor cores do.
"""

import time
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from monai_unc import devices

#: These give the host a value, or a tensor whose size depends on values, so a real GPU would have to finish first.
_WAITING = {"item", "tolist", "nonzero", "equal", "bincount", "__bool__", "__int__", "__float__", "__index__"}
#: These may take tensors of both devices.
_MIXING = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
_ON_THE_GPU = {"device": torch.device("cuda:0"), "is_cuda": True, "is_cpu": False}
#: What autocast runs in half precision, and in float32.
_PRODUCTS = {"conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d", "linear", "matmul", "__matmul__", "bmm", "mm"}
_IN_FLOAT32 = {"softmax", "log_softmax", "layer_norm", "group_norm", "sum", "cumsum", "exp", "log", "pow", "rsqrt"}

#: How torch reports a full GPU: from its allocator, the driver, cuDNN, cuFFT and cuBLAS.
FULL = (
    (torch.OutOfMemoryError, "CUDA out of memory. Tried to allocate 2.00 MiB."),
    (torch.AcceleratorError, "CUDA error: out of memory"),
    (RuntimeError, "GET was unable to find an engine to execute this computation"),
    (RuntimeError, "cuFFT error: CUFFT_INTERNAL_ERROR"),
    (RuntimeError, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
)


class _Block:
    """The mark on a storage, which counts its bytes for as long as it lives."""

    def __init__(self, gpu, size):
        self.gpu, self.size = gpu, size
        gpu.used += size
        gpu.peak = max(gpu.peak, gpu.used)

    def __del__(self):
        self.gpu.used -= self.size


class SimulatedGpu(TorchFunctionMode):
    """Raises where CUDA would, and counts what would slow it down.

    Attributes:
        cap, when_full: the bytes that it has, and the one of `FULL` that it raises beyond them.
        broken: the message with which every allocation fails, if any.
        used, peak: the bytes in use, now and at most.
        half_products: how many ran in half precision.
        waits: how often the host had to wait for the device.
        bytes_to_host: copied from the device.
        device_seconds: spent in operations that a GPU would have run.
    """

    def __init__(self):
        super().__init__()
        self.cap, self.when_full, self.broken = float("inf"), FULL[0], None
        self.used = self.peak = self.half_products = self.waits = self.bytes_to_host = 0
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
            return self._marked(result.clone() if name == "as_tensor" and not _is_marked(result) else result)
        if name in _MIXING or not any(map(_is_marked, tensors)):
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the GPU cannot become a NumPy array.")
        on_host = [tensor for tensor in tensors if tensor.ndim and not _is_marked(tensor)]
        if on_host and not (name in ("__getitem__", "__setitem__") and _is_marked(args[0])):
            raise RuntimeError(f"{name} mixes tensors on the host and on the GPU.")
        self.waits += name in _WAITING
        result = self._computed(name, func, args, kwargs)
        return result if kwargs.get("device") else self._marked(result)

    def _computed(self, name, func, args, kwargs):
        autocast = torch.is_autocast_enabled("cuda")
        if name not in _PRODUCTS:
            return self._timed(func, _cast(args, torch.float) if autocast and name in _IN_FLOAT32 else args, kwargs)
        args = _cast(args, torch.half) if autocast else args
        types = {tensor.dtype for tensor in _tensors(args)}
        if types == {torch.half}:
            self.half_products += 1
            return self._timed(func, _cast(args, torch.float), kwargs).half()
        if types == {torch.float} and "conv" not in name and torch.backends.cuda.matmul.allow_tf32:
            args = tree_map_only(
                torch.Tensor, lambda factor: (factor.view(torch.int) & -(2**13)).view(torch.float), args
            )
        return self._timed(func, args, kwargs)

    def _marked(self, result):
        with torch._C.DisableTorchFunction():
            for storage in (tensor.untyped_storage() for tensor in _tensors(result) if not _is_marked(tensor)):
                if self.broken:
                    raise RuntimeError(self.broken)
                if self.used + storage.nbytes() > self.cap:
                    raise self.when_full[0](self.when_full[1])
                storage.gpu_block = _Block(self, storage.nbytes())
        return result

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
        return self._marked(result) if goes_there else result

    def _timed(self, func, args, kwargs):
        start = time.perf_counter()
        try:
            return func(*args, **kwargs)
        finally:
            self.device_seconds += time.perf_counter() - start


@contextmanager
def simulated_gpu():
    """Inside, the machine has one GPU, ``cuda``."""
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_device_name": lambda _=None: "simulated",
        "empty_cache": lambda: None,
        "set_device": lambda _: None,
        "device": nullcontext,
    }
    try:
        with mock.patch.multiple(torch.cuda, **answers), SimulatedGpu() as gpu:
            yield gpu
    finally:
        devices.PASSED_OVER.clear()


def _tensors(values):
    return [
        leaf for leaf in tree_leaves(tuple(values) if isinstance(values, tuple) else values) if torch.is_tensor(leaf)
    ]


def _is_marked(tensor):
    with torch._C.DisableTorchFunction():
        return hasattr(tensor.untyped_storage(), "gpu_block")


def _cast(args, dtype):
    """As autocast does, which leaves float64 alone."""
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.dtype in (torch.half, torch.float) else x, args)
