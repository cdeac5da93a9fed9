"""Beginning an epoch: a new one, with PyTorch's order of random draws, or a saved one."""

import copy
from typing import Any

from . import randomness
from .backend import chosen
from .crew import Task
from .engine import Engine, Epoch, Settings
from .sampling import Sampling


def begin(engine: Engine, settings: Settings, previous: Epoch | None) -> Epoch:
    """`previous` is the epoch whose workers stay on for this one, if any do."""
    state = engine.loaded
    randomness.load_all()
    if state is not None and state["epoch"] is not None:
        epoch = _resumed(state, settings)
        _restore(state, engine, settings)
        return epoch
    if state is not None:
        _restore(state, engine, settings)
        settings.sources.restore(state["sources"])
    return _new(engine, settings, state and state["fetchers"], previous)


def _restore(state: dict[str, Any], engine: Engine, settings: Settings) -> None:
    engine.epochs_begun, engine.seed = state["epochs_begun"], state["seed"]
    for own in state["dataset"]:
        settings.recipe.dataset.load_state_dict(copy.deepcopy(own))
    if state["random"] is not None:
        randomness.restore(state["random"])


def _workers(settings: Settings, fetchers: Any) -> tuple[list[dict[str, Any] | None], list[dict[str, Any]]]:
    """What new workers start with, and no changes so far."""
    saved = list(fetchers["states"]) if fetchers else [None] * max(settings.workers, 1)
    return saved, [{} for _ in range(settings.workers)]


def _new(engine: Engine, settings: Settings, fetchers: Any, previous: Epoch | None) -> Epoch:
    pipe = chosen.pipe_settings(settings.recipe.dataset, settings.generator)
    sampling = Sampling(settings.sources)
    if settings.options.seed_per_sample:
        if engine.seed is None:
            engine.seed = chosen.draw_seed(settings.generator)
        with randomness.preserved():
            randomness.seed_from(engine.seed, engine.epochs_begun, "sampler")
            base_seed, sampling.private = chosen.draw_seed(None), randomness.capture()
        sampling.start()
    elif previous is not None or (fetchers and fetchers["workers"] and settings.is_persistent):
        base_seed = fetchers["base_seed"] if previous is None else previous.base_seed
        sampling.start()
    else:
        sampling.start()
        base_seed = chosen.draw_seed(settings.generator)
        if settings.workers:
            # PyTorch does both again once its workers have started, but keeps the first seed.
            chosen.pipe_settings(settings.recipe.dataset, settings.generator)
            sampling.start()
    workers = _workers(settings, fetchers) if previous is None else (previous.saved, previous.changes)
    engine.epochs_begun += 1
    return Epoch((engine.epochs_begun - 1, engine.seed, pipe), base_seed, sampling, *workers)


def _resumed(state: dict[str, Any], settings: Settings) -> Epoch:
    progress, fetchers, sampling = state["epoch"], state["fetchers"], Sampling(settings.sources)
    key = state["epochs_begun"] - 1, state["seed"], progress["pipe"] and tuple(progress["pipe"])
    base_seed = fetchers["base_seed"] if fetchers else chosen.draw_seed(None)
    if settings.recipe.is_iterable:
        sampling.start()
        settings.sources.restore(state["sources"])
    else:
        sampling.resume(progress["sampling"], state["sources"], verify=progress["sampling"]["checksum"] is not None)
    epoch = Epoch(key, base_seed, sampling, *_workers(settings, fetchers))
    epoch.delivered, epoch.next_worker = progress["delivered"], progress["next_worker"] % max(settings.workers, 1)
    epoch.exhausted_workers = set(progress["exhausted_workers"])
    epoch.tasks.extend(
        Task(each["indices"], None if settings.is_stateless else each["worker"]) for each in progress["pending"]
    )
    return epoch
