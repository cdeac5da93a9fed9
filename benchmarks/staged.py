"""Times the staged CUDA transport beside what users do where CUDA IPC fails: `.cpu()`, PyTorch's queue, `.cuda()`.

A spawned producer fills each tensor just before it sends it, and the consumer checks one element in
every 4 KiB on the GPU. The two take turns.
"""

import argparse
import os
import statistics
import time

import torch
import torch.multiprocessing as mp

import tensorferry as ferry

KIB, MIB = 1 << 10, 1 << 20
# Bytes in a tensor, tensors in a message, and messages in a round.
WORKLOADS = [(4 * KIB, 1, 200), (MIB, 1, 100), (64 * MIB, 1, 16), (256 * KIB, 300, 4), (1024 * MIB, 1, 2)]


def produce(queues, control):
    while (order := control.recv()) is not None:
        name, size, parts, count = order
        for index in range(count):
            tensors = [torch.full((size // 4,), index, dtype=torch.int32, device="cuda") for _ in range(parts)]
            queues[name].put([tensor.cpu() for tensor in tensors] if name == "PyTorch" else tensors)


def one_round(queue, control, name, size, parts, count):
    begin = time.perf_counter()
    control.send((name, size, parts, count))
    for index in range(count):
        assert torch.stack([tensor.cuda()[::1024] for tensor in queue.get()]).eq(index).all().item()
    return (time.perf_counter() - begin) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    os.environ["TENSORFERRY_CUDA_TRANSPORT"] = "staged"
    context = mp.get_context("spawn")
    queues, (control, far) = {"PyTorch": context.Queue(2), "tensorferry": ferry.Queue(2)}, context.Pipe()
    producer = context.Process(target=produce, args=(queues, far), daemon=True)
    producer.start()
    print(f"{torch.cuda.get_device_name()}; milliseconds a message: median (least to most)")
    for workload in WORKLOADS:
        times = {name: [] for name in queues}
        for _ in range(1 + rounds):
            for name, queue in queues.items():
                times[name].append(1e3 * one_round(queue, control, name, *workload))
        medians = {name: statistics.median(each[1:]) for name, each in times.items()}
        cells = [f"{name} {medians[name]:.3f} ({min(t[1:]):.3f} to {max(t[1:]):.3f})" for name, t in times.items()]
        ratio = medians["PyTorch"] / medians["tensorferry"]
        print(f"{workload[1]:>3} x {workload[0] // KIB:>7} KiB  {'  '.join(cells)}  {ratio:.1f}x", flush=True)
    control.send(None)
    producer.join()


if __name__ == "__main__":
    main()
