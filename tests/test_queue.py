"""The interface of `multiprocessing.Queue`, between real processes."""

import pickle
import queue
import subprocess
import threading
import time

import numpy as np
import pytest

import tensorferry as ferry
from helpers import PATIENCE, SPAWN, eventually, finish, in_use, program, run, start, system, through_queue


def produce(q, name, count):
    for index in range(count):
        q.put((name, index, np.full([1, 3000, 70_000][index % 3], index, np.int32)))


def consume(q, results):
    seen = []
    while (message := q.get()) is not None:
        name, index, array = message
        assert (array == index).all()
        seen.append((name, index))
    results.put(seen)


def test_many_producers_and_consumers_get_each_message_once_and_in_order(context):
    q, results = ferry.Queue(maxsize=5), ferry.Queue()
    producers = [start(produce, q, name, 400, context=context) for name in range(3)]
    consumers = [start(consume, q, results, context=context) for _ in range(3)]
    finish(*producers)
    for _ in consumers:
        q.put(None)
    shares = [results.get(timeout=PATIENCE) for _ in consumers]
    finish(*consumers)
    assert sorted(seen for share in shares for seen in share) == [(name, i) for name in range(3) for i in range(400)]
    for share in shares:
        for name in range(3):
            indices = [index for sender, index in share if sender == name]
            assert indices == sorted(indices)


def test_messages_outlive_their_sender(context):
    q = ferry.Queue()
    finish(start(produce, q, "gone", 30, context=context))
    assert [int(q.get_nowait()[2][-1]) for _ in range(30)] == list(range(30))


def test_maxsize_and_the_non_blocking_calls():
    q = ferry.Queue(maxsize=2)
    assert q.empty() and not q.full() and q.qsize() == 0
    q.put_nowait(1)
    q.put(2, False)
    assert q.full() and not q.empty() and q.qsize() == 2
    for options in [{"block": False}, {"timeout": 0.01}, {"timeout": -1}, {"block": 0, "timeout": 60}]:
        with pytest.raises(queue.Full):
            q.put(np.ones(100_000), **options)
    assert in_use() == 0
    assert [q.get_nowait(), q.get(True, float("inf"))] == [1, 2]
    for options in [{"block": False}, {"timeout": 0.01}, {"timeout": -1}]:
        with pytest.raises(queue.Empty):
            q.get(**options)
    with pytest.raises(ValueError, match="NaN"):
        q.get(timeout=float("nan"))


@pytest.mark.parametrize("maxsize", [0, -1, 2**40])
def test_a_queue_without_a_limit_takes_any_number(maxsize):
    q = ferry.Queue(maxsize)
    for index in range(50_000):
        q.put_nowait(index)
    assert [q.get_nowait() for _ in range(q.qsize())] == list(range(50_000))


def test_a_timeout_is_waited_out():
    begin = time.perf_counter()
    with pytest.raises(queue.Empty):
        ferry.Queue().get(timeout=0.3)
    assert time.perf_counter() - begin >= 0.3


def test_a_closed_queue_raises_and_its_messages_stay_for_others():
    q = ferry.Queue()
    other = through_queue(q)
    q.put("kept")
    q.close()
    q.close()
    q.join_thread()
    q.cancel_join_thread()
    for call in [q.get, lambda: q.put(1)]:
        with pytest.raises(ValueError, match="closed"):
            call()
    assert other.get_nowait() == "kept"


def test_put_takes_a_snapshot():
    q = ferry.Queue()
    for size in [4, 400_000]:
        buffer = np.empty(size)
        for value in range(5):
            buffer[:] = value
            q.put(buffer)
        assert [set(q.get()) for _ in range(5)] == [{value} for value in range(5)]


def test_a_received_array_is_copied_again_unless_copy_is_false():
    received = through_queue(np.arange(100_000))
    assert not np.shares_memory(through_queue(received), received)
    passed_on = through_queue(received[10::2], copy=False)
    assert passed_on.ctypes.data == received[10:].ctypes.data
    del received
    assert (passed_on == np.arange(10, 100_000, 2)).all()


def test_a_kept_label_does_not_keep_its_images():
    _, label = through_queue((np.ones(1 << 20), np.ones(5000)))
    del _
    assert label.nbytes <= in_use() < 2 * label.nbytes


class Unbuildable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize("bad", [lambda: 0, threading.Lock(), (x for x in [])], ids=["lambda", "lock", "generator"])
def test_an_unpicklable_object_raises_in_put_and_holds_nothing(bad):
    q = ferry.Queue(maxsize=1)
    with pytest.raises((pickle.PicklingError, TypeError, AttributeError)):
        q.put([np.ones(1 << 20), bad])
    assert q.empty() and in_use() == 0
    q.put_nowait("fine")
    assert q.get() == "fine"


def test_an_object_that_cannot_be_rebuilt_raises_in_that_get_alone():
    q = ferry.Queue()
    q.put([np.ones(1 << 20), Unbuildable()])
    q.put("next")
    with pytest.raises(ValueError, match="not a number"):
        q.get()
    assert q.get() == "next" and in_use() == 0


@pytest.mark.parametrize("wait", ["q.get()", "q.put(0); q.put(1)"])
def test_ctrl_c_interrupts_a_wait_and_leaves_the_group_working(wait):
    source = f"""
        q = ferry.Queue(maxsize=1)
        try:
            print("waiting", flush=True)
            {wait}
        except KeyboardInterrupt:
            print(through_queue(bytes(50_000_000)) == bytes(50_000_000))
    """
    with subprocess.Popen(program(source), stdout=subprocess.PIPE, text=True, **system.OWN_CONSOLE) as child:
        assert child.stdout.readline() == "waiting\n"
        time.sleep(0.2)
        system.press_ctrl_c(child.pid)
        assert child.communicate(timeout=PATIENCE)[0] == "True\n"


def test_a_blocked_call_lets_other_threads_run():
    q = ferry.Queue()
    threading.Timer(0.1, q.put, ["from a thread"]).start()
    assert q.get(timeout=PATIENCE) == "from a thread"


def answer_on_enclosed_queue(q):
    q.get()["reply"].put(np.arange(50_000))


def test_a_queue_travels_in_a_message():
    q, reply = ferry.Queue(), ferry.Queue()
    q.put({"reply": reply})
    finish(start(answer_on_enclosed_queue, q, context=SPAWN))
    assert reply.get_nowait().sum() == sum(range(50_000))


def test_dropping_a_queue_releases_its_messages_and_the_queues_in_them():
    outer, inner = ferry.Queue(), ferry.Queue()
    for _ in range(600):
        inner.put(np.ones(3000))
    outer.put(inner)
    del inner
    assert in_use() > 0
    del outer
    assert in_use() == 0


def test_a_queue_works_as_a_pool_argument():
    q = ferry.Queue()
    with SPAWN.Pool(1) as pool:
        pool.apply(produce, (q, "pool", 3))
    assert [q.get_nowait()[1] for _ in range(3)] == [0, 1, 2]


def test_a_pickled_queue_opens_once_and_only_while_its_group_lives():
    data = pickle.dumps(ferry.Queue())
    assert pickle.loads(data).empty()
    with pytest.raises(ferry.HandleExpired, match="opened before"):
        pickle.loads(data)
    data = bytes.fromhex(run("import pickle; print(pickle.dumps(ferry.Queue()).hex())"))

    def has_ended():
        try:
            pickle.loads(data)
        except ferry.HandleExpired as error:
            return "group has ended" in str(error)

    eventually(has_ended)


def test_a_shared_tensor_of_another_group_is_aliased_and_outlives_its_sender():
    q = ferry.Queue()
    run(f"""
        import pickle
        mine = ferry.empty(100, "int64").numpy()
        mine[:] = 1
        pickle.loads({pickle.dumps(q)!r}).put(mine)
        mine[:] = 2
    """)
    assert (q.get_nowait() == 2).all()


def test_any_number_of_messages_can_refer_to_another_group():
    q = ferry.Queue()
    run(f"""
        import pickle
        mine, theirs = ferry.empty(1, "int8"), pickle.loads({pickle.dumps(q)!r})
        for _ in range(5000):
            theirs.put(mine)
    """)
    assert len({tensor.data_ptr for tensor in [q.get_nowait() for _ in range(5000)]}) == 1


@pytest.mark.posix("limit on descriptors")
def test_a_message_stays_queued_when_its_receiver_has_no_descriptor_for_it():
    run("""
        import pytest, resource
        q, limits = ferry.Queue(), resource.getrlimit(resource.RLIMIT_NOFILE)
        near, far = os.pipe()
        q.put(ferry._native.Handle(far))
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        with pytest.raises(OSError, match="open files"):
            q.get()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        handle = q.get_nowait()
        assert os.write(handle.fileno(), b"x") and os.read(near, 1) == b"x"
    """)
