"""Kills producers and consumers at random, and accounts for every message.

python tests/chaos.py --kills 10000
"""

import argparse
import os
import random
import time
import zlib
from queue import Empty

import numpy as np

import tensorferry as ferry
from helpers import WINDOWS, eventually, exit_code, in_child, kill, system

PRODUCERS = CONSUMERS = 3
MESSAGES = 1 << 25  # for each producer
LARGEST = 1 << 20
# Processes that start at a time. Beside six busy ones, a new interpreter would take seconds.
SPARES = 26 if WINDOWS else 1


class Record(np.ndarray):
    """An array that children share, and that survives kills without the library's help."""

    def __reduce_ex__(self, protocol):
        return shared, (self.shape, self.dtype, self.memory)


def shared(shape, dtype, memory=None):
    memory = memory or system.shared_bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    record = Record(shape, dtype, memory)
    record.memory = memory
    return record


class Chaos:
    def __init__(self, seed, on_gpu):
        self.random, self.on_gpu = random.Random(seed), on_gpu
        self.pool = shared(2 * LARGEST, np.uint8)
        self.pool[:] = np.random.default_rng(seed).integers(256, size=2 * LARGEST, dtype=np.uint8)
        self.queue = ferry.Queue(maxsize=16)
        self.next = shared(PRODUCERS, np.int64)
        self.sent = shared((PRODUCERS, MESSAGES), np.uint8)
        self.received = shared((CONSUMERS, PRODUCERS, MESSAGES), np.uint8)
        self.reported_lost = shared(CONSUMERS, np.int64)
        # For each process, the messages that it has dealt with since it started.
        self.progress = shared(PRODUCERS + CONSUMERS, np.int64)
        self.stopping = shared(2, np.uint8)

    def produce(self, me, choices):
        pool = np.asarray(self.pool)
        if self.on_gpu:
            import torch

            pool = torch.from_numpy(pool).cuda()
        while not self.stopping[0]:
            number = int(self.next[me])
            self.next[me] += 1
            starts = [choices.randrange(LARGEST) for _ in range(choices.randrange(4))]
            spans = [slice(start, start + int(LARGEST ** choices.random())) for start in starts]
            if self.on_gpu:
                torch.cuda._sleep(choices.randrange(4_000_000))
            self.queue.put((me, number, [(pool[span], zlib.crc32(self.pool[span])) for span in spans]))
            self.sent[me, number] = 1
            self.progress[me] += 1

    def consume(self, me, choices):
        latest, kept = [-1] * PRODUCERS, [[] for _ in range(8)]
        while not (self.stopping[1] and self.queue.empty()):
            try:
                sender, number, parts = self.queue.get(timeout=0.1)
            except Empty:
                continue
            except ferry.MessageLost:
                self.reported_lost[me] += 1
                continue
            self.received[me, sender, number] += 1
            assert number > latest[sender]
            latest[sender] = number
            slot = choices.randrange(len(kept))
            # Checked again on release, which shows a block that was recycled while it was held.
            for array, checksum in parts + kept[slot]:
                assert zlib.crc32(array.cpu().numpy() if self.on_gpu else array) == checksum
            kept[slot] = parts
            self.progress[PRODUCERS + me] += 1

    def stand_by(self, parent, ready, orders):
        ferry._native.die_with(parent)
        ready.put(None)
        if order := orders.get():
            index, choices = order
            self.produce(index, choices) if index < PRODUCERS else self.consume(index - PRODUCERS, choices)
            ferry._native.finish_sends()

    def start(self, index, spares):
        """Gives a role to a process that has been started for it."""
        if not spares:
            parent, ready = os.getpid(), ferry.Queue()
            for orders in [ferry.Queue() for _ in range(SPARES)]:
                spares.append((in_child(lambda orders=orders: self.stand_by(parent, ready, orders)), orders))
            for _ in spares if WINDOWS else ():
                ready.get()
        pid, orders = spares.pop()
        self.progress[index] = 0
        orders.put((index, random.Random(self.random.random())))
        return pid

    def run(self, kills):
        spares = []
        pids, consumers_killed = [self.start(index, spares) for index in range(PRODUCERS + CONSUMERS)], 0
        for count in range(kills):
            if self.on_gpu:
                eventually(lambda: (self.progress > 0).sum() >= 3, seconds=60)
            elif count % (3 if WINDOWS else 25) == 0:
                before = self.progress.copy()
                eventually(lambda before=before: (self.progress > before).all(), seconds=60)
            time.sleep(self.random.uniform(0, 0.01))
            victim = self.random.choice(np.flatnonzero(self.progress > 0) if self.on_gpu else range(len(pids)))
            kill(pids[victim])
            assert exit_code(pids[victim]) == system.KILLED
            consumers_killed += victim >= PRODUCERS
            pids[victim] = self.start(victim, spares)
        for role, group in enumerate([pids[:PRODUCERS], pids[PRODUCERS:]]):
            self.stopping[role] = 1
            assert [exit_code(pid) for pid in group] == [0] * len(group)
        for pid, orders in spares:
            orders.put(None)
            assert exit_code(pid) == 0
        self.account(kills, consumers_killed)

    def account(self, kills, consumers_killed):
        count = self.next.max()
        sent, received = self.sent[:, :count], self.received[..., :count].sum(0)
        lost, reported = int((sent > received).sum()), int(self.reported_lost.sum())
        assert received.max() == 1 and lost <= consumers_killed + reported
        eventually(
            lambda: (
                ferry.trim() or not any(ferry.stats()[key] for key in ["host_bytes_in_use", "device_bytes_reserved"])
            )
        )
        ferry._native.audit()
        print(f"{kills} kills, {consumers_killed} of consumers; {sent.sum()} sent, {lost} lost, {reported} MessageLost")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gpu", action="store_true")
    arguments = parser.parse_args()
    if arguments.gpu:
        import torch  # noqa: F401  (once, rather than in every child)
    Chaos(arguments.seed, arguments.gpu).run(arguments.kills)
