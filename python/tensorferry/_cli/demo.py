"""Trains a classifier of handwritten digits twice from one seed: with PyTorch's loader, and with ours.

The data is the UCI set of optical digits (E. Alpaydin and C. Kaynak), as scikit-learn ships it.
"""

import time
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset
from tqdm import tqdm

from .._loader import DataLoader

_SIDE = 64
_BATCH = 64


def _digits() -> tuple[TensorDataset, tuple[torch.Tensor, torch.Tensor]]:
    """The 8x8 scans, enlarged to the size of small photographs. Every fifth is held out."""
    data = load_digits()
    scans = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    images = nn.functional.interpolate(scans, size=_SIDE, mode="bilinear").repeat(1, 3, 1, 1)
    labels = torch.tensor(data.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    return TensorDataset(images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])


def _classifier() -> nn.Module:
    return nn.Sequential(
        nn.AvgPool2d(8), nn.Flatten(), nn.Linear(3 * (_SIDE // 8) ** 2, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def _train(
    name: str, loader: Any, test: tuple[torch.Tensor, torch.Tensor], epochs: int, device: str
) -> tuple[float, float]:
    """The accuracy on held-out digits, and the images trained on per second after a first epoch that warms up."""
    torch.manual_seed(0)
    model = _classifier().to(device)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    ends = [time.perf_counter()]
    progress = tqdm(range(epochs), desc=f"{name:<11}", unit="epoch")
    for _ in progress:
        for images, labels in loader:
            scores = model(images.to(device, non_blocking=True))
            loss = nn.functional.cross_entropy(scores, labels.to(device, non_blocking=True))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        ends.append(time.perf_counter())
    with torch.no_grad():
        accuracy = (model(test[0].to(device)).argmax(1).cpu() == test[1]).float().mean().item()
    timed = ends[1:] if epochs > 1 else ends
    return accuracy, len(loader.dataset) * (len(timed) - 1) / (timed[-1] - timed[0])


def run(epochs: int, workers: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # The model is too small for more, and the workers need the cores.
    torch.set_num_threads(1)
    train, test = _digits()
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(
        f"Training on {len(train)} handwritten digits of 3x{_SIDE}x{_SIDE}, with {workers} workers, on {where}.",
        flush=True,
    )
    options: dict[str, Any] = {
        "batch_size": _BATCH,
        "shuffle": True,
        "num_workers": workers,
        "persistent_workers": True,
    }
    theirs = _train(
        "PyTorch", torch.utils.data.DataLoader(train, pin_memory=device == "cuda", **options), test, epochs, device
    )
    ours = _train("tensorferry", DataLoader(train, device=device, **options), test, epochs, device)
    print(f"\n{'loader':<12}{'accuracy':>10}{'images/s':>12}")
    for name, (accuracy, speed) in [("PyTorch", theirs), ("tensorferry", ours)]:
        print(f"{name:<12}{accuracy:>10.2%}{speed:>12,.0f}")
    print(f"\nThe whole training loop ran {ours[1] / theirs[1]:.1f}x as fast with tensorferry.")
