"""Every private name of PyTorch that moving tensors relies on. `tests/test_torch_seams.py` checks each."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

# Unbound, because a storage that is shared through us answers for itself.
is_shared_by_torch: Callable[[torch.UntypedStorage], bool] = torch._C.StorageBase.is_shared

# A context in which subclasses do not intercept calls. A lazy module's parameter would refuse nearly all.
as_plain_tensors: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunctionSubclass


def for_native_code() -> tuple[object, object]:
    """The DLPack exchange table, and `is_shared_by_torch`."""
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        raise RuntimeError(f"tensorferry needs PyTorch 2.11 or newer, not {torch.__version__}")
    return torch.Tensor.__dlpack_c_exchange_api__, is_shared_by_torch


def flip_neg(tensor: torch.Tensor) -> torch.Tensor:
    """A view with the negative bit toggled."""
    return torch._neg_view(tensor)


def base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def has_storage(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor)


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors are on `storage`, in Python or not."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def tensor_users(tensor: torch.Tensor) -> int:
    """How many references C++ has to `tensor`: those of views, of autograd and of DLPack exports."""
    return tensor._use_count() - 1


def is_exported(storage: torch.UntypedStorage) -> bool:
    """Whether a CUDA storage is more than the allocator's memory, as it is once PyTorch has sent it to a process."""
    return not torch._C._has_Standard_Deleter(storage._cdata)


def is_lazy_zero(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that keeps this one's memory at its address, whatever becomes of this one's storage."""
    return torch._lazy_clone(tensor)


def coo_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The indices and values, coalesced or not."""
    return [tensor._indices(), tensor._values()]


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def shared_descriptor(storage: torch.UntypedStorage) -> int | None:
    """Of a storage in PyTorch's shared memory: its descriptor, -1 for a mapped file, or None if it is named."""
    if os.name == "nt":
        # All are named there, and being told so by an exception costs a backtrace.
        return None
    try:
        return int(storage._get_shared_fd())
    except RuntimeError:
        return None


def map_descriptor(descriptor: int, size: int) -> Any:
    return torch.UntypedStorage._new_shared_fd_cpu(descriptor, size)
