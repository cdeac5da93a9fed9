"""A worker process: fetches and collates the batches that it is asked for."""

import enum
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from .. import _native
from . import collate, seams


class Order(enum.IntEnum):
    """What the training process sends, with a batch's indices or None."""

    FETCH = 0
    NEW_EPOCH = 1
    STOP = 2


class Outcome(enum.IntEnum):
    """What a worker sends for each fetch, with the batch, the error or None."""

    BATCH = 0
    ERROR = 1
    EXHAUSTED = 2


@dataclass
class Job:
    """What all the workers of one iterator have in common."""

    dataset: Any
    batched: bool
    collate_fn: Any
    drop_last: bool
    init_fn: Callable[[int], None] | None
    base_seed: int
    workers: int
    parent: int
    # Where workers put their index after each outcome, if batches may come in any order.
    ready: _native.Queue[int] | None


def run(job: Job, index: int, orders: _native.Queue[Any], outcomes: _native.Queue[Any]) -> None:
    _native.die_with(job.parent)
    # Ctrl-C reaches the whole process group. The training process decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    seams.become_worker(job.dataset, index, job.workers, job.base_seed)
    collate.into_arena_of(outcomes)
    where = f"in DataLoader worker process {index}"

    def new_epoch(first: bool) -> Callable[[Any], Any] | Any:
        try:
            if first and job.init_fn is not None:
                job.init_fn(index)
            return seams.make_fetcher(job.dataset, job.batched, job.collate_fn, job.drop_last)
        except Exception:
            return seams.ExceptionWrapper(where=where)

    fetch, exhausted = new_epoch(first=True), False
    while (message := orders.get())[0] != Order.STOP:
        if message[0] == Order.NEW_EPOCH:
            fetch, exhausted = new_epoch(first=False), False
            continue
        try:
            if exhausted:
                raise StopIteration
            if isinstance(fetch, seams.ExceptionWrapper):
                outcomes.put((int(Outcome.ERROR), fetch))
            else:
                outcomes.put((int(Outcome.BATCH), fetch(message[1])), copy=False)
        except Exception as error:
            exhausted = isinstance(error, StopIteration) and isinstance(job.dataset, IterableDataset)
            outcomes.put(
                (int(Outcome.EXHAUSTED), None)
                if exhausted
                else (int(Outcome.ERROR), seams.ExceptionWrapper(where=where))
            )
        if job.ready is not None:
            job.ready.put(index)
