"""Shuffled epochs from loaders with persistent workers.

PyTorch and we use the default collation. The other peers get the fastest one written by hand.
"""

import contextlib
import functools
import itertools
import logging
import multiprocessing
import time

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import tensorferry as ferry

from .datasets import Images, Jpegs, Tokens
from .race import OURS, Contender, Workload, timed

FORK = multiprocessing.get_context("fork")


def epoch(batches, dataset, device):
    """Reads every batch where it lands. One in 16 of the small ones is compared, which costs as much as loading it."""

    def run():
        wrong, count = torch.zeros((), dtype=torch.int64, device=device), 0
        for count, batch in enumerate(batches(), start=1):
            if count % 16 == 0 or not isinstance(batch, dict):
                wrong += torch.ne(*dataset.check(batch)).sum()
        assert wrong.item() == 0 and len(dataset) % count == 0
        return len(dataset)

    return Contender(timed(run))


def to_gpu(loader):
    for batch in loader:
        if isinstance(batch, dict):
            yield {key: value.cuda(non_blocking=True) for key, value in batch.items()}
        else:
            yield [value.cuda(non_blocking=True) for value in batch]


def fetch(dataset, indices):
    return dataset.collate([dataset[index] for index in indices])


def index_batches(dataset, size):
    return BatchSampler(RandomSampler(dataset), size, drop_last=False)


def nodes(dataset, size, workers, method):
    import torchdata.nodes as tn

    source = tn.SamplerWrapper(index_batches(dataset, size))
    mapper = tn.ParallelMapper(
        source, functools.partial(fetch, dataset), workers, method=method, multiprocessing_context="fork"
    )
    return tn.Loader(mapper).__iter__


def spdl_threads(dataset, size, workers):
    from spdl.pipeline import PipelineBuilder

    logging.getLogger("spdl").setLevel(logging.WARNING)

    def batches():
        builder = PipelineBuilder().add_source(index_batches(dataset, size))
        pipeline = (
            builder.pipe(functools.partial(fetch, dataset), concurrency=workers).add_sink(4).build(num_threads=workers)
        )
        with pipeline.auto_stop():
            yield from pipeline

    return batches


class _Share:
    """One worker's share of an epoch."""

    def __init__(self, dataset, size, workers):
        self.dataset, self.size, self.workers = dataset, size, workers

    def __iter__(self):
        torch.set_num_threads(1)
        order = torch.randperm(len(self.dataset))[: len(self.dataset) // self.workers]
        return (fetch(self.dataset, indices) for indices in order.view(-1, self.size).tolist())


def spdl_pools(dataset, size, workers):
    from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

    room = sum(leaf.nbytes for leaf in torch.utils._pytree.tree_leaves(fetch(dataset, range(size)))) + (64 << 10)
    share = functools.partial(_Share, dataset, size, workers)
    sources = [
        iterate_in_subprocess(share, mp_context="fork", arena=SharedMemorySegmentPool(room, 6), daemon=True)
        for _ in range(workers)
    ]

    def batches():
        # `zip` would keep its first batches, and with them their segments.
        iterators = [iter(source) for source in sources]
        for iterator in itertools.islice(itertools.cycle(iterators), len(dataset) // size):
            yield next(iterator)
        assert all(next(iterator, None) is None for iterator in iterators)

    return batches


_decoding = None


def _decode(indices):
    for index in indices:
        _decoding.decode(index)


def decoding_alone(dataset, workers, cleanup):
    """What the cores can do with no loader at all."""
    global _decoding
    _decoding = dataset
    pool, shares = (
        cleanup.enter_context(FORK.Pool(workers)),
        [range(start, start + 32) for start in range(0, len(dataset), 32)],
    )
    return Contender(timed(lambda: (pool.map(_decode, shares, 1), len(dataset))[1]))


@contextlib.contextmanager
def contenders(make_dataset, size, workers, device):
    dataset = make_dataset()
    options = {
        "batch_size": size,
        "shuffle": True,
        "num_workers": workers,
        "persistent_workers": True,
        "multiprocessing_context": FORK,
    }
    ours, theirs = (
        ferry.DataLoader(dataset, device=device, **options),
        DataLoader(dataset, pin_memory=device == "cuda", **options),
    )
    sources = {
        OURS: ours.__iter__,
        "PyTorch": theirs.__iter__ if device == "cpu" else functools.partial(to_gpu, theirs),
    }
    if device == "cpu":
        sources["torchdata.nodes, threads"] = nodes(dataset, size, workers, "thread")
        sources["torchdata.nodes, processes"] = nodes(dataset, size, workers, "process")
        sources["SPDL, threads"] = spdl_threads(dataset, size, workers)
        sources["SPDL, processes"] = spdl_pools(dataset, size, workers)
    with contextlib.ExitStack() as cleanup:
        racers = {name: epoch(source, dataset, device) for name, source in sources.items()}
        racers |= {"decoding alone": decoding_alone(dataset, workers, cleanup)} if isinstance(dataset, Jpegs) else {}
        yield racers
        racers.clear()
    del sources, ours, theirs
    time.sleep(0.1)


def loader(name, make_dataset, size, workers, device, target, against=(), rewarms=False):
    setup = functools.partial(contenders, make_dataset, size, workers, device)
    return Workload(name, setup, target, against, item="sample", rewarms=rewarms)


ON_CPU = [
    loader("Loader, 256x3x224x224 uint8, 2 workers", lambda: Images(2048, 40 * 256), 256, 2, "cpu", 2, rewarms=True),
    loader("Loader, dicts of 512 tokens, 2 workers", lambda: Tokens(1000 * 32), 32, 2, "cpu", 2),
    loader("Loader, JPEG decode, 2 workers", lambda: Jpegs(40 * 32), 32, 2, "cpu", 0.95, ("decoding alone",)),
]
ON_GPU = [
    loader(
        "Loader to GPU, uint8 images, 12 workers", lambda: Images(8192, 144 * 256), 256, 12, "cuda", 12, rewarms=True
    ),
    loader(
        "Loader to GPU, float32 images, 12 workers",
        lambda: Images(2048, 72 * 256, torch.float32),
        256,
        12,
        "cuda",
        12,
        rewarms=True,
    ),
    loader("Loader to GPU, token dicts, 12 workers", lambda: Tokens(1200 * 32), 32, 12, "cuda", 15),
]
