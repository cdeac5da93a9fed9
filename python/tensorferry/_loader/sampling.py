"""One epoch's draws from the sampler, and how to get back to any point of them.

The sampler is run again from the states with which the epoch began, and a checksum proves that it
repeated itself. One that does not, but whose own state moves with its position, is given that state.
"""

import copy
import itertools
import pickle
import zlib
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from . import randomness
from .backend import chosen

END = object()


def is_stateful(obj: object) -> bool:
    return callable(getattr(obj, "state_dict", None)) and callable(getattr(obj, "load_state_dict", None))


class _Batches:
    """What a plain `BatchSampler` does, with the inner iterator within reach."""

    def __init__(self, batch_sampler: Any) -> None:
        self.sampler, self.size, self.drop_last = (
            batch_sampler.sampler,
            batch_sampler.batch_size,
            batch_sampler.drop_last,
        )
        self.inner: Iterator[Any] | None = None
        self.has_ended = False

    def start(self) -> Iterator[Any]:
        if self.inner is None:
            self.inner = iter(self.sampler)
        return self.inner

    def __next__(self) -> list[Any]:
        batch = list(itertools.islice(self.start(), self.size))
        self.has_ended = len(batch) < self.size
        if not batch or (self.drop_last and self.has_ended):
            raise StopIteration
        return batch


class Sources:
    """The samplers and explicit generators behind a loader's order."""

    def __init__(self, sampler: Any, generator: Any) -> None:
        self.sampler = sampler
        # Frameworks wrap samplers in samplers.
        self.chain = [sampler]
        for each in self.chain:
            for name in ("batch_sampler", "sampler", "_sampler"):
                if (inner := getattr(each, name, None)) is not None and id(inner) not in map(id, self.chain):
                    self.chain.append(inner)
        self.stateful = [each for each in self.chain if is_stateful(each)]
        generators = [generator, *(getattr(each, "generator", None) for each in self.chain)]
        usable = (each for each in generators if hasattr(each, "manual_seed") or hasattr(each, "bit_generator"))
        self.generators = list({id(each): each for each in usable}.values())

    def epochs(self) -> list[int | None]:
        """What each sampler was last given by `set_epoch`."""
        values = (getattr(each, "epoch", None) if hasattr(each, "set_epoch") else None for each in self.chain)
        return [value if type(value) is int else None for value in values]

    def set_epochs(self, epochs: list[int | None]) -> None:
        for each, now, epoch in zip(self.chain, self.epochs(), epochs, strict=False):
            if now is not None and epoch is not None:
                each.set_epoch(epoch)

    def own_states(self) -> list[Any]:
        """None for a sampler that has no state to give yet: loading must not fail for a checkpoint's sake."""
        states: list[Any] = []
        for each in self.stateful:
            states.append(None)
            with suppress(Exception):
                states[-1] = copy.deepcopy(each.state_dict())
        return states

    def capture(self) -> dict[str, Any]:
        return {"generators": [randomness.state_of(each) for each in self.generators], "own": self.own_states()}

    def check(self, state: dict[str, Any]) -> None:
        if (len(self.stateful), len(self.generators)) != (len(state["own"]), len(state["generators"])):
            raise ValueError("cannot resume: the state was saved by a loader with another sampler or generator")

    def restore(self, state: dict[str, Any]) -> None:
        for each, own in zip(self.stateful, state["own"], strict=True):
            if own is not None:
                each.load_state_dict(copy.deepcopy(own))
        self.restore_generators(state)

    def restore_generators(self, state: dict[str, Any]) -> None:
        for each, saved in zip(self.generators, state["generators"], strict=True):
            randomness.set_state_of(each, saved)


class Sampling:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        # If set, the sampler sees this state of the global generators in place of the process's.
        self.private: randomness.State | None = None
        self.iterator: Any = None
        self.drawn = self.checksum = 0
        self.is_exhausted = False
        # The states before `iter`, and before the first draw.
        self.origins: list[dict[str, Any]] = []
        self.after_first_draw = b""

    @contextmanager
    def _generators(self) -> Iterator[None]:
        if self.private is None:
            yield
            return
        with randomness.preserved():
            randomness.restore(self.private)
            yield
            self.private = randomness.capture()

    def _origin(self) -> dict[str, Any]:
        return {**self.sources.capture(), "epochs": self.sources.epochs(), "random": randomness.capture()}

    def _iter(self) -> None:
        sampler = self.sources.sampler
        self.iterator = _Batches(sampler) if type(sampler) is chosen.BatchSampler else iter(sampler)

    def start(self) -> None:
        if type(self.sources.sampler) is chosen.BatchSampler:
            # It touches nothing before its first draw.
            self.origins = []
            return self._iter()
        with self._generators():
            self.origins = [self._origin()]
            self._iter()

    def draw(self) -> Any:
        """The next batch's indices, or `END`."""
        if self.is_exhausted:
            return END
        if self.private is None:
            return self._draw()
        with self._generators():
            return self._draw()

    def _draw(self) -> Any:
        if self.drawn == 0:
            origin = self._origin()
            self.origins = [*(self.origins[:1] or [origin]), origin]
        indices = next(self.iterator, END)
        if indices is END:
            self.is_exhausted = True
            return END
        self.drawn, self.checksum = self.drawn + 1, _checksum(indices, self.checksum)
        # A sampler that has ended may have reset its state for the next epoch.
        self.is_exhausted = isinstance(self.iterator, _Batches) and self.iterator.has_ended
        if self.drawn == 1 and self.sources.stateful:
            self.after_first_draw = _fingerprint(self.sources.own_states())
        return indices

    def _iterators(self) -> list[Any]:
        inner = self.iterator.start() if isinstance(self.iterator, _Batches) else self.iterator
        return [inner] if is_stateful(inner) and not any(inner is each for each in self.sources.chain) else []

    def state(self) -> dict[str, Any]:
        iterators = (
            [copy.deepcopy(each.state_dict()) for each in self._iterators()]
            if self.drawn and not self.is_exhausted
            else []
        )
        own = self.sources.own_states() if self.drawn > 1 else []
        has_moved = bool(own) and _fingerprint(own) != self.after_first_draw
        return {
            "drawn": self.drawn,
            "checksum": self.checksum,
            "exhausted": self.is_exhausted,
            "origins": list(self.origins) if self.origins or self.drawn or self.is_exhausted else [self._origin()],
            "has_position": bool(iterators) or has_moved,
            "iterators": iterators,
            "private": self.private,
        }

    def resume(self, state: dict[str, Any], sources: dict[str, Any], verify: bool) -> None:
        """Returns to `state`, at which the samplers and generators were as `sources` says."""
        self.private, self.is_exhausted = None, state["exhausted"]
        with randomness.preserved():
            needs_replay = state["origins"] and not (self.is_exhausted or state["iterators"])
            if not (needs_replay and self._replay(state, sources, verify)):
                if needs_replay and not state["has_position"]:
                    raise ValueError(
                        "cannot resume: the sampler does not repeat the indices that it gave before the state was "
                        "saved; seed it, or give it a state_dict with its position"
                    )
                self.is_exhausted = state["exhausted"]
                self._jump(state, sources)
        self.private = state["private"]

    def _jump(self, state: dict[str, Any], sources: dict[str, Any]) -> None:
        self.sources.restore(sources)
        self.drawn, self.checksum = state["drawn"], state["checksum"]
        if self.is_exhausted:
            return
        self._iter()
        for each, own in zip(self._iterators(), state["iterators"], strict=True):
            each.load_state_dict(copy.deepcopy(own))
        with suppress(TypeError):
            self.is_exhausted = self.drawn == len(self.sources.sampler)
        # After the last batch, it either has its epoch to finish, or has begun the next, which must be undone.
        if self.is_exhausted and next(self.iterator, END) is not END:
            self.sources.restore(sources)

    def _replay(self, state: dict[str, Any], sources: dict[str, Any], verify: bool) -> bool:
        """Says whether the sampler has got to where it was."""
        before_iter, *before_draw = self.origins = list(state["origins"])
        callers = self.sources.epochs()
        self.sources.restore(before_iter)
        # Frameworks set the epoch after `iter`, or have set the next one's already.
        self.sources.set_epochs(before_iter["epochs"])
        randomness.restore(before_iter["random"])
        self._iter()
        for origin in before_draw:
            self.sources.restore_generators(origin)
            self.sources.set_epochs(origin["epochs"])
            randomness.restore(origin["random"])
        while self.drawn < state["drawn"] and self._draw() is not END:
            pass
        self.sources.set_epochs(
            [max(one or 0, other or 0) for one, other in zip(callers, self.sources.epochs(), strict=True)]
        )
        self.sources.restore_generators(sources)
        if verify and self.checksum != state["checksum"]:
            return False
        if verify and _fingerprint(self.sources.own_states()) != _fingerprint(sources["own"]):
            self.sources.restore(sources)
        return True


def _checksum(indices: Any, so_far: int) -> int:
    try:
        data = array("q", indices if type(indices) is list else [indices]).tobytes()
    except (TypeError, OverflowError):
        data = repr(randomness.plain(indices)).encode()
    return zlib.crc32(data, so_far)


def _fingerprint(states: list[Any]) -> bytes:
    with suppress(Exception):
        return pickle.dumps(randomness.plain(states))
    return b""
