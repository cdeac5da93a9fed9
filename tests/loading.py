"""Datasets and comparisons for the loader's tests."""

import collections
import os
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from helpers import kill

Pair = collections.namedtuple("Pair", "left right")

SAMPLES = {
    "tensor": lambda index: torch.rand(3),
    "image": lambda index: (torch.rand(20, 30, 3).permute(2, 0, 1), index),
    "mixed dtypes": lambda index: torch.ones(2, dtype=[torch.int64, torch.int32, torch.int16][index % 3]),
    "scalars": lambda index: Pair(np.float32(random.random()), [True, index, 0.5, torch.tensor(index)]),
    "nested": lambda index: {"a": np.random.rand(700)[::2], "b": {"name": f"n{index}", "empty": torch.ones(0, 2)}},
}


class Samples(Dataset):
    """Calls `sample`, a function or a name in `SAMPLES`, with each index."""

    def __init__(self, sample, length=8):
        self.sample, self.length = sample, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return SAMPLES.get(self.sample, self.sample)(index)


class Batched(Samples):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)][::-1]


class Stream(IterableDataset):
    """Each worker has more samples than the one before."""

    def __init__(self, sample, length=8):
        self.samples = Samples(sample, length)

    def __iter__(self):
        worker = get_worker_info()
        return (self.samples[index] for index in range(len(self.samples) * (1 + (worker.id if worker else 0))))


def noisy(index):
    return torch.tensor([index, torch.rand(()), random.random(), np.random.randn()])


def die():
    kill(os.getpid())


def seed_everything(seed):
    for seed_one in [torch.manual_seed, random.seed, np.random.seed]:
        seed_one(seed)


def plain(batch):
    """A batch as something that `==` compares exactly."""
    if isinstance(batch, torch.Tensor):
        # A vector with gaps, which only an uncollated sample can be, arrives packed.
        return batch.dtype, batch.shape, batch.ndim > 1 and batch.numel() > 1 and batch.is_contiguous(), batch.tolist()
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    return (type(batch), [plain(value) for value in batch]) if isinstance(batch, list | tuple) else batch
