"""A message as the standard library's pickle of it, and the cargo that the pickle only refers to.

Cargo is torch tensors, which packing shares, and our own queues and tensors. With none, a parcel is
just the pickle.
"""

import copyreg
import functools
import pickle
import sys
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import ModuleType, SimpleNamespace
from typing import Any

from .. import _native

Parcel = bytes | tuple[bytes | _native.Tensor, list[Any], list[tuple[Any, ...]]]
"""The pickle; or the pickle, the objects that travel as they are, and the descriptions of the torch tensors."""

_OnError = Callable[[Exception, object], None]

_REGISTERED: tuple[dict[type, Any], ...] = (copyreg.dispatch_table, ForkingPickler._extra_reducers)  # type: ignore[attr-defined]
# From this size, a pickle is cheaper to write straight into the arena than to copy through a queue.
_LARGE_BYTES = 64 << 10

_arriving = threading.local()


def _cargo(kind: int, index: int) -> Any:
    return _arriving.cargo[kind][index]


@functools.cache
def _torch_sharing() -> ModuleType:
    from .._libraries import torch_sharing

    return torch_sharing


class _Packer:
    """A pickler that is used again and again, as building its table costs more than most messages.

    It has a table and no `reducer_override`, so that objects without cargo never leave the C pickler.
    """

    def __init__(self) -> None:
        self.registered = tuple(table.copy() for table in _REGISTERED)
        self.chunks: list[bytes] = []
        self.objects: list[Any] = []
        self.tensors: list[Any] = []
        # Neither refers to the packer, so dropping it releases their cargo at once.
        self.carry, carry_tensor = _carrier(0, self.objects), _carrier(1, self.tensors)
        self.table = (
            self.registered[0] | self.registered[1] | dict.fromkeys([_native.Queue, _native.Tensor], self.carry)
        )
        self.subclasses: Callable[[], list[type]] = list
        if "torch.multiprocessing" in sys.modules:
            sharing = _torch_sharing()
            self.table = sharing.subclass_reducers() | self.table | sharing.reducers(carry_tensor)
            self.subclasses = sharing.direct_subclasses
        self.known_subclasses: list[type] = self.subclasses()
        self.pickler = pickle.Pickler(SimpleNamespace(write=self.chunks.append))
        self.pickler.dispatch_table = self.table

    def pack(self, obj: object, via: _native.Queue[Any] | None, whole: bool, on_error: _OnError | None) -> Parcel:
        try:
            self.pickler.dump(obj)
        except Exception as error:
            if on_error is None or isinstance(error, MemoryError):
                raise
            on_error(error, obj)
            return b""
        data = self.chunks[0] if len(self.chunks) == 1 else _joined(self.chunks, whole)
        self.chunks.clear()
        # `clear_memo` would keep the size that the largest message needed, and walk all of it each time.
        self.pickler.memo = {}
        if isinstance(data, bytes) and not (self.objects or self.tensors):
            return data
        descriptions = _torch_sharing().describe(self.tensors, via) if self.tensors else []
        parcel = data, self.objects.copy(), descriptions
        self.objects.clear()
        self.tensors.clear()
        return parcel


def _joined(chunks: list[bytes], may_use_arena: bool) -> bytes | _native.Tensor:
    # A large buffer is a chunk as it is, whatever its shape.
    parts = [pickle.PickleBuffer(chunk).raw() for chunk in chunks]
    if not may_use_arena or (total := sum(map(len, parts))) < _LARGE_BYTES:
        return b"".join(parts)
    block, end = _native.empty([total], "uint8", "cpu"), 0
    with memoryview(block) as memory:
        for part in parts:
            memory[end : (end := end + len(part))] = part
    return block


def _carrier(kind: int, cargo: list[Any]) -> Callable[[Any], Any]:
    def carry(obj: object) -> Any:
        cargo.append(obj)
        return _cargo, (kind, len(cargo) - 1)

    return carry


_idle: list[_Packer] = []


def pack(
    obj: object, via: _native.Queue[Any] | None = None, whole: bool = False, on_error: _OnError | None = None
) -> Parcel:
    """A parcel whose cargo is for the queue `via`, or else for tickets. With `whole`, its pickle is for that queue too.

    If `obj` cannot be pickled and `on_error` is given, that is told and the parcel is empty.
    """
    try:
        packer = _idle.pop()
    except IndexError:
        packer = _Packer()
    if packer.registered != _REGISTERED or packer.known_subclasses != packer.subclasses():
        packer = _Packer()
    parcel = packer.pack(obj, via, whole, on_error)
    # One that has failed is half way through a pickle.
    if parcel:
        _idle.append(packer)
    return parcel


def prepare() -> None:
    """Does the imports of a first `pack`. On a background thread, a fork could catch them half done."""
    pack(None)


def pickle_size(parcel: Parcel) -> int:
    data = parcel if isinstance(parcel, bytes) else parcel[0]
    return len(data) if isinstance(data, bytes) else data.nbytes


def handles_in(parcel: Parcel) -> int:
    """How many of PyTorch's descriptors it carries. A group can hold only a few thousand."""
    return 0 if isinstance(parcel, bytes) or not parcel[2] else int(_torch_sharing().count_handles(parcel[2]))


def unpack(parcel: Parcel) -> Any:
    if isinstance(parcel, bytes):
        return pickle.loads(parcel)
    data, objects, descriptions = parcel
    outer = getattr(_arriving, "cargo", None)
    _arriving.cargo = objects, _torch_sharing().rebuild(descriptions) if descriptions else []
    try:
        return pickle.loads(data)
    finally:
        _arriving.cargo = outer


class Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self.reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduced


class Packed:
    """Stands for an object in one of `multiprocessing`'s own pickles, where its cargo travels as tickets.

    If the object is the state of an `owner`, it may refer back to that.
    """

    def __init__(self, obj: object, owner: object = None) -> None:
        self.obj, self.owner = obj, owner

    def __reduce__(self) -> tuple[Any, ...]:
        owner = self.owner
        if owner is None:
            return unpack, (pack(self.obj),)
        packer = _Packer()
        carry = packer.carry
        packer.table[type(owner)] = lambda obj: (
            carry(obj) if obj is owner else obj.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        )
        return unpack, (packer.pack(self.obj, None, False, None),)
