"""Windows: children, their console events, and what they inherit."""

import contextlib
import faulthandler
import os
import queue
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from multiprocessing import context
from typing import Any

from .. import _native

assert sys.platform == "win32"

import _winapi  # noqa: E402
import msvcrt  # noqa: E402

_CRASHES = {
    0xC0000005: "an access violation",
    0xC0000017: "no memory left",
    0xC000001D: "an illegal instruction",
    0xC00000FD: "a stack overflow",
    0xC000012D: "the paging file is too small",
    0xC000013A: "Ctrl-C, Ctrl-Break or a closed console",
    0xC0000142: "a DLL failed to start, often for lack of memory",
    0xC0000374: "a corrupt heap",
    0xC0000409: "an abort",
}
_PIPE_NOWAIT = 1
# More than any likely set of stacks. A pipe takes memory only for what is in it.
_PIPE_BYTES = 1 << 20
# How long native code must hold the GIL before the stacks are written unasked: within a reader's patience.
_HELD_SECONDS = 0.5
_POLL_SECONDS = 0.01

_starting = threading.RLock()


def interpreter() -> str:
    """In a virtual environment `sys.executable` is a launcher, whose job ends the interpreter along with it."""
    return getattr(sys, "_base_executable", sys.executable)


def cores() -> int:
    return os.cpu_count() or 1


def in_forked_children(handler: Callable[[], None]) -> None:
    """Windows has no fork."""


def describe_exit(code: int) -> str:
    if code < 0:
        return "killed by TerminateProcess"
    if code < 0x80000000:
        return f"with exit code {code}"
    return f"with status 0x{code:08X}" + (f" ({_CRASHES[code]})" if code in _CRASHES else "")


def kept_for_child(popen: Any) -> MutableMapping[Any, Any]:
    # The child exists already and gets each handle at once, so the pickler's own references last long enough.
    return vars(popen).setdefault("_tensorferry_kept", weakref.WeakValueDictionary())  # type: ignore[no-any-return]


def bequeath(handle: int) -> Any:
    popen: Any = context.get_spawning_popen()
    return popen.duplicate_for_child(handle)


def inherit(bequest: Any) -> _native.Handle:
    return _native.Handle(bequest, take=True)


def keep_torch_name(name: str) -> list[_native.Handle]:
    """It is a section and an event, each of which loses its name with its last handle."""
    import ctypes

    name, open_event = name.removeprefix("/"), ctypes.WinDLL("kernel32", use_last_error=True).OpenEventW
    section = _native.Handle(_winapi.OpenFileMapping(_winapi.FILE_MAP_READ, False, name), take=True)
    if not (event := open_event(_winapi.SYNCHRONIZE, False, f"{name}_event")):
        raise ctypes.WinError(ctypes.get_last_error())
    return [section, _native.Handle(event, take=True)]


@contextlib.contextmanager
def starting_worker(method: str) -> Iterator[None]:
    """A process in a new group gets no Ctrl-C, and `multiprocessing` has no other way to pass that flag.

    The child is tethered before it is sent its arguments, which can take as long as its imports.
    """
    thread = threading.get_ident()

    def create_worker(*arguments: Any) -> Any:
        if threading.get_ident() != thread:
            return create(*arguments)
        flagged: Any = *arguments[:5], arguments[5] | _winapi.CREATE_NEW_PROCESS_GROUP, *arguments[6:]
        created = create(*flagged)
        # It may have died already, or be in a job that allows no other. Once started, it watches its parent itself.
        with contextlib.suppress(OSError):
            _native.tether(created[2])
        return created

    with _ctrl_c_put_off(), _starting:
        create, _winapi.CreateProcess = _winapi.CreateProcess, create_worker
        try:
            yield
        finally:
            _winapi.CreateProcess = create


@contextlib.contextmanager
def _ctrl_c_put_off() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    caught: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        if caught:
            signal.raise_signal(signal.SIGINT)


def settle_worker() -> None:
    # A library may turn Ctrl-C on again, and the training process decides what it means.
    signal.signal(signal.SIGINT, lambda *_: None)


class StackLine:
    """No signal can interrupt a worker, so a thread of its own answers; see `answering`."""

    def __init__(self) -> None:
        self.near, writer = (_native.Handle(end, take=True) for end in _winapi.CreatePipe(None, _PIPE_BYTES))
        # Stacks that nobody reads must not block their writer.
        _winapi.SetNamedPipeHandleState(writer.fileno(), _PIPE_NOWAIT, None, None)
        self.requests: _native.Queue[bool] = _native.Queue()
        self.far = writer, self.requests

    def ask(self, pid: int) -> None:
        while self.read(_HELD_SECONDS / 5):
            pass
        self.requests.put(True)

    def read(self, timeout: float) -> bytes:
        deadline = time.monotonic() + timeout
        while not (count := int(_winapi.PeekNamedPipe(self.near.fileno())[0])):
            if time.monotonic() >= deadline:
                return b""
            time.sleep(_POLL_SECONDS)
        text: Any = _winapi.ReadFile(self.near.fileno(), count)[0]
        return bytes(text)


@contextlib.contextmanager
def answering(far: Any) -> Iterator[None]:
    """The thread needs the GIL. For as long as it gets that, it keeps putting off a watchdog that does not."""
    writer, requests = far
    process = _winapi.GetCurrentProcess()
    own = _winapi.DuplicateHandle(process, writer.fileno(), process, 0, False, _winapi.DUPLICATE_SAME_ACCESS)
    descriptor = msvcrt.open_osfhandle(own, os.O_WRONLY | os.O_NOINHERIT)

    def answer() -> None:
        while True:
            faulthandler.dump_traceback_later(_HELD_SECONDS, repeat=True, file=descriptor)
            with contextlib.suppress(queue.Empty):
                if not requests.get(timeout=_HELD_SECONDS / 2):
                    return faulthandler.cancel_dump_traceback_later()
                faulthandler.cancel_dump_traceback_later()
                faulthandler.dump_traceback(descriptor)

    thread = threading.Thread(target=answer, name="tensorferry", daemon=True)
    thread.start()
    try:
        yield
    finally:
        requests.put(False)
        thread.join()
        os.close(descriptor)
