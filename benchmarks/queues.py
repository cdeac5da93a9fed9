"""Times `tensorferry.Queue` beside `torch.multiprocessing.Queue`.

A spawned producer sends tensors that it has never sent before, and the consumer reads and checks
each. The two queues take turns.

On the GPU, each tensor is filled just before it is sent. On the CPU they are made before the clock
starts and freed after it stops, because that takes longer than a large hand-off; --made chooses otherwise.

A GPU runs one process's kernels at a time, so there the way of reading matters, and all are timed:
  pages    sums one element in every 4 KiB, and waits for the sum
  queued   the same sum, added to a total that is checked at the end, as a model's work is queued
  element  copies one element to the host
"""

import argparse
import itertools
import resource
import statistics
import time

import torch
import torch.multiprocessing as mp

import tensorferry as ferry

KIB, MIB = 1 << 10, 1 << 20
# Bytes in a message, and messages in a round.
WORKLOADS = {
    "cpu": [(4 * KIB, 2000), (MIB, 200), (64 * MIB, 16)],
    "cuda": [(4 * KIB, 500), (MIB, 500), (64 * MIB, 100)],
}


def produce(queues, control, device, made):
    torch.set_num_threads(1)
    while (order := control.recv()) is not None:
        name, size, count = order
        tensors = (torch.full((size // 4,), index % 100, dtype=torch.int32, device=device) for index in range(count))
        if made == "before":
            tensors = list(tensors)
            assert tensors[-1][0].item() == (count - 1) % 100
        control.send("ready")
        control.recv()
        for tensor in tensors:
            queues[name].put(tensor)
        control.recv()
        del tensor, tensors


def one_round(queue, control, name, size, count, read):
    """The seconds for each message."""
    control.send((name, size, count))
    control.recv()
    begin = time.perf_counter()
    control.send("go")
    pages, total = 1 if read == "element" else size // (4 * KIB), 0
    for index in range(count):
        tensor = queue.get()
        if read == "queued":
            total += tensor[::1024].sum()
        else:
            assert (tensor[0] if pages == 1 else tensor[::1024].sum()).item() == index % 100 * pages
        del tensor
    assert read != "queued" or total.item() == sum(index % 100 for index in range(count)) * pages
    seconds = time.perf_counter() - begin
    control.send("done")
    return seconds / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=WORKLOADS, default="cpu")
    parser.add_argument("--maxsize", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--made", choices=["before", "inline"])
    arguments = parser.parse_args()
    made = arguments.made or ("before" if arguments.device == "cpu" else "inline")
    # PyTorch keeps a descriptor for each tensor that it has sent.
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    torch.set_num_threads(1)
    context = mp.get_context("spawn")
    queues = {"PyTorch": context.Queue(arguments.maxsize), "tensorferry": ferry.Queue(arguments.maxsize)}
    control, far = context.Pipe()
    producer = context.Process(target=produce, args=(queues, far, arguments.device, made), daemon=True)
    producer.start()
    print(f"{arguments.device}, made {made}, maxsize={arguments.maxsize}, {arguments.rounds} rounds")
    print("Microseconds a message: median (least to most)")
    reads = ["pages"] if arguments.device == "cpu" else ["pages", "queued", "element"]
    for (size, count), read in itertools.product(WORKLOADS[arguments.device], reads):
        times = {name: [] for name in queues}
        for _ in range(1 + arguments.rounds):
            for name, queue in queues.items():
                times[name].append(1e6 * one_round(queue, control, name, size, count, read))
        medians = {name: statistics.median(rounds[1:]) for name, rounds in times.items()}
        cells = [f"{name} {medians[name]:,.1f} ({min(t[1:]):,.1f} to {max(t[1:]):,.1f})" for name, t in times.items()]
        print(
            f"{size // KIB:>6} KiB {read:<8}{'  '.join(cells)}  {medians['PyTorch'] / medians['tensorferry']:.1f}x",
            flush=True,
        )
    control.send(None)
    producer.join()


if __name__ == "__main__":
    main()
