"""Times the first batch from spawned workers, beside PyTorch's, with a dataset of 16 MB of NumPy rows."""

import argparse
import time

import numpy as np
from torch.utils.data import DataLoader

import tensorferry as ferry


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=12)
    workers = parser.parse_args().workers
    data = np.random.default_rng(0).random((4000, 1000), dtype=np.float32)
    first = {}
    for name, cls in [("tensorferry", ferry.DataLoader), ("PyTorch", DataLoader)]:
        begin, times = time.perf_counter(), []
        for index, batch in enumerate(cls(data, batch_size=32, num_workers=workers, multiprocessing_context="spawn")):
            times.append(time.perf_counter() - begin)
            assert (batch.numpy() == data[32 * index : 32 * index + 32]).all()
        first[name] = times[0]
        print(f"{name:<12} first batch after {times[0]:.1f} s, last after {times[-1]:.1f} s", flush=True)
    print(f"{first['PyTorch'] / first['tensorferry']:.1f}x")


if __name__ == "__main__":
    main()
