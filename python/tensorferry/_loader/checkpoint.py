"""A loader's state as plain data. `docs/loader.md` describes the format.

Stored states must open in every later release: a change here needs a new version and a migration.
"""

import contextlib
import copy
import warnings
from collections.abc import Mapping
from typing import Any

from . import randomness, worker
from .backend import chosen
from .engine import Engine, Epoch, Settings
from .fetch import check_resumable, keeps_resuming
from .sampling import is_stateful

VERSION = 1
_FIELDS = {"kind", "rank", "epochs_begun", "seed", "sources", "dataset", "random", "fetchers", "epoch"}


def _kind(settings: Settings) -> dict[str, Any]:
    """What must be the same in the loader that resumes."""
    sampler = settings.sources.sampler
    has_length = not settings.recipe.is_iterable and hasattr(type(settings.recipe.dataset), "__len__")
    return {
        "iterable dataset": settings.recipe.is_iterable,
        "seed_per_sample": bool(settings.options.seed_per_sample),
        "batch_size": randomness.plain(getattr(sampler, "batch_size", None)),
        "length of the dataset": len(settings.recipe.dataset) if has_length else None,
    }


def save(engine: Engine, settings: Settings) -> dict[str, Any]:
    if engine.loaded is not None:
        return copy.deepcopy(engine.loaded)
    epoch, is_seeded = engine.latest, settings.options.seed_per_sample
    state = {
        "version": VERSION,
        "kind": _kind(settings),
        "rank": chosen.rank(),
        "epochs_begun": engine.epochs_begun,
        "seed": engine.seed,
        "sources": settings.sources.capture(),
        "dataset": _original_dataset(epoch, settings),
        # Later epochs' orders come from here, and with no workers so do the samples' random numbers.
        "random": None if is_seeded and engine.seed is not None else randomness.capture(),
        "fetchers": None if epoch is None else _fetchers(epoch, settings),
        "epoch": None if epoch is None or epoch.is_finished else _progress(epoch),
    }
    if obstacle := _obstacle(state):
        warnings.warn(f"this DataLoader state cannot be resumed from: {obstacle}", stacklevel=3)
    return copy.deepcopy(state)


def _original_dataset(epoch: Epoch | None, settings: Settings) -> list[Any]:
    """The state, if any, of this process's dataset, which new workers start from."""
    dataset, is_in_use = settings.recipe.dataset, epoch is not None and epoch.fetcher is not None
    if not is_stateful(dataset) or keeps_resuming(dataset) or (is_in_use and settings.recipe.is_iterable):
        return []
    with contextlib.suppress(Exception):
        return [dataset.state_dict()]
    return []


def _obstacle(state: dict[str, Any]) -> str | None:
    epoch = state["epochs_begun"] - 1 if state["epoch"] else None
    obstacles = (check_resumable(saved, epoch) for saved in (state["fetchers"] or {}).get("states", []))
    obstacle = next(filter(None, obstacles), None)
    return obstacle and f"{obstacle}. To go on with a new epoch instead, set the state's 'epoch' and 'fetchers' to None"


def _fetchers(epoch: Epoch, settings: Settings) -> dict[str, Any] | None:
    if epoch.fetcher is not None:
        return {"workers": 0, "base_seed": epoch.base_seed, "states": [epoch.fetcher.state()]}
    if epoch.is_finished and not settings.is_persistent:
        return None
    pairs = zip(epoch.changes, epoch.saved, strict=True)
    states = [worker.saved_state(changes) if changes else saved for changes, saved in pairs]
    return {"workers": len(states), "base_seed": epoch.base_seed, "states": states}


def _progress(epoch: Epoch) -> dict[str, Any]:
    return {
        "pipe": epoch.key[2] and list(epoch.key[2]),
        "delivered": epoch.delivered,
        "sampling": epoch.sampling.state(),
        "pending": [{"worker": task.worker, "indices": randomness.plain(task.indices)} for task in epoch.tasks],
        "next_worker": epoch.next_worker,
        "exhausted_workers": sorted(epoch.exhausted_workers),
    }


def load(state: object, settings: Settings) -> dict[str, Any]:
    """A copy of `state` that this loader can resume from, with the same data as the one that saved it."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("cannot resume: this is not a state from tensorferry.DataLoader.state_dict()")
    if state["version"] != VERSION:
        raise ValueError(f"cannot resume: the state has version {state['version']!r}; upgrade tensorferry to read it")
    if missing := _FIELDS - state.keys():
        raise ValueError(f"cannot resume: the state lacks {', '.join(sorted(missing))}")
    # Between epochs, batches of any size can follow.
    binding = _kind(settings) if state["epoch"] else dict(list(_kind(settings).items())[:2])
    for name, value in binding.items():
        if state["kind"][name] != value:
            raise ValueError(
                f"cannot resume: {name} was {state['kind'][name]} when the state was saved, and is {value}"
            )
    settings.sources.check(state["sources"])
    loaded = copy.deepcopy(dict(state))
    if obstacle := _obstacle(loaded):
        raise ValueError(f"cannot resume: {obstacle}")
    if loaded["fetchers"] is not None:
        loaded["fetchers"] = _fit_fetchers(loaded, settings)
    if loaded["rank"] != chosen.rank():
        _keep_only_the_position(loaded, settings)
    return loaded


def _fit_fetchers(state: dict[str, Any], settings: Settings) -> dict[str, Any] | None:
    fetchers, is_midway = state["fetchers"], state["epoch"] is not None
    if fetchers["workers"] == settings.workers:
        return dict(fetchers)
    own = [saved for saved in fetchers["states"] if saved and "dataset" in saved]
    has_own_randomness = not settings.options.seed_per_sample and (is_midway or fetchers["workers"] > 0)
    if (
        has_own_randomness
        or (settings.recipe.is_iterable and (is_midway or own))
        or any(randomness.plain(each) != randomness.plain(own[0]) for each in own)
    ):
        remedy = "use that many" + ", or save with seed_per_sample=True" * has_own_randomness
        reason = f"the data depends on the {fetchers['workers']} that the state was saved with"
        raise ValueError(f"cannot resume with {settings.workers} workers: {reason}; {remedy}")
    shared = own[0] if own else None
    if not is_midway and shared is None:
        return None
    return {**fetchers, "workers": settings.workers, "states": [shared] * max(settings.workers, 1)}


def _keep_only_the_position(state: dict[str, Any], settings: Settings) -> None:
    """Some frameworks save the state of rank 0 alone, and give it to every rank."""
    progress = state["epoch"]
    if progress is not None and (settings.recipe.is_iterable or progress["sampling"]["has_position"]):
        raise ValueError(f"cannot resume: the position of rank {state['rank']} says nothing of this rank's")
    if not settings.options.seed_per_sample:
        warnings.warn(
            f"this DataLoader state is that of rank {state['rank']}, so random augmentation on this rank will differ "
            "from an undisturbed run's; save each rank's state, or use seed_per_sample=True",
            stacklevel=4,
        )
    state["random"] = state["fetchers"] = None
    state["dataset"] = []
    if progress is not None:
        drawn = progress["sampling"]["drawn"] - len(progress["pending"])
        progress["sampling"] |= {"drawn": drawn, "exhausted": False, "checksum": None}
        progress["pending"] = []
