"""Tensors that are shared on purpose are the same memory everywhere."""

import copy
import pickle

import numpy as np
import pytest
import torch

import tensorferry as ferry
from helpers import PATIENCE, QUICKEST, SPAWN, eventually, finish, in_use, run, start, through_queue
from test_objects import Custom, Record


@pytest.mark.parametrize("dtype", ["float32", torch.float32, np.float32, np.dtype("f4"), "f4", "torch.float32"])
def test_empty_takes_any_spelling_of_a_dtype(dtype):
    tensor = ferry.empty([2, np.int64(3)], dtype, device=torch.device("cpu"))
    assert (tensor.shape, tensor.strides, tensor.dtype, str(tensor.device)) == ((2, 3), (12, 4), "float32", "cpu")
    assert tensor.data_ptr % 64 == 0 and tensor.to("cpu") is tensor


def test_every_view_of_a_tensor_is_its_memory():
    tensor = ferry.empty(4, "int32")
    views = [tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor), tensor.torch(), torch.from_dlpack(tensor)]
    del tensor
    views[0][:] = [1, 2, 3, 4]
    assert [view.tolist() for view in views] == [[1, 2, 3, 4]] * 5
    assert ferry.empty((), "bfloat16").torch().fill_(2).item() == 2
    assert ferry.empty((0, 3), "bfloat16").numpy().shape == (0, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        (((2, -1), "uint8"), ValueError, "shape"),
        (((2.5,), "uint8"), TypeError, "integer"),
        (((2**40, 2**40), "uint8"), ValueError, "overflows"),
        ((2**60, "uint8"), MemoryError, "cannot allocate"),
        ((2, "float33"), TypeError, "float33"),
        ((2, object), TypeError, "Python objects"),
        ((2, torch.qint8), TypeError, "qint8"),
        ((2, "uint8", "tpu"), ValueError, "tpu"),
        ((2, "uint8", "cuda:99"), ferry.CudaError, "CUDA|GPU"),
    ],
)
def test_empty_names_what_is_wrong(arguments, error, text):
    with pytest.raises(error, match=text):
        ferry.empty(*arguments)


def test_a_plain_pickle_of_a_tensor_holds_its_values():
    for dtype in ["int16", "U2"]:
        tensor = ferry.empty(3, dtype)
        tensor.numpy()[:] = [1, 2, 3]
        copies = [pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor)]
        expected = tensor.numpy().copy()
        tensor.numpy()[:] = 0
        assert all((each.numpy() == expected).all() for each in copies)


def add_one(*objects):
    for obj in objects:
        obj = obj.get(timeout=PATIENCE) if isinstance(obj, ferry.Queue) else obj
        array = obj.numpy() if isinstance(obj, ferry.Tensor) else obj
        with torch.no_grad():
            array += 1


def shared_kinds():
    tensor = ferry.empty(3, "float32")
    tensor.numpy()[:] = 0
    parameter = torch.nn.Parameter(torch.zeros(3))
    by_torch = torch.zeros(3).share_memory_()
    return [tensor, by_torch, *ferry.share([np.zeros(3), torch.zeros(3), torch.zeros(2, 3)[1], parameter])]


def values(objects):
    return [(obj.numpy() if isinstance(obj, ferry.Tensor) else obj).tolist() for obj in objects]


def test_shared_tensors_are_aliased_through_queues_and_as_process_arguments(context):
    objects, q = shared_kinds(), ferry.Queue()
    for obj in objects:
        q.put(obj)
    finish(start(add_one, *objects, *[q] * len(objects), context=context))
    assert values(objects) == [[2, 2, 2]] * len(objects)


def send_and_leave(q):
    for obj in shared_kinds():
        q.put(obj)
        add_one(obj)


def test_a_shared_tensor_outlives_its_sender_and_stays_shared():
    q = ferry.Queue()
    finish(start(send_and_leave, q))
    received = [q.get_nowait() for _ in range(q.qsize())]
    add_one(*through_queue(received))
    assert values(received) == [[2, 2, 2]] * 6


def test_torch_knows_that_a_tensor_is_shared():
    for tensor in [
        ferry.share(torch.ones(3)),
        ferry.empty(3, "int8").torch(),
        through_queue(ferry.share(torch.ones(3))),
    ]:
        address = tensor.data_ptr()
        assert tensor.is_shared() and tensor[1:].is_shared()
        assert tensor.share_memory_() is tensor and tensor.data_ptr() == address
    assert not through_queue(torch.ones(100_000)).is_shared()


def test_sharing_in_place_takes_every_view_along():
    base = torch.arange(12.0)
    view, other, detached = base.view(3, 4).T, base[5:], base.detach()
    assert ferry.share(view) is view
    through_queue(view).mul_(2)
    assert all(tensor.is_shared() for tensor in [base, view, other, detached])
    assert base.tolist() == detached.tolist() == list(range(0, 24, 2)) and other[0] == 10 and view.stride() == (1, 4)


def test_a_module_is_shared_in_place_and_still_trains():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
    model[2].weight = model[0].weight
    optimiser = torch.optim.SGD(model.parameters(), lr=1)
    assert ferry.share(model) is model
    mirror, before = through_queue(model), model[0].weight.clone()
    model(torch.rand(8, 4)).square().sum().backward()
    optimiser.step()
    assert not torch.equal(model[0].weight, before) and mirror[2].weight is mirror[0].weight
    torch.testing.assert_close(mirror.state_dict(), model.state_dict(), rtol=0, atol=0)


def lent_to_numpy():
    tensor = torch.zeros(4)
    return tensor, tensor.numpy()


def borrowed_from_numpy():
    array = np.zeros(4, np.float32)
    return torch.from_numpy(array), array


def exported():
    tensor = torch.zeros(4)
    return tensor, np.from_dlpack(tensor)


@pytest.mark.parametrize("make", [lent_to_numpy, borrowed_from_numpy, exported])
def test_a_tensor_with_an_alias_that_cannot_follow_is_copied_instead(make):
    tensor, alias = make()
    with pytest.warns(RuntimeWarning, match="cannot be shared in place"):
        shared = ferry.share({"t": tensor})["t"]
    tensor += 1
    assert alias.tolist() == [1] * 4 and not tensor.is_shared()
    assert shared.is_shared() and shared.tolist() == [0] * 4


def test_a_received_tensor_is_shared_in_place():
    for size in [3, 100_000]:
        tensor = through_queue(torch.zeros(size))
        assert ferry.share(tensor) is tensor
        through_queue(tensor).add_(1)
        assert tensor.is_shared() and tensor.sum() == size


def test_share_returns_the_same_structure_and_leaves_the_original_alone():
    array, untouched = np.asfortranarray(np.arange(6).reshape(2, 3)), [1, "a"]
    original = {"a": (array, Record(array)), "b": Custom([array]), "c": untouched}
    shared = ferry.share(original)
    new = shared["a"][0]
    assert new is shared["a"][1].value is shared["b"].value[0] and shared["c"] is untouched
    assert new is not array and original["b"].value[0] is array
    assert (new == array).all() and new.flags.f_contiguous and ferry.share(new) is new


def test_a_read_only_view_of_a_shared_array_arrives_read_only():
    view = ferry.share(np.zeros(3))[::-1]
    view.flags.writeable = False
    received = through_queue(view)
    assert not received.flags.writeable and received.strides == (-8,) and np.shares_memory(received, view)


def test_what_cannot_be_shared_is_refused():
    for obj, text in [(np.array([None]), "Python objects"), (torch.eye(2).to_sparse(), "sparse")]:
        with pytest.raises(TypeError, match=text):
            ferry.share(obj)


def test_ordinary_tensors_still_go_through_pytorchs_queue_as_before():
    ferry.share([torch.ones(1), np.ones(1)])
    q, tensor = QUICKEST.Queue(), torch.zeros(3)
    q.put((tensor, np.arange(3)))
    alias, array = q.get(timeout=PATIENCE)
    alias += 1
    assert tensor.tolist() == [1, 1, 1] and array.tolist() == [0, 1, 2]


class KillsItsReader:
    def __reduce__(self):
        import os

        return os._exit, (3,)


def test_the_arguments_of_a_child_that_dies_while_starting_are_released():
    child = start(add_one, KillsItsReader(), ferry.empty(1 << 20, "uint8"), context=SPAWN)
    child.join()
    assert child.exitcode == 3
    eventually(lambda: in_use() == 0)


def test_stats_and_trim():
    run("""
        import numpy as np, psutil
        q = ferry.Queue()
        q.put(np.ones(100 << 20, np.uint8))
        stats = ferry.stats()
        assert stats["host_bytes_in_use"] == 100 << 20 and stats["members"] == 1 and stats["device_bytes_in_use"] == 0
        q.get()
        assert in_use() == 0 and ferry.stats()["host_bytes_reserved"] >= 100 << 20
        ferry.trim()
        assert ferry.stats()["host_bytes_reserved"] < 1 << 20
        assert resident(keeper_pid()) < 50 << 20 and (WINDOWS or psutil.Process().memory_info().shared < 50 << 20)
    """)
