"""Sending torch tensors with PyTorch's meaning: to send a tensor is to share its storage.

A tensor travels as its storage's memory and its place there. That memory is the first of these that is possible:

- a shared block of the arena, to which the storage is moved if nothing would be left behind;
- a copy, for a GPU whose memory cannot be shared;
- PyTorch's own export: the storage or its descriptor on the host, and the pickle of its IPC handle on a GPU.
"""

import contextlib
import functools
import pickle
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing import reductions
from torch.utils.hooks import warn_if_has_hooks

from .. import _captures, _native, _stats
from .._errors import CudaError
from .._native import Tensor
from .._os import system
from . import torch as snapshots
from . import torch_memory, torch_seams

Reducer = Callable[[Any], Any]

PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)
# A copy starts at a multiple of this in its storage, so that views of any dtype stay aligned.
_ALIGN = 64
# Each export that waits in a queue takes a descriptor, of which a group has about 4,000.
_MANY_EXPORTS = 512

# Two threads that send one tensor must agree on where it goes.
_moving = threading.RLock()
# This process's storages in the arena, by device, address and size, so that views that arrive apart have one storage.
_storages: weakref.WeakValueDictionary[tuple[str, int, int], torch.UntypedStorage] = weakref.WeakValueDictionary()

direct_subclasses = torch.Tensor.__subclasses__


def reducers(carry: Reducer) -> dict[type, Reducer]:
    """Reducers that leave tensors and storages to `carry`, which must have them described once the pickle is done."""

    def reduce_plain(tensor: torch.Tensor) -> Any:
        if torch_memory.is_shareable(tensor) or (tensor.requires_grad and not tensor.is_leaf):
            # Autograd's lazy zeros have no memory until they are cloned.
            return carry(tensor.clone() if torch_seams.is_lazy_zero(tensor) else tensor)
        return snapshots.reduce(tensor) if tensor.is_cpu or tensor.is_cuda else reductions.reduce_tensor(tensor)

    return {torch.UntypedStorage: carry, **dict.fromkeys(PLAIN_CLASSES, reduce_plain)}


def subclass_reducers(cls: type = torch.Tensor) -> dict[type, Reducer]:
    found: dict[type, Reducer] = {}
    children: list[type] = type.__subclasses__(cls)
    for child in children:
        found |= {child: _reduce_subclass, **subclass_reducers(child)}
    return found


def _reduce_subclass(tensor: torch.Tensor) -> Any:
    """Its own pickling takes hold of its storage, which could then no longer move."""
    with torch_seams.as_plain_tensors():
        if torch_memory.is_shareable(tensor):
            _move([tensor])
    return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def describe(objects: list[Any], via: _native.Queue[Any] | None) -> list[tuple[Any, ...]]:
    """Shares the tensors and storages. Returns what `rebuild` needs, for the queue `via` or else for a pickle."""
    tensors = [obj for obj in objects if isinstance(obj, torch.Tensor)]
    for tensor in tensors:
        if tensor.requires_grad and not tensor.is_leaf:
            raise RuntimeError(
                "cannot send a non-leaf tensor which requires_grad, because autograd stops at the edge of a process; "
                "send its detach()"
            )
        warn_if_has_hooks(tensor)
    with _moving:
        _move(tensors)
        if via is not None and (via.qsize() + 1) * len(tensors) > _MANY_EXPORTS:
            _move_despite_aliases(tensors)
        storages = [obj.untyped_storage() if isinstance(obj, torch.Tensor) else obj for obj in objects]
        users: dict[torch.UntypedStorage, list[Any]] = {}
        for storage, obj in zip(storages, objects, strict=True):
            users.setdefault(storage, []).append(obj)
        memories = {storage: _memory_of(storage, sent, via is not None) for storage, sent in users.items()}
        if not all(isinstance(memory, Tensor | str) for memory, _ in memories.values()):
            _stats.count_fallback()
    return [_description(obj, *memories[storage]) for storage, obj in zip(storages, objects, strict=True)]


def _description(obj: Any, memory: object, start: int) -> tuple[Any, ...]:
    if not isinstance(obj, torch.Tensor):
        return (memory,)
    offset = max(obj.storage_offset() - start // obj.element_size(), 0)
    flags = obj.is_conj(), obj.is_neg(), obj.requires_grad, type(obj) is not torch.Tensor
    return memory, str(obj.dtype).removeprefix("torch."), offset, tuple(obj.shape), obj.stride(), *flags


def _storage_references(tensor: torch.Tensor) -> int:
    return sys.getrefcount(tensor.untyped_storage())


# With more than this, someone has the storage object itself, which cannot follow a move.
_UNHELD = _storage_references(torch.empty(1, device="cpu"))


def _move(tensors: list[torch.Tensor]) -> None:
    def may_move(tensor: torch.Tensor) -> bool:
        if _storage_references(tensor) > _UNHELD:
            return False
        storage = tensor.untyped_storage()
        if torch_memory.is_marked(storage) or not (storage.nbytes() and torch_memory.has_known_users(storage)):
            return False
        return not tensor.is_cuda or not (_native.why_staged(tensor.get_device()) or _captures.any_graph())

    with _moving:
        if movable := [tensor for tensor in tensors if may_move(tensor)]:
            # Where there is no export to fall back on, any search is worth its time.
            is_last_resort = any(tensor.is_cuda for tensor in movable) and _native.distrusts_cuda_ipc()
            torch_memory.move(movable, leave_aliases=False, in_passing=True, rationed=not is_last_resort)


def _move_despite_aliases(tensors: list[torch.Tensor]) -> None:
    """Moves the host tensors that only another library's alias holds back. PyTorch's export leaves that behind too."""

    def is_alone(tensor: torch.Tensor) -> bool:
        if not tensor.is_cpu or _storage_references(tensor) > _UNHELD:
            return False
        storage, relatives = tensor.untyped_storage(), 1 + (torch_seams.base(tensor) is not None)
        is_settled = torch_memory.is_marked(storage) or torch_seams.is_shared_by_torch(storage)
        return not is_settled and torch_seams.storage_users(storage) == relatives

    if alone := [tensor for tensor in tensors if is_alone(tensor)]:
        torch_memory.move(alone, leave_aliases=True)


def _memory_of(storage: torch.UntypedStorage, sent: list[Any], with_handles: bool) -> tuple[object, int]:
    """What carries the storage, and the byte of it at which that starts. An empty one needs only its device's name."""
    device = storage.device
    if device.type not in ("cpu", "cuda"):
        raise TypeError(f"cannot send a storage on {device}; only those on the CPU and on CUDA GPUs can be shared")
    if not storage.nbytes():
        return str(device), 0
    if device.type == "cuda" and (reason := _native.why_staged(device.index)):
        _warn_of_copies(reason)
        return _copy_of(storage, sent)
    if not torch_memory.is_shared_by_torch(storage):
        memory = _native.wrap_storage(storage)
        if memory._is_in_arena():
            if not (memory.is_shared() and torch_memory.is_marked(storage)):
                torch_memory.share_where_it_is(storage, memory)
            _storages[memory.device, memory.data_ptr, memory.nbytes] = storage
            return memory, 0
        if device.type == "cuda":
            return _export_cuda(storage), 0
        _export_host(storage)
    return (with_handles and snapshots.handle_of(storage)) or storage, 0


@functools.cache
def _warn_of_copies(reason: str) -> None:
    warnings.warn(
        f"CUDA tensors are sent as copies, so the receiver and the sender will not see each other's writes: {reason}",
        RuntimeWarning,
        stacklevel=1,
    )


def _copy_of(storage: torch.UntypedStorage, sent: list[Any]) -> tuple[Tensor, int]:
    """The part of the storage that the message uses, for the queue to take a snapshot of."""

    def span(obj: Any) -> tuple[int, int]:
        if not isinstance(obj, torch.Tensor):
            return 0, storage.nbytes()
        reach = sum(max(size - 1, 0) * stride for size, stride in zip(obj.shape, obj.stride(), strict=True))
        first = int(obj.storage_offset())
        return first * obj.element_size(), (first + reach + 1) * obj.element_size()

    starts, ends = zip(*map(span, sent), strict=True)
    start = min(*starts, storage.nbytes() - 1) // _ALIGN * _ALIGN
    return _native.wrap_array(torch_memory.bytes_of(storage)[start : max(ends)]), start


def _export_host(storage: torch.UntypedStorage) -> None:
    # PyTorch frees the old memory under any alias of it. Memory that is not its own cannot be cloned, and has an owner.
    with contextlib.suppress(RuntimeError):
        vars(storage)["_tensorferry_previous"] = torch_seams.lazy_clone(torch_memory.bytes_of(storage))
    torch.UntypedStorage.share_memory_(storage)
    if not torch_memory.is_shared_by_torch(storage):
        raise RuntimeError("cannot share a tensor that is a mapped file; send its clone(), or the file's name")


def _export_cuda(storage: torch.UntypedStorage) -> bytes:
    if _native.distrusts_cuda_ipc():
        cause = "this process has captured a CUDA graph" if _captures.any_graph() else "something else uses its memory"
        raise CudaError(
            f"cannot share a CUDA tensor: it cannot move into shared memory because {cause}, and PyTorch's own export "
            "can wipe it on Windows and WSL2. Send tensorferry.share(tensor.clone()), or use a tensorferry.Queue"
        )
    return pickle.dumps(reductions.reduce_tensor(torch_memory.bytes_of(storage)))


def count_handles(descriptions: list[tuple[Any, ...]]) -> int:
    return len({id(each[0]) for each in descriptions if isinstance(each[0], tuple)})


def rebuild(descriptions: list[tuple[Any, ...]]) -> list[Any]:
    memories = {id(memory): memory for memory, *_ in descriptions}
    storages = {key: _storage_of(memory) for key, memory in memories.items()}
    return [_tensor(storages[id(memory)], *place) if place else storages[id(memory)] for memory, *place in descriptions]


def _storage_of(memory: Any) -> Any:
    if isinstance(memory, str):
        return torch.empty(0, device=memory).untyped_storage()
    if isinstance(memory, bytes):
        build, arguments = pickle.loads(memory)
        return build(*arguments).untyped_storage()
    if isinstance(memory, tuple):
        return snapshots.map_storage(*memory)
    if not isinstance(memory, Tensor):
        return memory
    key = memory.device, memory.data_ptr, memory.nbytes
    storage = _storages.get(key)
    if storage is None or storage.data_ptr() != memory.data_ptr:
        storage = _storages[key] = torch_memory.storage_over(memory)
    return storage


def _tensor(storage: torch.UntypedStorage, dtype: str, *place: Any) -> torch.Tensor:
    offset, shape, strides, conj, neg, grad, is_parameter = place
    tensor = torch_memory.view_of(storage, getattr(torch, dtype), offset, shape, strides)
    if conj or neg:
        tensor = torch_memory.flip(tensor, conj, neg).detach()
    return torch.nn.Parameter(tensor, grad) if is_parameter else tensor.requires_grad_(grad)


def _unlock() -> None:
    global _moving
    _moving = threading.RLock()


system.in_forked_children(_unlock)
