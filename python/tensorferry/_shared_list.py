"""A list that is stored once for all processes."""

import io
import operator
import pickle
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

from . import _native
from ._native import Tensor

T = TypeVar("T")


class SharedList(Sequence[T]):
    """A read-only sequence of picklable items, in shared memory.

    Reading a Python list changes its items' reference counts, so each forked worker ends up with a
    copy of it. This keeps the items as bytes, and builds a new object for each access.
    """

    def __init__(self, items: Iterable[T] = ()) -> None:
        data, ends = io.BytesIO(), array("Q", [0])
        for item in items:
            data.write(pickle.dumps(item, 5))
            ends.append(data.tell())
        buffers = [(data.getbuffer(), "uint8"), (memoryview(ends), "uint64")]
        self.__setstate__(tuple(_native.wrap_buffer(view, dtype)._share() for view, dtype in buffers))

    def __getstate__(self) -> tuple[Tensor, ...]:
        return self._tensors

    def __setstate__(self, tensors: tuple[Tensor, ...]) -> None:
        # After a plain pickle, they are not shared yet.
        self._tensors = tuple(tensor._share() for tensor in tensors)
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
