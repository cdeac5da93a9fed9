"""The DataLoader gives PyTorch's batches."""

import os
import random
import signal
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info

import tensorferry as ferry
from helpers import in_use


class Augmented(Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, index):
        image = torch.rand(40, 30, 3).permute(2, 0, 1)
        return {"image": image, "noise": np.random.rand(2), "meta": (index, random.random(), f"n{index}")}


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return (torch.rand(2) for _ in range(5 + 6 * (worker.id if worker else 0)))


class Samples(Dataset):
    """Calls `sample` with each index."""

    def __init__(self, sample, length=8):
        self.sample, self.length = sample, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(index)


def plain(batch):
    if isinstance(batch, torch.Tensor):
        return batch.dtype, batch.stride(), batch.tolist()
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    return (type(batch), [plain(value) for value in batch]) if isinstance(batch, list | tuple) else batch


def epochs(cls, dataset, **options):
    for seed in [torch.manual_seed, random.seed, np.random.seed]:
        seed(7)
    loader = cls(dataset, **options)
    return [[plain(batch) for batch in loader] for _ in range(2)], torch.rand(1).item()


def assert_same_batches(dataset, **options):
    assert epochs(ferry.DataLoader, dataset, **options) == epochs(DataLoader, dataset, **options)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 3, "persistent_workers": True}], ids=str)
def test_the_same_seed_gives_pytorchs_batches(workers):
    assert_same_batches(Augmented(), batch_size=4, shuffle=True, **workers)
    assert_same_batches(Stream(), batch_size=2, **workers)


def test_every_start_method(context):
    options = {"batch_size": 4, "num_workers": 1, "persistent_workers": True}
    ours = epochs(ferry.DataLoader, Augmented(), multiprocessing_context=context, **options)
    assert ours == epochs(DataLoader, Augmented(), **options)


def test_samples_of_mixed_dtypes_take_the_first_ones():
    assert_same_batches(
        Samples(lambda i: torch.ones(2, dtype=[torch.float32, torch.int64][i % 2])), batch_size=4, num_workers=1
    )


@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_a_batch_is_collated_in_the_arena_and_is_not_copied_again(make):
    def collate(samples):
        batch = default_collate(samples)
        return batch, in_use(), batch.is_shared()

    loader = ferry.DataLoader(Samples(lambda _: make(1 << 16), 4), batch_size=4, num_workers=1, collate_fn=collate)
    ((batch, bytes_in_worker, in_dev_shm),) = loader
    assert bytes_in_worker // batch.nbytes == 1 and in_use() == batch.nbytes and not in_dev_shm


def test_batches_that_are_kept_stay_intact():
    batches = list(ferry.DataLoader(Samples(lambda i: np.full(5000, i), 300), batch_size=3, num_workers=2))
    assert torch.equal(torch.cat(batches), torch.arange(300)[:, None].expand(300, 5000))


def test_an_exception_arrives_with_its_type_and_iteration_goes_on():
    batches = iter(ferry.DataLoader(Samples(lambda i: 1 // (i - 1), 3), num_workers=2))
    assert next(batches) == -1
    with pytest.raises(ZeroDivisionError, match="worker process 1"):
        next(batches)
    assert list(batches) == [1]


def test_an_unpicklable_batch_raises():
    with pytest.raises(Exception, match="pickle"):
        list(ferry.DataLoader(range(2), num_workers=1, collate_fn=lambda _: lambda: 0))


def test_a_dead_worker_raises():
    with pytest.raises(RuntimeError, match="SIGKILL"):
        list(ferry.DataLoader(Samples(lambda _: os.kill(os.getpid(), signal.SIGKILL)), num_workers=2))


def test_a_timeout_raises():
    with pytest.raises(RuntimeError, match="timed out"):
        list(ferry.DataLoader(Samples(lambda _: time.sleep(1)), num_workers=1, timeout=0.2))


def test_out_of_order_delivery_passes_a_slow_sample():
    gate = ferry.Queue()
    batches = iter(ferry.DataLoader(Samples(lambda i: i or gate.get()), num_workers=2, in_order=False))
    first = int(next(batches))
    gate.put(0)
    assert first == 1 and sorted([first, *map(int, batches)]) == list(range(8))


def test_a_bad_device_is_named():
    with pytest.raises(ValueError, match="gpu0"):
        ferry.DataLoader(range(2), device="gpu0")
    with pytest.raises(ferry.CudaError, match="cuda:99"):
        iter(ferry.DataLoader(range(2), device="cuda:99"))
