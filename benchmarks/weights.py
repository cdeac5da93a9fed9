"""Handing a model's weights to another process, on a GPU."""

import contextlib
import time
import uuid
from collections import OrderedDict

import torch

import tensorferry as ferry

from .channels import SPAWN
from .payloads import KIB, MIB
from .race import OURS, Contender, Workload, timed


def state_dict(sizes):
    names = (f"model.layers.{index // 9}.part{index % 9}.weight" for index in range(len(sizes)))
    return OrderedDict(
        (name, torch.zeros(size, dtype=torch.uint8, device="cuda")) for name, size in zip(names, sizes, strict=True)
    )


def read(name, queue, control):
    subscriber, version = ferry.attach(name), 1
    while (order := control.recv()) is not None:
        for _ in range(order[1]):
            if order[0] == OURS:
                version, state = subscriber.wait(version)
            else:
                state = queue.get()
            control.send(next(reversed(state.values()))[-1].item())
            del state


@contextlib.contextmanager
def to_a_reader():
    """From the start of an update until the reader has built every tensor and read the last, one update at a time."""
    state, queue, (control, far) = state_dict([256 * KIB] * 300), SPAWN.Queue(), SPAWN.Pipe()
    last = next(reversed(state.values()))

    def contender(name, send, count):
        def run():
            control.send((name, count))
            seconds = 0
            for number in range(count):
                last.fill_(number)
                torch.cuda.synchronize()
                begun = time.perf_counter()
                send(state)
                assert control.recv() == number
                seconds += time.perf_counter() - begun
            return seconds, count

        return Contender(run)

    with ferry.publish(str(uuid.uuid4()), state) as publisher:
        reader = SPAWN.Process(target=read, args=(publisher.name, queue, far), daemon=True)
        reader.start()
        yield {OURS: contender(OURS, publisher.update, 100), "PyTorch": contender("PyTorch", queue.put, 10)}
        control.send(None)
        reader.join()


@contextlib.contextmanager
def large_update():
    """The shapes of a transformer's weights, beside one copy of as many bytes."""
    state = state_dict([8 * KIB, 32 * MIB, 8 * MIB, 8 * MIB, 32 * MIB, 8 * KIB, 86 * MIB, 86 * MIB, 86 * MIB] * 29)
    source, target = torch.ones(2, sum(map(len, state.values())), dtype=torch.uint8, device="cuda")
    with ferry.publish(str(uuid.uuid4()), state) as publisher:

        def update():
            for tensor in state.values():
                tensor[-1] += 1
            torch.cuda.synchronize()
            result = timed(lambda: len([publisher.update(state) for _ in range(10)]))()
            published = ferry.attach(publisher.name).latest()[1]
            assert all(torch.equal(published[name], tensor) for name, tensor in state.items())
            del published
            torch.cuda.synchronize()
            ferry.stats()
            return result

        copy = timed(lambda: len([(target.copy_(source), torch.cuda.synchronize()) for _ in range(10)]))
        yield {OURS: Contender(update), "one device copy": Contender(copy)}


ON_GPU = [
    Workload("Publish, 300-tensor state dict to a reader", to_a_reader, 10, item="update"),
    Workload("Publish, a 10 GB update", large_update, 0.8, item="update"),
]
