"""The backend with PyTorch, and every private name of its DataLoader that we rely on.

`plain.py` has the same names, but for `pin` and `prepare_pipe`, which nothing calls without PyTorch.
`tests/test_torch_seams.py` and the loader's tests check the private ones.
"""

import contextlib
import functools
import random
import threading
import warnings
from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import IterDataPipe, MapDataPipe, TensorDataset, dataloader, get_worker_info, graph_settings
from torch.utils.data._utils import collate, pin_memory, worker

from .. import _native
from .._libraries import torch_memory

__all__ = ["get_worker_info"]

Loader = torch.utils.data.DataLoader
BatchSampler = torch.utils.data.BatchSampler
default_context = torch.multiprocessing


class IteratorBase(dataloader._MultiProcessingDataLoaderIter):
    """The class and the methods by which frameworks recognise workers, restart them and shut them down."""

    delivered: int

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self.restart(loader)

    def _shutdown_workers(self) -> None:
        self.shut_down()

    @property
    def _num_yielded(self) -> int:  # type: ignore[override]
        return self.delivered


def replace_iterators(choose: Callable[[Any], Any]) -> None:
    """Has every DataLoader ask `choose` for its iterator, and make its own if that returns None."""
    original = Loader._get_iterator

    def get_iterator(loader: Any) -> Any:
        iterator = choose(loader)
        return original(loader) if iterator is None else iterator

    Loader._get_iterator = get_iterator  # type: ignore[assignment]


def describe(loader: Any) -> tuple[bool, Any, int | None]:
    """Whether the dataset is iterable, the sampler of index batches, and the length that the dataset has claimed."""
    is_iterable = loader._dataset_kind == dataloader._DatasetKind.Iterable
    return is_iterable, loader._index_sampler, loader._IterableDataset_len_called


_NOT_PROFILED = contextlib.nullcontext()


def profiled() -> contextlib.AbstractContextManager[Any]:
    if torch.autograd._profiler_enabled():
        return torch.autograd.profiler.record_function("enumerate(DataLoader)#tensorferry.__next__")
    return _NOT_PROFILED


def rank() -> int:
    return int(dataloader._get_distributed_settings()[1])


def draw_seed(generator: Any) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def pipe_settings(dataset: Any, generator: Any) -> tuple[int | None, int, int] | None:
    """For a DataPipe: this epoch's seed if it shuffles by one, the world's size and the rank."""
    if not isinstance(dataset, IterDataPipe | MapDataPipe):
        return None
    size, rank = dataloader._get_distributed_settings()
    if not isinstance(dataset, IterDataPipe):
        return None, size, rank
    group = torch.distributed.new_group(backend="gloo") if size > 1 else None
    return dataloader._share_dist_seed(generator, group), size, rank


def prepare_pipe(dataset: Any, settings: tuple[int | None, int, int], is_first_epoch: bool) -> None:
    seed, size, rank = settings
    if seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))
    if is_first_epoch and (info := get_worker_info()) is not None:
        graph_settings.apply_sharding(dataset, size * info.num_workers, info.id * size + rank)
    elif is_first_epoch:
        graph_settings.apply_sharding(dataset, size, rank)


def pinning_gpu(loader: Any) -> int | None:
    """The GPU whose context pins batches, if they are to be pinned and can be."""
    if loader.pin_memory and not torch.cuda.is_available():
        text = "'pin_memory' argument is set as true but no accelerator is found, so pinned memory won't be used."
        warnings.warn(text, stacklevel=4)
        return None
    return torch.cuda.current_device() if loader.pin_memory else None


def pin(batch: Any) -> Any:
    """Pins the rest, through each object's own `pin_memory`. If the driver refuses, the batch goes unpinned."""
    try:
        return pin_memory.pin_memory(batch)
    except (torch.AcceleratorError, torch.OutOfMemoryError):
        return batch


def become_worker(dataset: Any, index: int, count: int, base_seed: int) -> None:
    """Seeds every generator, and sets what `get_worker_info` returns, as PyTorch's workers do."""
    torch.set_num_threads(1)
    random.seed(base_seed + index)
    torch.manual_seed(base_seed + index)
    if torch.utils.data._utils.HAS_NUMPY:
        import numpy as np

        np.random.seed(worker._generate_state(base_seed, index))
    worker._worker_info = worker.WorkerInfo(id=index, num_workers=count, seed=base_seed + index, dataset=dataset)


class _Collating(threading.local):
    # Set while this thread fetches for one of our loaders.
    collator: _native.Collator | None = None


collating = _Collating()
# Below these many bytes of tensors that stay where they are, PyTorch's allocator is warm and its stacking is faster.
_SMALL_BATCH = 8 << 20


def _natively(original: Callable[..., Any]) -> Callable[..., Any]:
    def stack(batch: list[Any], *, collate_fn_map: Any = None) -> Any:
        collator, first, is_worker = collating.collator, batch[0], worker._worker_info is not None
        # PyTorch's entry for NumPy arrays hands them to the one for tensors, which may be a user's.
        if collator is not None and (collate_fn_map or {}).get(torch.Tensor) is _ENTRIES[torch.Tensor]:
            is_small = type(first) is torch.Tensor and len(batch) * first.numel() * first.itemsize < _SMALL_BATCH
            # Outside a worker, PyTorch keeps the samples' memory format.
            if (is_worker or collator.pins or not is_small) and (stacked := collator.stack(batch, is_worker)):
                return stacked.torch()
        return original(batch, collate_fn_map=collate_fn_map)

    return stack


_ENTRIES = {
    cls: _natively(function)
    for cls, function in collate.default_collate_fn_map.items()
    if function in (collate.collate_tensor_fn, collate.collate_numpy_array_fn)
}
collate.default_collate_fn_map.update(_ENTRIES)
_ENTRIES.setdefault(torch.Tensor, _natively(collate.collate_tensor_fn))


def collate_with(collate_fn: Callable[[Any], Any], samples: Any) -> Any:
    """`collate_fn(samples)`, but the default one goes straight through the usual containers."""
    if collate_fn is not collate.default_collate or type(samples) is not list:
        return collate_fn(samples)
    return _walk(samples, collate.default_collate_fn_map, _containers(tuple(collate.default_collate_fn_map)))


@functools.lru_cache(maxsize=1)
def _containers(claimed: tuple[Any, ...]) -> set[type]:
    """Those that nobody has given a collation of their own."""
    return {kind for kind in (dict, list, tuple) if not issubclass(kind, claimed)}


def _walk(samples: Any, entries: Any, containers: set[type]) -> Any:
    kind = type(samples[0])
    if kind is int and entries.get(int) is collate.collate_int_fn and set(map(type, samples)) == {int}:
        # `torch.tensor` takes three times as long. It is left to complain of a number that is too large.
        try:
            return torch.asarray(array("q", samples), dtype=torch.int64, copy=True)
        except OverflowError:
            pass
    if kind in entries:
        return entries[kind](samples, collate_fn_map=entries)
    if kind is dict and kind in containers:
        return {key: _walk([sample[key] for sample in samples], entries, containers) for key in samples[0]}
    if kind in containers and len(set(map(len, samples))) == 1:
        return [_walk(column, entries, containers) for column in zip(*samples, strict=True)]
    return collate.default_collate(samples)


def take(collator: _native.Collator, dataset: Any, collate_fn: Any, indices: Any) -> Any:
    """The batch that `default_collate` would make of a `TensorDataset` or a tensor, or None for anything else."""
    entries = collate.default_collate_fn_map
    is_table = type(dataset) is TensorDataset and tuple not in entries
    if not (is_table or type(dataset) is torch.Tensor) or collate_fn is not collate.default_collate:
        return None
    if entries.get(torch.Tensor) is not _ENTRIES[torch.Tensor]:
        return None
    columns = []
    for column in dataset.tensors if is_table else [dataset]:
        if type(column) is not torch.Tensor or (taken := collator.take(column, indices)) is None:
            return None
        columns.append(taken.torch())
    return columns if is_table else columns[0]


def collate_in_worker(collator: _native.Collator) -> None:
    """Keeps every collation in this process out of /dev/shm: PyTorch's of irregular samples, and PyG's."""

    def new_shared(size: int, *, device: Any = "cpu") -> torch.UntypedStorage:
        if torch.device(device).type != "cpu" or size == 0:
            return torch.UntypedStorage(size, device=device)
        return torch_memory.storage_over(collator.scratch(size))

    torch.UntypedStorage._new_shared = staticmethod(new_shared)  # type: ignore[method-assign]
