"""What `tensorferry.multiprocessing` does with torch tensors where PyTorch has no answer, or a worse one."""

import gc
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch.multiprocessing

import tensorferry as ferry
import tensorferry.multiprocessing as mp
from helpers import PATIENCE, WINDOWS, finish, in_use
from mp_programs import ROUTES, fallbacks, make_route, receive, send
from tensorferry._libraries import torch_views

QUICKEST = mp.get_context("spawn" if WINDOWS else "fork")


def through(message, route="Queue"):
    reader, writer = make_route(mp, route)
    send(writer, message)
    return receive(reader)


def is_ours(tensor):
    return ferry.asarray(tensor).is_shared()


def send_everywhere_and_wait(ends, sent):
    # OpenMP hangs in a forked child whose parent has used it.
    torch.set_num_threads(1)
    for end in ends:
        send(end, [torch.arange(5.0), torch.full((50_000,), 7.0)])
    sent.set()
    time.sleep(PATIENCE)


def test_messages_outlive_a_killed_sender_on_every_route():
    routes, sent = [make_route(QUICKEST, name) for name in ROUTES], QUICKEST.Event()
    sender = QUICKEST.Process(target=send_everywhere_and_wait, args=([writer for _, writer in routes], sent))
    sender.start()
    assert sent.wait(PATIENCE)
    sender.kill()
    sender.join()
    for reader, _ in routes:
        small, large = receive(reader)
        assert small.tolist() == [0, 1, 2, 3, 4] and large.sum() == 350_000 and is_ours(small) and is_ours(large)


def test_a_pools_results_outlive_its_workers_and_stay_shared():
    with QUICKEST.Pool(1, maxtasksperchild=1) as pool:
        result = pool.apply_async(torch.ones, [3])
        pool.close()
        pool.join()
    tensor = result.get(PATIENCE)
    through(tensor).add_(1)
    assert tensor.tolist() == [2, 2, 2] and is_ours(tensor)


def double_in_place(tensor):
    return is_ours(tensor.mul_(2)), torch.ones(2), ferry.stats()["fallback_sends"]


def test_an_executor_with_our_context_carries_tensors_our_way():
    with ProcessPoolExecutor(1, QUICKEST) as executor, fallbacks() as count:
        tensors = [torch.full((3,), float(i)) for i in range(8)]
        for was_ours, result, their_fallbacks in executor.map(double_in_place, tensors):
            assert was_ours and is_ours(result) and their_fallbacks == 0
        assert [tensor[0] for tensor in tensors] == list(range(0, 16, 2))
        with pytest.raises(RuntimeError, match="non-leaf"):
            executor.submit(double_in_place, torch.ones(1, requires_grad=True) * 2).result(PATIENCE)
        with pytest.raises(TypeError, match="pickle"):
            executor.submit(double_in_place, threading.Lock()).result(PATIENCE)
        assert executor.submit(abs, -1).result(PATIENCE) == 1
    assert count == [0]


def test_a_manager_shares_tensors_our_way():
    with QUICKEST.Manager() as manager:
        table, tensor = manager.dict(), torch.zeros(3)
        table["t"] = tensor
        table["t"].add_(1)
        assert tensor.tolist() == [1, 1, 1] and is_ours(tensor)


def test_pytorchs_loader_runs_on_our_context():
    loader = torch.utils.data.DataLoader(torch.arange(6), 2, num_workers=1, multiprocessing_context=QUICKEST)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3], [4, 5]]


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("route", ["Queue", "Pipe"])
def test_tensors_that_are_more_than_their_bytes(route):
    tagged, number = torch.ones(2).as_subclass(Tagged), torch.tensor([1 + 2j])
    tagged.tag = "mine"
    with fallbacks() as count:
        subclassed = through(tagged, route)
    conjugate, negative = through([number.conj(), number.conj().imag], route)
    number.mul_(2)
    tagged.add_(1)
    assert conjugate.tolist() == [2 - 4j] and negative.tolist() == [-4] and count == [0]
    assert type(subclassed) is Tagged and subclassed.tag == "mine" and subclassed.tolist() == [2, 2]
    sparse, meta = torch.eye(2).to_sparse(), torch.ones(2, 3, device="meta")
    arrived = through([sparse, meta, torch.nn.Parameter(meta)], route)
    sparse.values().mul_(3)
    assert arrived[0].to_dense().tolist() == [[3, 0], [0, 3]]
    assert arrived[1].is_meta and arrived[1].shape == (2, 3) and type(arrived[2]) is torch.nn.Parameter


def test_a_lazy_module_travels_and_does_not_disturb_the_search_for_views():
    base, lazy = torch.zeros(2), through(torch.nn.LazyLinear(2))
    assert is_ours(through(base.detach())) and lazy(torch.ones(3)).shape == (2,)


def test_a_storage_is_shared_too():
    tensor = torch.zeros(3, dtype=torch.uint8)
    through(tensor.untyped_storage()).fill_(4)
    assert tensor.tolist() == [4, 4, 4]


def test_numpy_arrays_arrive_as_from_the_standard_library():
    for array in [np.arange(3), np.asfortranarray(np.arange(100_000.0).reshape(100, -1))]:
        arrived = through(array)
        assert (arrived == array).all() and arrived.strides == array.strides and arrived.flags.writeable
        assert not ferry.asarray(arrived)._is_in_arena()
    shared = ferry.share(np.zeros(3))
    through(shared)[:] = 1
    assert shared.tolist() == [1, 1, 1]


@pytest.mark.parametrize("lend", [torch.Tensor.numpy, np.from_dlpack])
def test_a_tensor_with_an_alias_goes_by_pytorchs_export_and_the_alias_stays_valid(lend):
    tensor = torch.ones(1 << 20)
    alias = lend(tensor)
    with fallbacks() as count:
        arrived = through(tensor)
    arrived += 1
    _reusing_freed_memory = [torch.zeros(1 << 20) for _ in range(4)]
    assert count == [1] and tensor.is_shared() and not is_ours(tensor) and tensor.min() == 2
    assert alias.min() == alias.max() == 1


def test_a_long_backlog_of_numpys_tensors_needs_no_descriptors():
    q = mp.Queue()
    for i in range(300):
        q.put([torch.from_numpy(np.full(2, i)) for _ in range(16)])
    assert all(q.get_nowait()[-1].tolist() == [i, i] for i in range(300))


@pytest.mark.parametrize("route", ["SimpleQueue", "Pipe"])
def test_a_sender_of_pytorchs_shared_tensors_waits_rather_than_run_out_of_descriptors(route):
    (reader, writer), tensors = make_route(mp, route), [torch.ones(1).share_memory_() for _ in range(100)]
    sender = threading.Thread(target=lambda: [send(writer, tensors) for _ in range(45)], daemon=True)
    sender.start()
    sender.join(1)
    assert sender.is_alive() or mp.get_sharing_strategy() == "file_system"
    assert all(receive(reader)[-1].data_ptr() == tensors[-1].data_ptr() for _ in range(45))
    sender.join()


def test_a_mapped_file_is_refused_rather_than_copied(tmp_path):
    if mp.get_sharing_strategy() == "file_descriptor":
        with pytest.raises(RuntimeError, match="mapped file"):
            through(torch.from_file(str(tmp_path / "file"), shared=True, size=4))
    else:
        tensor = torch.from_file(str(tmp_path / "file"), shared=True, size=4)
        assert through(tensor).fill_(1).tolist() == tensor.tolist()


def test_old_views_follow_too():
    base = torch.zeros(4)
    hidden = base.detach()[1:]
    gc.collect()
    through(base).add_(1)
    assert hidden.tolist() == [1, 1, 1] and is_ours(hidden)


def test_sends_do_not_keep_searching_the_whole_heap(monkeypatch):
    searches, get_objects = [], gc.get_objects
    monkeypatch.setattr(gc, "get_objects", lambda generation: searches.append(generation) or get_objects(generation))
    monkeypatch.setattr(torch_views, "_paid_at", 0.0)
    monkeypatch.setattr(torch_views, "_BURST", 0.01)
    for _ in range(50):
        through([torch.ones(4), torch.ones(4)[1:]])
    assert searches == []
    for _ in range(50):
        result = torch.ones(4, requires_grad=True).exp()
        assert through(result.detach()).fill_(0).tolist() == result.tolist()
    assert 1 <= searches.count(2) <= 10


def test_a_view_that_another_thread_makes_during_the_move_follows(monkeypatch):
    from tensorferry._libraries import torch_memory

    base, late, storage_over = torch.zeros(4), [], torch_memory.storage_over
    with monkeypatch.context() as patch:
        patch.setattr(torch_memory, "storage_over", lambda memory: late.append(base[1:]) or storage_over(memory))
        q = mp.Queue()
        q.put(base)
    q.get().add_(1)
    assert late.pop().tolist() == [1, 1, 1]


def test_threads_that_send_one_tensor_agree_on_its_memory():
    for _ in range(5):
        q, tensor = mp.Queue(), torch.zeros(1 << 20)
        threads = [threading.Thread(target=q.put, args=(tensor,)) for _ in range(4)]
        for thread in threads:
            thread.start()
        assert {q.get(timeout=PATIENCE).data_ptr() for _ in threads} == {tensor.data_ptr()}


def test_a_tensor_that_cannot_be_sent_raises_and_holds_nothing():
    q, before = mp.JoinableQueue(), in_use()
    with pytest.raises(RuntimeError, match="non-leaf"):
        q.put([torch.ones(100_000), torch.ones(1, requires_grad=True) * 2])
    q.join()
    assert q.empty() and in_use() <= before


def pickled_by_pytorch():
    tensor = torch.ones(3)
    ForkingPickler.loads(ForkingPickler.dumps(tensor))
    return tensor.is_shared() and not is_ours(tensor)


def test_importing_changes_nothing_in_pytorch():
    through(torch.ones(1))
    assert torch.multiprocessing.Queue == multiprocessing.Queue and pickled_by_pytorch()


def check_installation(argument, early_queue):
    assert is_ours(argument) and not pickled_by_pytorch()
    assert isinstance(torch.multiprocessing.Queue(), mp.queue.Queue) and torch.multiprocessing.spawn is mp.spawn
    assert torch.multiprocessing.get_context("spawn") is mp.get_context("spawn")
    argument += 1
    early_queue.put(torch.ones(3))
    ferry.uninstall()
    assert pickled_by_pytorch()


def test_install_takes_over_pytorchs_module_here_and_in_children():
    names = dict(vars(torch.multiprocessing))
    early_context = torch.multiprocessing.get_context("spawn")
    early_queue, tensor = early_context.SimpleQueue(), torch.zeros(2)
    ferry.install()
    ferry.install()
    try:
        assert torch.multiprocessing.Pool == mp.Pool and torch.multiprocessing.Process is mp.Process
        child = early_context.Process(target=check_installation, args=(tensor, early_queue))
        child.start()
        finish(child)
        assert tensor.tolist() == [1, 1] and is_ours(early_queue.get())
        with fallbacks() as count:
            early_queue.put(lent := torch.from_numpy(np.zeros(2)))
        assert count == [1] and early_queue.get().add_(1).tolist() == lent.tolist() == [1, 1]
    finally:
        ferry.uninstall()
    assert vars(torch.multiprocessing) == names and pickled_by_pytorch()
