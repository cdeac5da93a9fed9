"""tensorferry.multiprocessing beside torch.multiprocessing, which for plain objects is the standard library.

Prints warm microseconds for each message or task: the best of several turns, taken alternately.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.multiprocessing

import tensorferry.multiprocessing


@dataclass
class Point:
    x: int
    y: float


def hidden_view(device):
    global kept
    kept = torch.ones(1024, device=device)
    return kept.detach()


def saved_by_autograd(device):
    global kept
    kept = torch.ones(1024, device=device, requires_grad=True).exp()
    return kept.detach()


def same(device, made={}):  # noqa: B006
    return made.get(device) if made else made.setdefault(device, torch.ones(1024, device=device))


# By name: how many to send in a turn, and what makes one on a device.
PLAIN = {
    "int": (3000, lambda _: 1),
    "dict": (3000, lambda _: {"step": 1, "loss": 0.5, "tags": ["a", "b"]}),
    "16 KiB of bytes": (1000, lambda _: bytes(16 << 10)),
    "100 objects": (300, lambda _: [Point(i, 0.5) for i in range(100)]),
    "1 MiB NumPy": (50, lambda _: np.ones(1 << 18, np.float32)),
}
TENSORS = {
    "4 KiB tensor": (200, lambda device: torch.ones(1024, device=device)),
    "4 MiB tensor": (30, lambda device: torch.ones(1 << 20, device=device)),
    "the same tensor": (200, same),
    "detach() of a kept tensor": (200, hidden_view),
    "saved by autograd": (200, saved_by_autograd),
    "from_numpy": (200, lambda device: torch.from_numpy(np.ones(1024, np.float32)).to(device)),
}
MESSAGES = PLAIN | TENSORS


def produce(orders, channel, device):
    torch.set_num_threads(1)
    send = getattr(channel, "put", None) or channel.send
    for name in iter(orders.get, None):
        count, make = MESSAGES[name]
        for _ in range(count):
            send(make(device))


def identity(value):
    return value


def compare(label, count, turns, repeats=5):
    best = [float("inf")] * 2
    for _ in range(repeats):
        for index, turn in enumerate(turns):
            start = time.perf_counter()
            turn()
            best[index] = min(best[index], (time.perf_counter() - start) / count * 1e6)
    print(f"{label:44}{best[0]:10.1f}{best[1]:10.1f}{best[0] / best[1]:8.2f}", flush=True)


def stream(contexts, route, names, device, read=False):
    def turn(orders, receive, name):
        orders.put(name)
        for _ in range(MESSAGES[name][0]):
            message = receive()
            if read:
                message[0].item()

    sides = []
    for context in contexts:
        orders = context.SimpleQueue()
        reader, writer = context.Pipe(False) if route == "Pipe" else [getattr(context, route)()] * 2
        process = context.Process(target=produce, args=(orders, writer, device))
        process.start()
        sides.append((orders, reader.recv if route == "Pipe" else reader.get, process, writer))
    for name in names:
        compare(
            f"{route}, {name}" + ", read" * read, MESSAGES[name][0], [partial(turn, *side[:2], name) for side in sides]
        )
    for orders, _, process, _ in sides:
        orders.put(None)
        process.join()


def pools(contexts):
    def tasks(name):
        count, make = MESSAGES[name]
        return [make("cpu") for _ in range(count)]

    def both(label, count, work, pair):
        compare(label, count, [partial(work, each) for each in pair])

    with contexts[0].Pool(2) as theirs, contexts[1].Pool(2) as ours:
        pair = theirs, ours
        both("Pool.map, 100,000 ints", 100_000, lambda pool: pool.map(identity, range(100_000)), pair)
        both("Pool.imap, int", 2000, lambda pool: list(pool.imap(identity, range(2000))), pair)
        both("Pool.apply, int", 500, lambda pool: [pool.apply(identity, [i]) for i in range(500)], pair)
        for name in ["100 objects", "1 MiB NumPy", "4 KiB tensor", "from_numpy"]:
            both(f"Pool.map, {name}", MESSAGES[name][0], lambda pool, n=name: pool.map(identity, tasks(n)), pair)
    with ProcessPoolExecutor(2, contexts[0]) as theirs, ProcessPoolExecutor(2, contexts[1]) as ours:
        for name in ["int", "4 KiB tensor"]:
            work = lambda pool, n=name: list(pool.map(identity, tasks(n)))  # noqa: E731
            both(f"ProcessPoolExecutor, {name}", MESSAGES[name][0], work, (theirs, ours))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--method", default="spawn")
    options = parser.parse_args()
    torch.set_num_threads(1)
    contexts = [module.get_context(options.method) for module in (torch.multiprocessing, tensorferry.multiprocessing)]
    print(f"{'microseconds':44}{'PyTorch':>10}{'ours':>10}{'ratio':>8}")
    if options.device == "cpu":
        stream(contexts, "Queue", MESSAGES, "cpu")
        for route in ["SimpleQueue", "Pipe"]:
            stream(contexts, route, [*PLAIN, "4 KiB tensor"], "cpu")
        pools(contexts)
    else:
        for read in (False, True):
            stream(contexts, "Queue", TENSORS, options.device, read)
