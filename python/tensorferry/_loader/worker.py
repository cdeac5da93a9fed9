"""A worker process: fetches and collates the batches that it is asked for.

For each order it puts the batch or a `Failure` on its own queue, and then a report on the queue
that all workers share. A batch that cannot be rebuilt is thus still known by its task.
"""

import contextlib
import gc
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._os import system
from . import randomness
from .backend import chosen
from .failure import Failure, activity
from .fetch import Emptied, Exhausted, Fetcher, Recipe

BATCH, ERROR, EXHAUSTED, EMPTIED = range(4)
# On the board, in place of a task.
STARTING, IDLE = 0, -1


@dataclass
class Job:
    """What all the workers of one crew have in common."""

    recipe: Recipe
    init_fn: Callable[[int], None] | None
    base_seed: int
    workers: int
    has_timeout: bool


@dataclass
class Post:
    """One worker's place in the crew."""

    index: int
    parent: int
    # Brings the line for stacks, the saved state and the shipment; and then the orders, unless those are shared.
    inbox: "_native.Queue[Any]"
    orders: "_native.Queue[Any]"
    outcomes: "_native.Queue[Any]"
    reports: "_native.Queue[Any]"
    # For each worker, the task that it is on.
    board: _native.Tensor


class _Tracker:
    """Reports what has changed in the state that a replacement for this worker would need."""

    def __init__(self, fetcher: Fetcher) -> None:
        self.fetcher, self.last = fetcher, dict[str, Any]()

    def changes(self, is_seeded: bool) -> dict[str, Any]:
        try:
            own = self.fetcher.state()
            now = {"own": pickle.dumps(own) if own else None}
        except Exception as error:
            now = {"own": pickle.dumps({"unavailable": repr(error)})}
        if not is_seeded:
            now |= randomness.capture()
        last, self.last = self.last, now
        return {name: value for name, value in now.items() if value is not last.get(name) and value != last.get(name)}


def saved_state(changes: dict[str, Any]) -> dict[str, Any]:
    """What a `Fetcher` takes, from a worker's accumulated changes."""
    own, random = changes.get("own"), {name: value for name, value in changes.items() if name != "own"}
    return (pickle.loads(own) if own else {}) | ({"random": random} if random else {})


def run(post: Post, job: Job | None, inherited: list[Any]) -> None:
    stacks, saved, shipment = post.inbox.get()
    _native.die_with(post.parent)
    system.settle_worker()
    with contextlib.nullcontext() if stacks is None else system.answering(stacks):
        _work(post, job, inherited, saved, shipment)


def _work(post: Post, job: Job | None, inherited: list[Any], saved: dict[str, Any] | None, shipment: Any) -> None:
    board, where = memoryview(post.board), f"in DataLoader worker process {post.index}"
    board[post.index] = IDLE
    try:
        if job is None:
            from . import shipping

            job = shipping.unpack(shipment, inherited)
        # A collection would write to every object inherited from the parent, and so copy its page.
        gc.freeze()
        chosen.become_worker(job.recipe.dataset, post.index, job.workers, job.base_seed)
        chosen.collate_in_worker(collator := _native.Collator(post.outcomes, None))
        if job.init_fn is not None:
            job.init_fn(post.index)
        fetcher = Fetcher(job.recipe, collator, post.index, saved)
    except Exception as error:
        failure = Failure.of(error, f"{where}, while starting")
        while (order := post.orders.get()) is not None:
            post.outcomes.put(failure)
            post.reports.put((post.index, order[0], ERROR, 0, 0.0, 0.0, 0.0, {}))
        return
    tracker = _Tracker(fetcher)
    while (order := post.orders.get()) is not None:
        task, key, indices = order
        board[post.index] = task
        kind, begun = BATCH, time.perf_counter()
        try:
            batch = fetcher.fetch(key, indices)
            fetched, fetcher.doing = time.perf_counter(), ("sending the batch", None)
            post.outcomes.put(batch, copy=False)
        except (Exhausted, Emptied) as end:
            kind, fetched = EXHAUSTED if isinstance(end, Exhausted) else EMPTIED, time.perf_counter()
        except Exception as error:
            kind, fetched = ERROR, time.perf_counter()
            post.outcomes.put(Failure.of(error, f"{where}, while {activity(fetcher.doing)}"))
        batch = None
        seconds = fetched - begun - fetcher.collate_seconds, fetcher.collate_seconds, time.perf_counter() - fetched
        post.reports.put((post.index, task, kind, fetcher.skipped, *seconds, tracker.changes(key[1] is not None)))
        board[post.index] = IDLE
