"""A producer and a consumer, in processes of their own, that check what both of them see."""

import contextlib
import multiprocessing
import queue
import random
import struct
import time
from collections.abc import Callable
from typing import Any

from .._asarray import asarray
from .._native import Queue, Tensor

_LIMIT_SECONDS = 60
_LARGE_BYTES = 24 << 20


def _contents() -> list[bytes]:
    return [
        *(struct.pack("2q", number, 2 * number) for number in range(1, 10)),
        random.Random(0).randbytes(_LARGE_BYTES),
    ]


def _check(tensors: list[Tensor], contents: list[bytes], device: str, what: str) -> None:
    for tensor, expected in zip(tensors, contents, strict=True):
        seen = bytes(memoryview(tensor.to("cpu")))
        if tensor.device != device:
            raise ValueError(f"{what} is on {tensor.device}")
        if seen != expected:
            raise ValueError(f"{what} holds {'wrong values' if any(seen) else 'zeros'}")


def _produce(device: str, messages: "Queue[Any]", replies: "Queue[Any]") -> None:
    contents = _contents()
    bystander, *tensors = (asarray(each, device=device, copy=True) for each in [contents[0], *contents])
    for tensor in tensors:
        messages.put(tensor)
    replies.get()
    _check(tensors, contents, device, "a tensor that was sent")
    _check([bystander], contents[:1], device, "a tensor that was never sent")


def _consume(device: str, messages: "Queue[Any]", replies: "Queue[Any]") -> None:
    contents = _contents()
    _check([messages.get() for _ in contents], contents, device, "a received tensor")
    replies.put(None)


def _play(part: Callable[..., None], outcomes: "Queue[str | None]", *arguments: Any) -> None:
    try:
        part(*arguments)
    except Exception as error:
        outcomes.put(f"{type(error).__name__}: {error}")
    else:
        outcomes.put(None)


def run(device: str) -> str | None:
    """What went wrong, if anything did. A crash or a hang in the driver ends only the two processes."""
    outcomes, context, deadline = (
        Queue[str | None](),
        multiprocessing.get_context("spawn"),
        time.monotonic() + _LIMIT_SECONDS,
    )
    arguments, left = (outcomes, device, Queue[Any](), Queue[Any]()), 2
    processes = [context.Process(target=_play, args=(part, *arguments), daemon=True) for part in (_produce, _consume)]
    with contextlib.ExitStack() as cleanup:
        for process in processes:
            process.start()
            cleanup.callback(process.kill)
        while left and time.monotonic() < deadline:
            try:
                if fault := outcomes.get(timeout=0.1):
                    return fault
                left -= 1
            except queue.Empty:
                if codes := [process.exitcode for process in processes if process.exitcode]:
                    return f"a process ended with exit code {codes[0]}"
    return f"it did not end within {_LIMIT_SECONDS} seconds" if left else None
