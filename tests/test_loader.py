"""The DataLoader gives PyTorch's batches, by a faster route."""

import importlib.util
import itertools
import multiprocessing
import os
import random
import time
import warnings

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler, default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data.datapipes.iter import IterableWrapper

import tensorferry as ferry
from helpers import SIMULATOR, SPAWN, THOROUGH, WINDOWS, finish, in_use, run, small_container, start
from loading import SAMPLES, Batched, Samples, Stream, noisy, plain, seed_everything

pytestmark = pytest.mark.usefixtures("quick_workers")


def reseed(index):
    random.seed(get_worker_info().seed + random.random())


def collate_with_noise(samples):
    return default_collate(samples), torch.rand(1)


class Eager:
    """A sampler that draws in `iter`, and so shows how often that is called."""

    def __iter__(self):
        return iter(random.sample(range(5), 5))


def epochs(cls, dataset, breaks=(None, None), order=None, has_generator=False, **options):
    """The batches of several epochs, some broken off early, and the random numbers that follow each batch."""
    seed_everything(7)
    generator = torch.Generator().manual_seed(1) if has_generator else None
    orders = {
        "shuffle": lambda: {"shuffle": True},
        "weighted": lambda: {"sampler": WeightedRandomSampler([1.0] * 5, 9, generator=generator)},
        "eager": lambda: {"sampler": Eager()},
        "batches": lambda: {"batch_sampler": [[0], [4, 1, 1], [2, 3]], "batch_size": 1, "drop_last": False},
    }
    loader = cls(dataset, generator=generator, **options | (orders[order]() if order else {}))
    seen = [[(plain(batch), torch.rand(1).item()) for batch in itertools.islice(loader, stop)] for stop in breaks]
    return seen, random.random(), np.random.rand(), torch.rand(1, generator=generator).item()


def assert_same_batches(dataset, **options):
    assert epochs(ferry.DataLoader, dataset, **options) == epochs(DataLoader, dataset, **options)


@st.composite
def loaders(draw):
    kind = draw(st.sampled_from([Samples, Samples, Batched, Stream]))
    batch_size, workers = draw(st.sampled_from([None, 1, 2, 3, 5])), draw(st.sampled_from([0, 1, 2, 3]))
    options = {
        "dataset": kind(draw(st.sampled_from(sorted(SAMPLES))), draw(st.integers(5, 13))),
        "batch_size": batch_size,
        "drop_last": batch_size is not None and draw(st.booleans()),
        "num_workers": workers,
        "has_generator": draw(st.booleans()),
        "collate_fn": draw(st.sampled_from([None, collate_with_noise])) if batch_size else None,
        "order": None if kind is Stream else draw(st.sampled_from([None, "shuffle", "weighted", "eager", "batches"])),
        "breaks": draw(st.lists(st.sampled_from([None, None, 0, 1, 2]), min_size=2, max_size=3)),
    }
    if workers:
        options["persistent_workers"] = draw(st.booleans())
        options["prefetch_factor"] = draw(st.integers(1, 3))
        options["worker_init_fn"] = draw(st.sampled_from([None, reseed]))
    if kind is Stream and options.get("persistent_workers"):
        # How far PyTorch's own workers get past a break depends on which finishes first.
        options["breaks"] = [None, None]
    return options


def under(method, dataset, **options):
    workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": method}
    return example({"dataset": dataset, "batch_size": 3, "worker_init_fn": reseed, **workers, **options})


@pytest.mark.timeout(600)
@settings(max_examples=100 if THOROUGH else 15, derandomize=True, deadline=None, database=None)
@given(loaders())
@under("spawn", Samples("nested", 20), order="shuffle", breaks=[1, None, None])
@under(None if WINDOWS else "forkserver", Stream("image"), collate_fn=collate_with_noise)
def test_the_same_seed_gives_pytorchs_batches_and_leaves_the_same_random_state(options):
    assert_same_batches(**options)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_a_datapipe_is_shuffled_and_sharded_as_by_pytorch(workers):
    assert_same_batches(IterableWrapper(range(20)).shuffle().sharding_filter(), batch_size=3, **workers)


def test_several_live_iterators():
    def interleaved(cls):
        seed_everything(0)
        loader = cls(Samples(noisy), shuffle=True, num_workers=2)
        return len(iter(loader)), [plain(pair) for pair in zip(loader, loader, strict=True)]

    assert interleaved(ferry.DataLoader) == interleaved(DataLoader) and ferry.DataLoader[int]


def ragged(index):
    return torch.ones(index + 1)


def tracked(index):
    return torch.ones(1, requires_grad=True)


def textual(index):
    return np.array(["a"])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("sample", [ragged, tracked, textual])
def test_samples_that_cannot_be_stacked_fare_as_with_pytorch(workers, sample):
    def outcome(cls):
        try:
            return next(iter(cls(Samples(sample), batch_size=2, num_workers=workers))).requires_grad
        except Exception as error:
            return type(error)

    with warnings.catch_warnings(action="ignore"):
        assert outcome(ferry.DataLoader) == outcome(DataLoader)


def count(batch, collate_fn_map):
    return len(batch)


def add_entry(worker):
    default_collate_fn_map[torch.Tensor] = count


def test_a_users_own_collation_entry_is_kept(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, count)
    # A spawned worker inherits no entry.
    options = {"worker_init_fn": add_entry} if WINDOWS else {}
    for sample in [torch.ones, np.ones]:
        assert list(ferry.DataLoader(Samples(sample, 3), batch_size=2, num_workers=1, **options)) == [2, 1]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_a_batch_is_collated_in_the_arena_and_is_not_copied_again(make, workers):
    def collate(samples):
        return (batch := default_collate(samples)), in_use(), batch.is_shared()

    loader = ferry.DataLoader(
        Samples(lambda _: make(1 << 19), 4), batch_size=4, num_workers=workers, collate_fn=collate
    )
    ((batch, bytes_when_made, in_dev_shm),) = loader
    assert bytes_when_made // batch.nbytes == 1 and in_use() == batch.nbytes and not in_dev_shm


def test_kept_batches_stay_intact_and_kept_labels_cost_nothing_in_a_small_container():
    run("""
        import torch
        from loading import Samples
        irregular = lambda i: torch.full((3, 64, 64), i, dtype=[torch.int32, torch.int16][i % 7 == 6])
        loader = ferry.DataLoader(Samples(lambda i: (irregular(i), torch.full((40,), i)), 16_000), 32, num_workers=4)
        batches = list(loader)
        for images, labels in batches:
            assert (images == labels[:, :1, None, None].to(images.dtype)).all()
        assert torch.equal(torch.cat([labels[:, 0] for _, labels in batches]), torch.arange(16_000))
        del batches, images, labels
        ferry.trim()
        labels = [labels for _, labels in loader]
        assert in_use() == 16_000 * 40 * 8 and ferry.stats()["host_bytes_reserved"] < 100 << 20, ferry.stats()
    """, wrapper=small_container())  # fmt: skip


def test_out_of_order_delivery_passes_a_slow_sample():
    gate = ferry.Queue()
    batches = iter(ferry.DataLoader(Samples(lambda i: i or gate.get()), num_workers=2, in_order=False))
    first = int(next(batches))
    gate.put(0)
    assert first == 1 and sorted([first, *map(int, batches)]) == list(range(8))


def seeded(dataset, **options):
    torch.manual_seed(3)
    loader = ferry.DataLoader(dataset, **{"batch_size": 3, "shuffle": True, "seed_per_sample": True} | options)
    return [torch.cat(list(loader)).tolist() for _ in range(3)], torch.rand(1).item()


@pytest.mark.parametrize("kind", [Samples, Batched])
def test_samples_seeded_one_by_one_do_not_depend_on_workers_or_batches(kind):
    expected = seeded(Samples(noisy, 20))
    for options in [{"num_workers": 1}, {"num_workers": 3, "persistent_workers": True}, {"batch_size": 7}]:
        assert seeded(kind(noisy, 20), **options) == expected
    rows = [row for epoch in expected[0] for row in epoch]
    assert all(len({row[column] for row in rows}) == 60 for column in (1, 2, 3))
    assert [row[0] for row in rows[:20]] != [row[0] for row in rows[20:40]]


def test_with_seeded_samples_any_idle_worker_takes_the_next_batch():
    gate = ferry.Queue()
    sample = Samples(lambda i: gate.get() if i == 0 else (i == 2 and gate.put(0)) or i)
    assert list(map(int, ferry.DataLoader(sample, num_workers=2, seed_per_sample=True, timeout=30))) == list(range(8))


@pytest.mark.parametrize("workers", [0, 1])
def test_stats_say_whether_the_loader_is_the_bottleneck(workers):
    slow = ferry.DataLoader(Samples(lambda i: time.sleep(0.02) or i), num_workers=workers)
    fast = ferry.DataLoader(range(600), num_workers=workers)
    list(slow)
    # A busy machine can stall the loader for a moment, which more steps outweigh.
    for _ in fast:
        if (stats := fast.stats())["batches"] > 8 and not stats["is_bottleneck"]:
            break
        time.sleep(0.1)
    assert slow.stats()["is_bottleneck"] and slow.stats()["fetching_seconds"] >= 0.16 and slow.stats()["batches"] == 8
    assert not stats["is_bottleneck"] and stats["consuming_seconds"] >= 0.7 and stats["collating_seconds"] > 0


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"device": "gpu0"}, ValueError, "gpu0"),
        ({"device": "cuda:99"}, ferry.CudaError, "cuda:99"),
        ({"on_error": "ignore"}, ValueError, "on_error"),
        ({"max_restarts": -1}, ValueError, "max_restarts"),
        ({"num_workers": 1, "prefetch_factor": 0}, ValueError, "prefetch_factor"),
    ],
)
def test_a_bad_option_is_named(options, error, text):
    with pytest.raises(error, match=text):
        iter(ferry.DataLoader(range(2), **options))


def test_a_subclass_may_set_its_own_attributes_first():
    class Moving(ferry.DataLoader):
        def __init__(self):
            self.device = "its own"
            super().__init__(range(2))

    assert Moving().device == "its own" and len(list(Moving())) == 2


def runs_on_us():
    return type(iter(DataLoader(range(2)))).__module__.startswith("tensorferry")


def assert_installed():
    assert runs_on_us() and list(DataLoader(Samples(lambda i: 1 // (i % 2), 4))) == [1, 1]


def test_install_reaches_pytorchs_own_loaders_and_children():
    ferry.install(on_error="skip")
    try:
        assert_installed()
        finish(start(assert_installed, context=SPAWN))
        with pytest.raises(TypeError, match="batch_size"):
            ferry.install(batch_size=3)
    finally:
        ferry.uninstall()
    assert not runs_on_us()


def test_persistent_workers_end_with_their_loader():
    loader = ferry.DataLoader(Samples(lambda _: os.getpid(), 2), num_workers=2, persistent_workers=True)
    assert list(loader) == list(loader) and len(multiprocessing.active_children()) == 2
    del loader
    assert not multiprocessing.active_children()


def test_without_torch_batches_are_numpy():
    run("""
        sys.modules["torch"] = None
        import numpy as np, pytest
        data = [{"x": np.full((60, 70), i, np.float32).T, "y": (i, f"n{i}")} for i in range(10)]

        def epoch(loader):
            batches = list(loader)
            assert all(type(b["x"]) is np.ndarray and (b["x"].T == b["y"][0]).all() for b in batches)
            return [name for batch in batches for name in batch["y"][1]]

        make = lambda **options: ferry.DataLoader(data, 3, True, generator=np.random.default_rng(0), **options)
        order = epoch(make())
        assert sorted(order) == [f"n{i}" for i in range(10)] != order and len(make(drop_last=True)) == 3
        loader, resumed = (make(num_workers=2, persistent_workers=True) for _ in range(2))
        next(batches := iter(loader))
        resumed.load_state_dict(loader.state_dict())
        assert epoch(resumed) == epoch(batches) == order[3:] and epoch(resumed) == epoch(loader) != order

        class Stream:
            def __iter__(self):
                return iter(np.random.rand(3) + ferry.get_worker_info().id)

        first, second = ferry.DataLoader(Stream(), 3, num_workers=2)
        assert first.max() < 1 < second.min() and not np.allclose(first + 1, second)
        with pytest.raises(ValueError, match="iterable"):
            ferry.DataLoader(Stream(), shuffle=True)
    """)


def test_without_torch_batches_reach_a_simulated_gpu_that_only_this_process_uses():
    run("""
        sys.modules["torch"] = None
        import numpy as np
        collate = lambda samples: (np.stack(samples), ferry.cuda.active_contexts())
        loader = ferry.DataLoader(np.arange(600_000).reshape(6, -1), 2, num_workers=2, device="cuda:2", collate_fn=collate)
        for _ in range(2):
            assert [(b.device, b.to("cpu").numpy()[0, 0], theirs) for b, theirs in loader] == [("cuda:2", i * 200_000, []) for i in range(3)]
        assert ferry.cuda.active_contexts() == [2]
    """, TENSORFERRY_CUDA_DRIVER=SIMULATOR)  # fmt: skip


@pytest.mark.posix("/dev/shm")
@pytest.mark.skipif(not importlib.util.find_spec("torch_geometric"), reason="PyG is not installed")
def test_pyg_stays_out_of_dev_shm_after_install():
    run("""
        import torch
        from torch_geometric.data import Data
        from torch_geometric.loader import DataLoader
        graphs = [Data(x=torch.full((1000, 200), float(i)), edge_index=torch.tensor([[0], [1]])) for i in range(8)]
        ferry.install()
        batches = list(DataLoader(graphs, batch_size=4, num_workers=2))
        assert [batch.x[::1000, 0].tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7]]
        assert batches[1].edge_index[0].tolist() == [0, 1000, 2000, 3000]
    """, wrapper=small_container())  # fmt: skip


@pytest.mark.parametrize("workers", [0, 2])
def test_tensor_datasets_take_a_shorter_way_to_the_same_batches(workers):
    wide = torch.rand(9, 30, 40)
    tables = [TensorDataset(wide, torch.arange(9), torch.ones(9, 0)), TensorDataset(wide.transpose(1, 2), wide)]
    for dataset in [*tables, wide, *[wide.cfloat().mul(1j).conj()] * (workers == 0)]:
        assert_same_batches(dataset, batch_size=4, order="shuffle", num_workers=workers)
        assert_same_batches(
            dataset, batch_sampler=[[-1, 0], np.array([3, 3]), (torch.tensor(2),), [True]], num_workers=workers
        )
    with pytest.raises(IndexError, match="index 9"):
        list(ferry.DataLoader(wide, sampler=[9], num_workers=workers))


@pytest.mark.parametrize(
    "numbers", [[1, -(2**63), 2**63 - 1], [1, True], [1, 2.5], [1, np.int8(2)], [True, 2]], ids=str
)
def test_whole_numbers_collate_as_in_pytorch(numbers):
    assert_same_batches(numbers, batch_size=3)
    assert next(iter(ferry.DataLoader(numbers, batch_size=3))).resize_(100).shape == (100,)
    batches = iter(ferry.DataLoader(numbers, batch_size=3))
    with torch.device("meta"):
        assert next(batches).is_meta


def test_a_large_batch_is_stacked_on_several_threads_with_the_same_result():
    assert_same_batches([torch.rand(1 << 16) for _ in range(70)], batch_size=33)
