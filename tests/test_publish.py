"""`publish` and `attach`: what a tree may hold, and what its readers see."""

import collections
import enum
import os
import pickle
import subprocess
import threading
import time
import uuid

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorferry as ferry
from helpers import PATIENCE, eventually, exit_code, fork, in_use, program


@pytest.fixture
def name():
    return f"a name/with ☃ \0 anything\\{uuid.uuid4()}" * 9


def there_and_back(name, tree, **options):
    with ferry.publish(name, tree), ferry.attach(name, **options) as subscriber:
        return subscriber.latest()[1]


def test_an_unrelated_process_follows_the_versions():
    name = str(uuid.uuid4())
    source = f"""
        subscriber, version = ferry.attach({name!r}, timeout=PATIENCE), 0
        try:
            while True:
                version, tree = subscriber.wait(version)
                print(version, tree["step"], int(tree["w"].sum()), flush=True)
        except ferry.PublisherGone:
            print(subscriber.latest()[0], subscriber.version, ferry.Queue().empty(), ferry.stats()["members"] > 0)
    """
    with subprocess.Popen(program(source), stdout=subprocess.PIPE, text=True) as reader:
        with ferry.publish(name, {"step": 0, "w": np.zeros(5000)}) as publisher:
            assert reader.stdout.readline() == "1 0 0\n"
            for step in (1, 2, 3):
                assert publisher.update({"step": step, "w": np.full(5000 * step, 2)}) == publisher.version == step + 1
                assert reader.stdout.readline() == f"{step + 1} {step} {10_000 * step}\n"
        assert reader.stdout.read() == "4 4 True True\n"


def test_plain_data_keeps_its_type_and_nothing_is_pickled(name, monkeypatch):
    for function in ("loads", "dumps", "Pickler", "Unpickler"):
        monkeypatch.setattr(pickle, function, None)
    shared = [1]
    tree = [
        None,
        True,
        -(2**70),
        2**63,
        1.5,
        2j,
        "\ud800",
        b"b",
        bytearray(b"a"),
        {1},
        frozenset("a"),
        (shared, shared),
        {(1, 2): {}},
    ]
    tree += [collections.OrderedDict(b=1, a=2), np.float32(3), np.str_("text"), np.datetime64("2027-01-02")]
    received = there_and_back(name, tree)
    assert (
        received == tree and list(map(type, received)) == list(map(type, tree)) and received[11][0] is received[11][1]
    )
    assert there_and_back(name, [torch.Size([2]), collections.Counter("aa")]) == [(2,), {"a": 2}]


def test_every_librarys_arrays_keep_their_type_values_and_order(name):
    import jax.numpy as jnp

    base = torch.arange(24.0).reshape(2, 3, 4)
    tensors = [
        base.permute(2, 0, 1).clone(),
        base[:, ::2].clone()[..., 1],
        torch.empty(0, 3),
        torch.tensor(7),
        torch.ones(2).expand(3, 2),
    ]
    tensors += [
        base.bfloat16(),
        (base * 1j).conj(),
        torch.nn.Parameter(base + 1),
        (base + 2).requires_grad_(),
        (base + 3).share_memory_(),
    ]
    arrays = [np.arange(6)[::-2], np.asfortranarray(np.eye(3, 4)), np.array(["a", "bc"]), np.arange(3).astype(">f4")]
    arrays += [
        np.array([(1, 2.0)], [("a", "i1"), ("b", "f8")]),
        np.arange(3).astype(ml_dtypes.bfloat16),
        np.frombuffer(b"abc", "u1"),
    ]
    tree = there_and_back(name, (tensors, arrays, jnp.arange(5.0), ferry.asarray(arrays[2])))
    for received, sent in zip(tree[0], tensors, strict=True):
        assert (
            type(received) is type(sent)
            and received.requires_grad == sent.requires_grad
            and torch.equal(received, sent)
        )
    for received, sent in zip(tree[1], arrays, strict=True):
        assert type(received) is np.ndarray and received.dtype == sent.dtype and np.array_equal(received, sent)
    assert tree[0][0].stride() == tensors[0].stride() and tree[1][1].flags.f_contiguous
    assert (
        type(tree[2]) is type(jnp.zeros(1))
        and tree[2].tolist() == [0, 1, 2, 3, 4]
        and tree[3].numpy().tolist() == ["a", "bc"]
    )


def test_a_state_dict_loads_and_tied_weights_are_stored_once_and_stay_tied(name):
    def new_model():
        model = torch.nn.Sequential(
            torch.nn.Embedding(1000, 256), torch.nn.BatchNorm1d(256), torch.nn.Linear(256, 1000)
        )
        model[2].weight = model[0].weight
        return model

    model, copy, before = new_model(), new_model(), in_use()
    table = model[0].weight.detach()
    with ferry.publish(name, (model.state_dict(), table.T, table[10:20, 1::2])), ferry.attach(name) as subscriber:
        assert table.nbytes < in_use() - before < 1.1 * table.nbytes
        state, transposed, part = subscriber.latest()[1]
    assert (
        state._metadata == model.state_dict()._metadata
        and copy.load_state_dict(state)
        and torch.equal(copy[2].weight, table)
    )
    state["0.weight"][10, 1] = 99
    assert state["2.weight"][10, 1] == transposed[1, 10] == part[0, 0] == 99 and torch.equal(
        transposed[:, 11], table[11]
    )


def test_thin_views_of_one_large_array_do_not_bring_the_rest(name):
    large, before = np.arange(1 << 20).reshape(1024, 1024), in_use()
    with ferry.publish(name, [large[:, 0], large[:, 1], large[:, 0]]), ferry.attach(name) as subscriber:
        first, second, again = subscriber.latest()[1]
        assert in_use() - before < 20_000 and np.shares_memory(first, again) and (second == large[:, 1]).all()


def test_an_empty_view_unties_nothing(name):
    whole, empty, rest = there_and_back(name, [array := np.arange(10), array[5:5], array[6:]])
    assert np.shares_memory(whole, rest) and empty.size == 0 and rest.tolist() == [6, 7, 8, 9]


@pytest.mark.posix("fork")
def test_the_writers_forked_children_keep_no_version(name):
    before, (released, release) = in_use(), os.pipe()
    with ferry.publish(name, np.zeros(1 << 16)) as publisher:
        publisher.update(np.ones(1 << 16))
        pid = fork(lambda: os.read(released, 1))
    eventually(lambda: in_use() == before)
    os.write(release, b"x")
    assert exit_code(pid) == 0


def test_a_readers_write_stays_in_its_own_tree(name):
    weights = torch.ones(1 << 16)
    with ferry.publish(name, [weights, np.ones(3)]), ferry.attach(name) as one, ferry.attach(name) as other:
        mine, theirs = one.latest()[1], other.latest()[1]
        mine[0].mul_(5)
        mine[1][:] = 5
        weights.zero_()
        assert mine[0].eq(5).all() and mine[1].sum() == 15
        for tree in (theirs, one.latest()[1]):
            assert tree[0].eq(1).all() and tree[1].sum() == 3
        q = ferry.Queue()
        q.put(theirs[0], copy=False)
        q.get().zero_()
        ferry.share(theirs[1])[:] = 0
        assert other.latest()[1][0].eq(1).all() and other.latest()[1][1].all()


def test_a_held_version_stays_and_updates_reuse_the_rest(name):
    size, before = 1 << 20, in_use()
    with ferry.publish(name, np.zeros(size, np.uint8)) as publisher, ferry.attach(name) as subscriber:
        first, addresses = subscriber.latest()[1], set()
        for number in range(1, 200):
            publisher.update(np.full(size, number, np.uint8))
            addresses.add(publisher._current()[1][0][1].data_ptr)
            assert in_use() - before <= 3 * size and subscriber.latest()[1][-1] == number
        assert len(addresses) == 2
    assert not first.any() and in_use() - before == size


class Colour(enum.IntEnum):
    RED = 1


@pytest.mark.parametrize(
    ("leaf", "named"),
    [
        (lambda: print, "builtin_function"),
        (lambda: Colour.RED, "Colour"),
        (ferry.Queue, "Queue"),
        (lambda: torch.nn.Linear(1, 1), "Linear"),
        (lambda: torch.eye(2).to_sparse(), "sparse_coo"),
        (lambda: torch.empty(2, device="meta"), "meta"),
        (lambda: np.array([None]), "object"),
        (lambda: np.zeros(2, [("a", ml_dtypes.bfloat16)]), "bfloat16"),
        (lambda: np.zeros(2, [("a", "i1"), ("b", "i1")])[["b", "a"]], "offsets"),
        (lambda: np.ma.masked_all(2), "MaskedArray"),
    ],
)
def test_a_leaf_that_is_not_plain_is_named_and_changes_nothing(name, leaf, named):
    tree = {"ok": np.ones(3), "layers": [collections.OrderedDict(bad=leaf())]}
    with pytest.raises(TypeError, match=rf"tree\['layers'\]\[0\]\['bad'\] \(.*{named}.*plain data"):
        ferry.publish(name, tree)
    with ferry.publish(name, "first") as publisher, ferry.attach(name) as subscriber:
        with pytest.raises(TypeError, match=named):
            publisher.update(tree)
        assert subscriber.latest() == (1, "first") and publisher.update("second") == 2


def test_endless_trees_are_refused(name):
    deep, looped = [], collections.OrderedDict()
    for _ in range(10_000):
        deep = [deep]
    looped["itself"] = looped
    for tree in (deep, looped):
        with pytest.raises(ValueError, match="100 levels deep"):
            ferry.publish(name, tree)


def test_names(name):
    with pytest.raises(FileNotFoundError, match="a name/with"):
        ferry.attach(name)
    with pytest.raises(FileNotFoundError, match="timeout"):
        ferry.attach(name, timeout=0.05)
    with pytest.raises(ValueError, match="empty"):
        ferry.publish("", 1)
    publishers = []
    threading.Timer(0.2, lambda: publishers.append(ferry.publish(name, 1))).start()
    subscriber = ferry.attach(name, timeout=PATIENCE)
    with pytest.raises(FileExistsError, match="in use"):
        ferry.publish(name, 2)
    with pytest.raises(TimeoutError):
        subscriber.wait(1, timeout=0.05)
    assert subscriber.wait(-1) == (1, 1) and subscriber.name == name
    while not publishers:
        time.sleep(0.01)
    publishers[0].close()
    with pytest.raises(ValueError, match="closed"):
        publishers[0].update(3)
    with ferry.publish(name, 4), pytest.raises(ferry.PublisherGone, match="new attach"):
        assert ferry.attach(name, timeout=0).latest() == (1, 4) and subscriber.latest() == (1, 1)
        subscriber.wait(1, timeout=PATIENCE)


@pytest.mark.posix("fork")
def test_a_forked_child_reads_on_and_neither_writes_nor_keeps_the_name(name):
    publisher, (closed, close) = ferry.publish(name, np.ones(5000)), os.pipe()
    subscriber = ferry.attach(name)
    held = subscriber.latest()[1]

    def child():
        with pytest.raises(ValueError, match="forked"):
            publisher.update(1)
        publisher.close()
        os.read(closed, 1)
        assert subscriber.wait(1)[1] == "last" and held.all()
        with pytest.raises(ferry.PublisherGone):
            subscriber.wait(5, timeout=PATIENCE)

    pid, held = fork(child), None
    for tree in [np.zeros(5000)] * 3 + ["last"]:
        publisher.update(tree)
    publisher.close()
    ferry.publish(name, 1).close()
    os.write(close, b"x")
    assert exit_code(pid) == 0
