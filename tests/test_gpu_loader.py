"""The DataLoader on a real GPU."""

import dataclasses

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import tensorferry as ferry
from loading import Samples
from test_gpu_queue import Numbered, delay

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("workers", [0, 3])
def test_batches_arrive_on_the_device_while_it_is_busy(workers):
    totals, loader = [], ferry.DataLoader(Numbered(), batch_size=2, num_workers=workers, device="cuda")
    for batch in loader:
        delay(0.01)
        totals.append(batch.sum(1))
    assert torch.cat(totals).tolist() == [index << 16 for index in range(80)] and loader.stats()["copying_seconds"] > 0


@dataclasses.dataclass
class Custom:
    large: torch.Tensor
    small: torch.Tensor
    packed: object
    name: str

    def pin_memory(self):
        return Custom(self.large.pin_memory(), self.small.pin_memory(), self.packed, "pinned")


def collate(samples):
    return Custom(torch.utils.data.default_collate(samples), torch.tensor([1]), pack_sequence(samples), "made")


@pytest.mark.parametrize("workers", [0, 1])
def test_custom_types_are_pinned_and_moved(workers):
    options = {"batch_size": 80, "num_workers": workers, "collate_fn": collate}
    (pinned,) = ferry.DataLoader(Numbered(), pin_memory=True, **options)
    assert pinned.name == "pinned" and pinned.large.is_pinned() and pinned.small.is_pinned()
    assert ferry.asarray(pinned.large)._is_in_arena()
    (moved,) = ferry.DataLoader(Numbered(), device=0, **options)
    assert moved.small.is_cuda and moved.packed.data.is_cuda and moved.packed.batch_sizes.is_cpu
    assert torch.equal(moved.large.cpu(), pinned.large) and torch.equal(moved.packed.data.cpu(), pinned.packed.data)


def contexts(index):
    return torch.ones(10_000), len(ferry.cuda.active_contexts())


def test_spawned_workers_have_no_context_unless_the_dataset_uses_cuda():
    options = {"batch_size": 2, "num_workers": 2, "multiprocessing_context": "spawn", "device": "cuda"}
    assert not any(count.any() for _, count in ferry.DataLoader(Samples(contexts), **options))
    data = torch.arange(8.0, device="cuda")
    doubled = ferry.DataLoader(Samples(lambda index: data[index].mul_(2)), **options)
    assert torch.cat(list(doubled)).tolist() == list(range(0, 16, 2))
    assert data.tolist() == list(range(8) if ferry._native.why_staged(0) else range(0, 16, 2))


@pytest.mark.parametrize("workers", [0, 2])
def test_small_batches_arrive_on_the_stream_that_takes_them(workers):
    samples, totals = [{"ids": torch.full((512,), index), "label": index} for index in range(640)], []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in ferry.DataLoader(samples, batch_size=16, num_workers=workers, device="cuda"):
            delay(0.005)
            totals.append(batch["ids"].sum(1) + batch["label"])
        assert torch.cat(totals).tolist() == [513 * index for index in range(640)]
