"""Fork, exec and threads."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorferry as ferry
from helpers import PATIENCE, eventually, exit_code, fork, in_use, run, through_queue

forks, executes = pytest.mark.posix("fork"), pytest.mark.posix("exec")


def pass_messages(size, count=1000):
    q = ferry.Queue()
    for _ in range(count):
        q.put(np.zeros(size))
        assert not q.get().any()


@pytest.mark.parametrize("size", [10, 10_000])
@pytest.mark.parametrize("dropper", ["parent", "child"])
@forks
def test_a_view_keeps_its_values_when_the_other_side_of_a_fork_drops_the_tensor(size, dropper):
    views, done = [through_queue(np.arange(size, dtype=float))[1:]], ferry.Queue()

    def drop():
        views.clear()
        pass_messages(size)
        done.put(None)

    def keep():
        done.get(timeout=PATIENCE)
        assert (views[0] == np.arange(1, size)).all()

    child = fork(drop if dropper == "child" else keep)
    (drop if dropper == "parent" else keep)()
    assert exit_code(child) == 0


@forks
def test_a_grandchild_holds_what_it_inherited_after_its_parent_has_gone():
    held, go, verdict = [through_queue(np.ones(10_000))], ferry.Queue(), ferry.Queue()
    assert exit_code(fork(lambda: fork(lambda: verdict.put(go.get() and bool(held[0].all()))))) == 0
    held.clear()
    pass_messages(10_000)
    assert in_use() > 0
    go.put(True)
    assert verdict.get(timeout=PATIENCE)


@forks
def test_a_fork_with_no_descriptor_to_spare_still_keeps_the_childs_values():
    run("""
        import numpy as np, resource
        q, (dropped, go) = ferry.Queue(), os.pipe()
        held = through_queue(np.ones(10_000))
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))

        def child():
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            os.read(dropped, 1)
            assert held.all() and through_queue(held).all()

        pid = fork(child)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        del held
        for _ in range(100):
            assert not through_queue(np.zeros(10_000)).any()
        os.write(go, b"x")
        assert exit_code(pid) == 0
    """)


@forks
def test_fork_while_other_threads_send_receive_and_wait():
    run("""
        import numpy as np, threading
        busy, idle, results, running = ferry.Queue(2), ferry.Queue(), ferry.Queue(), [True]

        def churn(size):
            while running:
                busy.put(np.ones(size))
                assert busy.get().all()

        threads = [threading.Thread(target=churn, args=(size,)) for size in (10, 100_000)]
        threads.append(threading.Thread(target=idle.get))
        for thread in threads:
            thread.start()
        for number in range(200):
            assert exit_code(fork(lambda: results.put(through_queue(np.full(50_000, number))))) == 0
            assert (results.get() == number).all()
        running.clear()
        idle.put(None)
        for thread in threads:
            thread.join()
        assert in_use() == 0
    """)


def test_threads_share_one_queue():
    q, barrier = ferry.Queue(maxsize=3), threading.Barrier(8)

    def work(index):
        barrier.wait()
        if index < 4:
            return [q.put(np.full(3000 * (number % 3) + 1, 500 * index + number)) for number in range(500)] and []
        return [int(q.get(timeout=PATIENCE)[-1]) for _ in range(500)]

    with ThreadPoolExecutor(8) as pool:
        assert sorted(number for numbers in pool.map(work, range(8)) for number in numbers) == list(range(2000))


def test_closing_a_queue_does_not_disturb_a_thread_that_waits_on_it():
    q = ferry.Queue()
    other = through_queue(q)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(q.get, timeout=PATIENCE)
        threading.Event().wait(0.2)
        q.close()
        other.put(1)
        assert waiting.result() == 1


@executes
def test_an_executed_program_inherits_no_descriptor_and_no_membership():
    run("""
        import numpy as np
        held = through_queue(np.ones(100_000))
        listing = ["sh", "-c", "ls -l /proc/$$/fd; read line"]
        for options in [{}, {"preexec_fn": int}]:
            with subprocess.Popen(listing, stdin=subprocess.PIPE, stdout=subprocess.PIPE, close_fds=False, **options) as child:
                eventually(lambda: ferry.stats()["members"] == 1)
                output = child.communicate(b"\\n")[0]
            assert b"pipe" in output and b"socket" not in output and b"memfd" not in output
    """)


@executes
def test_a_member_that_executes_a_program_releases_what_it_held():
    held = [through_queue(np.ones(100_000))]
    child = fork(lambda: os.execv(sys.executable, [sys.executable, "-c", "import time; time.sleep(600)"]))
    try:
        held.clear()
        eventually(lambda: in_use() == 0)
    finally:
        os.kill(child, 9)
        exit_code(child)


@pytest.mark.gpu
@forks
def test_pinned_batches_survive_forks_and_workers_forked_after_pinning_work():
    run("""
        import torch
        data = torch.arange(64.0)[:, None].repeat(1, 50_000)
        loader = ferry.DataLoader(data, batch_size=2, num_workers=2, pin_memory=True)

        def pass_messages():
            for _ in range(1000):
                assert not through_queue(torch.zeros(100_000)).numpy().any()

        for dropper in ["parent", "child"]:
            views, done = [next(iter(loader))[1]], ferry.Queue()
            assert views[0].is_pinned()
            drop = lambda: (views.clear(), pass_messages(), done.put(0))
            keep = lambda: done.get() or (views[0].numpy() == 1).all() or 1 / 0
            child = fork(lambda: (torch.set_num_threads(1), (drop if dropper == "child" else keep)()))
            (drop if dropper == "parent" else keep)()
            assert exit_code(child) == 0
        for _ in range(3):
            assert torch.equal(torch.cat([batch.cuda(non_blocking=True) for batch in loader]).cpu(), data)
    """)


@forks
def test_a_process_that_closes_every_descriptor_keeps_its_values():
    held, (dropped, go) = [through_queue(np.full(10_000, 7.0))], os.pipe()

    def daemonise():
        os.dup2(dropped, 0)
        os.closerange(3, 1 << 16)
        assert os.read(0, 1) and (held[0] == 7).all()

    child = fork(daemonise)
    held.clear()
    pass_messages(10_000, count=5000)
    assert in_use() > 0
    os.write(go, b"x")
    assert exit_code(child) == 0


@forks
def test_a_fork_does_not_keep_a_keeper_thread_from_repairing_the_lock_that_it_needs():
    run("""
        import numpy as np, signal
        ferry._native.set_keeper_command([])
        held = through_queue(np.ones(10_000))
        owner = fork(lambda: (ferry._native.halt_at(1, True), ferry.empty(10_000, "uint8")))
        os.waitpid(owner, os.WUNTRACED)
        with subprocess.Popen(["sh", "-c", f"sleep 0.3; kill -9 {owner}"]):
            assert exit_code(fork(lambda: held.all() or 1 / 0)) == 0
        assert exit_code(owner) == -signal.SIGKILL
    """)
