"""The global generators of Python, NumPy and PyTorch: seeding them, and their states as plain data."""

import ctypes
import functools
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
# Python's global generator, and all of its memory but the object's header.
_python: Any = random.random.__self__  # type: ignore[attr-defined]
_python_bytes = random.Random.__mro__[1].__basicsize__ - object.__basicsize__
_python_memory = (ctypes.c_char * _python_bytes).from_address(id(_python) + object.__basicsize__)
# Asking for a state takes longer than a small batch, so each is kept with the memory that it was made from.
_latest: dict[str, tuple[object, Any]] = dict.fromkeys(["python", "numpy", "torch"], (None, None))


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
    return _torch_memory(generator).hex()


def _torch_memory(generator: Any) -> bytes:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def set_state_of(generator: Any, state: Any) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(_native.from_bytes(data := bytes.fromhex(state), [len(data)], "uint8").torch())


@functools.lru_cache(maxsize=1)
def _numpy_memory(generator: Any) -> Any:
    return (ctypes.c_char * _MT_BYTES).from_address(generator.ctypes.state_address)


def capture() -> State:
    """While a generator is unchanged, its state is the same object."""
    if (memory := (_python_memory.raw, _python.gauss_next)) != _latest["python"][0]:
        _latest["python"] = memory, random.getstate()
    state: State = {"python": _latest["python"][1]}
    if numpy := sys.modules.get("numpy.random"):
        generator, (last, saved) = numpy.get_bit_generator(), _latest["numpy"]
        words = _numpy_memory(generator).raw if type(generator) is numpy.MT19937 else None
        # A spare normal deviate is kept elsewhere. Making one changes the memory, but using it up does not.
        if words is None or words != last or saved["has_gauss"]:
            _latest["numpy"] = words, (saved := plain(numpy.get_state(legacy=False)))
        state["numpy"] = saved
    if torch := sys.modules.get("torch"):
        last, saved = _latest["torch"]
        if (words := _torch_memory(torch.default_generator)) != last:
            _latest["torch"] = words, (saved := words.hex())
        state["torch"] = saved
    return state


def restore(state: State) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    if "numpy" in state:
        import numpy as np

        _latest["numpy"] = None, None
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
    if "numpy.random" not in sys.modules and sys.modules.get("numpy"):
        import numpy.random  # noqa: F401
