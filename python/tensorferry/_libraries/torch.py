"""Torch tensors that are more than their bytes, and storages."""

import os
import weakref
from typing import Any

import torch
from torch.multiprocessing import reductions

from .. import _native
from .._native import Tensor
from .._os import system
from . import torch_memory, torch_seams
from .torch_memory import flip
from .torch_views import is_dense

ARRAY = torch.Tensor
SENT = (torch.Tensor, torch.UntypedStorage, torch.TypedStorage)

share = torch_memory.share

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SPARSE = {torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc}

# The storages in PyTorch's shared memory that have been sent or received, by file. Each is mapped once.
_mapped: weakref.WeakValueDictionary[tuple[int, int], torch.UntypedStorage] = weakref.WeakValueDictionary()


def wrap(tensor: torch.Tensor, copy: bool | None) -> Tensor:
    if not is_dense(tensor) or str(tensor.dtype).removeprefix("torch.") not in _native.dtype_names():
        raise TypeError(f"cannot wrap a {torch_memory.describe(tensor)}")
    if copy is False and (tensor.is_conj() or tensor.is_neg()):
        raise ValueError("a conjugate or negative view must be copied to be wrapped, but copy=False")
    return _native.wrap_array(tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg())


def reduce(obj: torch.Tensor | torch.UntypedStorage | torch.TypedStorage) -> Any:
    if isinstance(obj, torch.TypedStorage):
        return torch_seams.typed, (torch_seams.untyped(obj), obj.dtype)
    if isinstance(obj, torch.UntypedStorage):
        return _reduce_storage(obj)
    if type(obj) is torch.Tensor and obj.layout in _SPARSE:
        return _reduce_sparse(obj)
    is_plain = type(obj) is torch.Tensor and torch_memory.is_shareable(obj)
    if not is_plain or any(getattr(obj, "names", ())) or torch_memory.is_shared_by_torch(obj.untyped_storage()):
        # PyTorch's own pickling, which comes back here for the tensors and storages inside.
        return obj.__reduce_ex__(5)
    # Autograd's lazy zeros have no memory until they are cloned.
    data = obj.detach() if obj.data_ptr() or not obj.numel() else obj.detach().clone()
    raw = flip(data, data.is_conj(), data.is_neg())
    raw = raw.view(_INTEGERS.get(obj.element_size(), obj.dtype))
    return _rebuild, (_native.wrap_array(raw), obj.dtype, data.is_conj(), data.is_neg(), obj.requires_grad, vars(obj))


def _rebuild(raw: Tensor, dtype: torch.dtype, conj: bool, neg: bool, grad: bool, state: dict[str, Any]) -> torch.Tensor:
    tensor = flip(raw.torch().view(dtype), conj, neg).detach().requires_grad_(grad)
    vars(tensor).update(state)
    return tensor


def _reduce_sparse(tensor: torch.Tensor) -> Any:
    """PyTorch's own unpickling would keep every sparse tensor in a list that only `torch.load` empties."""
    data = tensor.detach()
    if data.layout is torch.sparse_coo:
        options: dict[str, Any]
        parts, options = torch_seams.coo_parts(data), {"is_coalesced": data.is_coalesced()}
    elif data.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts, options = [data.crow_indices(), data.col_indices(), data.values()], {"layout": data.layout}
    else:
        parts, options = [data.ccol_indices(), data.row_indices(), data.values()], {"layout": data.layout}
    return _rebuild_sparse, (parts, data.shape, options, tensor.requires_grad, vars(tensor))


def _rebuild_sparse(
    parts: list[Any], shape: torch.Size, options: dict[str, Any], grad: bool, state: dict[str, Any]
) -> Any:
    build: Any = torch.sparse_compressed_tensor if "layout" in options else torch.sparse_coo_tensor
    tensor = build(*parts, shape, **options, device=parts[0].device, check_invariants=False).requires_grad_(grad)
    vars(tensor).update(state)
    return tensor


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    if storage.device.type not in ("cpu", "cuda"):
        return storage.__reduce_ex__(5)
    if not torch_memory.is_shared_by_torch(storage):
        return torch_memory.storage_over, (_native.wrap_storage(storage),)
    handle = handle_of(storage)
    return _reduce_named(storage) if handle is None else (map_storage, handle)


def _reduce_named(storage: torch.UntypedStorage) -> Any:
    """PyTorch sends the name alone. The message also carries whatever keeps that name after the sender's end."""
    rebuild, arguments = reductions.reduce_storage(storage)
    is_named = rebuild is reductions.rebuild_storage_filename
    return _open_named, (rebuild, arguments, system.keep_torch_name(os.fsdecode(arguments[2])) if is_named else [])


def _open_named(rebuild: Any, arguments: tuple[Any, ...], _handles: list[_native.Handle]) -> Any:
    return rebuild(*arguments)


def handle_of(storage: torch.UntypedStorage) -> tuple[_native.Handle, int] | None:
    """The arguments of `map_storage` for a storage in PyTorch's shared memory, unless that is a named file."""
    descriptor = torch_seams.shared_descriptor(storage)
    if descriptor is None:
        return None
    _mapped[_file_of(descriptor)] = storage
    return _native.Handle(descriptor), storage.nbytes()


def _file_of(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


def map_storage(handle: _native.Handle, size: int) -> torch.UntypedStorage:
    file = _file_of(handle.fileno())
    storage = _mapped.get(file)
    # A change of sharing strategy moves a storage on, and its file's number may then be used again.
    descriptor = None if storage is None else torch_seams.shared_descriptor(storage)
    if storage is None or descriptor is None or _file_of(descriptor) != file:
        storage = _mapped[file] = torch_seams.map_descriptor(handle.fileno(), size)
    return storage
