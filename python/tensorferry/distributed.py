"""Getting one tree to every rank of a `torch.distributed` job, with one transfer and one copy for each machine."""

import contextlib
import os
import secrets
import socket
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from . import _gpu
from ._native import Publisher, Subscriber

__all__ = ["broadcast"]

# Large enough to fill any link, and small enough to pass through a busy GPU, which NCCL needs for host memory.
_BUCKET_BYTES = 128 << 20

# For each default group: the groups of leaders that have been made, by their ranks. A destroyed group that
# was kept would keep its threads, and one that wants the GIL while the interpreter ends aborts the process.
_groups: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()


def broadcast(tree: Any, src: int = 0, device: object = None) -> Any:
    """Returns the `tree` of rank `src`, on every rank. All ranks of the default group must call it.

    `tree` is what `publish` takes, and the other ranks' is ignored. One rank of each machine receives
    it, and all there read that one copy, as after `attach`. CUDA tensors arrive on each rank's current
    device, or all tensors on `device`. A bad tree, or a lack of memory, raises on every rank.
    """
    rank, size = dist.get_rank(), dist.get_world_size()
    if not 0 <= src < size:
        raise ValueError(f"src must be a rank from 0 to {size - 1}, not {src}")
    with contextlib.ExitStack() as cleanup:
        publishers: list[Publisher] = []
        # Under torchrun, machines that share a host name are told apart by their launchers.
        machine, name = (socket.gethostname(), os.environ.get("GROUP_RANK")), f"broadcast-{secrets.token_hex(16)}"

        def publisher() -> Publisher:
            if not publishers:
                publishers.append(cleanup.enter_context(Publisher._open(name)))
            return publishers[0]

        def introduce() -> Any:
            if rank != src:
                return machine, name, None
            publisher().update(tree)
            manifest, parts = publisher()._current()
            return machine, name, (manifest, [(where, memory.nbytes) for where, memory in parts])

        machines, names, offers = zip(*_together(introduce), strict=True)
        manifest, sizes = offers[src]
        leader_of = {machines[each]: each for each in [*reversed(range(size)), src]}
        leader, loads = leader_of[machine], list[_Load]()

        def make_room() -> None:
            if rank == leader:
                here = [(where if where == "cpu" else "cuda", count) for where, count in sizes]
                parts = publisher()._current()[1] if rank == src else publisher()._draft(here)
                loads.extend(_Load(memory.torch(), where != "cpu") for where, memory in parts)

        if len(leader_of) > 1:
            # Whatever can fail does so here: a rank that left the transfer would keep the others waiting.
            _together(make_room)
            group = _group_of(tuple(sorted(leader_of.values())))
            for load in loads:
                load.carry(src, group)
            loads.clear()
            _together(lambda: publisher()._release(manifest) if rank == leader != src else None)
        results = []

        def read() -> None:
            where = _gpu.current_gpu() if device is None and any(where != "cpu" for where, _ in sizes) else device
            with Subscriber._open(names[leader], None, where, device is not None) as subscriber:
                results.append(subscriber.latest()[1])

        _together(read)
        return results.pop()


def _together(step: Callable[[], Any]) -> list[Any]:
    """Every rank's result of `step`, or on every rank an error."""
    outcomes: list[Any] = [None] * dist.get_world_size()
    try:
        result = step()
    except Exception as error:
        dist.all_gather_object(outcomes, (None, f"{type(error).__name__}: {error}"))
        raise
    dist.all_gather_object(outcomes, (result, None))
    for rank, (_, failure) in enumerate(outcomes):
        if failure is not None:
            raise RuntimeError(f"the broadcast failed on rank {rank}: {failure}")
    return [result for result, _ in outcomes]


def _group_of(ranks: tuple[int, ...]) -> Any:
    groups = _groups.setdefault(dist.group.WORLD, {})
    if ranks not in groups:
        groups[ranks] = None if len(ranks) == dist.get_world_size() else dist.new_group(list(ranks))
    return groups[ranks]


class _Load:
    """Bytes to broadcast: straight between shared memories if the backend can reach them, or else through a bucket."""

    def __init__(self, memory: torch.Tensor, is_of_gpu: bool) -> None:
        backends = dist.get_backend_config()
        takes_nccl = "nccl" in backends and (is_of_gpu or "cpu" not in backends)
        way = torch.device("cuda", torch.cuda.current_device()) if takes_nccl else torch.device("cpu")
        size = min(len(memory), _BUCKET_BYTES)
        self.memory, self.gpus = memory, {memory.device, way} - {torch.device("cpu")}
        self.bucket = None if memory.device == way else torch.empty(size, dtype=torch.uint8, device=way)

    def carry(self, src: int, group: Any) -> None:
        for piece in self.memory.split(_BUCKET_BYTES) if len(self.memory) else ():
            if self.bucket is None:
                dist.broadcast(piece, src, group)
            elif dist.get_rank() == src:
                dist.broadcast(self.bucket[: len(piece)].copy_(piece), src, group)
            else:
                dist.broadcast(self.bucket[: len(piece)], src, group)
                piece.copy_(self.bucket[: len(piece)])
        for gpu in self.gpus:
            torch.cuda.current_stream(gpu).synchronize()
