"""Pickling queues and shared tensors by reference, for routes other than our own queues.

A pickle holds a ticket, which can be opened once. When `multiprocessing` is starting a child, the
child also inherits a bearer: a handle that keeps the group and the tickets alive until the
child has unpickled its arguments, or has died.
"""

from __future__ import annotations

from multiprocessing import context, reduction
from typing import Any

from . import _native, _tensor
from ._os import system


class _Inheritance:
    """One bearer, as pickled for the child. The child's unpickler keeps it open until it has finished."""

    def __init__(self, bearer: _native.Bearer) -> None:
        self.bearer = bearer

    def __reduce__(self) -> tuple[Any, ...]:
        return system.inherit, (system.bequeath(self.bearer.fileno()),)


def _open(_bearer: object, ticket: str) -> Any:
    return _native.open_ticket(ticket)


def reduce(obj: _native.Queue[Any] | _native.Tensor) -> tuple[Any, ...]:
    popen: Any = context.get_spawning_popen()
    if popen is None:
        return _open, (None, _native.issue_ticket(obj, None)[0])
    inheritances = system.kept_for_child(popen)
    ticket, bearer = _native.issue_ticket(obj, list(inheritances))
    assert bearer is not None
    return _open, (inheritances.setdefault(bearer, _Inheritance(bearer)), ticket)


def _reduce_tensor(tensor: _native.Tensor) -> tuple[Any, ...]:
    if not tensor.is_shared():
        return _tensor.reduce_by_value(tensor)
    return reduce(tensor) if tensor._numpy_dtype is None else _tensor.reduce_dtype(tensor)


def register_reducers() -> None:
    """Keeps a shared `Tensor` shared when it is a `Process` argument, or goes through a pipe or a pool."""
    reduction.register(_native.Tensor, _reduce_tensor)
