"""Resuming from `state_dict` gives exactly the batches that would have followed."""

import itertools
import json
import random
from pathlib import Path

import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, get_worker_info

import tensorferry as ferry
from loading import Samples, Stream, noisy, seed_everything

pytestmark = pytest.mark.usefixtures("quick_workers")


class Counting(IterableDataset):
    """Keeps its own position, and its own count of epochs."""

    def __init__(self, length):
        self.length, self.position, self.epochs = length, 0, 0

    def __iter__(self):
        worker = get_worker_info().id if get_worker_info() else 0
        while self.position < self.length + worker:
            self.position += 1
            yield noisy(1000 * self.epochs + 100 * worker + self.position)
        self.position, self.epochs = 0, self.epochs + 1

    def state_dict(self):
        return {"position": self.position, "epochs": self.epochs}

    def load_state_dict(self, state):
        vars(self).update(state)


class Cursor:
    def __init__(self, make):
        self.make, self.position = make, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.position == 9:
            raise StopIteration
        self.position += 1
        return self.make(self.position)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


class WithCursor(IterableDataset):
    """Its iterator has the state. With `int` it serves as a sampler."""

    def __init__(self, make=noisy):
        self.make = make

    def __iter__(self):
        return Cursor(self.make)


class Walk:
    """A sampler with a generator of its own, and its position in its state."""

    def __init__(self):
        self.seed, self.position = 0, 0

    def __iter__(self):
        while self.position < 11:
            self.seed, self.position = self.seed + 1, self.position + 1
            yield random.Random(self.seed).randrange(11)
        self.position = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class GeneratorOnly(Walk):
    """Its state moves with every index, but is not its position."""

    def __iter__(self):
        for _ in range(11):
            self.seed += 1
            yield random.Random(self.seed).randrange(11)


class Wrapped(BatchSampler):
    """A framework's batch sampler, whose inner iterator is out of reach."""

    def __len__(self):
        return 6


class EpochOnly(Walk):
    """Its state does not say how far the epoch has got."""

    def __iter__(self):
        self.seed += 1
        yield from random.Random(self.seed).sample(range(11), 11)


CASES = {
    "shuffled": lambda: {"dataset": Samples(noisy, 11), "shuffle": True},
    "generator": lambda: {
        "dataset": Samples(noisy, 11),
        "shuffle": True,
        "generator": torch.Generator().manual_seed(1),
    },
    "seeded": lambda: {"dataset": Samples(noisy, 11), "shuffle": True, "seed_per_sample": True},
    "stateful sampler": lambda: {"dataset": Samples(noisy, 11), "sampler": Walk()},
    "wrapped sampler": lambda: {
        "dataset": Samples(noisy, 11),
        "batch_sampler": Wrapped(Walk(), 2, False),
        "batch_size": 1,
    },
    "drifting sampler": lambda: {"dataset": Samples(noisy, 11), "sampler": GeneratorOnly()},
    "positionless sampler": lambda: {"dataset": Samples(noisy, 11), "sampler": EpochOnly()},
    "sampler's iterator": lambda: {"dataset": Samples(noisy, 11), "sampler": WithCursor(int)},
    "stateful dataset": lambda: {"dataset": Counting(5)},
    "dataset's iterator": lambda: {"dataset": WithCursor()},
}
WORKERS = {"none": {}, "fresh": {"num_workers": 2}, "persistent": {"num_workers": 2, "persistent_workers": True}}


def make(case, **options):
    return ferry.DataLoader(**{"batch_size": 2} | CASES[case]() | options)


def record(loader, epochs):
    """The epochs' batches, and each state on the way with the epoch and the batch that must follow it."""
    seen, states = [], [(loader.state_dict(), 0, 0)]
    for epoch in range(epochs):
        seen.append([])
        for batch in loader:
            seen[-1].append(batch.tolist())
            states.append((loader.state_dict(), epoch, len(seen[-1])))
        states[-1] = states[-1][0], epoch + 1, 0
        states.append((loader.state_dict(), epoch + 1, 0))
    return seen, states


def assert_resumes(loader, state, expected):
    seed_everything(99)
    loader.load_state_dict(json.loads(json.dumps(state)))
    assert [[batch.tolist() for batch in loader] for _ in expected] == expected


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("case", CASES)
def test_every_point_resumes_and_no_epoch_is_repeated_or_skipped(case, workers):
    seed_everything(0)
    seen, states = record(make(case, **WORKERS[workers]), 3)
    for state, epoch, delivered in states:
        if epoch < 2 and (workers == "none" or delivered in (0, 1, 4)):
            assert_resumes(make(case, **WORKERS[workers]), state, [seen[epoch][delivered:], seen[epoch + 1]])


@pytest.mark.parametrize(("before", "after"), [(2, 0), (2, 3), (0, 2)])
def test_with_seeded_samples_any_number_of_workers_can_resume(before, after):
    seed_everything(0)
    seen, states = record(make("seeded", num_workers=before), 3)
    for state, epoch, delivered in states[1:10]:
        assert_resumes(make("seeded", num_workers=after), state, [seen[epoch][delivered:], seen[epoch + 1]])


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("case", CASES)
def test_a_run_that_is_resumed_after_every_batch(case, workers):
    seed_everything(0)
    loader = make(case, **WORKERS[workers])
    expected = [batch.tolist() for _ in range(2) for batch in loader]
    seed_everything(0)
    state = make(case, **WORKERS[workers]).state_dict()
    for batch in expected[: None if workers == "none" else 8]:
        loader = make(case, **WORKERS[workers])
        loader.load_state_dict(state)
        assert loader.state_dict() == state and next(iter(loader)).tolist() == batch
        state = loader.state_dict()


def test_out_of_order_batches_are_neither_lost_nor_repeated():
    loader, resumed = (ferry.DataLoader(range(30), num_workers=3, in_order=False) for _ in range(2))
    first = list(itertools.islice(loader, 11))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(map(int, [*first, *resumed])) == list(range(30))


class Shifting(Walk):
    """Its past indices cannot be drawn again, as with one that adapts to the training."""

    def __iter__(self):
        self.seed += Shifting.drift * (self.position == 0)
        return super().__iter__()


def test_a_sampler_that_cannot_be_run_again_is_given_its_position():
    Shifting.drift, loader = 0, make("stateful sampler", sampler=Shifting())
    batches = iter(loader)
    next(batches), next(batches)
    state, expected = loader.state_dict(), [batch.tolist() for batch in batches]
    Shifting.drift = 1
    assert_resumes(make("stateful sampler", sampler=Shifting()), state, [expected])


def midway(loader):
    next(iter(loader))
    return loader.state_dict()


@pytest.mark.parametrize(
    ("state", "loader", "text"),
    [
        (lambda: {"step": 1}, lambda: make("shuffled"), "not a state"),
        (lambda: {"version": 99}, lambda: make("shuffled"), "version 99"),
        (lambda: {"version": 1}, lambda: make("shuffled"), "lacks dataset, epoch"),
        (lambda: midway(make("shuffled", num_workers=1)), lambda: make("shuffled"), "seed_per_sample=True"),
        (lambda: midway(make("shuffled")), lambda: make("shuffled", batch_size=3), "batch_size was 2"),
        (lambda: midway(make("shuffled")), lambda: make("shuffled", dataset=range(12)), "length of the dataset"),
        (lambda: midway(make("shuffled")), lambda: make("seeded"), "seed_per_sample was False"),
        (lambda: midway(make("shuffled")), lambda: make("stateful sampler"), "another sampler"),
        (lambda: midway(ferry.DataLoader(Stream(int))), lambda: ferry.DataLoader(Stream(int)), "back in position"),
        (lambda: midway(make("stateful dataset")), lambda: make("stateful dataset", num_workers=1), "depends on the 0"),
    ],
)
@pytest.mark.filterwarnings("ignore:this DataLoader state cannot")
def test_a_state_that_would_change_the_data_is_refused(state, loader, text):
    state, loader = state(), loader()
    with pytest.raises(ValueError, match=text):
        loader.load_state_dict(state)
    assert len(list(loader)) >= 3


class Unrepeatable:
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(10**6), 20))


def test_a_sampler_that_does_not_repeat_itself_is_refused():
    loader, resumed = (ferry.DataLoader(range(10**6), 2, sampler=Unrepeatable()) for _ in range(2))
    resumed.load_state_dict(midway(loader))
    with pytest.raises(ValueError, match="does not repeat"):
        iter(resumed)


@pytest.mark.parametrize(("delivered", "callers_epoch", "expected_epoch"), [(1, 0, 3), (1, 3, 3), (10, 4, 4)])
def test_a_distributed_sampler_resumes_whenever_the_caller_sets_its_epoch(delivered, callers_epoch, expected_epoch):
    samplers = [DistributedSampler(range(20), num_replicas=1, rank=0) for _ in range(2)]
    loader, resumed = (ferry.DataLoader(range(20), 2, sampler=sampler) for sampler in samplers)
    samplers[0].set_epoch(3)
    list(itertools.islice(loader, delivered))
    resumed.load_state_dict(loader.state_dict())
    samplers[0].set_epoch(expected_epoch)
    samplers[1].set_epoch(callers_epoch)
    assert torch.cat(list(resumed)).tolist() == list(samplers[0])[2 * delivered % 20 :]


class Offset(Samples):
    def __getitem__(self, index):
        return self.sample + index

    def state_dict(self):
        return {"sample": self.sample}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("delivered", [0, 1, 8])
def test_new_workers_start_from_the_saved_state_of_the_dataset(delivered):
    loader, resumed = (ferry.DataLoader(Offset(offset), num_workers=2) for offset in (100, 0))
    list(itertools.islice(loader, delivered) if delivered else ())
    resumed.load_state_dict(loader.state_dict())
    assert [int(batch) for _ in range(2) for batch in resumed] == [*range(100 + delivered % 8, 108), *range(100, 108)]


def test_a_state_that_cannot_be_resumed_says_so_and_offers_a_new_epoch():
    loader = ferry.DataLoader(Counting(9), num_workers=2, persistent_workers=True)
    next(iter(loader))
    with pytest.warns(UserWarning, match="unfinished epoch left it"):
        state = midway(loader)
    with pytest.raises(ValueError, match="'epoch' and 'fetchers' to None"):
        loader.load_state_dict(state)
    loader.load_state_dict(state | {"epoch": None, "fetchers": None})
    assert len(list(loader)) == 19


def test_copying_a_timeout_does_not_join_two_loaders():
    loader = make("shuffled")
    state = midway(loader)
    list(torch.utils.data.DataLoader(torch.utils.data.Subset(loader.dataset, [0]), timeout=loader.timeout))
    assert loader.state_dict()["epoch"] == state["epoch"]


def test_another_ranks_state_gives_its_position_alone():
    samplers = [DistributedSampler(range(40), num_replicas=2, rank=rank) for rank in range(2)]
    zero, one = (ferry.DataLoader(range(40), 2, sampler=sampler, num_workers=2) for sampler in samplers)
    with pytest.warns(UserWarning, match="that of rank 7"):
        one.load_state_dict(midway(zero) | {"rank": 7})
    assert torch.cat(list(one)).tolist() == list(samplers[1])[2:]


@pytest.mark.parametrize(
    "stored",
    json.loads((Path(__file__).parent / "data/loader_states_v1.json").read_text()),
    ids=lambda stored: stored["case"],
)
def test_stored_states_of_version_1_still_resume(stored):
    assert_resumes(make(stored["case"], **stored["options"]), stored["state"], stored["following"])
