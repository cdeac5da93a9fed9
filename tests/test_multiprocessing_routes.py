"""The queues, pipes, pools and processes of `tensorferry.multiprocessing` under kills and closes. No PyTorch is needed."""

import multiprocessing.connection
import multiprocessing.pool
import os
import pickle
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from queue import Full

import pytest

import tensorferry as ferry
import tensorferry.multiprocessing as mp
from helpers import PATIENCE, WINDOWS, eventually, finish, has_ended, in_use, run, start

SPAWN = mp.get_context("spawn")
QUICKEST = SPAWN if WINDOWS else mp.get_context("fork")


def filled(value, size=1 << 20):
    tensor = ferry.empty(size, "uint8")
    memoryview(tensor)[:] = bytes([value]) * size
    return tensor


def value_of(tensor):
    (value,) = set(bytes(tensor))
    return value


def test_importing_it_loads_no_pytorch_and_starts_nothing():
    run("""
        from tensorferry.multiprocessing import *
        assert "torch" not in sys.modules and ferry.stats()["members"] == 0
    """)


class Worker(SPAWN.Process):
    def __init__(self, tensor):
        super().__init__()
        self.tensor, self.work = tensor, self.fill

    def fill(self):
        memoryview(self.tensor)[0] = 9

    def run(self):
        assert self.work.__self__ is self
        self.work()


def test_a_process_subclass_may_refer_to_itself():
    worker = Worker(filled(0, 1))
    worker.start()
    finish(worker)
    assert value_of(worker.tensor) == 9


def report(tensor, q):
    q.put(value_of(tensor))


def start_a_child_and_vanish(q):
    SPAWN.Process(target=report, args=(filled(5), q)).start()
    os._exit(0)


@pytest.mark.posix("way to start a child whose parent has ended")
def test_process_arguments_outlive_the_parent():
    q = SPAWN.Queue()
    parent = start(start_a_child_and_vanish, q, context=SPAWN)
    assert q.get(timeout=PATIENCE) == 5
    finish(parent)


class FoundsAGroup:
    def __reduce__(self):
        return filled, (3,)


def send_on_all(tensor, q, simple, end):
    q.put(tensor)
    simple.put([tensor, bytes(1 << 20)])
    end.send(tensor)


def test_messages_outlive_a_sender_that_founded_its_own_group():
    q, simple, (reader, writer) = SPAWN.Queue(), SPAWN.SimpleQueue(), SPAWN.Pipe(False)
    members = ferry.stats()["members"]
    # The standard library's process unpickles its arguments in order, so the tensor comes before any queue.
    finish(start(send_on_all, FoundsAGroup(), q, simple, writer, context=multiprocessing.get_context("spawn")))
    tensors = [q.get_nowait(), simple.get()[0], reader.recv()]
    assert [value_of(tensor) for tensor in tensors] == [3, 3, 3] and ferry.stats()["members"] == members + 1


def test_unread_messages_go_with_their_pipe_or_queue():
    before = in_use()
    ends, q, simple = mp.Pipe(), mp.Queue(), mp.SimpleQueue()
    for send in [ends[0].send, ends[1].send, q.put, simple.put]:
        send(filled(1))
    assert in_use() == before + (4 << 20)
    for each in [*ends, q, simple]:
        each.close()
    eventually(lambda: in_use() == before)


def test_a_sender_that_finds_its_pipe_broken_drops_the_unread_messages():
    before, (reader, writer) = in_use(), mp.Pipe(False)
    writer.send(filled(1))
    reader.close()
    with pytest.raises(BrokenPipeError):
        writer.send(filled(2, 1))
    eventually(lambda: in_use() < before + (1 << 20))


def send_many(end, value):
    for index in range(100):
        end.send((index, filled(value, 1) if index % 3 else value))


def test_wait_serves_pipes_that_several_processes_write_to():
    pipes = [QUICKEST.Pipe(False) for _ in range(2)]
    senders = [start(send_many, pipes[value // 2][1], value, context=QUICKEST) for value in range(3)]
    readers, seen = [reader for reader, _ in pipes], {value: [] for value in range(3)}
    for _, writer in pipes:
        writer.close()
    while readers:
        for reader in multiprocessing.connection.wait(readers):
            try:
                index, sent = reader.recv()
                seen[value_of(sent) if index % 3 else sent].append(index)
            except EOFError:
                readers.remove(reader)
    finish(*senders)
    assert seen == {value: list(range(100)) for value in range(3)}


def test_a_message_read_as_bytes_can_be_unpickled_later_but_once():
    reader, writer = mp.Pipe(False)
    for value in range(3):
        writer.send(filled(value, 1))
    skipped = reader.recv_bytes()
    assert [value_of(reader.recv()), value_of(pickle.loads(skipped)), value_of(reader.recv())] == [1, 0, 2]
    with pytest.raises(ferry.MessageLost, match="earlier read"):
        pickle.loads(skipped)


def test_an_end_that_was_sent_still_carries_tensors():
    q, (mine, theirs) = mp.Queue(), mp.Pipe()
    mine.send(filled(4))
    q.put(theirs)
    theirs.close()
    with q.get(timeout=PATIENCE) as arrived:
        assert value_of(arrived.recv()) == 4


def announce_and_call(started, function):
    started.put(None)
    function()


@pytest.mark.parametrize("name", ["Queue", "SimpleQueue", "JoinableQueue"])
def test_a_killed_waiter_holds_up_nobody(name):
    q, started = getattr(QUICKEST, name)(), QUICKEST.Queue()
    if name == "JoinableQueue":
        q.put(0)
        q.get()
    waiter = start(announce_and_call, started, q.join if name == "JoinableQueue" else q.get, context=QUICKEST)
    started.get(timeout=PATIENCE)
    time.sleep(0.05)
    waiter.kill()
    waiter.join()
    q.put(1)
    assert q.get() == 1
    if name == "JoinableQueue":
        q.task_done()
        q.task_done()
        q.join()


def test_a_refused_put_is_no_task():
    q = mp.JoinableQueue(1)
    q.put(1)
    with pytest.raises(Full):
        q.put(2, timeout=0.01)
    q.task_done()
    q.join()
    with pytest.raises(ValueError, match="too many times"):
        q.task_done()


def test_a_simple_queue_holds_up_a_sender_that_is_far_ahead():
    q = mp.SimpleQueue()
    sender = threading.Thread(target=lambda: [q.put(bytes([i]) * (1 << 20)) for i in range(20)])
    sender.start()
    sender.join(0.3)
    assert sender.is_alive()
    assert [q.get()[0] for _ in range(20)] == list(range(20))
    sender.join()


def test_a_pool_survives_the_kill_of_its_idle_workers():
    with QUICKEST.Pool(1) as pool:
        pool.apply(os.getpid)
        (worker,) = mp.active_children()
        worker.kill()
        eventually(lambda: has_ended(worker.pid))
        assert value_of(pool.apply_async(filled, [6]).get(PATIENCE)) == 6


def nap(_tensor):
    time.sleep(PATIENCE)


def test_a_pool_reads_an_endless_input_only_so_far_and_terminating_frees_it():
    before, taken = in_use(), []

    def endless():
        while True:
            taken.append(None)
            yield filled(1, 10_000)

    with QUICKEST.Pool(1) as pool:
        pool.imap(nap, endless())
        eventually(lambda: len(taken) > 500)
        time.sleep(0.2)
        assert len(taken) < 600
    eventually(lambda: in_use() <= before)


def own_a_pool(q):
    pool = QUICKEST.Pool(2)
    pool.apply(os.getpid)
    q.put([worker.pid for worker in mp.active_children()])
    time.sleep(PATIENCE)


def test_a_pools_workers_end_when_its_process_is_killed():
    q = QUICKEST.Queue()
    owner = start(own_a_pool, q, context=QUICKEST)
    workers = q.get(timeout=PATIENCE)
    owner.kill()
    eventually(lambda: all(map(has_ended, workers)), 60)


def test_the_standard_librarys_pool_runs_on_our_context():
    with multiprocessing.pool.Pool(1, context=QUICKEST) as pool:
        assert pool.map(value_of, pool.map(filled, range(4))) == [0, 1, 2, 3]


def test_an_executor_replaces_its_workers_and_notices_a_death():
    with ProcessPoolExecutor(1, SPAWN, max_tasks_per_child=1) as executor:
        assert executor.submit(value_of, executor.submit(filled, 8).result(PATIENCE)).result(PATIENCE) == 8
        with pytest.raises(BrokenProcessPool):
            executor.submit(os._exit, 1).result(PATIENCE)


def test_a_pool_that_is_left_running_does_not_hold_up_the_exit():
    assert (
        run("import tensorferry.multiprocessing as mp; pool = mp.Pool(1); print(pool.map(abs, [-1]))").strip() == "[1]"
    )
