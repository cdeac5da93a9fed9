"""Pickles a message, and leaves its arrays to travel through shared memory.

Each leaf is pickled as an out-of-band buffer. The receiver passes the rebuilt leaves to
`pickle.loads` as those buffers, so they appear where the originals were.
"""

import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from . import _libraries, _native

_PLACEHOLDER = pickle.PickleBuffer(bytearray())

# By id, how to pickle the classes that this process got by value, and so cannot name.
nameless_classes: dict[int, tuple[Any, ...]] = {}


def _leaf(leaf: object) -> object:
    return leaf


def _is_in_band(buffer: pickle.PickleBuffer) -> bool:
    return buffer is not _PLACEHOLDER


def _reduce_class(cls: type) -> Any:
    return nameless_classes.get(id(cls), NotImplemented)


def _choose(obj: object) -> Callable[[Any], Any] | None:
    if isinstance(obj, type):
        return _reduce_class if nameless_classes else None
    adapter = _libraries.adapter_for(obj)
    return None if adapter is None else adapter.reduce


def dumps(obj: object) -> tuple[bytes, list[object]]:
    """The pickle of `obj`, and its leaves in order."""
    file, reducer = io.BytesIO(), _native.Reducer((_leaf, _PLACEHOLDER), _choose)
    pickler = ForkingPickler(file, 5, True, _is_in_band)
    pickler.reducer_override = reducer.reduce  # type: ignore[method-assign]
    pickler.dump(obj)
    return file.getvalue(), reducer.leaves
