"""Pickles a message, and leaves its arrays to travel through shared memory.

Each leaf is pickled as an out-of-band buffer. The receiver passes the rebuilt leaves to
`pickle.loads` as those buffers, so they appear where the originals were.
"""

import io
import pickle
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


class _Pickler(ForkingPickler):
    leaves: list[object]
    # The classes met so far whose instances are none of our business.
    ordinary: set[int]

    def reducer_override(self, obj: object) -> Any:
        if id(type(obj)) in self.ordinary:
            return NotImplemented
        if _native.is_leaf(obj):
            self.leaves.append(obj)
            return _leaf, (_PLACEHOLDER,)
        if isinstance(obj, type):
            return nameless_classes.get(id(obj), NotImplemented)
        if (adapter := _libraries.adapter_for(obj)) is not None:
            return adapter.reduce(obj)
        self.ordinary.add(id(type(obj)))
        return NotImplemented


def dumps(obj: object) -> tuple[bytes, list[object]]:
    """The pickle of `obj`, and its leaves in order."""
    file = io.BytesIO()
    pickler = _Pickler(file, 5, True, _is_in_band)
    pickler.leaves, pickler.ordinary = [], set()
    pickler.dump(obj)
    return file.getvalue(), pickler.leaves
