"""What a loader remembers between its iterators: its options, its place, and its statistics."""

import operator
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from .. import _gpu
from .backend import chosen
from .crew import Task
from .fetch import EpochKey, Fetcher, Recipe
from .sampling import Sampling, Sources
from .stats import Stats


@dataclass(frozen=True)
class Options:
    """The arguments that PyTorch's DataLoader does not have."""

    device: object = None
    seed_per_sample: bool = False
    max_restarts: int = 0
    on_error: str = "raise"

    def __post_init__(self) -> None:
        if self.device is not None and not _gpu.is_bare(self.device):
            _gpu.gpu_index(self.device)
        if operator.index(self.max_restarts) < 0:
            raise ValueError(f"max_restarts must not be negative, not {self.max_restarts}")
        if self.on_error not in ("raise", "skip"):
            raise ValueError(f"on_error must be 'raise' or 'skip', not {self.on_error!r}")


class Settings:
    """A loader's arguments as they are now. It keeps no reference to the loader, which may own the iterator."""

    def __init__(self, loader: Any, options: Options) -> None:
        is_iterable, sampler, self.claimed_length = chosen.describe(loader)
        is_batched, skips_errors = loader.batch_sampler is not None, options.on_error == "skip"
        self.options = options
        self.recipe = Recipe(loader.dataset, is_iterable, is_batched, loader.collate_fn, loader.drop_last, skips_errors)
        self.sources = Sources(sampler, loader.generator)
        self.generator, self.init_fn = loader.generator, loader.worker_init_fn
        self.context = loader.multiprocessing_context or chosen.default_context
        self.workers: int = loader.num_workers
        self.prefetch: int = self.workers and self.workers * loader.prefetch_factor
        self.timeout = float(loader.timeout)
        self.is_persistent: bool = loader.persistent_workers
        self.in_order: bool = loader.in_order
        # Whether any worker may make any batch.
        self.is_stateless = bool(options.seed_per_sample) and not is_iterable


@dataclass(eq=False)
class Epoch:
    key: EpochKey
    base_seed: int
    sampling: Sampling
    # For each worker: the state that it started with, and its changes up to the last task delivered.
    saved: list[dict[str, Any] | None]
    changes: list[dict[str, Any]]
    # Drawn but not delivered, in the sampler's order.
    tasks: deque[Task] = field(default_factory=deque)
    delivered: int = 0
    next_worker: int = 0
    exhausted_workers: set[int] = field(default_factory=set)
    is_finished: bool = False
    # With no workers, what fetches.
    fetcher: Fetcher | None = None


class Engine:
    def __init__(self, options: Options) -> None:
        self.options, self.stats = options, Stats()
        self.epochs_begun = 0
        # With `seed_per_sample`, drawn once.
        self.seed: int | None = None
        self.latest: Epoch | None = None
        # A state that the next iterator resumes from.
        self.loaded: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"latest": None}


class Carrier(float):
    """A loader's `timeout`, with its engine.

    Some frameworks replace a loader by a plain `torch.utils.data.DataLoader` with the same arguments.
    This is one that they pass on as it is, with or without workers.
    """

    engine: Engine
    dataset_id: int

    @classmethod
    def of(cls, seconds: float, engine: Engine, dataset: object) -> "Carrier":
        carrier = cls(seconds)
        carrier.engine, carrier.dataset_id = engine, id(dataset)
        return carrier

    def belongs_with(self, dataset: object) -> bool:
        """Whether a loader of `dataset` replaces the original, and does not merely copy its timeout."""
        # accelerate wraps an iterable dataset. A `Subset`, which also has a `dataset`, is other data.
        is_shard = hasattr(dataset, "__dict__") and hasattr(dataset, "process_index")
        return self.dataset_id in (id(dataset), id(vars(dataset).get("dataset") if is_shard else None))
