"""What the tests share. It imports no array library, so that children start quickly."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty

import tensorferry as ferry

FORK = multiprocessing.get_context("fork")
SPAWN = multiprocessing.get_context("spawn")
# Far longer than anything takes, yet shorter than a test's own limit.
PATIENCE = 120


def start(target, *args, context=FORK):
    process = context.Process(target=target, args=args)
    process.start()
    return process


def finish(*processes):
    for process in processes:
        process.join(PATIENCE)
        assert process.exitcode == 0


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s; stats: {ferry.stats()}"
        time.sleep(0.01)


def in_use():
    return ferry.stats()["host_bytes_in_use"]


def program(source):
    """The command that runs `source` in a new interpreter, with `ferry` and these helpers imported."""
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
    return [
        sys.executable,
        "-c",
        f"{prelude}import tensorferry as ferry\nfrom helpers import *\n{textwrap.dedent(source)}",
    ]


def run(source, wrapper=(), **environment):
    """Runs `source` in a new interpreter, and so in a new group. Returns what it printed."""
    command = [*wrapper, *program(source)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def _echo(requests, replies):
    while True:
        message = requests.get()
        replies.put(message)
        del message


@contextmanager
def echo_process(context=SPAWN):
    """A function that sends its argument to another process, and returns what that process sends back."""
    requests, replies = ferry.Queue(), ferry.Queue()
    process = start(_echo, requests, replies, context=context)

    def echo(message):
        requests.put(message)
        while process.is_alive():
            with suppress(Empty):
                return replies.get(timeout=1)
        raise AssertionError("the echo process died")

    try:
        yield echo
    finally:
        process.kill()
        process.join()


def through_queue(message, **options):
    queue = ferry.Queue()
    queue.put(message, **options)
    return queue.get(timeout=PATIENCE)
