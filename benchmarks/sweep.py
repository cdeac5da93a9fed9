"""Workloads that nobody tuned for, beside PyTorch and the standard library with the same settings."""

import contextlib
import json
import multiprocessing
import subprocess
import threading
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import tensorferry as ferry
import tensorferry.multiprocessing

from . import payloads
from .payloads import GIB, KIB, MIB, Payload
from .queues import queue
from .race import OURS, Contender, Workload, cpu_seconds, timed

ROUND_SAMPLES = 4096
BOTH = ("PyTorch", "multiprocessing")


@dataclass
class Transition:
    step: int
    reward: float
    notes: list


def _view(kind, number):
    whole = np.full((2048, 2048), number, np.float32)
    return {
        "transposed": whole.T,
        "rows": whole[::2],
        "columns": whole[:, ::2],
        "channels": whole.reshape(-1, 512, 4)[..., :3],
    }[kind]


def _corner(array):
    return array[(-1,) * array.ndim].item()


def _last(message):
    return message[-1]


def _last_step(message):
    return message[-1].step


def _first_of_last(message):
    return message[-1][0].item()


def _objects(kind, number):
    return {
        "an int": lambda: [number],
        "1,000 floats": lambda: [*np.linspace(0, 1, 999).tolist(), number],
        "1,000 strings": lambda: [*(f"word {index}" for index in range(999)), number],
        "1 MiB of bytes": lambda: [bytes(MIB), number],
        "100 NumPy scalars": lambda: [*np.arange(99, dtype=np.float32), np.int64(number)],
        "a dataclass": lambda: [Transition(number, 0.5, ["a"])],
        "1,000 dataclasses": lambda: [Transition(number, 0.5, ["a"]) for _ in range(1000)],
    }[kind]()


def _tiny(count, library, number):
    return [library.full((4,), number) for _ in range(count)]


def _tiny_tensors(count, number):
    return _tiny(count, torch, number)


def _tiny_arrays(count, number):
    return _tiny(count, np, number)


SIZES = {
    "8 B": 8,
    "512 B": 512,
    "16 KiB": 16 * KIB,
    "160 KiB": 160 * KIB,
    "1.6 MiB": 1600 * KIB,
    "16 MiB": 16 * MIB,
    "160 MiB": 160 * MIB,
}
OBJECTS = [
    "an int",
    "1,000 floats",
    "1,000 strings",
    "1 MiB of bytes",
    "100 NumPy scalars",
    "a dataclass",
    "1,000 dataclasses",
]
QUEUES = [
    *(queue(f"Queue, array of {name}", payloads.array(size), BOTH) for name, size in SIZES.items()),
    queue("Queue, array of 512 MiB", payloads.array(512 * MIB), ["PyTorch"], depth=1),
    queue("Queue, array of 5 GiB", payloads.array(5 * GIB), ["PyTorch"], depth=1, rewarms=True),
    *(
        queue(
            f"Queue, {count:,} tiny arrays",
            Payload(partial(_tiny_arrays, count), _first_of_last, 0),
            ["multiprocessing"],
        )
        for count in (1000, 10_000)
    ),
    *(
        queue(
            f"Queue, {count:,} tiny tensors",
            Payload(partial(_tiny_tensors, count), _first_of_last, 0),
            ["PyTorch"],
            depth=1,
        )
        for count in (100, 1000, 10_000)
    ),
    *(
        queue(f"Queue, 16 MiB array, {name}", Payload(partial(_view, kind), _corner, 16 * MIB), BOTH)
        for kind, name in {
            "transposed": "transposed",
            "rows": "every other row",
            "columns": "every other column",
            "channels": "3 of 4 channels",
        }.items()
    ),
    *(
        queue(
            f"Queue, {kind}",
            Payload(partial(_objects, kind), _last_step if "dataclass" in kind else _last, 0),
            ["multiprocessing"],
        )
        for kind in OBJECTS
    ),
]


class Sequences:
    def __init__(self):
        self.rows = [torch.arange(8 + index * 7919 % 500) for index in range(4096)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def _padded(samples):
    return pad_sequence(samples, batch_first=True)


def _as_object(samples):
    return Transition(len(samples), 0.0, [torch.cat(samples), [len(sample) for sample in samples]])


def _pairs(count, width):
    return [(torch.full((width,), float(index)), index) for index in range(count)]


@contextlib.contextmanager
def _loaders(make_dataset, options, count):
    dataset = make_dataset()
    options = options | {"shuffle": True, "persistent_workers": options["num_workers"] > 0}

    def epochs(loader):
        """Enough of them for a round to be warm."""
        times = -(-ROUND_SAMPLES // len(dataset))
        assert all(sum(map(count, loader)) == len(dataset) for _ in range(times))
        return times * len(dataset)

    classes = {OURS: ferry.DataLoader, "PyTorch": DataLoader}
    contenders = {name: Contender(timed(partial(epochs, cls(dataset, **options)))) for name, cls in classes.items()}
    yield contenders
    contenders.clear()


def loader(name, make_dataset, workers=2, count=lambda batch: len(batch[0]), batch_size=32, **options):
    options |= {"num_workers": workers, "batch_size": batch_size}
    return Workload(
        f"Loader, {name}, {workers} workers", partial(_loaders, make_dataset, options, count), item="sample"
    )


LOADERS = [
    *(loader("pairs of 1 KiB", partial(_pairs, 8192, 256), workers) for workers in (0, 1, 4, 32)),
    *(loader("pairs of 1 KiB, one at a time", partial(_pairs, 1024, 256), workers, batch_size=1) for workers in (0, 2)),
    loader("pairs of 1 KiB, 4 batches an epoch", partial(_pairs, 128, 256), 0),
    *(loader("pairs of 256 KiB", partial(_pairs, 1024, 1 << 16), workers) for workers in (0, 2)),
    *(
        loader("TensorDataset", lambda: TensorDataset(torch.rand(32768, 64), torch.arange(32768)), workers)
        for workers in (0, 2)
    ),
    *(loader("padded sequences", Sequences, workers, len, collate_fn=_padded) for workers in (0, 2)),
    loader("lists of sequences", Sequences, 2, len, collate_fn=list),
    *(
        loader("a batch class", Sequences, workers, lambda batch: batch.step, collate_fn=_as_object)
        for workers in (0, 2)
    ),
]


def _produce(messages, start, count):
    array = np.ones(4 * KIB, np.uint8)
    while start.get():
        for _ in range(count):
            messages.put(array)


@contextlib.contextmanager
def crowd():
    context, processes, count = multiprocessing.get_context("fork"), [], 2000

    def contender(messages):
        start, seen = context.SimpleQueue(), context.RawArray("q", 8)

        def consume(index):
            while True:
                seen[index] += int(messages.get()[0])

        for index in range(8):
            processes.append(context.Process(target=_produce, args=(messages, start, count), daemon=True))
            processes.append(context.Process(target=consume, args=(index,), daemon=True))

        def run():
            goal = sum(seen) + 8 * count
            for _ in range(8):
                start.put(True)
            while sum(seen) != goal:
                time.sleep(0.001)
            return 8 * count

        return Contender(timed(run))

    contenders = {OURS: contender(ferry.Queue(64)), "multiprocessing": contender(context.Queue(64))}
    for process in processes:
        process.start()
    yield contenders
    for process in processes:
        process.kill()
        process.join()


def _double(value):
    return value * 2


@contextlib.contextmanager
def pools(make, count, chunk, peers):
    modules = {OURS: tensorferry.multiprocessing} | peers

    def run(pool):
        values = [make(index) for index in range(count)]
        seconds, _ = timed(lambda: values.append(pool.map(_double, values, chunk)))()
        assert np.asarray(values[-1][-1]).flat[-1] == 2 * (count - 1)
        return seconds, count

    with contextlib.ExitStack() as cleanup:
        opened = {name: cleanup.enter_context(module.get_context("fork").Pool(2)) for name, module in modules.items()}
        yield {name: Contender(partial(run, pool)) for name, pool in opened.items()}


def pool(name, make, count, chunk, peer):
    module = torch.multiprocessing if peer == "PyTorch" else multiprocessing
    return Workload(f"Pool.map, {name}", partial(pools, make, count, chunk, {peer: module}), item="task")


@contextlib.contextmanager
def from_rust(size):
    command = ["cargo", "bench", "--quiet", "--package", "tensorferry", "--bench", "queue", "--", str(size)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as program:

        def run(name):
            print(name, file=program.stdin)
            return json.loads(program.stdout.readline())

        yield {name: Contender(partial(run, name)) for name in (OURS, "a pipe")}


@contextlib.contextmanager
def idle(begin):
    """The item is a second of waiting, and its time is the CPU's. The rival is the limit of a hundredth of a core."""
    with begin():

        def run():
            earlier, before = cpu_seconds(), cpu_seconds()
            time.sleep(1)
            cost_of_asking = before - earlier
            return max(cpu_seconds() - before - cost_of_asking, 1e-6), 1

        yield {OURS: Contender(run), "1% of a core": Contender(lambda: (0.01, 1))}


@contextlib.contextmanager
def blocked_get():
    messages = ferry.Queue()
    threading.Thread(target=messages.get).start()
    yield
    messages.put(None)


@contextlib.contextmanager
def idle_loader():
    next(batches := iter(ferry.DataLoader(_pairs(1024, 256), batch_size=32, num_workers=4)))
    yield
    del batches


ALL = [
    *QUEUES,
    *LOADERS,
    Workload("Queue, 4 KiB, 8 producers and 8 consumers", crowd),
    pool("ints, one to a task", int, 2000, 1, "multiprocessing"),
    pool("ints, in chunks", int, 400_000, None, "multiprocessing"),
    pool("1 MiB arrays", lambda index: np.full(MIB // 8, index), 100, 1, "multiprocessing"),
    pool("4 KiB tensors", lambda index: torch.full((512,), index), 200, 1, "PyTorch"),
    pool("1 MiB tensors", lambda index: torch.full((MIB // 8,), index), 100, 1, "PyTorch"),
    *(
        Workload(f"Rust queue, {name}", partial(from_rust, size))
        for name, size in [("8 B", 8), ("4 KiB", 4 * KIB), ("1 MiB", MIB)]
    ),
    Workload("CPU time in a second, a blocked get", partial(idle, blocked_get), item="second"),
    Workload("CPU time in a second, an idle loader with 4 workers", partial(idle, idle_loader), item="second"),
]
