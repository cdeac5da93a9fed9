"""Every private name of PyTorch's DataLoader that ours relies on. `tests/test_torch_seams.py` checks each."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import dataloader
from torch.utils.data._utils import collate, pin_memory, worker

ExceptionWrapper = torch._utils.ExceptionWrapper
collate_functions = collate.default_collate_fn_map
collate_tensors = collate.collate_tensor_fn
collate_arrays = collate.collate_numpy_array_fn
pin: Callable[[Any], Any] = pin_memory.pin_memory


def become_worker(dataset: Any, index: int, count: int, base_seed: int) -> None:
    """Seeds every generator, and sets what `get_worker_info` returns, as PyTorch's workers do."""
    torch.set_num_threads(1)
    random.seed(base_seed + index)
    torch.manual_seed(base_seed + index)
    if torch.utils.data._utils.HAS_NUMPY:
        import numpy as np

        np.random.seed(worker._generate_state(base_seed, index))
    worker._worker_info = worker.WorkerInfo(id=index, num_workers=count, seed=base_seed + index, dataset=dataset)


def make_fetcher(dataset: Any, batched: bool, collate_fn: Any, drop_last: bool) -> Callable[[Any], Any]:
    kinds = dataloader._DatasetKind
    kind = kinds.Iterable if isinstance(dataset, torch.utils.data.IterableDataset) else kinds.Map
    fetch: Callable[[Any], Any] = kinds.create_fetcher(kind, dataset, batched, collate_fn, drop_last).fetch
    return fetch


class Iterator(dataloader._MultiProcessingDataLoaderIter):
    """PyTorch's bookkeeping and random draws, under the class by which frameworks recognise workers to shut down."""

    def __init__(self, loader: Any) -> None:
        dataloader._BaseDataLoaderIter.__init__(self, loader)
        self.dataset = self._dataset
        self.batched = bool(self._auto_collation)
        self.base_seed = int(self._base_seed)
        self.pins = bool(self._pin_memory)

    def start_epoch(self) -> None:
        raise NotImplementedError

    def next_batch(self) -> Any:
        raise NotImplementedError

    def shut_down(self) -> None:
        raise NotImplementedError

    def next_indices(self) -> Any:
        return self._next_index()

    def restart(self, loader: Any) -> None:
        dataloader._BaseDataLoaderIter._reset(self, loader)
        self.start_epoch()

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self.restart(loader)

    def _next_data(self) -> Any:
        return self.next_batch()

    def _shutdown_workers(self) -> None:
        self.shut_down()

    def __del__(self) -> None:
        self.shut_down()


class LocalIterator(dataloader._SingleProcessDataLoaderIter):
    """PyTorch's iterator for no workers, with a last step for each batch."""

    def __init__(self, loader: Any, finish: Callable[[Any], Any]) -> None:
        super().__init__(loader)
        self._finish = finish

    def _next_data(self) -> Any:
        return self._finish(super()._next_data())
