"""The core's report on memory, and what only the Python package can count."""

from . import _native
from ._os import system

# One for each send of this process that left a storage to PyTorch's own export.
_fallback_sends = 0


def count_fallback() -> None:
    global _fallback_sends
    _fallback_sends += 1


def _reset() -> None:
    global _fallback_sends
    _fallback_sends = 0


def stats() -> dict[str, int]:
    """Reports on the shared memory of this process's groups, counting every member's.

    `fallback_sends` counts this process's sends through `tensorferry.multiprocessing` that used PyTorch's export.
    """
    return _native.stats() | {"fallback_sends": _fallback_sends}


system.in_forked_children(_reset)
