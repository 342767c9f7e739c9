"""Choosing a device, trying whether torch can use it, and recognising that its memory has run out."""

import gc
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from monai_unc.errors import UncertaintyError, first_line, root_cause
from monai_unc.per_thread import ignoring_warnings

_Outcome = TypeVar("_Outcome")

#: Only torch's allocator has an error class for a full GPU. The driver, cuDNN, cuFFT and cuBLAS say it in these words.
_GPU_IS_FULL = re.compile(
    "CUDA.*out of memory|_ALLOC(ATION)?_FAILED|CUFFT_INTERNAL_ERROR|CUDNN_STATUS_INTERNAL_ERROR"
    "|_STATUS_NOT_INITIALIZED|unable to find an engine|find a valid cuDNN algorithm"
)
_REMEDY = (
    "install a torch that suits the card and its driver, for older ones with `pip install --force-reinstall torch "
    "torchvision --index-url https://download.pytorch.org/whl/cu126`"
)
#: The note for every result on the CPU, once `choose_device` has had to pass a GPU over.
PASSED_OVER: list[str] = []


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Return the named device, or by default CUDA where torch can use it.

    Under ``torchrun``, ``cuda`` is this rank's own GPU.
    """
    gpus = torch.cuda.device_count()
    chosen = str(name or ("cuda" if gpus else "cpu"))
    valid = ["cpu", "cuda", *(f"cuda:{index}" for index in range(gpus))] if gpus else ["cpu"]
    if chosen not in valid:
        raise UncertaintyError(f"device is {chosen!r}, but this machine has only {', '.join(valid)}.")
    is_the_ranks = chosen == "cuda" and "LOCAL_RANK" in os.environ
    device = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if is_the_ranks else chosen)
    if device.type == "cuda" and (problem := _problem_with(device)):
        if name:
            raise UncertaintyError(f"Torch cannot use the GPU ({problem}); {_REMEDY}, or pass --device cpu.")
        PASSED_OVER[:] = [f"This ran on the CPU, because torch cannot use the GPU ({problem}); {_REMEDY}."]
        return torch.device("cpu")
    if is_the_ranks:
        torch.cuda.set_device(device)
    return device


def _problem_with(gpu: torch.device) -> str | None:
    """Try one convolution. Torch also counts cards whose driver is too old, and those for which it has no kernels."""
    try:
        with ignoring_warnings():
            ones = torch.ones(1, 1, 2, 2, device=gpu)
            torch.conv2d(ones, ones).item()
    except Exception as error:  # a RuntimeError, an AssertionError or a DeferredCudaCallError
        if "out of memory" in str(error):
            raise gpu_too_small(error) from None
        return _gist(error)
    return None


def has_gpu() -> bool:
    """Whether there is a GPU that has not turned out to be unusable."""
    return not PASSED_OVER and torch.cuda.is_available()


@contextmanager
def as_current(device: torch.device) -> Iterator[None]:
    """Make the device this thread's current GPU, so that a bare ``cuda`` in a model's code means no other."""
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        yield


class CudaIsCpu(TorchFunctionMode):
    """Sends to the CPU whatever this thread asks torch to put on ``cuda``."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.device and args and args[0] == "cuda":
            return func("cpu")
        return func(*map(_on_cpu, args), **{name: _on_cpu(value) for name, value in (kwargs or {}).items()})


def _on_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and re.fullmatch(r"cuda(:\d+)?", str(value)) else value


@contextmanager
def tuning_convolutions(wanted: bool) -> Iterator[None]:
    """Let cuDNN choose its kernels by timing them, unless the process has asked for determinism.

    This holds for all threads, and pays only if the windows have one size.
    """
    cudnn, before = torch.backends.cudnn, torch.backends.cudnn.benchmark
    cudnn.benchmark = before or (wanted and not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled()))
    try:
        yield
    finally:
        cudnn.benchmark = before


def gpu_is_full(error: BaseException) -> bool:
    """Whether a library's error, or the one that it wraps, comes from a lack of memory on a GPU."""
    cause = root_cause(error)
    says_so = isinstance(cause, RuntimeError) and _GPU_IS_FULL.search(str(cause))
    return isinstance(cause, torch.OutOfMemoryError) or bool(says_so)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error comes from a lack of memory anywhere. On a CPU, torch reports a plain ``RuntimeError``."""
    cause = root_cause(error)
    return gpu_is_full(cause) or isinstance(cause, MemoryError) or "can't allocate memory" in str(cause)


def gpu_too_small(error: BaseException) -> UncertaintyError:
    """Word an error for which `gpu_is_full`. It quotes torch, since a few of those messages have other causes too."""
    return UncertaintyError(f"The GPU has too little free memory ({_gist(error)}); free some, or pass --device cpu.")


def _gist(error: BaseException) -> str:
    return first_line(root_cause(error)).partition(". ")[0]


def first_that_fits(*attempts: Callable[[], _Outcome]) -> _Outcome:
    """Return the outcome of the first attempt that does not run out of memory on a GPU, or else refuse.

    What a failed attempt held is freed, and handed back so that CUDA's libraries can use it too.
    """
    for attempt in attempts:
        try:
            return attempt()
        except Exception as error:
            if not gpu_is_full(error):
                raise
            refusal = str(gpu_too_small(error))  # not the error itself, whose traceback holds the tensors
        gc.collect()
        torch.cuda.empty_cache()
    raise UncertaintyError(refusal)
