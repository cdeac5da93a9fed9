"""A list that is stored once for all processes."""

import io
import operator
import pickle
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

from . import _native
from ._native import Tensor

T = TypeVar("T")


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.main_classes: set[type] = set()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj.__module__ == "__main__":
            self.main_classes.add(obj)
        # PyTorch would store the whole storage with each view of it.
        is_view = type(obj) is getattr(sys.modules.get("torch"), "Tensor", None)
        if is_view and obj.layout is sys.modules["torch"].strided and obj.nbytes < obj.untyped_storage().nbytes():
            return obj.clone().__reduce_ex__(5)
        return NotImplemented


class SharedList(Sequence[T]):
    """A read-only sequence of picklable items, in shared memory.

    Reading a Python list changes its items' reference counts, so each forked worker ends up with a
    copy of it. This keeps the items as bytes, and builds a new object for each access.
    """

    def __init__(self, items: Iterable[T] = ()) -> None:
        data, ends = io.BytesIO(), array("Q", [0])
        pickler = _Pickler(data)
        for item in items:
            pickler.dump(item)
            pickler.clear_memo()
            ends.append(data.tell())
        buffers = [(data.getbuffer(), "uint8"), (memoryview(ends), "uint64")]
        self.__setstate__(([_native.wrap_buffer(view, dtype) for view, dtype in buffers], [*pickler.main_classes]))

    def __getstate__(self) -> tuple[list[Tensor], list[type]]:
        return self._tensors, self._main_classes

    def __setstate__(self, state: tuple[list[Tensor], list[type]]) -> None:
        tensors, self._main_classes = state
        # A spawned worker gets a notebook's classes by value, and the items name them.
        for cls in self._main_classes:
            vars(sys.modules["__main__"]).setdefault(cls.__qualname__, cls)
        self._tensors = [tensor._share() for tensor in tensors]
        self._data, self._ends = (memoryview(tensor) for tensor in self._tensors)
        self._len = len(self._ends) - 1

    def __len__(self) -> int:
        return self._len

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(*index.indices(self._len))]
        position = operator.index(index)
        if not -self._len <= position < self._len:
            raise IndexError(f"index {position} is out of range for a SharedList of {self._len} items")
        position %= self._len
        return pickle.loads(self._data[self._ends[position] : self._ends[position + 1]])

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(self._len))

    def __repr__(self) -> str:
        return f"<SharedList of {self._len} items, {self._data.nbytes + self._ends.nbytes} bytes>"
