"""The global generators of Python, NumPy and PyTorch: seeding them, and their states as plain data."""

import ctypes
import hashlib
import operator
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import _native

State = dict[str, Any]

# 624 words and a position.
_MT_BYTES = 625 * 4
_last_numpy_state: tuple[bytes | None, Any] = None, None


def plain(value: Any) -> Any:
    """`value` with lists and Python numbers in place of arrays and their scalars."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def state_of(generator: Any) -> Any:
    """The state of a generator of PyTorch's or NumPy's."""
    if hasattr(generator, "bit_generator"):
        return plain(generator.bit_generator.state)
    return _native.wrap_array(generator.get_state())._to_bytes()[0].hex()


def set_state_of(generator: Any, state: Any) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(_native.from_bytes(data := bytes.fromhex(state), [len(data)], "uint8").torch())


def _numpy_state(numpy: Any) -> Any:
    """Asking NumPy takes longer than a small batch, so its answer is reused while the generator is unchanged."""
    global _last_numpy_state
    generator = numpy.get_bit_generator()
    memory = ctypes.string_at(generator.ctypes.state_address, _MT_BYTES) if type(generator) is numpy.MT19937 else None
    last_memory, state = _last_numpy_state
    # A spare normal deviate is kept elsewhere. Making one changes the memory, but using it up does not.
    if memory is None or memory != last_memory or state["has_gauss"]:
        _last_numpy_state = memory, (state := plain(numpy.get_state(legacy=False)))
    return state


def capture() -> State:
    state: State = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy.random"):
        state["numpy"] = _numpy_state(numpy)
    if torch := sys.modules.get("torch"):
        state["torch"] = state_of(torch.default_generator)
    return state


def restore(state: State) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    if "numpy" in state:
        import numpy as np

        global _last_numpy_state
        _last_numpy_state = None, None
        np.random.set_state(state["numpy"])
    if "torch" in state:
        import torch

        set_state_of(torch.default_generator, state["torch"])


@contextmanager
def preserved() -> Iterator[None]:
    before = capture()
    try:
        yield
    finally:
        restore(before)


def seed_from(seed: int, epoch: int, key: object) -> None:
    """Seeds all three from a hash, which is the same in every process and release."""
    try:
        key = operator.index(key)  # type: ignore[arg-type]
    except TypeError:
        key = plain(key)
    digest = hashlib.blake2b(repr((seed, epoch, key)).encode(), digest_size=20).digest()
    random.seed(int.from_bytes(digest[:8]))
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(int.from_bytes(digest[8:12]))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(int.from_bytes(digest[12:]))
        if torch.utils.data.get_worker_info() is not None and torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(int.from_bytes(digest[12:]))


def load_all() -> None:
    """NumPy imports its global generator on first use, which would be too late to seed it."""
    if sys.modules.get("numpy"):
        import numpy.random  # noqa: F401
