"""Sharing on purpose."""

from typing import Any, TypeVar

from . import _libraries, _tree

T = TypeVar("T")


def share(obj: T) -> T:
    """Puts the arrays in `obj` in shared memory, and returns the same structure.

    From then on queues send them by reference, so every process sees the others' writes.

    Torch tensors move in place, together with their views. One whose memory something else also
    uses, such as a NumPy array, cannot: it is left alone, and a shared copy takes its place in the
    result, with a warning. The other libraries' arrays are always replaced by shared copies.
    """
    found: dict[_libraries.Adapter, list[Any]] = {}

    def note(array: Any) -> Any:
        adapter = _libraries.adapter_for(array)
        assert adapter is not None
        found.setdefault(adapter, []).append(array)
        return array

    _tree.map_arrays(obj, note)
    shared = {
        id(array): new
        for adapter, arrays in found.items()
        for array, new in zip(arrays, adapter.share(arrays), strict=True)
    }
    try:
        result: T = _tree.map_arrays(obj, lambda array: shared.get(id(array), array))
    finally:
        found.clear()
        shared.clear()
    return result
