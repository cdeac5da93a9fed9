"""Times ResNet-18 training steps on uint8 images: already on the GPU, and from each loader.

It needs torchvision and a GPU. Steps use bfloat16 and channels-last, which leaves a loader least time.
"""

import argparse
import itertools
import statistics
import subprocess
import time

import torch
from torch.utils.data import DataLoader, RandomSampler, TensorDataset
from torchvision.models import resnet18

import tensorferry as ferry

BATCH = 256


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=150, help="in an epoch")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    images = torch.empty(4096, 3, 224, 224, dtype=torch.uint8)
    images.view(torch.int64).random_()
    dataset = TensorDataset(images, torch.randint(1000, (len(images),)))
    model = resnet18().to("cuda", memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def epoch(batches):
        begin = time.perf_counter()
        for images, labels in batches:
            images, labels = images.cuda(non_blocking=True), labels.cuda(non_blocking=True)
            with torch.autocast("cuda", torch.bfloat16):
                inputs = images.to(torch.bfloat16, memory_format=torch.channels_last) / 255
                loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        assert loss.isfinite()
        return arguments.steps * BATCH / (time.perf_counter() - begin)

    sampler = RandomSampler(dataset, num_samples=arguments.steps * BATCH)
    options = {"batch_size": BATCH, "sampler": sampler, "num_workers": arguments.workers, "persistent_workers": True}
    resident = zip(*(tensor.cuda().split(BATCH) for tensor in dataset.tensors), strict=True)
    sources = {
        "on the GPU": list(itertools.islice(itertools.cycle(resident), arguments.steps)),
        "tensorferry": ferry.DataLoader(dataset, device="cuda", **options),
        "PyTorch": DataLoader(dataset, pin_memory=True, **options),
    }
    rates = {name: [] for name in sources}
    for _ in range(1 + arguments.rounds):
        for name, batches in sources.items():
            rates[name].append(epoch(batches))
    print(f"{arguments.workers} workers, {arguments.rounds} epochs of {arguments.steps} steps after the first")
    for name, (_, *warm) in rates.items():
        share = statistics.median(warm) / statistics.median(rates["on the GPU"][1:])
        print(f"{name:<12}{statistics.median(warm):>8,.0f} images/s ({min(warm):,.0f} to {max(warm):,.0f}) {share:.1%}")
    query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    print("Processes with a context:", len(subprocess.run(query, capture_output=True, check=True).stdout.split()))


if __name__ == "__main__":
    main()
