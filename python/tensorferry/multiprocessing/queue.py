"""The three queues. Each is a native queue of parcels, so it has no feeder thread and no lock that a kill could keep.

They derive from the standard library's classes only so that `isinstance` holds.
"""

import contextlib
import time
from multiprocessing import queues
from queue import Empty, Full
from typing import Any

from .. import _native
from ._parcel import Parcel, handles_in, pack, pickle_size, unpack

# A joiner looks for itself this often, in case whoever finished the last task was killed before telling it.
_RECHECK_SECONDS = 0.1
# Each wait for room sleeps an eighth of the time waited so far, between these limits.
_SHORTEST_NAP, _LONGEST_NAP = 50e-6, 0.02


class Queue(queues.Queue):  # type: ignore[type-arg]
    """`multiprocessing.Queue`, on which a torch tensor is shared by being sent."""

    _is_closed = _has_sent = False

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        self._maxsize = maxsize
        self._parcels: _native.Queue[Parcel] = _native.Queue(maxsize)

    def __getstate__(self) -> Any:
        return self._maxsize, self._parcels

    def __setstate__(self, state: Any) -> None:
        self._maxsize, self._parcels = state

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        # Asking first spares the tensors of a refused message their move, and raises if the queue is closed.
        if self._parcels.full() and not block:
            raise Full
        self._has_sent = True
        if parcel := pack(obj, self._parcels, True, self._on_queue_feeder_error):  # type: ignore[attr-defined]
            self._send(parcel, block, timeout)

    def _send(self, parcel: Parcel, block: bool, timeout: float | None) -> None:
        self._parcels.put(parcel, block, timeout)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        return unpack(self._parcels.get(block, timeout))

    def qsize(self) -> int:
        return 0 if self._is_closed else self._parcels.qsize()

    def empty(self) -> bool:
        # The standard library's queue closes its pipe only in a process that has sent something.
        if self._is_closed and self._has_sent:
            raise OSError("the queue is closed")
        return self.qsize() == 0

    def full(self) -> bool:
        return not self._is_closed and self._parcels.full()

    def close(self) -> None:
        """Lets go of the queue. Its messages stay for the other holders."""
        self._is_closed = True
        self._parcels.close()

    def join_thread(self) -> None:
        """Does nothing: a `put` that returned needs nothing more."""

    def cancel_join_thread(self) -> None:
        """Does nothing, like `join_thread`."""


class JoinableQueue(Queue, queues.JoinableQueue):  # type: ignore[type-arg]
    """`multiprocessing.JoinableQueue`, on which a torch tensor is shared by being sent."""

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        super().__init__(maxsize)
        # One message for each unfinished task, and one to wake a joiner.
        self._unfinished: _native.Queue[None] = _native.Queue()
        self._bell: _native.Queue[None] = _native.Queue(1)

    def __getstate__(self) -> Any:
        return super().__getstate__(), self._unfinished, self._bell

    def __setstate__(self, state: Any) -> None:
        inherited, self._unfinished, self._bell = state
        super().__setstate__(inherited)

    def _send(self, parcel: Parcel, block: bool, timeout: float | None) -> None:
        self._unfinished.put(None)
        try:
            self._parcels.put(parcel, block, timeout)
        except BaseException:
            self.task_done()
            raise

    def task_done(self) -> None:
        try:
            self._unfinished.get_nowait()
        except Empty:
            raise ValueError("task_done() called too many times: no task is unfinished") from None
        if self._unfinished.empty():
            self._ring()

    def join(self) -> None:
        while not self._unfinished.empty():
            with contextlib.suppress(Empty):
                self._bell.get(timeout=_RECHECK_SECONDS)
        # For the next joiner.
        self._ring()

    def _ring(self) -> None:
        if self._bell.empty():
            with contextlib.suppress(Full):
                self._bell.put_nowait(None)


class SimpleQueue(queues.SimpleQueue):  # type: ignore[type-arg]
    """`multiprocessing.SimpleQueue`, on which a torch tensor is shared by being sent.

    Like a pipe, it holds up a sender that is far ahead.
    """

    # The most that may wait: more of each than the standard library's pipe holds.
    _BYTES, _MESSAGES, _MESSAGES_WITH_CARGO, _HANDLES = 4 << 20, 16384, 512, 768

    def __init__(self, *, ctx: object = None) -> None:
        self._parcels: _native.Queue[Parcel] = _native.Queue()

    def __getstate__(self) -> Any:
        return self._parcels

    def __setstate__(self, state: Any) -> None:
        self._parcels = state

    def _open(self) -> _native.Queue[Parcel]:
        try:
            return self._parcels
        except AttributeError:
            raise OSError("the queue is closed") from None

    def put(self, obj: Any) -> None:
        parcels = self._open()
        parcel = pack(obj, parcels, True)
        most = self._MESSAGES
        if not isinstance(parcel, bytes):
            most = min(self._MESSAGES_WITH_CARGO, self._HANDLES // max(handles_in(parcel), 1) + 1)
        room = min(most, self._BYTES // pickle_size(parcel) + 2)
        if parcels.qsize() >= room:
            start = time.monotonic()
            while parcels.qsize() >= room and self._is_being_read():
                time.sleep(min(max((time.monotonic() - start) / 8, _SHORTEST_NAP), _LONGEST_NAP))
        parcels.put(parcel)

    def _is_being_read(self) -> bool:
        return True

    def get(self) -> Any:
        return unpack(self._open().get())

    def empty(self) -> bool:
        return self._open().empty()

    def close(self) -> None:
        vars(self).pop("_parcels", None)
