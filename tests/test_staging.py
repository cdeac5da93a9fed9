"""The staged CUDA transport, and the choice of it, on a simulated driver with the faults of Windows and WSL2."""

import multiprocessing
import os
import queue
from pathlib import Path

import numpy as np
import psutil
import pytest

import driver
import tensorferry as ferry
from driver import Exporter, on_gpu, values
from helpers import (
    PATIENCE,
    SIMULATOR,
    SPAWN,
    eventually,
    exit_code,
    finish,
    in_child,
    isolated,
    keeper_pid,
    run,
    start,
    system,
    through_queue,
)
from test_devices import drop_under_a_late_read, send_late

# The second makes Linux count as WSL2.
AS_USERS_HAVE_IT = {
    "TENSORFERRY_CUDA_TRANSPORT": "auto",
    "WSL_DISTRO_NAME": "test",
    "TENSORFERRY_CUDA_DRIVER": SIMULATOR,
}
on_wddm = isolated(**AS_USERS_HAVE_IT)
# For each profile, why memory cannot be shared under it.
PROFILES = {
    "zeroing-export": None,
    "limited-pinning": None,
    "shifted-addresses": None,
    "import-fails": "cuMemImportFromShareableHandle failed",
    "import-zeros": "imported memory held zeros",
    "import-hangs": "did not end within 3s",
    "no-vmm": "cannot export",
}
NINE = [[number, 2 * number] for number in range(1, 10)]


def produce_nine(q, done, refusal):
    """The tensors are parts of one allocation of another library's, as PyTorch's are. They go before and after the test."""
    with driver.context(0):
        pool = driver.allocate([*NINE, [-1, -2]])
    *sent, never_sent = (ferry.asarray(Exporter(pool + 8 * index, (2,))) for index in range(10))
    for tensor in sent:
        q.put(tensor)
    if refusal is None:
        q.put(ferry.share(sent[0]))
    else:
        with pytest.raises(ferry.CudaError, match=f"cannot share memory on cuda:0.*{refusal}.*deliver copies"):
            ferry.share(sent[0])
        q.put(sent[0])
    for tensor in sent:
        q.put(tensor)
    done.get()
    assert [values(tensor) for tensor in sent] == NINE and values(never_sent) == [-1, -2]


def consume_nine(q, refusal):
    received = [q.get(timeout=PATIENCE) for _ in range(19)]
    assert [values(tensor) for tensor in received] == [*NINE, NINE[0], *NINE]
    assert {tensor.device for tensor in received} == {"cuda:0"} and received[9].is_shared() == (refusal is None)
    assert [tensor._is_in_arena() for tensor in received[10:]] == [refusal is None] * 9


@pytest.mark.parametrize("profile", PROFILES)
@on_wddm
def test_nine_tensors_are_right_on_both_sides(profile):
    os.environ["SIMULATED_PROFILE"] = profile
    os.environ["TENSORFERRY_TEST_TRIAL_SECONDS"] = "3" if profile == "import-hangs" else str(PATIENCE)
    q, done = ferry.Queue(), ferry.Queue()
    producer = start(produce_nine, q, done, PROFILES[profile], context=SPAWN)
    finish(start(consume_nine, q, PROFILES[profile], context=SPAWN))
    done.put(None)
    finish(producer)


@on_wddm
def test_the_zeroing_profile_does_wipe_a_legacy_export_and_its_neighbours():
    for profile, expected in [("", [1, 2, 3, 4]), ("zeroing-export", [0] * 4)]:
        os.environ["SIMULATED_PROFILE"] = profile
        with driver.context(0):
            driver.call("cuIpcGetMemHandle", bytes(64), (address := driver.allocate([1, 2, 3, 4])) + 8)
            assert driver.read(address, 4) == expected


@isolated(**AS_USERS_HAVE_IT | {"SIMULATED_PROFILE": "import-zeros", "TENSORFERRY_CUDA_TRANSPORT": "shared"})
def test_forcing_the_shared_transport_skips_the_test_that_would_have_seen_the_zeros():
    q = ferry.Queue()
    finish(start(send, q, [7], context=SPAWN))
    assert values(q.get()) == [0]


def send(q, numbers):
    q.put(on_gpu(numbers, 0))


def mixed_message():
    large = np.random.default_rng(0).integers(1 << 30, size=(1500, 1001), dtype=np.int32)
    source = on_gpu(large, 0)
    strided = ferry.asarray(Exporter(source.data_ptr + 4, (3, 2), strides=(8, 4004)))
    tensors = [
        on_gpu([], 0),
        on_gpu(5, 1),
        source,
        strided,
        *(on_gpu([number] * 99, 0) for number in range(40)),
        source,
    ]
    expected = [
        np.zeros(0),
        np.array(5),
        large,
        large[:2, 1:7:2].T,
        *(np.full(99, number) for number in range(40)),
        large,
    ]
    return tensors, expected


@pytest.mark.parametrize(
    "refused", ["cuStreamWriteValue32_v2:801", "cuMemCreate:801", "cuIpcGetMemHandle:801", "cuMemHostRegister_v2:2"]
)
@on_wddm
def test_any_message_arrives_without_stream_writes_exports_or_pinning(refused):
    os.environ["SIMULATED_FAIL"] = refused
    tensors, expected = mixed_message()
    for device in [None, "cpu", 2]:
        q = ferry.Queue()
        q.put({"tensors": tensors, "host": np.ones(100_000), "queue": q})
        message = q.get(device=device)
        for received, sent, array in zip(message["tensors"], tensors, expected, strict=True):
            assert received.device == {None: sent.device, "cpu": "cpu", 2: "cuda:2"}[device]
            assert np.array_equal(received.to("cpu").numpy(), array)
        assert message["tensors"][2] is message["tensors"][-1] and message["host"].all()


@on_wddm
def test_staging_pins_little_and_gives_its_memory_back():
    os.environ["SIMULATED_PROFILE"] = "limited-pinning"
    source = np.arange(20 << 20, dtype=np.int32)
    for _ in range(3):
        assert np.array_equal(through_queue(ferry.asarray(source, device=0)).to("cpu").numpy(), source)
    assert 0 < driver.make("simulatedPinnedBytes") <= 12 << 20 and ferry.stats()["device_bytes_reserved"] > 0
    eventually(lambda: ferry.stats()["device_bytes_reserved"] == ferry.stats()["host_bytes_in_use"] == 0)
    with driver.context(0):
        driver.call(
            "cuMemGetInfo_v2", driver.byref(free := driver.c_uint64()), driver.byref(total := driver.c_uint64())
        )
    assert free.value == total.value


@pytest.mark.parametrize("without", ["", "send-fence"])
@on_wddm
def test_put_does_not_wait_and_its_snapshot_is_in_stream_order(without):
    os.environ["TENSORFERRY_TEST_WITHOUT"] = without
    q, other = ferry.Queue(), ferry.Queue()
    with driver.context(0):
        source, seven, nine = (driver.allocate([value]) for value in (0, 7, 9))
        tensor, elsewhere = ferry.asarray(Exporter(source, (1,))), on_gpu([3], 1)
        driver.delay(seconds=2)
        driver.call("cuMemcpyAsync", source, seven, 4, 0)
        q.put(tensor)
        driver.call("cuMemcpyAsync", source, nine, 4, 0)
    if not without:
        other.put(elsewhere)
        assert values(other.get(timeout=PATIENCE)) == [3]
        with pytest.raises(queue.Empty):
            q.get_nowait()
    assert values(q.get(timeout=PATIENCE)) == ([0] if without else [7])


@pytest.mark.parametrize("without", ["", "release-fence"])
@on_wddm
def test_a_dropped_tensor_waits_for_work_on_every_stream(without):
    drop_under_a_late_read(without)


@on_wddm
def test_a_copy_that_is_still_queued_when_its_sender_ends():
    for ending in ["exit", "kill", "fault"]:
        q = ferry.Queue()
        sender = start(send_late, q, ending, PATIENCE, context=SPAWN)
        if ending == "exit":
            assert values(q.get(timeout=PATIENCE)) == [7]
        else:
            with pytest.raises(ferry.MessageLost):
                q.get(timeout=PATIENCE / 2)
        assert q.get(timeout=PATIENCE) == "after"
        sender.kill()
        eventually(lambda: ferry.stats()["host_bytes_in_use"] == 0)
        ferry._native.audit()


@on_wddm
def test_a_consumer_with_no_room_or_no_gpu_leaves_the_message():
    q = ferry.Queue()
    assert exit_code(in_child(lambda: (q.put(on_gpu(np.ones(10 << 20), 1)), ferry._native.finish_sends()))) == 0

    def blind():
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        with pytest.raises(ferry.DeviceUnavailable, match="GPU-a1a1a1a1"):
            q.get()

    assert exit_code(in_child(blind)) == 0
    os.environ["SIMULATED_BYTES"] = str(64 << 20)
    held = on_gpu(np.zeros(10 << 20), 1)
    with pytest.raises(MemoryError, match=r"40\.0 MiB on cuda:1"):
        q.get()
    del held
    assert q.get().to("cpu").numpy().all() and ferry.cuda.active_contexts() == [1]


@on_wddm
def test_a_driver_that_gives_no_more_streams_loses_no_message():
    source, q = on_gpu([1], 0), ferry.Queue()
    os.environ["SIMULATED_FAIL"] = "cuStreamCreate:2"
    q.put(source)
    assert values(q.get(timeout=PATIENCE)) == [1]


@on_wddm
def test_a_gpu_that_is_never_idle_takes_its_retired_memory_back():
    with driver.context(0):
        driver.delay(driver.new_stream(), PATIENCE)
        source = ferry.asarray(Exporter(driver.allocate(np.ones(1 << 20)), (1 << 20,)))
    q = ferry.Queue()
    for count in range(1, 5):
        q.put(source)
        eventually(lambda: ferry.stats()["device_bytes_in_use"] == 0)
        ferry.trim()
        assert q.qsize() == count and ferry.stats()["device_bytes_reserved"] == 16 << 20


def consume_all(q, results):
    while (tensor := q.get()) is not None:
        results.put(set(values(tensor)).pop())
    del tensor
    eventually(lambda: ferry.stats()["device_bytes_in_use"] == 0)


@on_wddm
def test_competing_consumers_each_get_their_own_messages_and_keep_no_room():
    q, results = ferry.Queue(4), ferry.Queue()
    consumers = [start(consume_all, q, results, context=SPAWN) for _ in range(3)]
    for message in [*(on_gpu([number] * (1 + number), 0) for number in range(300)), None, None, None]:
        q.put(message)
    finish(*consumers)
    assert sorted(results.get_nowait() for _ in range(300)) == list(range(300))


@isolated(**AS_USERS_HAVE_IT | {"TENSORFERRY_CUDA_TRANSPORT": " Staged "})
def test_forcing_staging_refuses_every_alias_and_says_why():
    q = ferry.Queue()

    def sharer():
        os.environ["TENSORFERRY_CUDA_TRANSPORT"] = "shared"
        q.put(ferry.empty(1, "int8", "cuda"))
        ferry._native.finish_sends()

    assert exit_code(in_child(sharer)) == 0
    for alias in [
        lambda: ferry.empty(1, "int8", "cuda"),
        lambda: ferry.share(on_gpu([1], 0)),
        ferry.cuda.mem_pool,
        q.get,
    ]:
        with pytest.raises(ferry.CudaError, match="TENSORFERRY_CUDA_TRANSPORT is 'staged'"):
            alias()
    assert q.qsize() == 1 and ferry.share(np.ones(3)).all()


@isolated(**AS_USERS_HAVE_IT | {"TENSORFERRY_CUDA_TRANSPORT": "fast"})
def test_an_unknown_transport_is_named():
    with pytest.raises(ValueError, match=r"TENSORFERRY_CUDA_TRANSPORT must be.*fast"):
        on_gpu([1], 0)


def contexts_in(log):
    return [line.split()[0] for line in Path(log).read_text().splitlines() if "context" in line]


def test_the_test_runs_once_for_a_group_and_only_when_an_alias_is_asked_for(tmp_path):
    run("""
        from test_staging import *
        log, q = os.environ["SIMULATED_LOG"], ferry.Queue()
        assert values(through_queue(on_gpu([1], 0))) == [1] and contexts_in(log) == [str(os.getpid())]
        ferry.empty(1, "int8", "cuda")
        assert len(contexts_in(log)) == 3
        finish(start(share_one, q, context=SPAWN))
        assert q.get().is_shared() and len(contexts_in(log)) == 4
        assert all(has_ended(int(pid)) for pid in contexts_in(log)[1:])
    """, **AS_USERS_HAVE_IT, SIMULATED_LOG=str(tmp_path / "log"))  # fmt: skip


def share_one(q):
    q.put(ferry.empty(1, "int8", "cuda"))


class Images:
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return np.full((3, 128, 128), index, np.int32)


def measure_loader(workers, epochs, is_persistent=True):
    """The most GPU memory that a loader took; and after each epoch, bytes in the arena and here, and handles."""
    loader = ferry.DataLoader(Images(), 4, num_workers=workers, device="cuda", persistent_workers=is_persistent)
    most, history = 0, []
    for _ in range(epochs):
        for index, batch in enumerate(loader):
            assert driver_read(batch) == [4 * index]
            most = max(most, ferry.stats()["device_bytes_reserved"])
        del batch
        pids = [os.getpid(), keeper_pid(), *(child.pid for child in multiprocessing.active_children())]
        memory = ferry.stats()["host_bytes_reserved"], psutil.Process().memory_info().rss
        history.append((*memory, *(system.open_handles(pid) for pid in pids)))
    return most, np.array(history)


def assert_flat(history):
    """A leak raises even the least of the later values above the most of the earlier ones."""
    early, late = np.array_split(history[len(history) // 5 :], 2)
    assert (late.min(0) <= early.max(0) + ([8 << 20, 2 << 20] + [0] * (history.shape[1] - 2))).all(), history


def driver_read(batch):
    with driver.context(0):
        return driver.read(batch.data_ptr, 1)


def test_loader_workers_cost_no_context_or_gpu_memory_and_fifty_epochs_leak_nothing(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    run("""
        from test_staging import *
        with_one, _ = measure_loader(1, 3)
        with_eight, history = measure_loader(8, 50)
        assert 0 < with_eight <= with_one and contexts_in(os.environ["SIMULATED_LOG"]) == [str(os.getpid())]
        assert_flat(history)
        assert_flat(measure_loader(1, 50 if THOROUGH else 10, is_persistent=False)[1])
    """, **AS_USERS_HAVE_IT, SIMULATED_LOG=str(tmp_path / "log"), PYTHONPATH=path)  # fmt: skip
