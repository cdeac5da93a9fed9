"""Moves tensors between processes, GPUs and array libraries.

Importing this package imports no array library and does not load the CUDA driver.
"""

from typing import TYPE_CHECKING, Any

from . import _captures, _helpers, _native, _tickets, cuda
from ._asarray import asarray
from ._errors import CudaError, DeviceUnavailable, HandleExpired, KeeperLost, MessageLost
from ._native import Queue, Tensor, stats, trim
from ._share import share
from ._tensor import empty

if TYPE_CHECKING:
    from ._loader import DataLoader

__all__ = [
    "CudaError",
    "DataLoader",
    "DeviceUnavailable",
    "HandleExpired",
    "KeeperLost",
    "MessageLost",
    "Queue",
    "Tensor",
    "asarray",
    "cuda",
    "empty",
    "share",
    "stats",
    "trim",
]

_native.set_keeper_command(_helpers.command("native.run_keeper()"))
_captures.track()
_tickets.alias_through_multiprocessing()


def __getattr__(name: str) -> Any:
    if name == "DataLoader":
        from ._loader import DataLoader

        return DataLoader
    if name == "__version__":
        from importlib.metadata import version

        return version(__name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
