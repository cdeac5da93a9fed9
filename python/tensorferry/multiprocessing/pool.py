"""`Pool`: the standard library's threads and workers, over native queues."""

import multiprocessing
import time
from multiprocessing import pool
from queue import Empty
from typing import Any

from .._errors import DeviceUnavailable, MessageLost
from ._hold import clear
from ._parcel import prepare, unpack
from .queue import SimpleQueue

# How often a worker looks whether the pool's process has died.
_WATCH_SECONDS = 0.2


class _PoolQueue(SimpleQueue):
    is_abandoned = False

    def _is_being_read(self) -> bool:
        return not self.is_abandoned

    def abandon(self) -> None:
        self.is_abandoned = True
        clear(self._parcels)

    def get(self) -> Any:
        while True:
            try:
                parcel = self._parcels.get(True, self._patience())
            except (Empty, MessageLost):
                # A lost message's sender was killed, and so its task is lost as any killed worker's is.
                continue
            except DeviceUnavailable as error:
                # Left in the queue, it would end every replacement of this worker too.
                error.discard()
                raise
            return unpack(parcel)

    def _patience(self) -> float | None:
        return None


class _Tasks(_PoolQueue):
    # `imap` reads this far ahead of the workers.
    _MESSAGES = 1024
    _next_look = 0.0

    def _patience(self) -> float:
        if (now := time.monotonic()) > self._next_look:
            _check_parent()
            self._next_look = now + _WATCH_SECONDS
        return _WATCH_SECONDS


class _Results(_PoolQueue):
    def __init__(self) -> None:
        super().__init__()
        self._owner = multiprocessing.current_process().pid

    def _is_being_read(self) -> bool:
        # The pool's own sentinels never wait, as the thread that reads them may have ended.
        if getattr(self, "_owner", None) == multiprocessing.current_process().pid:
            return False
        _check_parent()
        return True


def _check_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None and not parent.is_alive():
        raise EOFError("the pool's process has ended")


class Pool(pool.Pool):
    """`multiprocessing.pool.Pool`, in which torch tensors among arguments and results are shared."""

    _change_notifier: Any

    def __init__(
        self,
        processes: int | None = None,
        initializer: Any = None,
        initargs: Any = (),
        maxtasksperchild: int | None = None,
        context: Any = None,
    ) -> None:
        from ._context import default

        prepare()
        super().__init__(processes, initializer, initargs, maxtasksperchild, context or default.get_context())

    def _setup_queues(self) -> None:
        self._inqueue, self._outqueue = _Tasks(), _Results()
        self._quick_put, self._quick_get = self._inqueue.put, self._outqueue.get

    def _get_sentinels(self) -> list[Any]:
        return [self._change_notifier._reader]

    @staticmethod
    def _help_stuff_finish(inqueue: _Tasks, *_others: object) -> None:
        inqueue.abandon()

    @classmethod
    def _terminate_pool(cls, taskqueue: object, inqueue: _Tasks, outqueue: _Results, *others: object) -> None:
        super()._terminate_pool(taskqueue, inqueue, outqueue, *others)  # type: ignore[misc]
        inqueue.abandon()
        outqueue.abandon()
