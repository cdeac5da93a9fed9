"""Pickles a message, and leaves its arrays to travel through shared memory.

Each leaf is pickled as an out-of-band buffer. The receiver passes the rebuilt leaves to
`pickle.loads` as those buffers, so they appear where the originals were.

Native code encodes ordinary instances itself, and asks here which classes have those.
"""

import abc
import copyreg
import inspect
import io
import operator
import pickle
from collections.abc import Callable, Mapping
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


class _Ordinary:
    pass


# What pickle asks of an instance or its class: those that must be `object`'s, and those that no class may add.
_HOOKS = operator.attrgetter("__new__", "__getattribute__", "__reduce_ex__", "__reduce__", "__getstate__")
_USUAL = _HOOKS(object)
_ABSENT = frozenset(["__getattr__", "__getnewargs__", "__getnewargs_ex__", "__setstate__", "__class__"])


def _is_ordinary(cls: type) -> bool:
    """Whether an instance is made by `object.__new__`, and is nothing but its `__dict__`."""
    if type(cls) not in (type, abc.ABCMeta) or _HOOKS(cls) != _USUAL or inspect.isabstract(cls):
        return False
    if cls.__basicsize__ != _Ordinary.__basicsize__ or cls.__dictoffset__ != _Ordinary.__dictoffset__:
        return False
    return all(_adds_nothing(vars(base)) for base in cls.__mro__[:-1])


def _adds_nothing(own: Mapping[str, Any]) -> bool:
    has_usual_dict = "__dict__" not in own or inspect.isgetsetdescriptor(own["__dict__"])
    return has_usual_dict and _ABSENT.isdisjoint(own) and not own.get("__slots__") and not own.get("__slotnames__")


def ordinary_class(obj: object) -> bytes | None:
    """The pickle of the class of `obj`, if pickling its instances would save just that and their `__dict__`."""
    cls = type(obj)
    if not _is_ordinary(cls) or id(cls) in nameless_classes or _libraries.adapter_for(obj) is not None:
        return None
    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    if cls in copyreg.dispatch_table or cls in reducers or type(cls) in reducers:
        return None
    try:
        return pickle.dumps(cls)
    except (pickle.PicklingError, AttributeError):
        return None


def load_class(data: bytes) -> tuple[type, Callable[[Any, dict[str, Any]], None] | None]:
    """The class, and what gives an instance its attributes if the class is not ordinary in this process."""
    cls = pickle.loads(data)
    return cls, None if _is_ordinary(cls) else _set_state


def _set_state(obj: Any, state: dict[str, Any]) -> None:
    (getattr(obj, "__setstate__", None) or vars(obj).update)(state)
