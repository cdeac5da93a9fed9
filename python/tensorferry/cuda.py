"""GPUs, without a context that you did not ask for.

Choosing a device only records the choice. The first real work creates the context, on that device.
"""

import functools
import os
import subprocess
from typing import TYPE_CHECKING, Any

from . import _gpu, _helpers, _native
from ._errors import CudaError

if TYPE_CHECKING:
    import torch

__all__ = ["active_contexts", "current_device", "device", "device_count", "mem_pool", "set_device"]


def device_count() -> int:
    """The number of GPUs that this process can use; 0 without a driver. Forked children can still use CUDA."""
    command = _helpers.command("print(native.device_count())")
    if _native.is_initialised() or not command:
        return _native.device_count()
    return _count_elsewhere(tuple(command), os.environ.get("CUDA_VISIBLE_DEVICES"))


@functools.cache
def _count_elsewhere(command: tuple[str, ...], _visible: str | None) -> int:
    """Counting initialises the driver, so another process does it."""
    return int(subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def active_contexts() -> list[int]:
    """The indices of the GPUs on which this process has a context, whichever library made it."""
    return _native.active_contexts()


def current_device() -> int:
    """What a bare "cuda" means on this thread: the latest choice made here, in PyTorch or in CuPy; else 0."""
    return _gpu.current_gpu()


def _existing_gpu(device: object) -> int:
    index = _gpu.gpu_index(device)
    if index is None:
        raise ValueError(f"the device must be a GPU, not {device!r}")
    if index >= (count := device_count()):
        raise CudaError(f"there is no device cuda:{index}: this process sees {count} GPU(s)")
    return index


def set_device(device: object) -> None:
    """Makes `device` current for tensorferry on this thread. Other libraries are not affected."""
    _gpu.thread.choice = _existing_gpu(device), _gpu.libraries_gpu()


class device:
    """As `set_device`, for the length of a `with` block."""

    def __init__(self, device: object) -> None:
        self.index = _existing_gpu(device)

    def __enter__(self) -> None:
        _gpu.thread.outer += (_gpu.thread.choice,)
        _gpu.thread.choice = self.index, _gpu.libraries_gpu()

    def __exit__(self, *_exception: object) -> None:
        _gpu.thread.choice, _gpu.thread.outer = _gpu.thread.outer[-1], _gpu.thread.outer[:-1]


@functools.cache
def _allocator() -> Any:
    import torch

    names = "tensorferry_pool_allocate", "tensorferry_pool_free"
    return torch.cuda.memory.CUDAPluggableAllocator(_native.__file__, *names).allocator()


def mem_pool() -> "torch.cuda.MemPool":
    """A pool whose tensors are born in shared memory, so that sharing them needs no copy.

    Allocate under `torch.cuda.use_mem_pool(pool)`. Queues send such tensors by reference, and their
    memory is not reused until every process has dropped them. Raises `CudaError` if the current
    GPU's memory cannot be shared.
    """
    _native.require_sharing(current_device())

    import torch

    return torch.cuda.MemPool(_allocator())
