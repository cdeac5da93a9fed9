"""Moves tensors between processes, GPUs and array libraries.

Importing this package imports no array library and does not load the CUDA driver.
"""

from typing import TYPE_CHECKING, Any

from . import _captures, _helpers, _native, _tickets, cuda
from ._asarray import asarray
from ._errors import CudaError, DeviceUnavailable, HandleExpired, KeeperLost, MessageLost, PublisherGone
from ._native import Publisher, Queue, Subscriber, Tensor, trim
from ._publish import attach, publish
from ._share import share
from ._shared_list import SharedList
from ._stats import stats
from ._tensor import empty

if TYPE_CHECKING:
    from ._loader import DataLoader, get_worker_info, install, uninstall

__all__ = [
    "CudaError",
    "DataLoader",
    "DeviceUnavailable",
    "HandleExpired",
    "KeeperLost",
    "MessageLost",
    "Publisher",
    "PublisherGone",
    "Queue",
    "SharedList",
    "Subscriber",
    "Tensor",
    "asarray",
    "attach",
    "cuda",
    "empty",
    "get_worker_info",
    "install",
    "publish",
    "share",
    "stats",
    "trim",
    "uninstall",
]

_native.set_keeper_command(_helpers.command("native.run_keeper()"))
_captures.track()
_tickets.register_reducers()


def __getattr__(name: str) -> Any:
    if name in ("DataLoader", "get_worker_info", "install", "uninstall"):
        from . import _loader

        return getattr(_loader, name)
    if name == "__version__":
        from importlib.metadata import version

        return version(__name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
