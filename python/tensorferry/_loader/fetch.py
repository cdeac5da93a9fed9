"""Turning indices into a batch, in a worker or in the training process."""

import copy
import inspect
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .. import _native
from . import randomness
from .backend import chosen
from .sampling import is_stateful

# An iterator that fails this many times running is taken to be broken, rather than to have bad samples.
_MOST_FAILURES = 1000


class Exhausted(Exception):
    """An iterable dataset has no further batch."""


class Emptied(Exception):
    """Every sample of the batch was skipped."""


@dataclass
class Recipe:
    """How batches are made."""

    dataset: Any
    is_iterable: bool
    is_batched: bool
    collate_fn: Callable[[Any], Any]
    drop_last: bool
    skips_errors: bool


# An epoch's number, the loader's seed if samples are seeded one by one, and a DataPipe's settings.
EpochKey = tuple[int, int | None, Any]


class Fetcher:
    def __init__(self, recipe: Recipe, collator: _native.Collator, name: int, saved: dict[str, Any] | None) -> None:
        """`name` tells this fetcher's share of an iterable from the others'. `saved` is an earlier `state()`."""
        self.recipe, self.collator, self.name, self.saved = recipe, collator, name, saved
        self.key: EpochKey | None = None
        self.iterator: Iterator[Any] = iter(())
        self.position, self.has_ended = 0, False
        # Whether `__getitems__`, if there is one, gives a list of samples rather than a finished batch.
        self.splits = True
        # Of the latest fetch: what it was doing, the samples skipped, and the seconds spent collating.
        self.doing: tuple[str, Any] = ("", None)
        self.skipped, self.collate_seconds = 0, 0.0
        randomness.load_all()

    def begin(self, key: EpochKey) -> None:
        """Starts an epoch, or returns to the saved place in one."""
        dataset, saved, self.saved = self.recipe.dataset, self.saved or {}, None
        self.doing = ("starting the dataset", None)
        if key[2] is not None:
            chosen.prepare_pipe(dataset, key[2], self.key is None)
        self.key, continues = key, saved.get("epoch") == key[0]
        self.position, self.has_ended = (saved["position"], saved["ended"]) if continues else (0, False)
        if "random" in saved:
            randomness.restore(saved["random"])
        if "dataset" in saved:
            dataset.load_state_dict(copy.deepcopy(saved["dataset"]))
        if keeps_resuming(dataset):
            # A state that the user loaded is left alone.
            is_ours = "dataset" in saved or vars(dataset).get("_tensorferry_resumed")
            dataset._tensorferry_resumed = is_ours and continues
            if is_ours and not continues:
                dataset._starting_state_dict = None
        if not self.recipe.is_iterable or self.has_ended:
            return
        self._seed("start")
        self.iterator = iter(dataset)
        if continues and "iterator" in saved:
            self.iterator.load_state_dict(copy.deepcopy(saved["iterator"]))
        if continues and "random" in saved:
            randomness.restore(saved["random"])
        if "dataset" in saved and not continues:
            self.iterator = _or_afresh(self.iterator, dataset)

    def state(self) -> dict[str, Any]:
        """What a new fetcher needs to go on from here, but for the global generators. It is not a copy."""
        if self.key is None:
            return self.saved or {}
        dataset, state = self.recipe.dataset, {}
        if self.recipe.is_iterable:
            state = {"epoch": self.key[0], "position": self.position, "ended": self.has_ended}
            if is_stateful(self.iterator) and self.iterator is not dataset:
                state["iterator"] = self.iterator.state_dict()  # type: ignore[attr-defined]
        return state | ({"dataset": dataset.state_dict()} if is_stateful(dataset) else {})

    def fetch(self, key: EpochKey, indices: Any) -> Any:
        self.skipped, self.collate_seconds = 0, 0.0
        outer, chosen.collating.collator = chosen.collating.collator, self.collator
        try:
            if key != self.key:
                self.begin(key)
            if self.recipe.is_batched and not self.recipe.is_iterable:
                self.doing, begun = ("collating the indices", indices), time.perf_counter()
                batch = chosen.take(self.collator, self.recipe.dataset, self.recipe.collate_fn, indices)
                if batch is not None:
                    self.collate_seconds = time.perf_counter() - begun
                    return batch
            wanted = indices if self.recipe.is_batched else [indices]
            samples = self._next_samples(len(wanted)) if self.recipe.is_iterable else self._samples(wanted)
            if self.skipped and len(samples) == 0:
                raise Emptied
            self.doing = ("collating", None) if self.recipe.is_iterable else ("collating the indices", indices)
            begun = time.perf_counter()
            batch = chosen.collate_with(self.recipe.collate_fn, samples if self.recipe.is_batched else samples[0])
            self.collate_seconds = time.perf_counter() - begun
            return batch
        finally:
            chosen.collating.collator = outer

    def _seed(self, sample: object) -> None:
        assert self.key is not None
        if self.key[1] is not None:
            randomness.seed_from(self.key[1], self.key[0], (self.name, sample) if self.recipe.is_iterable else sample)

    def _samples(self, indices: Any) -> Any:
        assert self.key is not None
        dataset, is_seeded = self.recipe.dataset, self.key[1] is not None
        many = getattr(dataset, "__getitems__", None) if self.recipe.is_batched else None
        if not (many or is_seeded or self.recipe.skips_errors):
            return self._plainly(indices)
        if not many:
            return self._one_by_one(indices, dataset.__getitem__, is_seeded)[1]
        if is_seeded and self.splits:
            kept, parts = self._one_by_one(indices, lambda index: many([index]), is_seeded)
            self.splits = all(type(part) is list and len(part) == 1 for part in parts)
            if self.splits:
                return [part[0] for part in parts]
            self.skipped = 0
        try:
            return self._together(many, indices)
        except Exception:
            if not self.recipe.skips_errors:
                raise
        kept, _ = self._one_by_one(indices, lambda index: many([index]), is_seeded)
        return self._together(many, kept) if kept else []

    def _plainly(self, indices: Any) -> list[Any]:
        dataset, samples = self.recipe.dataset, []
        for index in indices:
            try:
                samples.append(dataset[index])
            except Exception:
                self.doing = ("fetching the sample at index", index)
                raise
        return samples

    def _together(self, many: Callable[[Any], Any], indices: Any) -> Any:
        self.doing = ("fetching the indices", indices)
        self._seed(indices)
        return many(indices)

    def _one_by_one(self, indices: Any, get: Callable[[Any], Any], is_seeded: bool) -> tuple[list[Any], list[Any]]:
        kept, samples = [], []
        for index in indices:
            try:
                if is_seeded:
                    self._seed(index)
                samples.append(get(index))
                kept.append(index)
            except Exception:
                self.doing = ("fetching the sample at index", index)
                if not self.recipe.skips_errors:
                    raise
                self.skipped += 1
        return kept, samples

    def _next_samples(self, count: int) -> list[Any]:
        samples: list[Any] = []
        failures = 0
        while len(samples) < count and not self.has_ended:
            self._seed(self.position)
            try:
                samples.append(next(self.iterator))
                failures = 0
            except StopIteration:
                self.has_ended = True
            except Exception as error:
                self.doing, failures = ("fetching the sample at position", self.position), failures + 1
                if not self.recipe.skips_errors or failures == _MOST_FAILURES:
                    raise
                if inspect.isgenerator(self.iterator):
                    error.add_note("on_error='skip' cannot skip this, because an exception ends a generator.")
                    raise
                self.skipped += 1
            self.position += 1
        if not samples or (self.recipe.drop_last and len(samples) < count):
            raise Exhausted
        return samples


def keeps_resuming(dataset: object) -> bool:
    """Hugging Face's iterable datasets would start every later epoch from a state that was loaded once."""
    return hasattr(dataset, "_starting_state_dict")


def _or_afresh(iterator: Iterator[Any], dataset: Any) -> Iterator[Any]:
    """Some datasets, given the state in which an epoch left them, resume at that epoch's end."""
    if is_stateful(iterator):
        return iterator

    def samples() -> Iterator[Any]:
        first = list(itertools.islice(iterator, 1))
        yield from itertools.chain(first, iterator) if first else dataset

    return samples()


def check_resumable(saved: dict[str, Any] | None, epoch: int | None) -> str | None:
    """Why a fetcher cannot be given `saved` and go on with `epoch`, or with a new one, if it cannot."""
    if saved is None:
        return None
    if "unavailable" in saved:
        return f"the dataset's state could not be saved: {saved['unavailable']}"
    if saved.get("ended", True) or saved["position"] == 0 or epoch is None:
        return None
    if saved["epoch"] != epoch:
        return "a worker's dataset is still where an unfinished epoch left it" if "dataset" in saved else None
    if not saved.keys() & {"dataset", "iterator"}:
        return "an iterable dataset can be put back in position only by its own or its iterator's state_dict"
    return None
