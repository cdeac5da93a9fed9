"""Several GPUs, on the simulated driver: the right one is used, and no other gets a context."""

import functools
import gc
import itertools
import os
import pickle
import tempfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import driver
import helpers
import tensorferry as ferry
from driver import Exporter, on_gpu, values
from helpers import PATIENCE, WINDOWS, eventually, exit_code, fork, in_child, kill, through_queue
from test_capsules import Managed

# These are tests of the shared transport, which is not the default on Windows. `test_staging.py` has the other.
simulated = functools.partial(helpers.simulated, **({"TENSORFERRY_CUDA_TRANSPORT": "shared"} if WINDOWS else {}))


def logged():
    """Starts the driver's log. The result reads this process's lines."""
    folder = tempfile.TemporaryDirectory()  # It lasts as long as the result.
    os.environ["SIMULATED_LOG"] = str(log := Path(folder.name, "log"))
    log.touch()
    lines = lambda: [line.split(" ", 1) for line in Path(folder.name, "log").read_text().splitlines()]  # noqa: E731
    return lambda: [event for pid, event in lines() if int(pid) == os.getpid()]


def elsewhere(work, **environment):
    """Runs `work` in a child that starts before this process has used CUDA."""
    return in_child(lambda: (os.environ.update(environment), work(), ferry._native.finish_sends()))


def every_call(device):
    q, born = ferry.Queue(), ferry.empty((4, 6), "int32", device)
    tensor = on_gpu(np.arange(24).reshape(4, 6), device)
    strided = ferry.asarray(Exporter(tensor.data_ptr, (2, 3), strides=(48, 8), stream=1))
    large = ferry.asarray(np.ones(1 << 18, np.int32)).to(device)
    q.put([born, tensor, strided, large, ferry.share(strided)])
    q.put(ferry.asarray(np.arange(3)))
    results = [*q.get(), q.get(device=device), ferry.asarray(tensor, copy=True), pickle.loads(pickle.dumps(tensor))]
    results += [ferry.asarray(tensor.__dlpack__(stream=2)), ferry.asarray(tensor, device="cuda")]
    assert {result.device for result in results} == {"cuda:1"}
    assert values(results[2]) == [[0, 2, 4], [12, 14, 16]] and tensor.__cuda_array_interface__["stream"] == 1
    assert through_queue(tensor, copy=False).data_ptr == tensor.data_ptr
    q.put(large)
    assert q.get(device="cpu").numpy().all()
    with pytest.raises(MemoryError, match="cuda:1"):
        ferry.empty(1 << 31, "uint8", device)
    del results, large
    ferry.stats()
    ferry.trim()


@pytest.mark.parametrize("thread", ["main", "new"])
@pytest.mark.parametrize("aim", ["index", "guard", "set_device", "another library"])
@simulated()
def test_work_on_gpu_1_leaves_a_context_there_alone(thread, aim):
    events = logged()

    def work():
        if aim == "set_device":
            ferry.cuda.set_device(1)
        if aim in ("index", "set_device"):
            every_call("cuda:1" if aim == "index" else "cuda")
        else:
            with ferry.cuda.device("cuda:1") if aim == "guard" else driver.context(1):
                every_call("cuda")
        assert ferry._native.bound_device() is None

    work() if thread == "main" else ThreadPoolExecutor().submit(work).result()
    assert ferry.cuda.active_contexts() == [1] and events() == ["init", "context 1"]


@simulated()
def test_discovery_guards_and_host_tensors_leave_the_driver_uninitialised():
    events = logged()
    with ferry.cuda.device(3):
        assert (ferry.cuda.device_count(), ferry.cuda.current_device(), ferry.cuda.active_contexts()) == (4, 3, [])
        through_queue([np.ones(100_000), ferry.empty(3, "int8"), ferry.asarray(b"abc")])
        ferry.trim()
    os.environ["CUDA_VISIBLE_DEVICES"] = "2,0"
    assert ferry.cuda.device_count() == 2 and events() == []
    assert exit_code(in_child(lambda: values(on_gpu([1], 1)) == [1] or 1 / 0)) == 0


@simulated()
def test_the_current_device_is_the_threads_latest_choice():
    seen = []
    ferry.cuda.set_device(np.int64(2))
    thread = threading.Thread(target=lambda: seen.append(ferry.cuda.current_device()))
    thread.start()
    thread.join()
    with pytest.raises(KeyError), ferry.cuda.device(1):
        seen.append(ferry.cuda.current_device())
        with driver.context(3):
            seen.append(ferry.cuda.current_device())
            with ferry.cuda.device(0):
                seen.append(ferry.cuda.current_device())
        raise KeyError
    assert [*seen, ferry.cuda.current_device()] == [0, 1, 3, 0, 2] and ferry.cuda.active_contexts() == [3]


@simulated()
def test_a_device_out_of_range_is_named_and_takes_no_message():
    q = ferry.Queue()
    q.put("kept")
    aims = [
        ferry.cuda.set_device,
        ferry.cuda.device,
        lambda device: q.get(device=device),
        lambda device: on_gpu([1], device),
    ]
    for aim in [*aims, lambda device: ferry.empty(1, "int8", device)]:
        with pytest.raises(ferry.CudaError, match=r"cuda:4.*4 GPU"):
            aim(4)
        for device in [-1, "cuda:-1", "cuda:1.0", "gpu", True]:
            with pytest.raises(ValueError, match="device"):
                aim(device)
    assert q.get_nowait() == "kept" and ferry.cuda.active_contexts() == []


@pytest.mark.posix("fork")
@simulated()
def test_a_child_forked_after_initialisation_is_told_the_remedy_and_passes_host_messages():
    q, held = ferry.Queue(), on_gpu([5], 0)
    q.put(held)

    def child():
        for use in [lambda: ferry.empty(1, "int8", "cuda"), lambda: values(held), q.get]:
            with pytest.raises(ferry.CudaError, match="spawn"):
                use()
        assert through_queue(np.ones(100_000)).all() and ferry.cuda.active_contexts() == []

    assert exit_code(fork(child)) == 0 and values(q.get()) == [5]


def share_on_gpu_1(q, orders):
    tensor = ferry.share(on_gpu([1, 2, 3], "cuda:1"))
    q.put(tensor)
    orders.get()
    with driver.context(1):
        driver.write(tensor.data_ptr, np.array([7, 8, 9], np.int32))
    q.put("written")
    assert ferry.cuda.active_contexts() == [1]


@simulated()
def test_an_explicit_index_wins_over_the_pointer():
    q, orders = ferry.Queue(), ferry.Queue()
    rank_1 = elsewhere(lambda: share_on_gpu_1(q, orders))
    mapped = q.get(device="cuda:0", timeout=PATIENCE)
    raw = Exporter(mapped.data_ptr, (3,))
    wrapped = ferry.asarray(raw, device="cuda:0", copy=False)
    assert (wrapped.data_ptr, wrapped.device, wrapped.__dlpack_device__()) == (mapped.data_ptr, "cuda:0", (2, 0))
    for capsule in [wrapped.__dlpack__(), wrapped.__dlpack__(max_version=(1, 0))]:
        exported = Managed.tensor_in(capsule)
        assert (exported.data, exported.device_type, exported.device_id) == (mapped.data_ptr, 2, 0)
    assert values(wrapped) == [1, 2, 3]
    orders.put("write")
    assert q.get(timeout=PATIENCE) == "written" and values(wrapped) == [7, 8, 9] and exit_code(rank_1) == 0
    by_pointer = [ferry.asarray(raw), ferry.asarray(raw, device="cuda")]
    assert {(tensor.device, tensor.data_ptr) for tensor in by_pointer} == {("cuda:1", mapped.data_ptr)}
    assert ferry.cuda.active_contexts() == [0]
    assert values(by_pointer[0]) == [7, 8, 9]


@simulated()
def test_an_explicit_index_wins_for_memory_that_another_library_mapped():
    driver.call("cuInit", 0)
    c_int, size = driver.c_int, 2 << 20
    handle = driver.create(size, gpu=1)
    driver.call("cuMemMap", address := driver.make("cuMemAddressReserve", size, 0, 0, 0), size, 0, handle, 0)
    driver.call("cuMemSetAccess", address, size, (c_int * 3)(1, 0, 3), 1)
    wrapped = ferry.asarray(Exporter(address, (2,)), device="cuda:0")
    with driver.context(0):
        driver.write(address, np.array([4, 5], np.int32))
    assert (wrapped.data_ptr, wrapped.device, values(wrapped)) == (address, "cuda:0", [4, 5])
    assert ferry.asarray(Exporter(address, (2,))).device == "cuda:1" and ferry.cuda.active_contexts() == [0]


@simulated()
def test_memory_that_the_gpu_cannot_reach_is_copied_or_refused():
    with driver.context(1):
        raw = Exporter(address := driver.allocate([1, 2, 3, 4]), (2,), strides=(8,))
    copied = ferry.asarray(raw, device="cuda:2")
    assert copied.device == "cuda:2" and copied.data_ptr != address and values(copied) == [1, 3]
    for device in ["cuda:2", "cpu"]:
        with pytest.raises(ValueError, match="copy=False"):
            ferry.asarray(raw, device=device, copy=False)
    assert ferry.cuda.active_contexts() == [1, 2]


@pytest.mark.parametrize("peers", ["1", "0"])
@simulated()
def test_get_delivers_on_another_gpu_by_peer_access_or_else_by_copy(peers):
    os.environ["SIMULATED_PEERS"], q = peers, ferry.Queue()
    assert exit_code(elsewhere(lambda: q.put((on_gpu([1, 2], 1), np.ones(2), np.zeros(2, "M8[s]"))))) == 0
    tensor, *arrays = q.get(device=2)
    assert (tensor.device, values(tensor)) == ("cuda:2", [1, 2]) and {type(array) for array in arrays} == {np.ndarray}
    assert driver.make("cuPointerGetAttribute", 9, tensor.data_ptr) == 2
    assert ferry.cuda.active_contexts() == ([2] if peers == "1" else [1, 2])


@simulated()
def test_a_gpu_that_has_a_context_can_use_its_peers_blocks():
    with driver.context(0):
        assert driver.read(ferry.share(kept := on_gpu([3], 1)).data_ptr, 1) == values(kept) == [3]


@simulated(CUDA_VISIBLE_DEVICES="3,1,0")
def test_gpus_are_matched_by_uuid():
    q, events = ferry.Queue(), logged()
    assert exit_code(elsewhere(lambda: q.put([on_gpu([0], 0), on_gpu([3], 1)]), CUDA_VISIBLE_DEVICES="0,3")) == 0
    assert [(tensor.device, values(tensor)) for tensor in q.get()] == [("cuda:2", [0]), ("cuda:0", [3])]
    assert sorted(events()) == ["context 0", "context 3", "init"]


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({"CUDA_VISIBLE_DEVICES": "2,3"}, "GPU-a1a1a1a1-.* is not visible"),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, "can use no GPU"),
        ({"TENSORFERRY_CUDA_DRIVER": "/no/such/driver"}, "no usable CUDA driver"),
        ({"SIMULATED_FAIL": "cuMemImportFromShareableHandle:801"}, "cuMemImportFromShareableHandle failed"),
    ],
)
@simulated()
def test_a_consumer_that_cannot_use_the_gpu_leaves_the_message_or_discards_it(environment, cause):
    q = ferry.Queue()
    assert exit_code(elsewhere(lambda: [q.put(on_gpu([value], 1)) for value in (1, 2)])) == 0

    def consumer():
        for device in [None, "cpu"]:
            with pytest.raises(ferry.DeviceUnavailable, match=f"stays in the queue.*{cause}.*discard") as caught:
                q.get(device=device)
        assert q.qsize() == 2 and caught.value.discard() and not caught.value.discard()

    assert exit_code(elsewhere(consumer, **environment)) == 0
    assert values(q.get_nowait()) == [2]


def send_late(q, ending, seconds_after_a_fault=3):
    with driver.context(0):
        source = ferry.asarray(Exporter(driver.allocate([7]), (1,)))
        driver.delay(seconds=PATIENCE if ending == "kill" else 0.3)
        if ending == "fault":
            driver.call("cuMemcpyAsync", source.data_ptr, source.data_ptr, 1 << 20, 0)
    q.put(source)
    q.put("after")
    if ending == "kill":
        kill(os.getpid())
    threading.Event().wait(seconds_after_a_fault if ending == "fault" else 0)


@pytest.mark.parametrize("ending", ["exit", "kill", "fault"])
@simulated()
def test_a_copy_that_is_still_queued_when_its_sender_ends(ending):
    from helpers import start

    q = ferry.Queue()
    start(send_late, q, ending)
    if ending == "exit":
        assert values(q.get(timeout=PATIENCE)) == [7]
    else:
        eventually(lambda: q.qsize() == 2, PATIENCE)
        with pytest.raises(ferry.MessageLost):
            q.get(timeout=2.5 if ending == "fault" else PATIENCE)
    assert q.get(timeout=PATIENCE) == "after"
    eventually(lambda: ferry.stats()["device_bytes_in_use"] == 0)


@simulated()
def test_a_kill_at_every_step_of_a_cuda_put():
    from kill_points import halted, steps

    q = ferry.Queue()

    def drain():
        try:
            assert q.empty() or values(q.get(timeout=PATIENCE)) == [7]
        except ferry.MessageLost:
            assert q.empty()

    def victim(step):
        source = on_gpu([7], 0)
        q.put(source), q.get()
        ferry._native.halt_at(step)
        q.put(source)

    for step in itertools.takewhile(lambda step: step < 1000, steps()):
        code = exit_code(halted(lambda step=step: victim(step), 0)[0])
        assert exit_code(in_child(drain)) == 0
        eventually(lambda: ferry.stats()["device_bytes_in_use"] == 0)
        ferry._native.audit()
        if code == 0:
            break
    assert code == 0 and step > 50


def drop_under_a_late_read(without):
    """The read sees the dropped tensor's value or, without the release fence, that of a later one."""
    os.environ["TENSORFERRY_TEST_WITHOUT"] = without
    with driver.context(0):
        tensor, result, side = on_gpu([5], 0), driver.allocate([0]), driver.new_stream()
        driver.delay(side, 1)
        driver.call("cuMemcpyAsync", result, tensor.data_ptr, 4, side)
        del tensor
        later = [on_gpu([9], 0) for _ in range(5)]
        assert driver.read(result, 1, side) == ([9] if without else [5]) and len(later) == 5


@pytest.mark.parametrize("without", ["", "release-fence"])
@simulated()
def test_a_dropped_block_waits_for_work_on_every_stream(without):
    drop_under_a_late_read(without)


@pytest.mark.parametrize("protocol", ["interface", "dlpack"])
@simulated()
def test_a_producers_late_stream_is_waited_for(protocol):
    with driver.context(0):
        source, target, late, mine = (
            driver.allocate([7]),
            driver.allocate([0]),
            driver.new_stream(),
            driver.new_stream(),
        )
        producers = 0 if protocol == "dlpack" else late
        driver.delay(producers)
        driver.call("cuMemcpyAsync", target, source, 4, producers)
        tensor = ferry.asarray(Exporter(target, (1,), stream=None if protocol == "dlpack" else late))
        if protocol == "dlpack":
            tensor.__dlpack__(stream=mine)
        assert driver.read(target, 1, mine) == [7]


@simulated()
def test_a_wrapped_source_is_kept_alive_and_read_only_memory_stays_so():
    with driver.context(0):
        raw = Exporter(0, (1,), version=2, data=(driver.allocate([1]), True))
    tensor, alive = ferry.asarray(raw), weakref.ref(raw)
    del raw
    gc.collect()
    assert (
        alive() is not None and tensor.readonly and tensor.__cuda_array_interface__["data"] == (tensor.data_ptr, True)
    )
    assert not ferry.asarray(tensor, copy=True).readonly and values(through_queue(tensor)) == [1]
    del tensor
    eventually(lambda: alive() is None)


@simulated()
def test_a_malformed_interface_names_its_field():
    host = np.ones(4, np.int32)
    with driver.context(0):
        address = driver.allocate([1, 2, 3, 4])
    cases = {
        "shape": [None, 4, (-1,), (2.0,), (2**62, 2**62), (2**64,)],
        "strides": [(4, 4), "4", (2**63 - 1,), (None,)],
        "typestr": [None, "<i3", "|O8", "f4", "<x4", "<M8[eon]"],
        "data": [
            None,
            (address,),
            (-1, False),
            ("0", False),
            (0, False),
            (host.ctypes.data, False),
            (address + 4, False),
        ],
        "version": [None, 4],
        "stream": [0, -1, "default"],
        "mask": [Exporter(address, (4,))],
    }
    for field, bad_values in cases.items():
        for value in bad_values:
            exporter = Exporter(address, (4,))
            exporter.__cuda_array_interface__[field] = value
            with pytest.raises((TypeError, ValueError), match=field):
                ferry.asarray(exporter)
        if field in ("shape", "typestr", "data", "version"):
            del exporter.__cuda_array_interface__[field]
            with pytest.raises(ValueError, match=f"lacks the field '{field}'"):
                ferry.asarray(exporter)
    with pytest.raises(ValueError, match="'data'"):
        ferry.asarray(Managed(data=host.ctypes.data, device_type=2).capsule())
    with pytest.raises(ferry.CudaError, match="cuda:9"):
        ferry.asarray(Managed(data=address, device_type=2, device_id=9).capsule())
    assert values(ferry.asarray(Exporter(address, (4,)))) == [1, 2, 3, 4]
    assert ferry.asarray(Exporter(0, (0, 3)), device=2).device == "cuda:2"
    records = ferry.asarray(Exporter(address, (2,), typestr="|V8", descr=[("a", "<i4"), ("b", "<i4")]))
    assert values(records) == [(1, 2), (3, 4)] and records.__cuda_array_interface__["descr"][1] == ("b", "<i4")


@simulated(SIMULATED_BYTES=str(128 << 20))
def test_the_device_arena_trims_retries_and_then_reports_sizes():
    for size in (60, 70, 120):
        assert ferry.empty(size << 20, "uint8", "cuda").nbytes == size << 20
    held = ferry.empty(100 << 20, "uint8", "cuda")
    with pytest.raises(
        MemoryError, match=rf"40.0 MiB on cuda:0: .* of its 128.0 MiB .* process {os.getpid()}, 100.0 MiB"
    ):
        ferry.empty(40 << 20, "uint8", "cuda")
    del held
    assert ferry.stats()["device_bytes_in_use"] == 0

    def free_bytes():
        with driver.context(0):
            return driver.make("cuMemGetInfo_v2", driver.byref(driver.c_uint64()))

    # With no further call to the library.
    eventually(lambda: free_bytes() == 128 << 20)


@pytest.mark.parametrize(
    "function", ["cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemcpyAsync", "cuStreamWriteValue32_v2"]
)
@simulated()
def test_a_driver_error_is_named_and_leaves_the_queue_usable_and_nothing_held(function):
    q = ferry.Queue()
    with driver.context(0):
        source = ferry.asarray(Exporter(driver.allocate([7]), (1,)))
    os.environ["SIMULATED_FAIL"] = f"{function}:999"
    with pytest.raises(ferry.CudaError, match=f"{function} failed.*999"):
        q.put(source)
    del os.environ["SIMULATED_FAIL"]
    eventually(lambda: q.empty() and ferry.stats()["device_bytes_in_use"] == 0)
    q.put(source)
    assert values(q.get()) == [7]


@simulated()
def test_pinned_memory_is_unpinned_only_while_the_gpu_is_idle():
    large = ferry.asarray(np.ones(1 << 20, np.int32), copy=True)
    large.to("cuda")
    address = large.data_ptr
    with driver.context(0):
        is_pinned = lambda: driver.status("cuPointerGetAttribute", driver.byref(driver.c_int()), 2, address) == 0  # noqa: E731
        del large
        assert ferry.stats()["host_bytes_in_use"] == 0
        driver.delay(busy := driver.new_stream(), 2)
        ferry.trim()
        assert is_pinned() and driver.status("cuStreamQuery", busy) != 0
        eventually(lambda: ferry.trim() or not is_pinned())
