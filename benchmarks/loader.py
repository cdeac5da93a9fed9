"""Times `tensorferry.DataLoader` beside PyTorch's, on shuffled uint8 images that are already in memory.

Both have persistent workers. On a GPU, PyTorch's pins its batches and they are copied without
blocking; ours has `device=`. Each batch is read where it lands, and checked against its labels.
"""

import argparse
import statistics
import time

import torch
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

import tensorferry as ferry

BATCH = 256


def epoch(loader, device):
    """Images a second, from the start of the epoch until the device has read the last batch."""
    begin = time.perf_counter()
    wrong, count = torch.zeros((), dtype=torch.int64, device=device), 0
    for images, labels in loader:
        images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
        wrong += (images[:, -1, -1, -1] != labels).sum()
        count += len(images)
    assert wrong.item() == 0
    return count / (time.perf_counter() - begin)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batches", type=int, default=200, help="in an epoch")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    images = torch.empty(8192, 3, 224, 224, dtype=torch.uint8)
    images.view(torch.int64).random_()
    dataset = TensorDataset(images, images[:, -1, -1, -1].clone())
    torch.set_num_threads(1)
    sampler = RandomSampler(dataset, num_samples=arguments.batches * BATCH)
    options = {"batch_size": BATCH, "sampler": sampler, "num_workers": arguments.workers, "persistent_workers": True}
    loaders = {
        "PyTorch": DataLoader(dataset, pin_memory=arguments.device == "cuda", **options),
        "tensorferry": ferry.DataLoader(dataset, device=arguments.device, **options),
    }
    rates = {name: [] for name in loaders}
    for _ in range(1 + arguments.rounds):
        for name, loader in loaders.items():
            rates[name].append(epoch(loader, arguments.device))
    print(f"{arguments.device}, {arguments.workers} workers, {arguments.rounds} epochs after the first")
    print("Images a second: median (least to most)")
    medians = {name: statistics.median(rounds[1:]) for name, rounds in rates.items()}
    for name, (first, *warm) in rates.items():
        print(f"{name:<12}{medians[name]:>9,.0f} ({min(warm):,.0f} to {max(warm):,.0f}); first epoch {first:,.0f}")
    print(f"{medians['tensorferry'] / medians['PyTorch']:.1f}x")


if __name__ == "__main__":
    main()
