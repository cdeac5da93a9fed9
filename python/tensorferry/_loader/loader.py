"""The public class."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

from . import checkpoint
from .backend import chosen
from .engine import Carrier, Engine, Options, Settings
from .iterator import Iterator

T_co = TypeVar("T_co", covariant=True)

_OPTIONS = {field.name for field in dataclasses.fields(Options)}


class DataLoader(chosen.Loader[T_co]):
    """`torch.utils.data.DataLoader`, with workers that collate straight into shared memory.

    It takes PyTorch's arguments, and gives the same batches for the same seed. Without PyTorch
    installed, it gives NumPy batches. It also takes:

    - `device`: deliver batches there, copied while the previous one is in use.
    - `seed_per_sample`: seed each sample from the seed, the epoch and its index, so that results
      do not depend on the workers.
    - `max_restarts`: how many dead workers to replace in an epoch. Their batches are made again.
    - `on_error`: with "skip", drop and count the samples that raise.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: object = None,
        seed_per_sample: bool = False,
        max_restarts: int = 0,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> None:
        self._engine = Engine(Options(device, seed_per_sample, max_restarts, on_error))
        # Frameworks rebuild a loader from the attributes that are named after its parameters.
        for name, value in vars(self._engine.options).items():
            vars(self).setdefault(name, value)
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may set attributes of its own before it calls `__init__`.
        if (engine := vars(self).get("_engine")) is not None:
            if name in _OPTIONS:
                engine.options = dataclasses.replace(engine.options, **{name: value})
            value = Carrier.of(value, engine, self.dataset) if name == "timeout" else value
        super().__setattr__(name, value)

    def _get_iterator(self) -> Iterator:
        return Iterator(self, self._engine)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered, as versioned plain data. It includes the
        `state_dict()` of the dataset, the samplers and their iterators, where they have one."""
        return checkpoint.save(self._engine, Settings(self, self._engine.options))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Has the next iterator go on from `state`, with exactly the batches that would have followed.

        Raises `ValueError` if they would differ. After an epoch's last batch, the next epoch follows.
        """
        self._engine.loaded = checkpoint.load(state, Settings(self, self._engine.options))
        self._iterator = None

    def stats(self) -> dict[str, Any]:
        """Where the time has gone, over all epochs so far.

        `waiting_seconds` and `consuming_seconds` are the training loop's time inside the loader and
        outside it; `startup_seconds` is the wait for each epoch's first batch. `fetching_seconds`,
        `collating_seconds` and `copying_seconds` are summed over the workers. `is_bottleneck` is true
        if the loop waits for more than a tenth of its time.
        """
        return self._engine.stats.report()
