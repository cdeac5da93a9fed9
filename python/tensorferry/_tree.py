"""Walking the containers and objects that arrays are kept in."""

import copy
import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from . import _libraries

_ATOMS = frozenset({int, float, str, bytes, bool, type(None)})
_OPAQUE = (type, types.ModuleType, types.FunctionType)


def map_arrays(obj: Any, convert: Callable[[Any], Any], is_array: Callable[[Any], bool] = _libraries.is_array) -> Any:
    """`obj` with each array replaced by `convert(array)`, which is called once for each.

    Only the containers and objects on the way to a replaced array are copied.
    """
    results: dict[int, tuple[object, object]] = {}

    def changes(pairs: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        return [(key, new) for key, old in pairs if type(old) not in _ATOMS and (new := visit(old)) is not old]

    def visit(node: Any) -> Any:
        if id(node) not in results:
            results[id(node)] = node, node
            results[id(node)] = node, convert(node) if is_array(node) else rebuild(node)
        return results[id(node)][1]

    def rebuild(node: Any) -> Any:
        if isinstance(node, _OPAQUE):
            return node
        is_sequence = isinstance(node, list | tuple | deque)
        items = changes(enumerate(node) if is_sequence else list(node.items()) if isinstance(node, dict) else ())
        attributes = changes(_attributes(node))
        if not items and not attributes:
            return node
        new: Any = list(node) if isinstance(node, tuple) else copy.copy(node)
        for key, value in items:
            new[key] = value
        if isinstance(node, tuple):
            new = type(node)(*new) if hasattr(node, "_fields") else type(node)(new)
        for name, value in attributes:
            object.__setattr__(new, name, value)
        return new

    try:
        return visit(obj)
    finally:
        # The closures refer to each other, so this would otherwise keep the arrays until a collection.
        results.clear()


def _attributes(obj: object) -> list[tuple[str, object]]:
    if type(obj) in (dict, list, tuple):
        return []
    slots = (
        name
        for cls in type(obj).__mro__
        if "__slots__" in vars(cls)
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType)
    )
    return [*getattr(obj, "__dict__", {}).items(), *((name, getattr(obj, name, None)) for name in slots)]
