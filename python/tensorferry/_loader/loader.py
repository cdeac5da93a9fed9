"""The public class."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset, Sampler

from .. import _gpu
from . import seams
from .iterator import WorkerIterator
from .transfer import Transfer

T_co = TypeVar("T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """`torch.utils.data.DataLoader`, with workers that collate straight into shared memory.

    It takes PyTorch's arguments, and gives the same batches for the same seed. With `device`,
    the batches' tensors arrive on that device, copied while the previous batch is in use.
    """

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if device is not None:
            _gpu.gpu_index(device)
        self.device = device

    def _get_iterator(self) -> Any:
        gpu = None if self.device is None else _gpu.gpu_index(self.device)
        transfer = None if gpu is None else Transfer(gpu)
        if self.num_workers > 0:
            return WorkerIterator(self, transfer)
        return seams.LocalIterator(self, lambda batch: batch if transfer is None else transfer.start(batch).finish())
