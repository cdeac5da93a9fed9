"""The training process's side: hands out index batches in PyTorch's order, and collects what comes back."""

import itertools
import os
import queue
import signal
import time
from collections import deque
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from .. import _native
from . import seams, worker
from .transfer import Arriving, Transfer
from .worker import Order, Outcome

_DEATH_CHECK_SECONDS = 0.2
_STOP_SECONDS = 5.0
# How many batches may be on the GPU, or on their way there, ahead of the one in use.
_LOOKAHEAD = 2


@dataclass(eq=False)
class _Task:
    worker: "_Worker"
    outcome: tuple[int, Any] | None = None


@dataclass(eq=False)
class _Worker:
    orders: _native.Queue[Any] = field(default_factory=_native.Queue)
    outcomes: _native.Queue[Any] = field(default_factory=_native.Queue)
    process: BaseProcess | None = None
    # The tasks that it has yet to answer, oldest first.
    unanswered: deque[_Task] = field(default_factory=deque)
    exhausted: bool = False


class WorkerIterator(seams.Iterator):
    def __init__(self, loader: Any, transfer: Transfer | None) -> None:
        self.workers: list[_Worker] = []
        self.pid = os.getpid()
        super().__init__(loader)
        self.transfer = transfer
        self.timeout: float = loader.timeout
        self.persistent: bool = loader.persistent_workers
        self.prefetch: int = loader.prefetch_factor * loader.num_workers
        if self.prefetch <= 0:
            raise ValueError("prefetch_factor must be positive when there are workers")
        self.ready: _native.Queue[int] | None = None if loader.in_order else _native.Queue()
        # The tasks that have not been delivered, in the order of the sampler.
        self.tasks: deque[_Task] = deque()
        self.is_first_epoch = True
        job = worker.Job(
            self.dataset,
            self.batched,
            loader.collate_fn,
            loader.drop_last,
            loader.worker_init_fn,
            self.base_seed,
            loader.num_workers,
            self.pid,
            self.ready,
        )
        context = loader.multiprocessing_context or torch.multiprocessing
        for index in range(loader.num_workers):
            new = _Worker()
            new.process = context.Process(target=worker.run, args=(job, index, new.orders, new.outcomes), daemon=True)
            new.process.start()
            self.workers.append(new)
        self.restart(loader)

    def start_epoch(self) -> None:
        # After an early break, the batches already ordered still run, as they draw random numbers.
        while self.tasks:
            self._next_answered()
        for each in self.workers:
            each.exhausted = False
            if not self.is_first_epoch:
                each.orders.put((int(Order.NEW_EPOCH), None))
        self.is_first_epoch = False
        self.rotation = itertools.cycle(self.workers)
        for _ in range(self.prefetch):
            self._order_one()

    def next_batch(self) -> Any:
        while self.tasks:
            task = self._next_answered()
            assert task.outcome is not None
            kind, value = task.outcome
            if kind != Outcome.EXHAUSTED or not task.worker.exhausted:
                task.worker.exhausted = kind == Outcome.EXHAUSTED
                self._order_one()
            if kind == Outcome.ERROR:
                value.reraise()
            if kind == Outcome.BATCH:
                return self._deliver(value)
        if not self.persistent:
            self.shut_down()
        raise StopIteration

    def _order_one(self) -> None:
        try:
            indices = self.next_indices()
        except StopIteration:
            return
        if self.ready is None:
            chosen = next(
                (each for each in itertools.islice(self.rotation, len(self.workers)) if not each.exhausted), None
            )
        else:
            active = (each for each in self.workers if not each.exhausted)
            chosen = min(active, key=lambda each: len(each.unanswered), default=None)
        if chosen is not None:
            chosen.orders.put((int(Order.FETCH), indices))
            self.tasks.append(_Task(chosen))
            chosen.unanswered.append(self.tasks[-1])

    def _next_answered(self) -> _Task:
        """Waits for the task that is to be delivered next, and takes it off the list."""
        deadline = time.monotonic() + self.timeout if self.timeout else None
        while (task := self._first_answered()) is None:
            left = _DEATH_CHECK_SECONDS if deadline is None else min(deadline - time.monotonic(), _DEATH_CHECK_SECONDS)
            if not self._collect(self.tasks[0].worker, left):
                self._check_workers()
                if left <= 0:
                    raise RuntimeError(f"DataLoader timed out after {self.timeout} seconds")
        self.tasks.remove(task)
        return task

    def _first_answered(self) -> _Task | None:
        candidates = itertools.islice(self.tasks, 1 if self.ready is None else None)
        return next((task for task in candidates if task.outcome is not None), None)

    def _collect(self, source: _Worker, timeout: float) -> bool:
        """Takes one outcome: from `source`, or from whoever has one if order does not matter."""
        gpu = self.transfer.gpu if self.transfer else torch.cuda.current_device() if self.pins else None
        try:
            if self.ready is not None:
                source = self.workers[self.ready.get(timeout=timeout)]
            kind, value = (
                source.outcomes.get(timeout=timeout) if gpu is None else source.outcomes._get_pinned(timeout, gpu)
            )
            if kind == Outcome.BATCH:
                value = self.transfer.start(value) if self.transfer else seams.pin(value) if self.pins else value
        except queue.Empty:
            return False
        except Exception:
            kind, value = Outcome.ERROR, seams.ExceptionWrapper(where="while receiving a DataLoader worker's batch")
        source.unanswered.popleft().outcome = kind, value
        return True

    def _deliver(self, batch: Any) -> Any:
        if self.transfer is None:
            return batch
        assert isinstance(batch, Arriving)
        for task in itertools.islice(self.tasks, _LOOKAHEAD):
            if task.outcome is None and not (self.transfer.has_room() and self._collect(task.worker, 0)):
                break
        return batch.finish()

    def _check_workers(self) -> None:
        for index, each in enumerate(self.workers):
            assert each.process is not None
            if (code := each.process.exitcode) is not None and each.outcomes.empty():
                self.shut_down()
                cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
                raise RuntimeError(f"DataLoader worker {index} (pid {each.process.pid}) {cause}")

    def shut_down(self) -> None:
        workers, self.workers = self.workers, []
        if os.getpid() != self.pid or not workers:
            return
        self.tasks.clear()
        for each in workers:
            while not each.orders.empty():
                try:
                    each.orders.get_nowait()
                except queue.Empty:
                    break
            each.orders.put((int(Order.STOP), None))
        deadline = time.monotonic() + _STOP_SECONDS
        for each in workers:
            assert each.process is not None
            each.process.join(max(deadline - time.monotonic(), 0))
            if each.process.exitcode is None:
                each.process.kill()
                each.process.join()
            each.orders.close()
            each.outcomes.close()
