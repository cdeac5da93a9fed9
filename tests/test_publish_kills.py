"""Publications whose readers and writer are killed, on the host and on simulated GPUs."""

import _thread
import itertools
import os
import random
import threading
import time
import uuid

import numpy as np
import pytest

import driver
import tensorferry as ferry
from driver import Exporter, on_gpu, values
from helpers import (
    PATIENCE,
    THOROUGH,
    WINDOWS,
    eventually,
    exit_code,
    has_ended,
    in_child,
    isolated,
    kill,
    simulated,
    system,
)
from test_staging import on_wddm

WORDS, TENSORS = 1 << 14, 20
SIZE = 4 * WORDS * TENSORS


def numbered(number):
    return {"number": number, "tensors": [np.full(WORDS, number, np.int32) for _ in range(TENSORS)]}


def check(version, tree):
    assert tree["number"] == version and all((tensor == version).all() for tensor in tree["tensors"])


def read_nonstop(name, progress, slot):
    """Holds two versions at most, and checks each again as it lets go of it."""
    subscriber, version, kept = ferry.attach(name, timeout=PATIENCE), 0, None
    while True:
        fresh = subscriber.wait(version) if version % 2 else subscriber.latest()
        for each in filter(None, [fresh, kept]):
            check(*each)
        assert fresh[0] >= version
        version, kept, each = fresh[0], fresh, None
        progress[slot] = 1


@isolated()
def test_readers_killed_at_random_never_see_a_mix_and_memory_stays_bounded():
    name, readers, choices = str(uuid.uuid4()), 3, random.Random(0)
    progress, stop, peak = system.shared_bytes(readers), threading.Event(), [0]
    # Started before there is anything to inherit.
    orders, answers = ferry.Queue(), ferry.Queue()

    def killer():
        start = lambda slot: in_child(lambda: read_nonstop(name, progress, slot))  # noqa: E731
        pids = [start(slot) for slot in range(readers)]
        for count in range(300 if THOROUGH else 12):
            slot = choices.randrange(readers)
            if count % 3 == 0 or WINDOWS:
                eventually(lambda slot=slot: progress[slot], PATIENCE / 2)
            time.sleep(choices.uniform(0, 0.005))
            kill(pids[slot])
            assert exit_code(pids[slot]) == system.KILLED
            # The dead reader's versions are released before its successor takes any.
            ferry.stats()
            progress[slot], pids[slot] = 0, start(slot)
        for pid in pids:
            kill(pid)
            assert exit_code(pid) == system.KILLED
        answers.put(orders.get())

    pid, publisher = in_child(killer), ferry.publish(name, numbered(1))

    def watch():
        while not stop.wait(0.001):
            peak[0] = max(peak[0], ferry.stats()["host_bytes_in_use"])

    (watcher := threading.Thread(target=watch)).start()
    orders.put("done")
    while answers.empty() and not has_ended(pid):
        publisher.update(numbered(publisher.version + 1))
    stop.set()
    watcher.join()
    assert exit_code(pid) == 0 and publisher.version > 100 and 2 * SIZE < peak[0] <= (2 * readers + 2) * SIZE
    eventually(lambda: ferry.stats()["host_bytes_in_use"] <= 2 * SIZE)
    ferry._native.audit()


@isolated()
def test_a_writer_killed_at_every_step_leaves_a_whole_version_tells_its_readers_and_frees_the_name():
    name = str(uuid.uuid4())
    for step in itertools.count(1, 1 if THOROUGH else 29):
        attached = system.shared_bytes(1)

        def write(step=step, attached=attached):
            publisher = ferry.publish(name, numbered(1))
            eventually(lambda: attached[0], PATIENCE)
            ferry._native.halt_at(step)
            publisher.update(numbered(2))

        ferry.Queue()
        pid = in_child(write)
        subscriber = ferry.attach(name, timeout=PATIENCE)
        held, attached[0] = subscriber.latest(), 1
        code = exit_code(pid)
        with pytest.raises(ferry.PublisherGone):
            subscriber.wait(2, timeout=PATIENCE)
        check(*held)
        check(*subscriber.latest())
        assert held[0] == 1 and (code == system.KILLED or subscriber.version == 2)
        del held, subscriber
        assert ferry.stats()["host_bytes_in_use"] == 0
        ferry._native.audit()
        if code == 0:
            break
    assert step > 30


def gpu_tree(number):
    weights = on_gpu(np.full((30, 40), number), 1)
    column = ferry.asarray(Exporter(weights.data_ptr + 4, (30,), strides=(160,)))
    apart = ferry.asarray(Exporter((other := on_gpu([number, 0, number, 0], 1)).data_ptr, (2,), strides=(8,)))
    small = [on_gpu([number] * (1 + index), 1) for index in range(200)]
    return {
        "weights": weights,
        "column": column,
        "apart": apart,
        "small": small,
        "host": ferry.asarray(np.int32([number])),
    }, other


def check_gpu_tree(tree, number, device, host="cpu"):
    tensors = [tree["weights"], tree["column"], tree["apart"], *tree["small"]]
    assert {tensor.device for tensor in tensors} == {device} and tree["column"].data_ptr == tree["weights"].data_ptr + 4
    assert tree["host"].device == host and [tensor.shape for tensor in tree["small"]] == [
        (1 + index,) for index in range(200)
    ]
    assert all((tensor.to("cpu").numpy() == number).all() for tensor in [*tensors, tree["host"]])


def follow_on_gpus(is_shared):
    name, orders, done = str(uuid.uuid4()), ferry.Queue(), ferry.Queue()

    def write():
        with ferry.publish(name, (kept := gpu_tree(1))[0]) as publisher:
            while number := orders.get():
                done.put(publisher.update((kept := gpu_tree(number))[0]))
        assert ferry.cuda.active_contexts() == [1] and kept

    def read_elsewhere():
        check_gpu_tree(ferry.attach(name, PATIENCE, device=2).latest()[1], 1, "cuda:2", host="cuda:2")
        assert ferry.cuda.active_contexts() == [2]
        check_gpu_tree(ferry.attach(name, device="cpu").latest()[1], 1, "cpu")

    def scribble():
        weights = ferry.attach(name).latest()[1]["weights"]
        with driver.context(1):
            assert weights.readonly == is_shared
            driver.status("cuMemcpyAsync", weights.data_ptr, driver.allocate([9]), 4, 0)
            assert driver.status("cuStreamSynchronize", 0) == (700 if is_shared else 0)

    writer = in_child(write)
    assert exit_code(in_child(read_elsewhere)) == exit_code(in_child(scribble)) == 0
    subscriber = ferry.attach(name)
    first = subscriber.latest()[1]
    for number in range(2, 6):
        orders.put(number)
        check_gpu_tree(subscriber.wait(number - 1, PATIENCE)[1], number, "cuda:1")
    orders.put(0)
    assert exit_code(writer) == 0 and ferry.cuda.active_contexts() == [1]
    check_gpu_tree(first, 1, "cuda:1")
    assert values(subscriber.latest()[1]["apart"]) == [5, 5]
    del first, subscriber
    eventually(lambda: ferry.stats()["device_bytes_in_use"] == ferry.stats()["host_bytes_in_use"] == 0)


@simulated()
def test_gpu_versions_are_shared_and_cannot_be_written():
    follow_on_gpus(is_shared=True)


@on_wddm
def test_gpu_versions_are_copies_where_memory_cannot_be_shared():
    os.environ["SIMULATED_PROFILE"] = "import-zeros"
    follow_on_gpus(is_shared=False)


@simulated()
def test_a_version_that_the_writers_own_process_has_queued_work_on_is_not_written_again():
    with driver.context(0), ferry.publish(name := str(uuid.uuid4()), on_gpu([1], 0)) as publisher:
        tensor, result, side = ferry.attach(name).latest()[1], driver.allocate([0]), driver.new_stream()
        driver.delay(side, 1)
        driver.call("cuMemcpyAsync", result, tensor.data_ptr, 4, side)
        del tensor
        for number in range(2, 6):
            publisher.update(on_gpu([number], 0))
        assert driver.read(result, 1, side) == [1]


@simulated()
def test_a_gpu_reader_makes_no_needless_context_lets_peers_read_and_leaves_dead_writers_groups():
    name = str(uuid.uuid4())

    def write(attached):
        with ferry.publish(name, [on_gpu([7], 0), on_gpu([8], 0)]):
            eventually(lambda: attached[0], PATIENCE)

    flags = [system.shared_bytes(1) for _ in range(2)]
    # Started now, while this process can still fork children that use CUDA.
    second = in_child(lambda: (eventually(lambda: flags[0][0], PATIENCE), time.sleep(1), write(flags[1])))
    for flag, pid in zip(flags, [in_child(lambda: write(flags[0])), second], strict=True):
        subscriber = ferry.attach(name, PATIENCE)
        assert subscriber.version == 1 and (pid == second or ferry.cuda.active_contexts() == [])
        with driver.context(1):
            assert driver.read(subscriber.latest()[1][0].data_ptr, 1) == [7]
        one, other = ferry.attach(name, device=2).latest()[1]
        assert ferry.share(one).is_shared() and not other.is_shared()
        flag[0], subscriber, one, other = 1, None, None, None
        assert exit_code(pid) == 0
    # Only this process's own group is left.
    eventually(lambda: ferry.trim() or ferry.stats()["members"] == 1)


@isolated()
def test_ctrl_c_ends_an_update_that_a_stopped_reader_holds_up():
    name = str(uuid.uuid4())

    def read():
        subscriber = ferry.attach(name, PATIENCE)
        ferry._native.halt_at(1, True)
        subscriber.latest()

    pid, publisher = in_child(read), ferry.publish(name, "first")
    assert system.comes_to_a_stop(pid)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        publisher.update("interrupted")
    kill(pid)
    assert (
        ferry.attach(name).latest() == (1, "first")
        and ferry.attach(name).wait(publisher.update("last") - 1)[1] == "last"
    )
