"""Linux: children, their signals, and what they inherit."""

import contextlib
import faulthandler
import os
import select
import signal
import sys
from collections.abc import Callable, Iterator, MutableMapping
from multiprocessing import reduction
from typing import Any

from .. import _native

assert sys.platform != "win32"

# Has a worker write its stack, even from inside native code. Programs are unlikely to use it themselves.
_STACK_SIGNAL = signal.SIGRTMAX - 1


def interpreter() -> str:
    """The program that runs a bare interpreter, or an empty string."""
    return sys.executable


def cores() -> int:
    return len(os.sched_getaffinity(0))


def in_forked_children(handler: Callable[[], None]) -> None:
    """Has every child that is forked from now on call `handler` first."""
    os.register_at_fork(after_in_child=handler)


def describe_exit(code: int) -> str:
    """How a process ended, from its `exitcode`."""
    if code >= 0:
        return f"with exit code {code}"
    name = {each.value: each.name for each in signal.Signals}.get(-code, -code)
    hint = " (often the system's answer to running out of memory)" * (code == -signal.SIGKILL)
    return f"killed by signal {name}{hint}"


def kept_for_child(popen: Any) -> MutableMapping[Any, Any]:
    """Keeps values that are being pickled for a child, until that child has its own copies of their handles."""
    # Every start method assigns `sentinel` at exactly that moment.
    return vars(popen).setdefault("sentinel", {})  # type: ignore[no-any-return]


def bequeath(handle: int) -> Any:
    """While a child's arguments are pickled: what `inherit` turns into the child's own copy of `handle`."""
    return reduction.DupFd(handle)


def inherit(bequest: Any) -> _native.Handle:
    return _native.Handle(bequest.detach(), take=True)


def keep_torch_name(name: str) -> list[_native.Handle]:
    """The handles that keep PyTorch's shared memory under `name`. A file needs none."""
    return []


@contextlib.contextmanager
def starting_worker(method: str) -> Iterator[None]:
    """Puts Ctrl-C off in this process, and keeps it from a child that is started inside, which would print it."""
    if method != "fork":
        # These would otherwise be started inside, and keep or undo the mask.
        from multiprocessing import forkserver, resource_tracker

        (forkserver if method == "forkserver" else resource_tracker).ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def settle_worker() -> None:
    # Ctrl-C reaches the whole process group, and the training process decides what it means.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    # glibc gives back a batch's samples, and faults the next ones in, until it has once freed a block this large.
    bytes(31 << 20)


class StackLine:
    """The training process's end of a way to ask one worker for its stacks."""

    def __init__(self) -> None:
        # `far` goes to the worker in a message.
        self.near, self.far = (_native.Handle(end, take=True) for end in os.pipe())

    def ask(self, pid: int) -> None:
        os.kill(pid, _STACK_SIGNAL)

    def read(self, timeout: float) -> bytes:
        """Some of the answer, or nothing if none comes in time."""
        poller = select.poll()
        poller.register(self.near.fileno(), select.POLLIN)
        return os.read(self.near.fileno(), 1 << 16) if poller.poll(1000 * timeout) else b""


@contextlib.contextmanager
def answering(far: Any) -> Iterator[None]:
    """The worker's end of a `StackLine`."""
    faulthandler.register(_STACK_SIGNAL, far.fileno(), all_threads=True)
    try:
        yield
    finally:
        faulthandler.unregister(_STACK_SIGNAL)
