"""What is sent, and how it is read. Each message stands for a small number, which reading it must give."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

import tensorferry as ferry

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
PAGE = 4 * KIB


@dataclass
class Payload:
    # Makes the message for a number.
    make: Callable[[int], Any]
    read: Callable[[Any], int]
    # About the bytes in a message, for peers that need their room given.
    size: int
    # For one flat array, or a list of them: how many. Peers that carry only bytes send those as they are.
    arrays: int = 0
    # Whether to make every message anew, as a GPU's are, rather than send the same two in turn.
    is_fresh: bool = False
    # If set, reads are only queued, and this waits for them and returns the sum of their numbers.
    settle: Callable[[], float] | None = None


def first(array):
    return array.item(0)


def first_of_tensor(tensor):
    return tensor[0].item()


def pages(array):
    """One element of every 4 KiB of an array of bytes."""
    sample = array[::PAGE]
    return int(sample.sum()) / len(sample)


def pages_of_all(arrays):
    return sum(map(pages, arrays)) / len(arrays)


def _sample_on_gpu(message):
    return (torch.cat(message) if isinstance(message, list) else message)[::PAGE]


def pages_on_gpu(message):
    return _sample_on_gpu(message).mean(dtype=torch.float32).item()


class Tally:
    """Adds one element of every 4 KiB to totals on the GPU, without waiting, as a model's work is queued."""

    totals = None

    def read(self, message):
        sample = _sample_on_gpu(message)
        self.totals = sample.long() if self.totals is None else self.totals.add_(sample)

    def settle(self):
        totals, self.totals = self.totals, None
        return totals.double().mean().item()


def _array(size, number):
    return np.full(size, number, np.uint8)


def _tensor(size, device, number):
    return torch.full((size,), number, dtype=torch.uint8, device=device)


def _list(make, count, number):
    return [make(number) for _ in range(count)]


def _born_shared(size, number):
    array = ferry.empty(size, "uint8").numpy()
    array[0] = number
    return array


def _small_dict(number):
    return {"step": number, "loss": 0.25, "name": "actor-7", "done": False, "position": (3, 4)}


def _step(message):
    return message["step"]


def array(size):
    return Payload(partial(_array, size), first if size <= PAGE else pages, size, arrays=1)


def arrays(count, size):
    return Payload(partial(_list, partial(_array, size), count), pages_of_all, count * size, arrays=count)


def tensor(size):
    return Payload(partial(_tensor, size, "cpu"), first_of_tensor, size)


def born_shared(size):
    return Payload(partial(_born_shared, size), first, size)


def on_gpu(size, count=1, waits=False):
    make, tally = partial(_tensor, size, "cuda"), Tally()
    reading = {"read": tally.read, "settle": tally.settle}
    reading = {"read": first_of_tensor} if size <= PAGE else {"read": pages_on_gpu} if waits else reading
    return Payload(
        make if count == 1 else partial(_list, make, count), size=size * count, is_fresh=count == 1, **reading
    )


SMALL_DICT = Payload(_small_dict, _step, 200)
