"""Messages from a spawned producer to this process, and round trips."""

import contextlib
import functools
import itertools
import time
from dataclasses import dataclass

import numpy as np
import torch

from . import payloads
from .channels import CHANNELS, LIMITS, SPAWN
from .payloads import GIB, KIB, MIB
from .race import OURS, Contender, Workload, timed

# A round, and a series of lone messages, lasts about this long.
SECONDS = 0.25
EVERY_PEER = tuple(CHANNELS)


def messages(payload):
    """The function that gives the first so many messages. They stand for 1 and 2 in turn."""
    make = functools.cache(payload.make) if not payload.is_fresh else payload.make
    numbers = [1, 2] if payload.size < GIB else [1]
    if payload.is_fresh:
        return numbers, lambda count: map(make, itertools.islice(itertools.cycle(numbers), count))
    return numbers, lambda count: itertools.islice(itertools.cycle(map(make, numbers)), count)


def produce(channels, control, clock):
    torch.set_num_threads(1)
    receivers = {name: back.receiver() for name, (_, back) in channels.items() if back}
    control.send(None), control.recv()
    senders = {name: forth.sender() for name, (forth, _) in channels.items()}
    sources = {id(forth.payload): messages(forth.payload)[1] for forth, _ in channels.values()}
    [list(source(2)) for source in sources.values()]
    while (order := control.recv()) is not None:
        name, count, is_paced = order
        send, source = senders[name], sources[id(channels[name][0].payload)](count)
        control.send(None), control.recv()
        if name in receivers:
            receive = receivers[name]
            for message in source:
                assert receive() > 0
                send(message)
        elif is_paced:
            for index, message in enumerate(source):
                # Spinning would keep the GIL from a queue's feeder thread.
                while clock[1] < index:
                    time.sleep(0)
                clock[0] = time.perf_counter()
                send(message)
        else:
            for message in source:
                send(message)


@dataclass
class Line:
    """One channel to the producer, as a contender. With `send`, each message answers one of ours."""

    name: str
    payload: payloads.Payload
    receive: object
    send: object
    control: object
    clock: object
    count: int = 1

    def __post_init__(self):
        self.numbers, self.source = messages(self.payload)

    def begin(self, count, is_paced):
        self.clock[1] = 0
        self.control.send((self.name, count, is_paced))
        self.control.recv()
        outgoing = self.source(count) if self.send else itertools.repeat(None, count)
        begun = time.perf_counter()
        self.control.send("go")
        return begun, zip(itertools.cycle(self.numbers), outgoing)

    def run(self):
        """The first round finds how many messages fill one."""
        receive, send, is_first = self.receive, self.send, self.count == 1
        while True:
            begun, expected = self.begin(self.count, False)
            if send:
                for number, message in expected:
                    send(message)
                    assert receive() == number
            elif settle := self.payload.settle:
                assert sum(receive() or number for number, _ in expected) == settle()
            else:
                for number, _ in expected:
                    assert receive() == number
            seconds = time.perf_counter() - begun
            if not is_first or seconds > SECONDS / 2:
                return seconds, self.count
            self.count = int(self.count * min(SECONDS / seconds, 16)) + 1

    def latencies(self, is_cold):
        results = []
        for number, message in self.begin(1 if is_cold else min(max(self.count, 3), 2000), True)[1]:
            if self.send:
                self.clock[0] = time.perf_counter()
                self.send(message)
            assert (self.receive() or self.payload.settle()) == number
            results.append(time.perf_counter() - self.clock[0])
            self.clock[1] += 1
        return results


def memcpy(payload):
    """One thread's copy between arrays that it has touched before, in this process."""
    sources, count = [payload.make(number) for number in (1, 2)], max(4, 2 * GIB // payload.size)
    sources = sources if payload.arrays > 1 else [[source] for source in sources]
    targets = [source.copy() for source in sources[0]]

    def copy():
        for index in range(count):
            for target, source in zip(targets, sources[index % 2], strict=True):
                np.copyto(target, source)
        assert targets[-1][-1] == 2 - count % 2
        return count

    return Contender(timed(copy))


class _Again:
    def __init__(self, payload, count):
        self.source, self.count = messages(payload)[1], count

    def __iter__(self):
        return self.source(self.count)


def spdl(payload, depth):
    """It has no queue as such, but iterates in a subprocess through a pool of shared segments."""
    from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

    count, pool = min(2000, max(24, GIB // payload.size)), SharedMemorySegmentPool(payload.size + 64 * KIB, depth + 2)
    source = iterate_in_subprocess(
        functools.partial(_Again, payload, count), buffer_size=depth, mp_context="spawn", arena=pool
    )

    def drain():
        assert sum(map(payload.read, source)) == count * 3 // 2
        return count

    return Contender(timed(drain))


@contextlib.contextmanager
def lines(payload, peers, depth, is_round_trip, others):
    """`others` are further payloads that we send, by the name that they race under."""
    kinds = {name: (kind, payload) for name, kind in (CHANNELS | LIMITS).items() if name in peers}
    kinds |= {name: (CHANNELS[OURS], other) for name, other in others.items()}
    channels = {name: (kind(load, depth), is_round_trip and kind(load, depth)) for name, (kind, load) in kinds.items()}
    (control, far), clock = SPAWN.Pipe(), SPAWN.RawArray("d", 2)
    producer = SPAWN.Process(target=produce, args=(channels, far, clock), daemon=True)
    producer.start()
    far.close()
    receivers = {name: forth.receiver() for name, (forth, _) in channels.items()}
    control.recv(), control.send(None)
    contenders = {}
    for name, (forth, back) in channels.items():
        line = Line(name, forth.payload, receivers[name], back and back.sender(), control, clock)
        contenders[name] = Contender(line.run, line.latencies)
    contenders |= {"SPDL": spdl(payload, depth)} if "SPDL" in peers else {}
    contenders |= {"memcpy": memcpy(payload)} if "memcpy" in peers else {}
    try:
        yield contenders
    finally:
        contenders.clear()
        control.send(None)
        producer.join()


def queue(name, payload, peers, target=1, against=(), depth=4, is_round_trip=False, others=None, rewarms=False):
    setup = functools.partial(lines, payload, (OURS, *peers), depth, is_round_trip, others or {})
    return Workload(name, setup, target, against, ignored=("memcpy", *LIMITS), rewarms=rewarms)


ALL, TORCH = (*EVERY_PEER, "SPDL"), ("PyTorch",)
ON_CPU = [
    queue("Queue, 4 KiB NumPy array", payloads.array(4 * KIB), ALL, 2, depth=64),
    queue("Queue, 4 KiB torch tensor", payloads.tensor(4 * KIB), TORCH, 100, depth=64),
    queue("Queue, small dict", payloads.SMALL_DICT, ALL, 2, depth=64),
    queue("Round trip, 4 KiB", payloads.array(4 * KIB), EVERY_PEER, 2, is_round_trip=True),
    queue("Queue, 1 MiB", payloads.array(MIB), (*ALL, "memcpy"), 1 / 1.2, ("memcpy",)),
    queue("Queue, 64 MiB", payloads.array(64 * MIB), (*ALL, "memcpy"), 1.2, ("memcpy",)),
    queue("Queue, 300 x 256 KiB", payloads.arrays(300, 256 * KIB), (*ALL, "memcpy"), 1.2, ("memcpy",)),
    *(
        queue(
            f"Queue, empty() of {name}",
            payloads.born_shared(size),
            (),
            1 / 2,
            depth=64,
            others={"ours, 4 KiB": payloads.array(4 * KIB)},
        )
        for name, size in [("4 KiB", 4 * KIB), ("4 GiB", 4 * GIB)]
    ),
]
ON_GPU = [
    queue("CUDA queue, 4 KiB, maxsize=4", payloads.on_gpu(4 * KIB), TORCH, 5),
    queue("CUDA queue, 1 MiB, maxsize=4", payloads.on_gpu(MIB), TORCH, 5),
    queue("CUDA queue, 4 KiB, maxsize=64", payloads.on_gpu(4 * KIB), TORCH, 10, depth=64),
    queue("CUDA queue, 1 MiB, maxsize=64", payloads.on_gpu(MIB), TORCH, 10, depth=64),
    queue("CUDA queue, 64 MiB", payloads.on_gpu(64 * MIB), TORCH, 2.5),
    queue("CUDA queue, 300 x 256 KiB", payloads.on_gpu(256 * KIB, 300), TORCH, 20),
    queue("CUDA queue, 1 MiB, maxsize=4, waiting for each read", payloads.on_gpu(MIB, waits=True), TORCH),
    queue("CUDA queue, 1 MiB, maxsize=64, waiting for each read", payloads.on_gpu(MIB, waits=True), TORCH, depth=64),
    queue("CUDA round trip, 4 KiB", payloads.on_gpu(4 * KIB), (*TORCH, *LIMITS), 4, is_round_trip=True),
]
