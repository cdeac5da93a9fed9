"""`torch.multiprocessing`, with its meaning: sending a torch tensor shares it.

Every route packs a message into a `_parcel`. Queues and pools carry parcels in native queues. A
pipe carries the pickle, and leaves the cargo in a `_hold`. Process arguments and managers carry the
cargo as tickets. Everything else is the standard library's or PyTorch's own.

Importing this imports no PyTorch, and changes nothing that PyTorch's own queues do.
"""

import importlib
import multiprocessing as _standard
from multiprocessing import *  # noqa: F403
from typing import Any

from . import _context
from ._launch import spawn, start_processes

Process = _context.Process  # type: ignore[misc]
Queue = _context.default.Queue  # type: ignore[misc,assignment]
JoinableQueue = _context.default.JoinableQueue  # type: ignore[misc,assignment]
SimpleQueue = _context.default.SimpleQueue  # type: ignore[misc,assignment]
Pipe = _context.default.Pipe
Pool = _context.default.Pool
Manager = _context.default.Manager
get_context = _context.default.get_context

_FROM_TORCH = {
    "ENV_VAR_PARALLEL_START",
    "ProcessContext",
    "ProcessExitedException",
    "ProcessRaisedException",
    "SpawnContext",
    "init_reductions",
    "reductions",
}

__all__ = ["get_all_sharing_strategies", "get_sharing_strategy", "set_sharing_strategy", "spawn", "start_processes"]
__all__ += _standard.__all__


def _torch() -> Any:
    return importlib.import_module("torch.multiprocessing")


def get_all_sharing_strategies() -> set[str]:
    """The ways in which PyTorch can export a CPU tensor here."""
    return set(_torch().get_all_sharing_strategies())


def get_sharing_strategy() -> str:
    """How PyTorch exports the CPU tensors that cannot move into our shared memory."""
    return str(_torch().get_sharing_strategy())


def set_sharing_strategy(new_strategy: str) -> None:
    """Sets PyTorch's strategy, which applies only to the CPU tensors that cannot move into our shared memory."""
    _torch().set_sharing_strategy(new_strategy)


def __getattr__(name: str) -> Any:
    if name in _FROM_TORCH:
        return getattr(_torch(), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
