"""Torch storages over our memory, and moving tensors there in place."""

import contextlib
import copy
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from .._native import Tensor, wrap_storage
from . import alias_through_multiprocessing, torch_seams, torch_views
from .torch_views import is_dense

# Far longer than a thread needs to finish making a view.
_LATECOMER_SECONDS = 2
_HAS_NAMES = hasattr(torch.Tensor, "has_names")


def is_shared_by_torch(storage: torch.UntypedStorage) -> bool:
    """Whether `share_memory_()` has put it where other processes may be using it."""
    is_shared = storage.device.type == "cpu" and storage.nbytes() > 0 and torch_seams.is_shared_by_torch(storage)
    return is_shared and torch_seams.shared_descriptor(storage) != -1


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def view_of(
    storage: torch.UntypedStorage, dtype: torch.dtype, offset: Any, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def flip(tensor: torch.Tensor, conj: bool, neg: bool) -> torch.Tensor:
    """A view with the conjugate and negative bits toggled as asked."""
    tensor = tensor.conj() if conj else tensor
    return torch_seams.flip_neg(tensor) if neg else tensor


def storage_over(memory: Tensor) -> torch.UntypedStorage:
    return memory.torch().untyped_storage()


def mark_shared(storage: torch.UntypedStorage) -> None:
    """Has PyTorch treat a storage in our shared memory as shared already."""
    itself = weakref.ref(storage)
    vars(storage).update(is_shared=_yes, share_memory_=lambda *_args, **_kwargs: itself())
    alias_through_multiprocessing()


def is_marked(storage: torch.UntypedStorage) -> bool:
    """A quick sign that it needs no move. An empty storage may be marked, and can then still grow."""
    return "is_shared" in vars(storage) and not storage.resizable()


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


def move(
    tensors: list[torch.Tensor], *, leave_aliases: bool, in_passing: bool = False, rationed: bool = False
) -> set[torch.UntypedStorage]:
    """Moves the tensors' storages into shared memory, with all their views, and returns those that must stay.

    With `leave_aliases` none must: as when PyTorch shares a tensor, a NumPy alias keeps the old memory.
    `in_passing` says that the user asked only for a send. The move then waits for every stream,
    since any may be using the old memory. `rationed` limits the time spent looking for views.
    """
    families: torch_views.Families = {}
    for tensor in tensors:
        storage = tensor.untyped_storage()
        family = families.setdefault(storage, {})
        family[id(tensor)] = tensor
        if (base := torch_seams.base(tensor)) is not None and base.untyped_storage() is storage:
            family[id(base)] = base
    memories = {storage: wrap_storage(storage) for storage in families if not is_shared_by_torch(storage)}
    moving = [storage for storage, memory in memories.items() if not share_where_it_is(storage, memory)]
    known = {storage for storage in moving if has_known_users(storage)}
    torch_views.complete({each: families[each] for each in (moving if leave_aliases else known)}, rationed=rationed)
    stuck = {storage for storage in moving if storage not in known or not _is_whole(storage, families[storage])}
    leaving = moving if leave_aliases else [storage for storage in moving if storage not in stuck]
    if in_passing:
        for device in {memories[storage].device for storage in leaving} - {"cpu"}:
            torch.cuda.synchronize(int(device.removeprefix("cuda:")))
    for storage in leaving:
        shared = storage_over(memories.pop(storage)._share())
        _repoint(shared, families[storage].values())
        if storage in stuck:
            # An alias may have reached the old memory through one of the tensors that have left it.
            vars(shared)["_tensorferry_previous"] = storage
        elif torch_seams.storage_users(storage):
            _repoint_latecomers(storage, shared)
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


def share_where_it_is(storage: torch.UntypedStorage, memory: Tensor) -> bool:
    """Makes a storage, wrapped as `memory`, shared if that needs no move. Says whether it is."""
    if memory.nbytes > 0:
        if not memory._is_in_arena():
            return False
        memory._share()
    mark_shared(storage)
    return True


def has_known_users(storage: torch.UntypedStorage) -> bool:
    """Whether only its tensors can be using its memory."""
    # A storage is resizable if PyTorch allocated it and never lent it to NumPy. Of the others, we
    # know the users of a small received one: the storage itself, and its attribute.
    if storage.resizable():
        return not (storage.device.type == "cuda" and torch_seams.is_exported(storage))
    memory = getattr(storage, "_tensorferry_memory", None)
    return memory is not None and memory._private_users() == 2


def _is_whole(storage: torch.UntypedStorage, family: dict[int, torch.Tensor]) -> bool:
    """Whether these are all the tensors on it, and none is exported."""
    if not torch_views.is_complete(storage, family):
        return False
    # A reference from C++ that is not a view's may be a DLPack export's, unless it can be autograd's.
    strangers = {key: torch_seams.tensor_users(tensor) for key, tensor in family.items() if not tensor.requires_grad}
    for tensor in family.values():
        if (key := id(torch_seams.base(tensor))) in strangers:
            strangers[key] -= 1
    return max(strangers.values(), default=0) <= 0


def _repoint(storage: torch.UntypedStorage, family: Iterable[torch.Tensor]) -> None:
    for tensor in family:
        is_inference = tensor.is_inference()
        is_in_mode = is_inference == torch.is_inference_mode_enabled()
        with contextlib.nullcontext() if is_in_mode else torch.inference_mode(is_inference):
            moved = view_of(storage, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
            moved = flip(moved, tensor.is_conj(), tensor.is_neg())
            if _HAS_NAMES and tensor.has_names():  # type: ignore[attr-defined]
                moved = moved.rename(*tensor.names)  # type: ignore[attr-defined]
            tensor.data = moved


def _repoint_latecomers(old: torch.UntypedStorage, new: torch.UntypedStorage) -> None:
    """Takes along the views that another thread has made meanwhile, as a pool's caller does while the pool sends."""
    deadline = time.monotonic() + _LATECOMER_SECONDS
    while torch_seams.storage_users(old):
        if time.monotonic() > deadline:
            warnings.warn(
                "another thread made a view or an export of a tensor while it was being shared, and that one keeps "
                "the old memory; share the tensor first, with tensorferry.share()",
                RuntimeWarning,
                stacklevel=2,
            )
            return
        # A view that is still being made is no object yet.
        time.sleep(0.001)
        late: torch_views.Families = {old: {}}
        torch_views.complete(late)
        _repoint(new, late[old].values())
