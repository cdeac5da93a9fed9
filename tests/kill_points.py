"""Halts a real process at every step of each operation, and checks what the survivors find.

It runs as a program of its own, without torch, so that thousands of forks are quick. On Windows it takes
only some of the steps, unless TENSORFERRY_TEST_THOROUGH is set.
"""

import itertools
import os
import pickle
import sys
import threading
import time
from queue import Empty, Full

import numpy as np

import tensorferry as ferry
from helpers import PATIENCE, THOROUGH, WINDOWS, exit_code, fork, has_ended, in_child, keeper_pid, system

SMALL, CHUNK_FILLING, LARGE = 10, 1500, 10_000


def message(number, size=LARGE):
    return number, np.full(size, number, np.int32), np.full(size, -number, np.int32)


def number_of(received):
    number, plus, minus = received
    assert (plus == number).all() and (minus == -number).all()
    return number


def drain(q):
    return [number_of(q.get(timeout=PATIENCE)) for _ in range(q.qsize())]


# A scenario is a generator. It sets a queue up and yields what the victim does with it; it is then
# sent whether the victim finished, and checks the result.


def put(q, size, cold=False):
    q.put(message(1, size))
    if cold:
        drain(q)
        ferry.trim()
        q.put(message(1, SMALL))
    finished = yield lambda: q.put(message(2, size))
    q.put(message(3, size))
    assert drain(q) in ([[1, 2, 3]] if finished else [[1, 3], [1, 2, 3]])


def get(q, size):
    for number in (1, 2, 3):
        q.put(message(number, size))
    finished = yield lambda: number_of(q.get())
    assert drain(q) in ([[2, 3]] if finished else [[2, 3], [1, 2, 3]])


def put_to_sleeper(q):
    received = []
    sleeper = threading.Thread(target=lambda: received.append(number_of(q.get(timeout=PATIENCE))))
    sleeper.start()
    time.sleep(0.005)
    finished = yield lambda: q.put(message(1, SMALL))
    q.put(message(2, SMALL))
    sleeper.join()
    assert received + drain(q) in ([[1, 2]] if finished else [[2], [1, 2]])


def sleep_in_get(q):
    def victim():
        try:
            q.get(timeout=0.002)
        except Empty:
            return

    yield victim
    q.put(message(1, SMALL))
    assert drain(q) == [1]


def release_between_neighbours(q):
    for number in (1, 2, 3):
        q.put(message(number))
    kept = q.get()
    yield lambda: [number_of(q.get()) for _ in range(2)]
    assert number_of(kept) == 1 and drain(q) in ([], [3], [2, 3])


def make_and_drop_queues(q):
    def victim():
        outer, inner = ferry.Queue(), ferry.Queue()
        inner.put(message(1))
        outer.put(inner)
        del inner, outer

    yield victim
    assert q.empty()


def fork_holding_a_tensor(q):
    q.put(message(1))
    held = q.get()
    yield lambda: exit_code(fork(lambda: number_of(held)))
    q.put(message(2))
    assert number_of(held) == 1 and drain(q) == [2]


def open_a_ticket(q):
    ticket = pickle.dumps(q)
    finished = yield lambda: pickle.loads(ticket).put(message(1, SMALL))
    try:
        assert pickle.loads(ticket).empty() and not finished
    except ferry.HandleExpired:
        assert drain(q) in ([[1]] if finished else [[], [1]])


SCENARIOS = {
    "put small": lambda q: put(q, SMALL),
    "put into a new chunk": lambda q: put(q, CHUNK_FILLING // 5),
    "put large": lambda q: put(q, LARGE),
    "put and grow": lambda q: put(q, LARGE, cold=True),
    "put to a sleeper": put_to_sleeper,
    "get small": lambda q: get(q, SMALL),
    "get from the next chunk": lambda q: get(q, CHUNK_FILLING),
    "get large": lambda q: get(q, LARGE),
    "sleep": sleep_in_get,
    "release": release_between_neighbours,
    "queues": make_and_drop_queues,
    "fork": fork_holding_a_tensor,
    "ticket": open_a_ticket,
}
if WINDOWS:
    del SCENARIOS["fork"]


def steps(stride=1):
    """Unless thorough, the gaps triple, so that short operations get a few kills and long ones not many more."""
    gaps = itertools.repeat(stride) if THOROUGH else (stride * 2 * 3**power for power in itertools.count())
    return itertools.accumulate(gaps, initial=1)


def halted(work, step, stop=False):
    """Starts a child that does `work` but halts at `step`. Returns its pid, and where it says that it finished."""
    finished = system.shared_bytes(1)

    def victim():
        ferry._native.halt_at(step, stop)
        work()
        finished[0] = 1

    return in_child(victim), finished


def conclude(scenario, finished):
    try:
        scenario.send(finished)
    except StopIteration:
        return
    raise AssertionError("a scenario yields once")


def kill_at_every_step(name):
    for kills, step in enumerate(steps()):
        scenario = SCENARIOS[name](ferry.Queue())
        pid, finished = halted(next(scenario), step)
        assert exit_code(pid) == (0 if finished[0] else system.KILLED)
        ferry.stats()
        ferry._native.audit()
        conclude(scenario, bool(finished[0]))
        stats = ferry.stats()
        assert (stats["host_bytes_in_use"], stats["queue_bytes"], stats["members"]) == (0, 0, 1), (step, stats)
        ferry._native.audit()
        if finished[0]:
            return print(kills)


def stop_at_some_steps(name, stride):
    """A stopped process loses nothing, and calls that it blocks still time out."""
    for stops, step in enumerate(steps(stride)):
        q, other = ferry.Queue(), ferry.Queue()
        scenario = SCENARIOS[name](q)
        pid, finished = halted(next(scenario), step, stop=True)
        if not system.comes_to_a_stop(pid):
            assert exit_code(pid) == 0
            return print(stops)
        begin, was_sent = time.monotonic(), False
        try:
            other.put(message(9), timeout=0.01)
            was_sent = True
            other.get(timeout=0.01)
            was_sent = False
        except (Full, Empty):
            assert time.monotonic() - begin < 10
        system.resume(pid)
        assert exit_code(pid) == 0 and finished[0]
        conclude(scenario, True)
        assert drain(other) == [9] * was_sent
        ferry._native.audit()


def survive_the_keepers_death(victims_step):
    """In a group whose keeper is armed: a member dies in a transaction, and the keeper in repairing it."""
    held, received = message(1), []
    try:
        q = ferry.Queue()
        for number in (1, 2, 3):
            q.put(message(number))
        held = q.get()
        exit_code(halted(lambda: q.get(), victims_step)[0])
        ferry.stats()
        q.put(message(4))
        while 4 not in received:
            received.append(number_of(q.get()))
        keeper_died = has_ended(keeper_pid(q))
    except (ferry.KeeperLost, ConnectionError):
        keeper_died = True
    assert number_of(held) == 1 and received in ([2, 3, 4][: len(received)], [3, 4][: len(received)])
    os._exit(3 if keeper_died else 0)


def kill_the_keeper_at_every_step():
    # Those that leave the lock held take a second to give up, so several run at once.
    def trial(step):
        os.environ["TENSORFERRY_TEST_KEEPER_HALT"] = str(step)
        survive_the_keepers_death(victims_step=14)

    remaining, kills = steps(), 0
    while True:
        pids = [in_child(lambda step=step: trial(step)) for step in itertools.islice(remaining, 8 if THOROUGH else 3)]
        codes = [exit_code(pid) for pid in pids]
        kills += codes.count(3)
        assert set(codes) <= {0, 3}
        if 3 not in codes:
            return print(kills)


if __name__ == "__main__":
    actions = {"kill": kill_at_every_step, "stop": lambda name: stop_at_some_steps(name, stride=23)}
    actions[sys.argv[1]](sys.argv[2]) if len(sys.argv) > 2 else kill_the_keeper_at_every_step()
