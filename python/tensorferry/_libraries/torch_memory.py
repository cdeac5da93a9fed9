"""Torch storages over our memory, and moving tensors there in place."""

import collections
import copy
import gc
import warnings
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from .. import _native
from .._native import Tensor
from . import alias_through_multiprocessing, torch_seams


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is a strided view of one storage on the host or a CUDA GPU."""
    is_strided = tensor.layout is torch.strided and not tensor.is_nested and (tensor.is_cpu or tensor.is_cuda)
    return is_strided and torch_seams.has_storage(tensor) and type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH


_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def is_shared_by_torch(storage: torch.UntypedStorage) -> bool:
    """Whether `share_memory_()` has put it where other processes may be using it."""
    is_shared = storage.device.type == "cpu" and storage.nbytes() > 0 and torch_seams.is_shared_by_torch(storage)
    return is_shared and torch_seams.shared_descriptor(storage) != -1


def wrap_storage(storage: torch.UntypedStorage) -> Tensor:
    return _native.wrap_array(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))


def storage_over(memory: Tensor) -> torch.UntypedStorage:
    return memory.torch().untyped_storage()


def mark_shared(storage: torch.UntypedStorage) -> None:
    """Has PyTorch treat a storage in our shared memory as shared already."""
    itself = weakref.ref(storage)
    vars(storage).update(is_shared=_yes, share_memory_=lambda *_args, **_kwargs: itself())
    alias_through_multiprocessing()


def _yes() -> bool:
    return True


def _is_shared(storage: torch.UntypedStorage) -> bool:
    return storage.device.type in ("cpu", "cuda") and wrap_storage(storage).is_shared()


def register_reducers() -> None:
    """Keeps PyTorch's pickling for `multiprocessing` from moving our shared storages into its own memory."""

    def override(cls: type, is_ours: Callable[[Any], bool], reduce: Callable[[Any], Any]) -> None:
        previous = ForkingPickler._extra_reducers[cls]  # type: ignore[attr-defined]
        ForkingPickler.register(cls, lambda obj: reduce(obj) if is_ours(obj) else previous(obj))

    override(torch.UntypedStorage, _is_shared, lambda storage: (storage_over, (wrap_storage(storage),)))
    for cls in (torch.Tensor, torch.nn.Parameter):
        override(
            cls,
            lambda tensor: tensor.is_cuda and is_dense(tensor) and _is_shared(tensor.untyped_storage()),
            lambda tensor: tensor.__reduce_ex__(4),
        )


def is_shareable(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not tensor.is_quantized


def move(tensors: list[torch.Tensor], *, leave_aliases: bool) -> set[torch.UntypedStorage]:
    """Moves the tensors' storages into shared memory, with all their views, and returns those that must stay.

    With `leave_aliases` none must: as when PyTorch shares a tensor, a NumPy alias keeps the old memory.
    """
    families: dict[torch.UntypedStorage, dict[int, torch.Tensor]] = {}
    for tensor in tensors:
        relatives = [tensor, base] if (base := torch_seams.base(tensor)) is not None else [tensor]
        storage = tensor.untyped_storage()
        families.setdefault(storage, {}).update((id(t), t) for t in relatives if t.untyped_storage() is storage)
    moving = {storage: family for storage, family in families.items() if not _share_where_it_is(storage)}
    _add_other_views({storage: family for storage, family in moving.items() if leave_aliases or storage.resizable()})
    stuck = {storage for storage, family in moving.items() if not _leaves_nothing_behind(storage, [*family.values()])}
    for storage in moving.keys() - (() if leave_aliases else stuck):
        shared = _repoint(storage, [*moving[storage].values()])
        if storage in stuck:
            # An alias may have reached the old memory through one of the tensors that have left it.
            vars(shared)["_tensorferry_previous"] = storage
    return set() if leave_aliases else stuck


def share(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each tensor, moved into shared memory; or a shared copy of one that must stay."""
    for tensor in tensors:
        if not is_shareable(tensor):
            raise TypeError(f"only dense CPU and CUDA tensors can be shared, not a {describe(tensor)}")
    if not (stuck := move(tensors, leave_aliases=False)):
        return tensors
    warnings.warn(
        "a tensor cannot be shared in place, because something other than its views may use its memory "
        "(a NumPy array, an export, or a pending backward pass); use the shared copy that share() returns",
        RuntimeWarning,
        stacklevel=4,
    )
    copies = iter(share(copy.deepcopy([tensor for tensor in tensors if tensor.untyped_storage() in stuck])))
    return [next(copies) if tensor.untyped_storage() in stuck else tensor for tensor in tensors]


def describe(tensor: torch.Tensor) -> str:
    return f"{type(tensor).__name__} of {tensor.dtype} with layout {tensor.layout} on {tensor.device}"


def _share_where_it_is(storage: torch.UntypedStorage) -> bool:
    if is_shared_by_torch(storage):
        return True
    memory = wrap_storage(storage)
    if not memory._is_in_arena() and storage.nbytes() > 0:
        return False
    if storage.nbytes() > 0:
        memory._share()
    mark_shared(storage)
    return True


def _leaves_nothing_behind(storage: torch.UntypedStorage, family: list[torch.Tensor]) -> bool:
    # A storage is resizable if PyTorch allocated it and never lent it to NumPy. Of the others, we
    # know the users of a small received one: the storage itself, and its attribute.
    memory = getattr(storage, "_tensorferry_memory", None)
    if not (storage.resizable() or (memory is not None and memory._private_users() == 2)):
        return False
    # A reference from C++ that is not a view's may be a DLPack export's, unless it can be autograd's.
    views = collections.Counter(id(torch_seams.base(tensor)) for tensor in family)
    is_exported = (not t.requires_grad and torch_seams.tensor_users(t) > views[id(t)] for t in family)
    return torch_seams.storage_users(storage) == len(family) and not any(is_exported)


def _add_other_views(families: dict[torch.UntypedStorage, dict[int, torch.Tensor]]) -> None:
    """Looks through the interpreter for the views that the caller did not pass, if any storage has some."""
    if any(torch_seams.storage_users(storage) > len(family) for storage, family in families.items()):
        for obj in gc.get_objects():
            if issubclass(type(obj), torch.Tensor) and is_dense(obj) and obj.untyped_storage() in families:
                families[obj.untyped_storage()][id(obj)] = obj


def _repoint(storage: torch.UntypedStorage, family: list[torch.Tensor]) -> torch.UntypedStorage:
    """Points the tensors at a shared copy of their storage."""
    shared = storage_over(wrap_storage(storage)._share())
    for tensor in family:
        with torch.inference_mode(tensor.is_inference()):
            moved = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            moved.set_(shared, tensor.storage_offset(), tensor.shape, tensor.stride())
            moved = moved.conj() if tensor.is_conj() else moved
            tensor.data = torch_seams.flip_neg(moved) if tensor.is_neg() else moved
    return shared
