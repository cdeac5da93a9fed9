"""`spawn` and `start_processes`: PyTorch's own, with its exceptions, given arguments that travel our way."""

import importlib
import multiprocessing
import operator
from collections.abc import Callable
from typing import Any

from ._parcel import Call, Packed


def _launch(name: str, fn: object, args: Any, *options: Any, pickles: bool) -> Any:
    if pickles:
        # In one parcel, so that what they have in common stays one object.
        whole = Packed((fn, args))
        fn, args = Call(operator.getitem, whole, 0), Call(operator.getitem, whole, 1)
    # From the submodule, which `install()` leaves alone.
    return getattr(importlib.import_module("torch.multiprocessing.spawn"), name)(fn, args, *options)


def start_processes(
    fn: Callable[..., object],
    args: Any = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> Any:
    """Runs `fn(index, *args)` in `nprocs` processes. If one fails, ends the others and raises its error.

    Without `join`, returns a `ProcessContext` at once.
    """
    pickles = multiprocessing.get_context(start_method).get_start_method() != "fork"
    return _launch("start_processes", fn, args, nprocs, join, daemon, start_method, pickles=pickles)


def spawn(
    fn: Callable[..., object],
    args: Any = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> Any:
    """`start_processes`, always by the "spawn" method."""
    return _launch("spawn", fn, args, nprocs, join, daemon, start_method, pickles=True)
