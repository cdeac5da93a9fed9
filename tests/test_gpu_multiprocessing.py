"""`tensorferry.multiprocessing` with CUDA tensors, on a real GPU. `test_multiprocessing.py` has the comparisons."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

import tensorferry as ferry
import tensorferry.multiprocessing as mp
from helpers import PATIENCE, eventually, finish, isolated, start
from mp_programs import ROUTES, Peer, add, fallbacks, keep, kept, make_route, receive, send, summaries
from tensorferry._libraries import torch_seams

pytestmark = pytest.mark.gpu

SPAWN = mp.get_context("spawn")

# Every process runs the part above the guard, and so has the trap.
NINE_TENSORS = """
import os
import torch
{imports}

def trap(*_):
    print("PyTorch's CUDA export was called", flush=True)
    os._exit(0)

torch.UntypedStorage._share_cuda_ = trap

def produce(q):
    bystander = torch.tensor([7, 7], device="cuda:0")
    sent = [torch.tensor([i, 2 * i], device="cuda:0") for i in range(1, 10)]
    for tensor in sent:
        q.put(tensor)
    print("sent", [tensor.tolist() for tensor in sent], bystander.tolist(), flush=True)

def consume(q):
    received = [q.get(timeout=5) for _ in range(9)]
    print("received", [tensor.tolist() for tensor in received], received[0].device, flush=True)

if __name__ == "__main__":
    {setup}
    mp.set_start_method("spawn")
    q = mp.Queue()
    for stage in (produce, consume):
        process = mp.Process(target=stage, args=(q,))
        process.start()
        process.join()
"""
FORMS = {
    "imported": {"imports": "import tensorferry.multiprocessing as mp", "setup": ""},
    "installed": {
        "imports": "import torch.multiprocessing as mp",
        "setup": "import tensorferry; tensorferry.install()",
    },
    "pytorch": {"imports": "import torch.multiprocessing as mp", "setup": ""},
}


def nine_tensors(form, directory, transport):
    (script := directory / "nine.py").write_text(NINE_TENSORS.format(**FORMS[form]))
    environment = os.environ | {"TENSORFERRY_CUDA_TRANSPORT": transport}
    return subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=PATIENCE)


@pytest.mark.parametrize("transport", ["auto", "staged"])
@pytest.mark.parametrize("form", ["imported", "installed"])
def test_nine_tensors(form, transport, tmp_path):
    result, values = nine_tensors(form, tmp_path, transport), [[i, 2 * i] for i in range(1, 10)]
    assert result.stdout.splitlines() == [f"sent {values} [7, 7]", f"received {values} cuda:0"], result.stderr
    assert result.stderr.count("sent as copies") == 1 if transport == "staged" else result.stderr == ""


def test_the_trap_catches_pytorchs_own_queue(tmp_path):
    assert "PyTorch's CUDA export was called" in nine_tensors("pytorch", tmp_path, "auto").stdout


def send_and_leave(ends):
    for end in ends:
        send(end, torch.arange(4.0, device="cuda"))


def pass_on(readers, q):
    for reader in readers:
        q.put(receive(reader).mul_(2))


@isolated()
def test_tensors_outlive_their_senders_are_sent_on_and_leave_nothing():
    routes, q = [make_route(SPAWN, name) for name in ROUTES], SPAWN.Queue()
    finish(start(send_and_leave, [writer for _, writer in routes], context=SPAWN))
    finish(start(pass_on, [reader for reader, _ in routes], q, context=SPAWN))
    assert [q.get(timeout=PATIENCE).tolist() for _ in routes] == [[0, 2, 4, 6]] * len(routes)
    eventually(lambda: ferry.stats()["device_bytes_in_use"] == 0)


@isolated()
def test_a_move_waits_for_other_streams_and_a_pooled_tensor_needs_none():
    q, tensor, side = mp.Queue(), torch.zeros(4, device="cuda"), torch.cuda.Stream()
    tensor.add_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(500_000_000)
        tensor.add_(1)
    q.put(tensor)
    assert q.get().tolist() == tensor.tolist() == [2] * 4
    pool = ferry.cuda.mem_pool()
    with torch.cuda.use_mem_pool(pool):
        pooled = torch.ones(4, device="cuda")
    address = pooled.data_ptr()
    with fallbacks() as count:
        q.put(pooled)
    assert q.get().data_ptr() == pooled.data_ptr() == address and count == [0]


@isolated()
def test_what_cannot_move_goes_by_pytorchs_export_where_that_is_safe():
    peer, exported = Peer(SPAWN), torch.zeros(2, device="cuda")
    assert not torch_seams.is_exported(exported.untyped_storage())
    _handle = torch.multiprocessing.reductions.reduce_tensor(exported)
    assert torch_seams.is_exported(exported.untyped_storage())
    address = exported.data_ptr()
    with fallbacks() as count:
        peer(keep, "exported", exported)
    assert count == [1] and exported.data_ptr() == address

    counter, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter += 1
    with fallbacks() as count:
        peer(keep, "counter", counter)
    graph.replay()
    torch.cuda.synchronize()
    assert count == [1] and peer(add, "counter", 10) == [1, 1] and counter.tolist() == [11, 11]

    ferry._native.distrusts_cuda_ipc = lambda: True
    q, tensor = mp.Queue(), torch.ones(2, device="cuda")
    with pytest.raises(ferry.CudaError, match="captured a CUDA graph"):
        q.put(tensor)
    assert q.empty() and not torch_seams.is_exported(tensor.untyped_storage())
    peer(keep, "shared", ferry.share(tensor))
    assert peer(add, "shared", 1) == [1, 1] and tensor.tolist() == [2, 2]
    peer.close()


def write_and_read(first, second):
    first.fill_(-1)
    return second.tolist(), str(second.device)


def argument(name):
    return kept[name].tolist(), str(kept[name].device)


@isolated(TENSORFERRY_CUDA_TRANSPORT="staged")
def test_a_staged_machine_sends_right_copies_with_one_warning():
    table = torch.arange(400.0, device="cuda").view(100, 4)
    with warnings.catch_warnings(record=True) as caught, fallbacks() as count:
        warnings.simplefilter("always")
        peer = Peer(SPAWN, row=table[50])
        assert peer(argument, "row") == ([200, 201, 202, 203], "cuda:0")
        for peer.route in ROUTES:
            assert peer(write_and_read, table[70], table[69:71, 1]) == ([277, -1], "cuda:0")
            sent = [torch.nn.Parameter(table), table.T, torch.tensor([1j], device="cuda").conj()]
            assert peer(summaries, sent) == summaries(sent)
    assert table[70, 1] == 281 and count == [0]
    assert ["sent as copies" in str(each.message) for each in caught if each.category is RuntimeWarning] == [True]
    peer.close()
