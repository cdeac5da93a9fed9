"""Bad samples, dead workers, stuck workers and Ctrl-C."""

import errno
import functools
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import threading
import time

import pytest
import torch
from torch.utils.data import IterableDataset

import tensorferry as ferry
from helpers import METHODS, PATIENCE, QUICKEST, THOROUGH, WINDOWS, eventually, has_ended, program, system
from loading import Batched, Samples, Stream, die, noisy, plain, seed_everything
from test_loader_state import Counting
from test_queue import Unbuildable

pytestmark = pytest.mark.usefixtures("quick_workers")


class Detailed(Exception):
    def __init__(self, path, code):
        super().__init__(f"{path} failed")
        self.code = code


def raise_at_5(make, index):
    if index == 5:
        error = make()
        raise error
    return index


def raising(make):
    return functools.partial(raise_at_5, make)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "make",
    [
        lambda: KeyError("k"),
        lambda: Detailed("p", 3),
        lambda: FileNotFoundError(errno.ENOENT, "gone"),
        lambda: UnicodeDecodeError("utf8", b"a", 0, 1, "bad"),
        lambda: ValueError(threading.Lock()),
    ],
    ids=lambda make: type(make()).__name__,
)
def test_an_exception_has_its_type_traceback_and_index_and_iteration_goes_on(make, workers):
    error, batches = make(), iter(ferry.DataLoader(Samples(raising(make)), batch_size=2, num_workers=workers))
    assert [next(batches).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(type(error), match="sample at index 5") as caught:
        next(batches)
    assert getattr(caught.value, "errno", None) == getattr(error, "errno", None)
    if workers:
        caught.match("(?s)worker process 0.*raise error")
    assert [batch.tolist() for batch in batches] == [[6, 7]]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"collate_fn": lambda _: lambda: 0}, "(?s)sending the batch.*pickle"),
        ({"collate_fn": lambda _: Unbuildable()}, "(?s)receiving a batch.*not a number"),
        ({"collate_fn": lambda _: 1 // 0}, r"collating the indices \[0\]"),
        ({"worker_init_fn": lambda _: 1 // 0}, "while starting"),
    ],
)
def test_other_failures_say_where_they_happened(options, text):
    with pytest.raises((ArithmeticError, ValueError, AttributeError, pickle.PicklingError), match=text):
        list(ferry.DataLoader(range(2), num_workers=1, **options))


class Flaky(IterableDataset):
    def __iter__(self):
        return map(Samples(lambda i: i // (i % 4 > 1)).__getitem__, range(8))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Samples, Batched, Flaky])
def test_bad_samples_are_dropped_and_counted(kind, workers):
    dataset = Flaky() if kind is Flaky else kind(lambda i: i // (i % 4 > 1))
    loader = ferry.DataLoader(dataset, batch_size=2, num_workers=workers, on_error="skip")
    assert [batch.tolist() for batch in loader] == [[2, 3], [6, 7]] and loader.stats()["skipped_samples"] == 4


def test_a_generator_that_fails_is_not_silently_cut_short():
    with pytest.raises(ValueError, match="ends a generator"):
        list(ferry.DataLoader(Stream(raising(ValueError)), on_error="skip"))


@pytest.mark.parametrize(
    ("end", "cause"), [(die, "exit code 9" if WINDOWS else "SIGKILL"), (lambda: os._exit(3), "exit code 3")]
)
@pytest.mark.parametrize("seeded", [False, True])
def test_a_dead_worker_raises_naming_the_cause_and_the_indices(end, cause, seeded):
    # The other worker never answers, so nothing but the death can end the wait.
    dataset = Samples(lambda i: end() if i == 3 else time.sleep(PATIENCE * (i == 0)))
    batches = iter(ferry.DataLoader(dataset, batch_size=2, num_workers=2, seed_per_sample=seeded))
    with pytest.raises(RuntimeError, match=rf"{cause}.*indices \[2, 3\]"):
        next(batches)
    assert not multiprocessing.active_children()
    with pytest.raises(RuntimeError, match="ended"):
        next(batches)


def killed_at_random(dataset, seed, **options):
    """Three epochs, in which a worker is killed after some batches if `seed` is given."""
    seed_everything(0)
    loader, choices = (
        ferry.DataLoader(dataset, batch_size=2, num_workers=3, max_restarts=99, **options),
        random.Random(seed),
    )
    batches = []
    for _ in range(3):
        for batch in loader:
            batches.append(plain(batch))
            if (
                seed is not None
                and choices.random() < (0.15 if THOROUGH else 0.03)
                and (workers := multiprocessing.active_children())
            ):
                choices.choice(workers).kill()
                time.sleep(choices.choice([0, 0.11]))
    return batches, loader.stats()["restarts"]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Samples(noisy, 60), {"shuffle": True, "seed_per_sample": True}),
        (Samples(noisy, 60), {"shuffle": True}),
        (Counting(20), {}),
    ],
    ids=["seeded", "restored", "iterable"],
)
def test_workers_killed_at_random_change_nothing(dataset, options, persistent):
    batches, restarts = killed_at_random(dataset, 1, persistent_workers=persistent, **options)
    assert restarts > (3 if THOROUGH else 1) and (batches, 0) == killed_at_random(
        dataset, None, persistent_workers=persistent, **options
    )


def test_restarts_are_limited_and_refused_where_they_would_change_the_data():
    with pytest.raises(RuntimeError, match="after 2 restart"):
        list(ferry.DataLoader(Samples(lambda i: die()), num_workers=1, max_restarts=2))
    has_died = ferry.share(torch.zeros(1))

    def once(index):
        if index == 4 and not has_died[0]:
            has_died[0] = 1
            die()
        return index

    with pytest.raises(RuntimeError, match=r"cannot be restarted.*state_dict"):
        list(ferry.DataLoader(Stream(once), num_workers=1, max_restarts=2))


def stuck_in_native_code(index):
    return index or sum(range(10**12))


def test_a_timeout_shows_the_stuck_workers_stack():
    with pytest.raises(RuntimeError, match=r"(?s)timed out after 1 seconds.*indices \[0\].*in stuck_in_native_code"):
        list(ferry.DataLoader(Samples(stuck_in_native_code), num_workers=2, timeout=1))


BLOCKED = """
from loading import Samples
sample = lambda index: os.write(1, b"%d\\n" % os.getpid()) and sum(range(10**12))
try:
    list(ferry.DataLoader(Samples(sample), num_workers=2, multiprocessing_context=sys.argv[1]))
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("ending", ["kill", "ctrl-c"])
def test_blocked_workers_end_with_their_parent_and_say_nothing(method, ending):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*program(BLOCKED), method], **system.OWN_CONSOLE, **pipes) as parent:
        try:
            workers = [int(parent.stdout.readline()) for _ in range(2)]
            parent.kill() if ending == "kill" else system.press_ctrl_c(parent.pid)
            assert parent.communicate(timeout=PATIENCE) == ("" if ending == "kill" else "interrupted\n", "")
        finally:
            parent.kill()
    eventually(lambda: all(map(has_ended, workers)))


def test_persistent_workers_come_back_after_ctrl_c():
    gate, blocked = ferry.Queue(), ferry.Queue()
    sample = lambda i: (gate.empty() and (blocked.put(0) or time.sleep(PATIENCE))) or i  # noqa: E731
    threading.Thread(target=lambda: blocked.get(timeout=PATIENCE) or signal.raise_signal(signal.SIGINT)).start()
    loader = ferry.DataLoader(Samples(sample, 3), num_workers=1, persistent_workers=True)
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    gate.put("open")
    assert torch.cat(list(loader)).tolist() == [0, 1, 2]


def test_an_exit_with_live_workers_is_quiet():
    source = """
        loaders = [ferry.DataLoader(range(99), num_workers=2, persistent_workers=persistent) for persistent in (True, False)]
        iterators = [iter(loader) for loader in loaders]
        print(*map(int, map(next, iterators)))
    """
    result = subprocess.run(program(source), capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stdout) == (0, "0 0\n")
    assert "Exception" not in result.stderr and "Traceback" not in result.stderr, result.stderr


def test_workers_that_have_started_end_if_another_cannot_start():
    class Failing(type(QUICKEST)):
        def Process(self, **options):
            if multiprocessing.active_children():
                raise OSError("no more processes")
            return QUICKEST.Process(**options)

    with pytest.raises(OSError, match="no more processes"):
        list(ferry.DataLoader(range(4), num_workers=2, multiprocessing_context=Failing()))
    assert not multiprocessing.active_children()
