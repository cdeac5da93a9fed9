"""Any process may be killed, or stopped, at any moment."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kill_points
from helpers import METHODS, PATIENCE, THOROUGH, WINDOWS, eventually, has_ended, kill, program, run, system

HERE = Path(__file__).parent


def script(name, *arguments, **environment):
    command = [sys.executable, HERE / name, *arguments]
    seconds = 3600 if WINDOWS and THOROUGH else 2 * PATIENCE
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=seconds)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.timeout(7200)
def test_a_kill_at_every_step_of_every_operation_and_of_the_keepers_repair(tmp_path):
    steps = tmp_path / "steps"
    for arguments in [*[("kill", name) for name in kill_points.SCENARIOS], ()]:
        assert int(script("kill_points.py", *arguments, TENSORFERRY_TEST_STEPS=str(steps))) > 0
    source = "".join(path.read_text("utf-8") for path in (HERE.parent / "crates/tensorferry/src").rglob("*.rs"))
    reached, named = set(steps.read_text().splitlines()), set(re.findall(r'kill_point\("(.+?)"\)', source))
    if WINDOWS:
        assert len(reached) > len(named) / 3, reached
    else:
        assert reached == named - {"queued GPU copies"}


@pytest.mark.parametrize("name", ["put and grow", "get large"])
def test_a_stopped_process_loses_nothing_and_timeouts_still_fire(name):
    assert int(script("kill_points.py", "stop", name)) > 0


@pytest.mark.timeout(3600)
def test_random_kills():
    kills = 200 if THOROUGH else 20
    assert script("chaos.py", "--kills", str(kills)).startswith(f"{kills} kills")


@pytest.mark.gpu
def test_random_kills_with_cuda_messages():
    assert script("chaos.py", "--gpu", "--kills", "12").startswith("12 kills")


FAMILY = """
import multiprocessing, numpy as np, orphans
q, parent, reading = ferry.Queue(), os.getpid(), Path(sys.argv[2])
q.put(np.full(1 << 20, 7))
print(keeper_pid(q), flush=True)
# On Windows, `multiprocessing` cannot start a child whose parent has ended before the child reads its arguments.
arguments = orphans.Pause(parent, reading) if WINDOWS else parent, q
multiprocessing.get_context(sys.argv[1]).Process(target=orphans.carry_on, args=arguments).start()
eventually(lambda: not WINDOWS or reading.exists())
kill(parent)
"""


@pytest.mark.parametrize("method", METHODS)
def test_a_child_works_on_when_the_queues_maker_is_killed_even_as_it_starts(method, tmp_path):
    command = [*program(FAMILY), method, tmp_path / "reading"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.stdout.endswith("\nworked\n") and not result.stderr, result.stdout + result.stderr
    keeper, _ = result.stdout.split()
    assert result.returncode == system.KILLED
    eventually(lambda: has_ended(int(keeper)))


def test_killing_the_keeper_hangs_nobody_and_changes_no_tensor():
    run("""
        import numpy as np, pytest, threading
        q, got = ferry.Queue(), []
        held = through_queue(np.full(1 << 16, 7))
        waiter = threading.Thread(target=lambda: got.append(q.get()))
        waiter.start()
        keeper = keeper_pid(q)
        kill(keeper)
        eventually(lambda: has_ended(keeper))
        q.put("still works")
        waiter.join()
        assert got == ["still works"]
        with pytest.raises(ferry.KeeperLost):
            q.put(np.ones(100 << 20, np.uint8))

        if fork:
            dropped, go = os.pipe()
            child = fork(lambda: os.read(dropped, 1) and (held == 7).all() or 1 / 0)
            del held
        for _ in range(100):
            q.put(np.zeros(1 << 16))
            assert not q.get().any()
        if fork:
            os.write(go, b"x")
        assert exit_code(child) == 0 if fork else (held == 7).all()
        assert through_queue(np.ones(100 << 20, np.uint8)).all() and keeper_pid() != keeper
    """)


def test_a_stopped_keeper_delays_nothing_warm_and_timeouts_still_fire():
    run("""
        import numpy as np, pytest, queue
        q = ferry.Queue()
        through_queue(np.ones(10_000))
        keeper = keeper_pid(q)
        system.suspend(keeper)
        try:
            q.put(np.ones(10_000))
            assert q.get().all()
            with pytest.raises(queue.Full):
                q.put(np.ones(100 << 20, np.uint8), timeout=0.1)
        finally:
            system.resume(keeper)
        assert in_use() == 0
    """)


def shared_memory_of_the_machine():
    return int(re.search(r"Shmem: +(\d+)", Path("/proc/meminfo").read_text())[1]) << 10


@pytest.mark.alone
@pytest.mark.posix("/proc/meminfo or /dev/shm; test_windows.py has the counterpart")
def test_nothing_remains_after_every_process_is_killed(tmp_path):
    source = """
        import numpy as np
        q = ferry.Queue()
        q.put(np.ones(400 << 20, np.uint8))
        held = through_queue(np.ones(400 << 20, np.uint8))
        print(keeper_pid(q), keeper_address(q)[1:], fork(lambda: time.sleep(PATIENCE)), flush=True)
        time.sleep(PATIENCE)
    """
    files, memory = set(os.listdir("/dev/shm")), shared_memory_of_the_machine()
    options = {"stdout": subprocess.PIPE, "text": True, "cwd": tmp_path, "env": os.environ | {"TMPDIR": str(tmp_path)}}
    with subprocess.Popen(program(source), **options) as parent:
        keeper, address, child = parent.stdout.readline().split()
        assert shared_memory_of_the_machine() > memory + (700 << 20)
        parent.kill()
        kill(int(child))
        # The keeper does not hold the pipe open.
        assert parent.stdout.read() == ""
    eventually(lambda: has_ended(int(keeper)) and shared_memory_of_the_machine() < memory + (100 << 20))
    assert set(os.listdir("/dev/shm")) <= files and not list(tmp_path.iterdir())
    assert address not in Path("/proc/net/unix").read_text()
