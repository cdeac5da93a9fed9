"""The backend without PyTorch: NumPy batches. It has those names of `seams.py` that a loader can reach without it."""

import contextlib
import itertools
import multiprocessing
import random
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from .. import _native, _tree
from .._asarray import asarray

T_co = TypeVar("T_co", covariant=True)

default_context = multiprocessing
profiled = contextlib.nullcontext
collating = types.SimpleNamespace(collator=None)


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


_worker_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a worker: its `id`, `num_workers`, `seed` and `dataset`. Elsewhere None."""
    return _worker_info


def become_worker(dataset: Any, index: int, count: int, base_seed: int) -> None:
    global _worker_info
    random.seed(base_seed + index)
    np.random.seed(np.random.SeedSequence([base_seed, index]).generate_state(4))
    _worker_info = WorkerInfo(index, count, base_seed + index, dataset)


def draw_seed(generator: np.random.Generator | None) -> int:
    return int.from_bytes((np.random if generator is None else generator).bytes(7))


def default_collate(samples: Sequence[Any]) -> Any:
    """Stacks arrays and numbers, inside any mappings and sequences. Anything else is left in a list."""
    first = samples[0]
    if isinstance(first, str | bytes):
        return list(samples)
    if isinstance(first, bool | int | float | complex | np.generic):
        return np.array(samples)
    if hasattr(first, "__array__"):
        arrays = [np.asarray(sample) for sample in samples]
        stacked = (collating.collator or _native.Collator(None, None)).stack(arrays, True)
        return np.stack(arrays) if stacked is None else stacked.numpy()
    if isinstance(first, Mapping):
        return {key: default_collate([sample[key] for sample in samples]) for key in first}
    if isinstance(first, Sequence):
        if any(len(sample) != len(first) for sample in samples):
            raise ValueError(f"the samples of a batch must be equally long, not {sorted(set(map(len, samples)))}")
        columns = [default_collate(column) for column in zip(*samples, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else columns
    return list(samples)


@dataclass
class _Shuffled:
    dataset: Any
    generator: np.random.Generator | None

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[int]:
        yield from np.random.default_rng(draw_seed(self.generator)).permutation(len(self)).tolist()


@dataclass
class BatchSampler:
    sampler: Any
    batch_size: int
    drop_last: bool

    def __len__(self) -> int:
        return (len(self.sampler) + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size


class Loader(Generic[T_co]):
    """PyTorch's arguments, with PyTorch's meanings."""

    def __init__(self, dataset: Any, **options: Any) -> None:
        given = types.SimpleNamespace(**options)
        self.is_iterable = not hasattr(dataset, "__getitem__")
        orders = bool(given.shuffle) + (given.sampler is not None) + (given.batch_sampler is not None)
        for is_wrong, text in [
            (given.num_workers < 0 or given.timeout < 0, "num_workers and timeout must not be negative"),
            (given.batch_size is not None and not given.batch_size >= 1, "batch_size must be positive, or None"),
            (given.persistent_workers and not given.num_workers, "persistent_workers needs num_workers > 0"),
            (orders > (not self.is_iterable), "give one of shuffle, sampler and batch_sampler; none for an iterable"),
            (not isinstance(given.generator, np.random.Generator | None), "generator must be a numpy.random.Generator"),
        ]:
            if is_wrong:
                raise ValueError(text)
        if self.is_iterable:
            given.sampler = itertools.repeat(None)
        elif given.sampler is None:
            given.sampler = _Shuffled(dataset, given.generator) if given.shuffle else range(len(dataset))
        if given.batch_sampler is None and given.batch_size is not None:
            given.batch_sampler = BatchSampler(given.sampler, given.batch_size, given.drop_last)
        if given.collate_fn is None:
            given.collate_fn = _unchanged if given.batch_sampler is None else default_collate
        if isinstance(given.multiprocessing_context, str):
            given.multiprocessing_context = multiprocessing.get_context(given.multiprocessing_context)
        given.prefetch_factor = 2 if given.prefetch_factor is None else given.prefetch_factor
        self.dataset, self._iterator = dataset, None
        for name, value in vars(given).items():
            setattr(self, name, value)

    def __len__(self: Any) -> int:
        if not self.is_iterable:
            return len(describe(self)[1])
        return len(BatchSampler(self.dataset, self.batch_size or 1, self.drop_last))

    def __iter__(self: Any) -> Any:
        if self._iterator is not None:
            self._iterator.restart(self)
            return self._iterator
        iterator = self._get_iterator()
        self._iterator = iterator if self.persistent_workers else None
        return iterator


class IteratorBase:
    pass


def _unchanged(value: Any) -> Any:
    return value


def collate_with(collate_fn: Any, samples: Any) -> Any:
    return collate_fn(samples)


def describe(loader: Any) -> tuple[bool, Any, None]:
    return loader.is_iterable, loader.sampler if loader.batch_sampler is None else loader.batch_sampler, None


def rank() -> int:
    return 0


def _nothing(*_arguments: object) -> None:
    """For what only PyTorch has: DataPipes, a class to take over, and pinned tensors outside `device=`."""


take = pipe_settings = pinning_gpu = collate_in_worker = replace_iterators = _nothing


class Transfer:
    """Turns a batch's arrays of numbers into `Tensor`s on a GPU. The copies use a stream of their own."""

    seconds = 0.0

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu

    def has_room(self) -> bool:
        return False

    def start(self, batch: Any) -> Any:
        def copy(array: Any) -> Any:
            is_plain = isinstance(array, np.ndarray) and array.dtype.name in _native.dtype_names()
            return asarray(array, device=self.gpu) if is_plain else array

        return _tree.map_arrays(batch, copy)

    finish = staticmethod(_unchanged)
