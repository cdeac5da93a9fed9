"""The worker processes of one iterator: starting, ordering, collecting, replacing and ending them."""

import contextlib
import os
import queue
import time
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from typing import Any

from .. import _native, _tensor
from .._os import system
from . import worker
from .failure import Failure, brief
from .fetch import EpochKey, check_resumable
from .stats import Stats

_STOP_SECONDS = 5.0
_STACK_SECONDS = 1.0


@dataclass(eq=False, slots=True)
class Task:
    indices: Any
    # Whom it is ordered from, or None if any idle worker may take it; once it is answered, who did.
    worker: int | None
    kind: int | None = None
    value: Any = None
    skipped: int = 0
    # Its worker's accumulated state changes, up to and including this task.
    changes: dict[str, Any] = field(default_factory=dict)
    is_arriving: bool = False


@dataclass(eq=False)
class _Member:
    post: worker.Post
    saved: dict[str, Any] | None
    stacks: system.StackLine | None
    process: BaseProcess | None = None
    changes: dict[str, Any] = field(default_factory=dict)


class Crew:
    def __init__(self, job: worker.Job, context: Any, saved: list[Any], shares_orders: bool, stats: Stats) -> None:
        self.members: list[_Member] = []
        self.owner, self.job, self.context, self.stats = os.getpid(), job, context, stats
        self.method = context.get_start_method()
        self.shipment, self.inherited = None, list[Any]()
        if self.method != "fork":
            from . import shipping

            self.shipment, self.inherited = shipping.pack(job)
        self.reports: _native.Queue[Any] = _native.Queue()
        self.orders: _native.Queue[Any] | None = _native.Queue() if shares_orders else None
        self.board_tensor = _tensor.empty(job.workers, "int64")
        self.board = memoryview(self.board_tensor)
        # By number: the tasks that have not been answered, each with its epoch.
        self.unanswered: dict[int, tuple[Task, EpochKey]] = {}
        self.last_number = 0
        self.is_stuck = False
        self.members = [self._new_member(index, saved[index]) for index in range(job.workers)]
        try:
            self.start_more()
        except BaseException:
            self.end(at_once=True)
            raise

    def _new_member(self, index: int, saved: dict[str, Any] | None) -> _Member:
        inbox, outcomes = _native.Queue[Any](), _native.Queue[Any]()
        stacks = system.StackLine() if self.job.has_timeout else None
        inbox.put((stacks and stacks.far, saved, self.shipment))
        self.board[index] = worker.STARTING
        orders = inbox if self.orders is None else self.orders
        post = worker.Post(index, self.owner, inbox, orders, outcomes, self.reports, self.board_tensor)
        return _Member(post, saved, stacks)

    def start_more(self) -> None:
        """Starts workers side by side. More interpreters than cores would only delay the first batch."""
        waiting = [member for member in self.members if member.process is None]
        if waiting and self.method != "fork":
            starting = self.board.tolist().count(worker.STARTING) - len(waiting)
            del waiting[max(system.cores() - starting, 0) :]
        for member in waiting:
            arguments = member.post, self.job if self.method == "fork" else None, self.inherited
            with system.starting_worker(self.method):
                process = self.context.Process(target=worker.run, args=arguments, daemon=True)
                process.start()
                member.process = process

    def order(self, task: Task, key: EpochKey) -> None:
        self.last_number += 1
        self._send(self.last_number, task, key)
        self.unanswered[self.last_number] = task, key

    def _send(self, number: int, task: Task, key: EpochKey) -> None:
        self.members[task.worker or 0].post.orders.put((number, key, task.indices))

    def collect(self, timeout: float, gpu: int | None) -> bool:
        """Takes one answer, pinned for `gpu` if that is given. Says whether there was one."""
        try:
            index, number, kind, skipped, *seconds, changes = self.reports.get(timeout=timeout)
        except queue.Empty:
            return False
        member, value, begun = self.members[index], None, time.perf_counter()
        if kind in (worker.BATCH, worker.ERROR):
            try:
                value = member.post.outcomes.get() if gpu is None else member.post.outcomes._get_pinned(gpu)
            except Exception as error:
                kind, value = worker.ERROR, Failure.of(error, f"while receiving a batch of DataLoader worker {index}")
        self.stats.add(seconds[0], seconds[1], seconds[2] + time.perf_counter() - begun)
        member.changes = member.changes | changes if changes else member.changes
        # A task that was ordered again after a death may be answered twice.
        if number in self.unanswered:
            task, _ = self.unanswered.pop(number)
            task.worker, task.kind, task.value, task.skipped, task.changes = index, kind, value, skipped, member.changes
        return True

    def dead(self) -> int | None:
        """The index of a worker that has ended, if any has."""
        ended = (
            member for member in self.members if member.process is not None and member.process.exitcode is not None
        )
        return next((member.post.index for member in ended), None)

    def obituary(self, index: int) -> str:
        process = self.members[index].process
        assert process is not None and process.exitcode is not None
        cause = system.describe_exit(process.exitcode)
        return f"DataLoader worker {index} (pid {process.pid}) exited unexpectedly, {cause}, {self._activity(index)}"

    def _activity(self, index: int) -> str:
        task, _ = self.unanswered.get(self.board[index], (None, None))
        if task is None:
            return "while starting" if self.board[index] == worker.STARTING else "between batches"
        return "while fetching" + ("" if self.job.recipe.is_iterable else f" the indices {brief(task.indices)}")

    def replace(self, index: int, epoch: int) -> str | None:
        """Replaces a dead worker whose reports have all been collected, or says why that would change the data."""
        old = self.members[index]
        saved = worker.saved_state(old.changes) if old.changes else old.saved
        if obstacle := check_resumable(saved, epoch):
            return obstacle
        self.members[index] = self._new_member(index, saved)
        self.members[index].changes = old.changes
        if self.orders is not None:
            _drain(self.orders)
        busy = set(self.board.tolist())
        for number, (task, key) in self.unanswered.items():
            if task.worker == index or (task.worker is None and number not in busy):
                self._send(number, task, key)
        self.start_more()
        return None

    def stacks_of(self, task: Task) -> str:
        """Where the workers that `task` is waiting for are."""
        self.is_stuck = True
        on_it = [index for index, number in enumerate(self.board) if self.unanswered.get(number, [None])[0] is task]
        suspects = on_it or (range(len(self.members)) if task.worker is None else [task.worker])
        return "".join(f"\nWorker {index}, {self._activity(index)}:\n{self._stack(index)}" for index in suspects)

    def _stack(self, index: int) -> str:
        process, line = self.members[index].process, self.members[index].stacks
        if process is None or process.pid is None or self.board[index] == worker.STARTING:
            return "(it has not finished importing the main module)"
        if line is None:
            return "(it was started before the loader had a timeout)"
        line.ask(process.pid)
        text = b""
        while more := line.read(_STACK_SECONDS / 10 if text else _STACK_SECONDS):
            text += more
        return text.decode(errors="replace") or "(it does not respond, so it may be stopped)"

    def end(self, at_once: bool = False) -> None:
        members, self.members = self.members, []
        if os.getpid() != self.owner:
            return
        processes = [member.process for member in members if member.process is not None]
        deadline = time.monotonic() + (0 if at_once or self.is_stuck else _STOP_SECONDS)
        try:
            for member in members:
                # A worker that is still starting has nothing to finish, and its inbox has more than orders.
                if self.board[member.post.index] != worker.STARTING:
                    _drain(member.post.orders)
                elif member.process is not None:
                    member.process.kill()
            for member in members:
                member.post.orders.put(None)
            for process in processes:
                process.join(max(deadline - time.monotonic(), 0))
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()


def _drain(orders: "_native.Queue[Any]") -> None:
    with contextlib.suppress(queue.Empty):
        while True:
            orders.get_nowait()
