"""`ProcessPoolExecutor`, which asks its context for the queue of results but builds the queue of calls itself."""

from typing import Any

from ._parcel import prepare
from .queue import Queue


class _Calls(Queue):
    """Takes the place of the executor's own queue, which still reports failures and has the ends that it closes."""

    def __init__(self, original: Any) -> None:
        super().__init__(original._maxsize)
        self._reader, self._writer = original._reader, original._writer
        self._on_queue_feeder_error = original._on_queue_feeder_error

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        try:
            super().put(obj, block, timeout)
        except Exception as error:
            # A call that cannot be sent fails its own future. None tells a worker to end.
            if obj is None:
                raise
            self._on_queue_feeder_error(error, obj)


def replace_call_queue(executor: Any) -> None:
    prepare()
    executor._call_queue = _Calls(executor._call_queue)
