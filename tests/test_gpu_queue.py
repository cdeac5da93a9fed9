"""CUDA tensors between processes, on a real GPU. Run them with `TENSORFERRY_CUDA_TRANSPORT=staged` too."""

import gc
import os
import queue
import signal
import threading
import time

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import tensorferry as ferry
from helpers import PATIENCE, SPAWN, echo_process, eventually, finish, run, start, through_queue
from test_arrays import TORCH_DTYPES, assert_same, torch_tensor

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*experimental.*:UserWarning")]


def delay(seconds=1.0):
    """Keeps the current stream busy."""
    torch.cuda._sleep(int(seconds * 1.9e9))


def produce_nine(q, done):
    sent = [torch.tensor([i, 2 * i], device="cuda:0") for i in range(1, 10)]
    for tensor in sent:
        q.put(tensor)
    if done is not None:
        done.get()
    assert [tensor.tolist() for tensor in sent] == [[i, 2 * i] for i in range(1, 10)]


def consume_nine(q):
    received = [q.get(timeout=PATIENCE) for _ in range(9)]
    assert [tensor.tolist() for tensor in received] == [[i, 2 * i] for i in range(1, 10)]
    assert {str(tensor.device) for tensor in received} == {"cuda:0"}


@pytest.mark.parametrize("producer_exits_first", [False, True])
def test_nine_tensors(producer_exits_first):
    q, done = ferry.Queue(), ferry.Queue()
    producer = start(produce_nine, q, None if producer_exits_first else done, context=SPAWN)
    eventually(lambda: q.qsize() == 9, PATIENCE)
    if producer_exits_first:
        finish(producer)
    finish(start(consume_nine, q, context=SPAWN))
    done.put(None)
    finish(producer)


def produce_on_request(requests, q):
    """Sends a tensor full of each requested value, from a side stream that is first delayed if asked."""
    buffer = torch.empty(1 << 18, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        while (request := requests.get()) is not None:
            value, seconds = request
            delay(seconds)
            q.put(buffer.fill_(value))
            buffer.fill_(-1)


@pytest.fixture
def fence(request, monkeypatch):
    """The parameter is the fence to take out, or None. The fixture is whether the values must be right."""
    if request.param:
        monkeypatch.setenv("TENSORFERRY_TEST_WITHOUT", request.param)
    return request.param is None


@pytest.fixture
def producer(fence):
    requests, q = ferry.Queue(), ferry.Queue()
    process = start(produce_on_request, requests, q, context=SPAWN)

    def receive(value, seconds=0):
        requests.put((value, seconds))
        return q.get(timeout=PATIENCE)

    # Loading a kernel waits for the GPU, which would hide a missing fence.
    assert receive(0).clone().eq(0).all().item() in (True, False)
    delay(0)
    yield receive
    requests.put(None)
    finish(process)


@pytest.mark.parametrize("fence", [None, "send-fence"], indirect=True)
def test_a_delayed_producer_stream(fence, producer):
    # A block that an earlier test has used must not have the value already.
    value = 1000 + fence
    assert producer(value, seconds=2).eq(value).all().item() == fence


@pytest.mark.parametrize("fence", [None, "release-fence"], indirect=True)
def test_a_tensor_dropped_before_a_delayed_side_stream_reads_it(fence, producer):
    tensor = producer(5)
    result = torch.empty_like(tensor)
    with torch.cuda.stream(torch.cuda.Stream()):
        delay(2)
        result.copy_(tensor)
    del tensor
    # The producer lets go of a block some time after its copy, so these are sure to reuse every free one.
    later = [time.sleep(0.02) or producer(9) for _ in range(10)]
    torch.cuda.synchronize()
    assert result.eq(5).all().item() == fence and all(tensor.eq(9).all() for tensor in later)


class Numbered(torch.utils.data.Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, index):
        return torch.full((1 << 16,), index)


@pytest.mark.parametrize("fence", [None, "release-fence"], indirect=True)
def test_a_pinned_batch_dropped_before_a_delayed_side_stream_reads_it(fence):
    loader = ferry.DataLoader(Numbered(), batch_size=2, num_workers=1, pin_memory=True, persistent_workers=True)
    assert all(batch.is_pinned() for batch in loader)
    result = torch.empty(2, 1 << 16, dtype=torch.int64, device="cuda")
    batches = iter(loader)
    batch = next(batches)
    expected = batch.clone()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay(2)
        result.copy_(batch, non_blocking=True)
    del batch
    later = [next(batches) for _ in range(12)]
    torch.cuda.synchronize()
    assert torch.equal(result.cpu(), expected) == fence and later[-1][0, 0] == 24


@pytest.mark.parametrize("fence", [None], indirect=True)
def test_a_graph_capture_survives_drops_and_another_threads_gets(producer):
    held = [producer(value) for value in range(4)]
    x, graph, errors = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph(), []
    (x * 2 + 1).sum()

    def receive():
        try:
            for value in range(40):
                held.append(producer(value))
                if value % 2:
                    held.pop()
            ferry.trim()
        except Exception as error:
            errors.append(error)

    with torch.cuda.graph(graph):
        y = x * 2
        held.clear()
        thread = threading.Thread(target=receive)
        thread.start()
        thread.join()
        assert ferry.stats()["parked_bytes"] > 0
        with pytest.raises(ValueError, match="capture"):
            ferry.Queue().put(x)
        y += 1
    x.fill_(10)
    graph.replay()
    assert not errors and y.tolist() == [21] * 8
    assert [tensor[-1].item() for tensor in held] == list(range(0, 40, 2))
    eventually(lambda: ferry.stats()["parked_bytes"] == 0)


def test_a_cupy_capture_that_began_before_any_message_survives():
    run("""
        import threading, cupy
        q, x, stream = ferry.Queue(), cupy.ones(8), cupy.cuda.Stream(non_blocking=True)
        for _ in range(3):
            q.put(x)
        cupy.add(x, 1, out=x)
        cupy.cuda.Device().synchronize()
        with stream:
            stream.begin_capture()
            cupy.add(x, 1, out=x)
            thread = threading.Thread(target=lambda: [q.get().shape for _ in range(3)])
            thread.start()
            thread.join()
            stream.end_capture().launch(stream)
        stream.synchronize()
        assert q.empty() and x.tolist() == [3] * 8
    """)


def test_every_dtype_and_layout_goes_there_and_back():
    views = [lambda t: t, lambda t: t.permute(2, 0, 1), lambda t: t[1:, ::2], lambda t: t[..., 1::3], lambda t: t[:0]]
    views += [lambda t: t[1, 2, 3], lambda t: t[:, :1].expand(5, 7, 16), lambda t: t[::2].permute(1, 2, 0)]
    with echo_process() as echo:
        for dtype in TORCH_DTYPES:
            host = torch_tensor(dtype, (5, 6, 16), 0)
            device = host.view(torch.uint8).cuda().view(dtype)
            for view, received in zip(views, echo([view(device) for view in views]), strict=True):
                assert received.is_cuda
                integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(dtype.itemsize, dtype)
                back = received.view(integers).cpu().view(dtype)
                assert_same(back, view(host))


def test_irregular_tensors_and_a_mixed_message():
    dense = torch.rand(50, 50, device="cuda")
    sent = [
        torch.nn.Parameter(dense),
        dense.to_sparse(),
        dense.cfloat().mul(1j).conj(),
        dense.cpu(),
        dense.cpu().pin_memory(),
    ]
    for received, expected in zip(through_queue(sent), sent, strict=True):
        assert type(received) is type(expected)
        torch.testing.assert_close(received, expected, rtol=0, atol=0)


def test_a_strided_tensor_over_4_gib():
    sent = torch.empty(2**32 + 16, 2, dtype=torch.uint8, device="cuda").random_()[:, 1]
    assert torch.equal(through_queue(sent), sent)
    del sent
    torch.cuda.empty_cache()


def test_cupy_arrays_go_there_and_back():
    run("""
        import cupy, numpy as np
        views = [lambda a: a, lambda a: a.T, lambda a: a[::-1, 1::2], lambda a: a[:0], lambda a: a[1, 2, 3, ...]]
        with echo_process() as echo:
            for dtype in "?bBhHiIlLefdFD":
                host = np.arange(240).astype(dtype).reshape(4, 6, 10)
                for view, received in zip(views, echo([view(cupy.asarray(host)) for view in views]), strict=True):
                    assert type(received) is cupy.ndarray and received.dtype == host.dtype
                    assert received.shape == view(host).shape and (received.get(order="A") == view(host)).all()
    """)


@pytest.mark.aliasing
def test_a_view_of_a_shared_cupy_array_is_aliased():
    run("""
        import cupy
        shared = ferry.share(cupy.zeros(6))
        through_queue(shared[::-2])[:] = cupy.arange(3)
        assert shared.tolist() == [0, 2, 0, 1, 0, 0]
    """)


def test_jax_arrays_go_there_and_back():
    run("""
        import jax, jax.numpy as jnp, numpy as np
        names = "bool int4 uint32 bfloat16 float8_e4m3fn complex64".split()
        sent = [jnp.asarray(np.arange(2000).astype(name)) for name in names] + [jnp.asarray(1.0), jnp.zeros((0, 2))]
        with echo_process() as echo:
            for array, received in zip(sent, echo(sent), strict=True):
                assert isinstance(received, jax.Array) and received.devices() == array.devices()
                assert (received.dtype, received.shape, received.weak_type) == (array.dtype, array.shape, array.weak_type)
                assert np.asarray(received).tobytes() == np.asarray(array).tobytes()
    """, XLA_PYTHON_CLIENT_PREALLOCATE="false")  # fmt: skip


def add_one_and_return(argument, q, back):
    argument += 1
    for _ in range(2):
        tensor = q.get()
        delay(0.3)
        back.put(tensor.add_(1), copy=False)


@pytest.mark.aliasing
def test_shared_tensors_are_aliased_and_a_received_one_goes_back_without_a_copy():
    shared = ferry.share(torch.zeros(100, device="cuda"))
    born = ferry.empty(100, "float32", "cuda").torch().zero_()
    q, back = ferry.Queue(), ferry.Queue()
    child = start(add_one_and_return, born, q, back, context=SPAWN)
    q.put(shared)
    q.put(torch.full((100,), 4.0, device="cuda"))
    assert back.get(timeout=PATIENCE).data_ptr() == shared.data_ptr()
    assert shared.tolist() == born.tolist() == [1] * 100 and back.get(timeout=PATIENCE).tolist() == [5] * 100
    finish(child)


def test_to_moves_a_tensor_between_host_and_gpu():
    tensor = ferry.empty((3, 4), "int32")
    tensor.numpy()[:] = np.arange(12).reshape(3, 4)
    there = tensor.to("cuda")
    assert there.device == "cuda:0" and (there.to("cpu").numpy() == tensor.numpy()).all()
    with pytest.raises(TypeError, match="cuda:0"):
        there.numpy()


def test_a_timeout_leaves_the_message_queued_and_the_source_is_kept_until_copied():
    q = ferry.Queue()
    through_queue(torch.full((1 << 20,), 0.0, device="cuda"))
    source = torch.full((1 << 20,), 3.0, device="cuda")
    memory = StorageWeakRef(source.untyped_storage())
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay(2)
        q.put(source)
    del source
    with pytest.raises(queue.Empty):
        q.get(timeout=0.05)
    assert q.qsize() == 1 and not memory.expired()
    # With no further call to the library.
    eventually(memory.expired)
    assert q.get().eq(3).all()


def send_late(q, ending):
    q.put(torch.zeros(4, device="cuda").fill_(0))
    tensor, bad = torch.full((4,), 7.0, device="cuda"), torch.tensor(False, device="cuda")
    torch._assert_async(~bad)
    torch.cuda.synchronize()
    delay(1)
    if ending == "fault":
        torch._assert_async(bad)
    q.put(tensor)
    q.put("after")
    if ending == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if ending == "fault":
        time.sleep(PATIENCE)


@pytest.mark.parametrize("ending", ["exit", "kill", "fault"])
def test_a_copy_that_is_still_queued_when_its_sender_ends(ending):
    q = ferry.Queue()
    start(send_late, q, ending, context=SPAWN)
    q.get(timeout=PATIENCE)
    if ending == "exit":
        assert q.get(timeout=20).tolist() == [7] * 4
    else:
        try:
            # The driver may let a killed process's work finish.
            assert q.get(timeout=20).tolist() == [7] * 4 and ending == "kill"
        except ferry.MessageLost as error:
            assert "lost" in str(error)
    assert q.get(timeout=20) == "after"


def refuse_then_discard(q):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for _ in range(2):
        with pytest.raises(ferry.DeviceUnavailable, match=r"stays in the queue.*GPU") as caught:
            q.get()
    assert q.qsize() == 2 and caught.value.discard() and not caught.value.discard()
    with pytest.raises(ferry.DeviceUnavailable):
        q.get()


def test_a_consumer_without_the_gpu_leaves_the_message_or_discards_it():
    q = ferry.Queue()
    q.put(torch.tensor([1], device="cuda"))
    q.put(torch.tensor([2], device="cuda"))
    finish(start(refuse_then_discard, q, context=SPAWN))
    assert q.get_nowait().item() == 2


def test_trim_returns_gpu_memory():
    through_queue(torch.ones(1 << 28, device="cuda"))
    gc.collect()
    eventually(lambda: ferry.trim() or ferry.stats()["device_bytes_reserved"] < 1 << 28)


def test_many_tensors_of_any_size_and_alignment_arrive_whole():
    """Most go by one kernel, which copies 16 bytes at a time."""
    pool = torch.empty(40 << 20, dtype=torch.uint8, device="cuda").random_()
    sizes = [*range(40), *range(4090, 4100), 300_001, 5 << 20, 17 << 20]
    sent = [pool[start : start + size] for start in (0, 16, 4096, 32, 3) for size in sizes] + [pool[:999:3]]
    assert all(map(torch.equal, through_queue(sent), sent))
