"""The training process's side: draws index batches in PyTorch's order, and delivers what comes back."""

import contextlib
import itertools
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

from .. import _gpu, _native
from . import checkpoint, epochs, randomness, worker
from .backend import Transfer, chosen
from .crew import Crew, Task
from .engine import Engine, Epoch, Settings
from .failure import activity
from .fetch import Emptied, Exhausted, Fetcher
from .sampling import END

_DEATH_CHECK_SECONDS = 0.1
# How many batches may be on the GPU, or on their way there, ahead of the one in use.
_LOOKAHEAD = 2
_AS_THEY_ARE = contextlib.nullcontext()


class Iterator(chosen.IteratorBase):
    crew: Crew | None = None
    epoch: Epoch

    def __init__(self, loader: Any, engine: Engine) -> None:
        self.engine, self.stats = engine, engine.stats
        gpu = None if engine.options.device is None else _gpu.gpu_index(engine.options.device)
        self.transfer = None if gpu is None else Transfer(gpu)
        self.pinning_gpu = chosen.pinning_gpu(loader) if gpu is None else gpu
        self.restart(loader)

    def restart(self, loader: Any) -> None:
        """Starts the next epoch, with the same workers if they are still there."""
        self.settings = Settings(loader, self.engine.options)
        if self.settings.workers and self.settings.prefetch <= 0:
            raise ValueError("prefetch_factor must be positive when there are workers")
        self._start_epoch()

    def _start_epoch(self) -> None:
        begun, engine = time.perf_counter(), self.engine
        self.has_failed, self.restarts, self.last_check = False, 0, begun
        self.left_at: float | None = None
        with self._ending_on_failure():
            # After an early break, the batches already ordered still run, as they draw random numbers.
            while self.crew is not None and self.epoch.tasks:
                self._take_answered()
            self.is_resumed = bool(engine.loaded and engine.loaded["epoch"])
            self.epoch = epochs.begin(engine, self.settings, None if self.crew is None else self.epoch)
            engine.latest, engine.loaded, self.delivered = self.epoch, None, self.epoch.delivered
            self._start_fetching()
        self.stats.startup_seconds += time.perf_counter() - begun

    def _start_fetching(self) -> None:
        settings, epoch = self.settings, self.epoch
        if settings.workers == 0:
            epoch.fetcher = Fetcher(settings.recipe, _native.Collator(None, self.pinning_gpu), 0, epoch.saved[0])
            # Starting a dataset again must not draw the numbers that its first start drew.
            with randomness.preserved() if self.is_resumed else self._own_generators():
                epoch.fetcher.begin(epoch.key)
            return
        if self.crew is None:
            job = worker.Job(
                settings.recipe, settings.init_fn, epoch.base_seed, settings.workers, bool(settings.timeout)
            )
            self.crew = Crew(job, settings.context, epoch.saved, settings.is_stateless, self.stats)
        for task in epoch.tasks:
            self.crew.order(task, epoch.key)
        for _ in range(settings.prefetch - len(epoch.tasks)):
            self._order_one()

    def _own_generators(self) -> contextlib.AbstractContextManager[None]:
        """Seeding each sample must leave the training process's generators alone, as it does in a worker."""
        return randomness.preserved() if self.settings.options.seed_per_sample else _AS_THEY_ARE

    @contextlib.contextmanager
    def _ending_on_failure(self) -> Any:
        try:
            yield
        except BaseException:
            self._fail()
            raise

    def _fail(self) -> None:
        self.has_failed = True
        self.shut_down(at_once=True)

    def __iter__(self) -> "Iterator":
        return self

    def __len__(self) -> int:
        return len(self.settings.sources.sampler)

    def __next__(self) -> Any:
        begun = time.perf_counter()
        try:
            with chosen.profiled():
                batch = self._next_batch()
        except KeyboardInterrupt:
            # It may have come between the two halves of an answer.
            self._fail()
            raise
        self.delivered = self.epoch.delivered = self.epoch.delivered + 1
        self.stats.batches += 1
        now = time.perf_counter()
        if self.left_at is None:
            self.stats.startup_seconds += now - begun
        else:
            self.stats.waiting_seconds += now - begun
            self.stats.consuming_seconds += begun - self.left_at
        self.left_at, self.is_resumed = now, False
        if (claimed := self.settings.claimed_length) is not None and self.delivered > claimed:
            text = f"Length of IterableDataset {self.settings.recipe.dataset} was reported to be {claimed}"
            warnings.warn(f"{text}, but {self.delivered} samples have been fetched.", stacklevel=2)
        return batch

    def _next_batch(self) -> Any:
        if self.has_failed and self.settings.workers:
            raise RuntimeError("this DataLoader iterator's workers have been ended; start a new epoch")
        while (task := self._fetch_here() if self.epoch.fetcher else self._fetch_from_crew()) is not None:
            self.stats.skipped_samples += task.skipped
            if task.kind == worker.ERROR:
                self.is_resumed = False
                raise task.value.exception()
            if task.kind == worker.BATCH:
                return self._deliver(task)
        self.epoch.is_finished = not self.epoch.tasks
        if not self.settings.is_persistent:
            self.shut_down()
        if not self.is_resumed:
            raise StopIteration
        # The state was saved after its epoch's last batch, so what was asked for is the next epoch.
        self.engine.loaded = checkpoint.save(self.engine, self.settings) if self.epoch.fetcher else None
        self._start_epoch()
        return self._next_batch()

    def _fetch_here(self) -> Task | None:
        epoch, fetcher, begun = self.epoch, self.epoch.fetcher, time.perf_counter()
        assert fetcher is not None
        if not epoch.tasks:
            if (indices := epoch.sampling.draw()) is END:
                return None
            epoch.tasks.append(Task(indices, None))
        # It stays listed until it is done, so that a state saved after Ctrl-C includes it.
        task = epoch.tasks[0]
        try:
            with self._own_generators():
                value, kind = fetcher.fetch(epoch.key, task.indices), worker.BATCH
        except (Emptied, Exhausted) as end:
            value, kind = None, worker.EMPTIED if isinstance(end, Emptied) else worker.EXHAUSTED
        except Exception as error:
            epoch.tasks.popleft()
            error.add_note(f"The DataLoader was {activity(fetcher.doing)}.")
            raise
        epoch.tasks.popleft()
        task.kind, task.value, task.skipped = kind, value, fetcher.skipped
        self.stats.add(time.perf_counter() - begun - fetcher.collate_seconds, fetcher.collate_seconds, 0)
        if task.kind == worker.EXHAUSTED:
            self.stats.skipped_samples += task.skipped
            return None
        return task

    def _fetch_from_crew(self) -> Task | None:
        if self.crew is None or not self.epoch.tasks:
            return None
        task = self._take_answered()
        assert task.worker is not None
        if task.worker not in self.epoch.exhausted_workers:
            if task.kind == worker.EXHAUSTED:
                self.epoch.exhausted_workers.add(task.worker)
            self._order_one()
        return task

    def _order_one(self) -> None:
        settings, epoch = self.settings, self.epoch
        index: int | None = epoch.next_worker
        if epoch.exhausted_workers or not (settings.in_order or settings.is_stateless):
            turns = ((epoch.next_worker + step) % settings.workers for step in range(settings.workers))
            active = (index for index in turns if index not in epoch.exhausted_workers)
            load = [] if settings.in_order else [task.worker for task in epoch.tasks]
            index = min(active, key=load.count, default=None)
        if index is None or (indices := epoch.sampling.draw()) is END:
            return
        assert self.crew is not None
        task, epoch.next_worker = (
            Task(indices, None if settings.is_stateless else index),
            (index + 1) % settings.workers,
        )
        self.crew.order(task, epoch.key)
        epoch.tasks.append(task)

    def _take_answered(self) -> Task:
        """Waits for the task that is to be delivered next, and takes it off the list."""
        crew, tasks, timeout = self.crew, self.epoch.tasks, self.settings.timeout
        assert crew is not None
        begun = now = time.perf_counter()
        while True:
            if now - self.last_check >= _DEATH_CHECK_SECONDS:
                self._check_crew(crew)
            task = (
                tasks[0]
                if self.settings.in_order
                else next((each for each in tasks if each.kind is not None), tasks[0])
            )
            if task.kind is not None:
                break
            left = begun + timeout - now if timeout else _DEATH_CHECK_SECONDS
            if not crew.collect(min(left, _DEATH_CHECK_SECONDS), self.pinning_gpu) and left <= 0:
                raise RuntimeError(f"DataLoader timed out after {timeout:g} seconds.{crew.stacks_of(tasks[0])}")
            now = time.perf_counter()
        tasks.remove(task)
        assert task.worker is not None
        self.epoch.changes[task.worker] = task.changes
        return task

    def _check_crew(self, crew: Crew) -> None:
        with self._ending_on_failure():
            crew.start_more()
            while (index := crew.dead()) is not None:
                while crew.collect(0, self.pinning_gpu):
                    pass
                text, limit = crew.obituary(index), self.settings.options.max_restarts
                if self.restarts == limit:
                    raise RuntimeError(f"{text}, after {limit} restart(s) in this epoch" if limit else text)
                if obstacle := crew.replace(index, self.epoch.key[0]):
                    raise RuntimeError(f"{text}. It cannot be restarted: {obstacle}")
                self.restarts += 1
                self.stats.restarts += 1
        self.last_check = time.perf_counter()

    def _deliver(self, task: Task) -> Any:
        if self.pinning_gpu is None:
            return task.value
        transfer, begun = self.transfer, time.perf_counter()
        if transfer is None:
            batch = chosen.pin(task.value)
        else:
            batch = transfer.finish(task.value if task.is_arriving else transfer.start(task.value))
            self._look_ahead(transfer)
            self.stats.copying_seconds += transfer.seconds
            transfer.seconds = 0
        self.stats.copying_seconds += time.perf_counter() - begun
        return batch

    def _look_ahead(self, transfer: Transfer) -> None:
        for task in itertools.islice(self.epoch.tasks, _LOOKAHEAD if self.crew is not None else 0):
            while task.kind is None and self.crew is not None and self.crew.collect(0, self.pinning_gpu):
                pass
            if task.kind != worker.BATCH or not (task.is_arriving or transfer.has_room()):
                return
            if not task.is_arriving:
                # An error comes up again in that batch's own turn.
                with contextlib.suppress(Exception):
                    task.value, task.is_arriving = transfer.start(task.value), True

    def shut_down(self, at_once: bool = False) -> None:
        crew, self.crew = self.crew, None
        if crew is not None:
            # The loader keeps the tasks, for its state.
            for task in self.epoch.tasks:
                task.value = None
            crew.end(at_once)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # By then `multiprocessing` has ended the workers, and modules are being torn down.
        if not is_finalizing():
            self.shut_down()
