"""Timing contenders side by side."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import psutil

OURS = "tensorferry"


@dataclass
class Contender:
    # Does one round, checks the data, and returns the seconds that it took and how many items it moved.
    run: Callable[[], tuple[float, int]]
    # The seconds from the sending of each of some lone items to its arrival. The first call has the cold one first.
    latencies: Callable[[bool], list[float]] | None = None


@dataclass
class Workload:
    name: str
    # Sets up the contenders, by name.
    contenders: Callable[[], AbstractContextManager[dict[str, Contender]]]
    # How many times as fast as the best of `against` we mean to be. With none named, that is all the others.
    target: float = 1
    against: tuple[str, ...] = ()
    # What an item is. Samples are reported as a rate, and anything else as a time.
    item: str = "message"
    ignored: tuple[str, ...] = ()
    # The others' rounds last so long that caches and idle memory go cold, so each round follows an untimed one.
    rewarms: bool = False

    def race(self, rounds):
        with self.contenders() as contenders:
            results = {name: {"cold": each.latencies and each.latencies(True)[0]} for name, each in contenders.items()}
            times = {name: [] for name in contenders}
            for number in range(1 + rounds):
                for name, contender in contenders.items():
                    if number and self.rewarms:
                        contender.run()
                    before = cpu_seconds()
                    seconds, items = contender.run()
                    times[name].append((seconds / items, cpu_seconds() - before, items))
            for name, contender in contenders.items():
                (cold, *_), *warm = times[name]
                each, cpu, items = zip(*warm, strict=True)
                results[name] |= {"median": statistics.median(each), "least": min(each), "most": max(each)}
                results[name] |= {"cpu": sum(cpu) / sum(items), "cold": results[name]["cold"] or cold}
                if contender.latencies:
                    lone = sorted(contender.latencies(False))
                    results[name]["p99"] = lone[len(lone) * 99 // 100]
        rivals = self.against or [name for name in results if name not in (OURS, *self.ignored)]
        rival = min(rivals, key=lambda name: results[name]["median"])
        ratio = results[rival]["median"] / results[OURS]["median"]
        return {"item": self.item, "rival": rival, "ratio": ratio, "target": self.target, "results": results}


def cpu_seconds():
    """Of this process and its living descendants, by their own clocks, which are finer than the ticks in /proc."""
    total = time.process_time()
    for child in psutil.Process().children(recursive=True):
        try:
            total += time.clock_gettime(~child.pid << 3 | 2)
        except OSError:
            continue
    return total


def timed(work):
    """A round that is one call of `work`, which returns how many items it moved."""

    def run():
        begin = time.perf_counter()
        items = work()
        return time.perf_counter() - begin, items

    return run
