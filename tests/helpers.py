"""What the tests share. It imports no array library, so that children start quickly."""

import functools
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

WINDOWS = sys.platform == "win32"
if WINDOWS:
    import on_windows as system
else:
    import on_posix as system

in_child, exit_code, kill, has_ended, resident = (
    system.in_child,
    system.exit_code,
    system.kill,
    system.has_ended,
    system.resident,
)
SPAWN = multiprocessing.get_context("spawn")
# The quickest way to start a process. `FORK` and `fork` are for tests of fork itself.
QUICKEST = SPAWN if WINDOWS else multiprocessing.get_context("fork")
FORK, fork = (None, None) if WINDOWS else (QUICKEST, system.fork)
METHODS = ["spawn"] if WINDOWS else ["fork", "spawn"]
# Whether to run at full size the tests that start many processes, each of which Windows makes slow.
THOROUGH = not WINDOWS or bool(os.environ.get("TENSORFERRY_TEST_THOROUGH"))
# Far longer than anything takes, yet shorter than a test's own limit.
PATIENCE = 120
SIMULATOR = str(Path(__file__).parent.parent / system.SIMULATOR)


def start(target, *args, context=QUICKEST):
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


def run(source, wrapper=(), seconds=PATIENCE, **environment):
    """Runs `source` in a new interpreter, and so in a new group. Returns what it printed."""
    command = [*wrapper, *program(source)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=seconds)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def isolated(**environment):
    """Runs a test in a new interpreter with `environment`. Its parameters must have a literal `repr`."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**parameters):
            run(
                f"import {test.__module__} as tests; tests.{test.__name__}.__wrapped__(**{parameters!r})", **environment
            )

        return launch

    return decorate


def simulated(**environment):
    """As `isolated`, on the simulated driver."""
    return isolated(TENSORFERRY_CUDA_DRIVER=SIMULATOR, **environment)


def small_container():
    """A wrapper for `run` that gives it a /dev/shm of 1 MiB and 256 descriptors. Windows has neither limit."""
    if WINDOWS:
        return []
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        import pytest

        pytest.skip("this user may not make a mount namespace")
    return [*unshare, "sh", "-c", 'mount -t tmpfs -o size=1m tmpfs /dev/shm && ulimit -n 256 && exec "$@"', "sh"]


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


def keeper_address(queue=None):
    """Where a queue's keeper listens. A ticket starts with a tag and the group's name."""
    ticket, _ = ferry._native.issue_ticket(queue or ferry.Queue(), None)
    ferry._native.open_ticket(ticket)
    return system.door_of(bytes.fromhex(ticket[2:34])[::-1].hex())


def keeper_pid(queue=None):
    return system.doorkeeper(keeper_address(queue))


ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
ON_LOOPBACK |= {} if WINDOWS else {"GLOO_SOCKET_IFNAME": "lo"}


def torchrun(folder, ranks, machines=1):
    """A launcher's command. Launchers meet through a file, because PyTorch's TCP store listens on every interface."""
    sizes = [f"--nnodes={machines}", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/agents"]
    return [sys.executable, "-m", "torch.distributed.run", *sizes, *rendezvous, "--rdzv-id=test"]
