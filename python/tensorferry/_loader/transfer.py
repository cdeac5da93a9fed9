"""Copying batches to a GPU, on a stream of their own and into PyTorch's own memory."""

import functools
from collections import deque
from typing import Any

import torch

from .. import _tree
from .._errors import CudaError

# Enough to keep the bus busy. Without a limit, workers that outrun it would fill the memory.
_COPIES_IN_FLIGHT = 3

# Up to this size, a copy is over sooner than a stream of its own could be arranged for it.
_SMALL_BYTES = 1 << 20

# A batch whose copy has been queued, its new tensors, and the event after the copy. A small one has yet to be copied.
Arriving = tuple[Any, list[torch.Tensor], torch.cuda.Event | None]


@functools.cache
def _copy_stream(gpu: int) -> torch.cuda.Stream:
    """One for all loaders, because PyTorch caches GPU memory for each stream separately."""
    return torch.cuda.Stream(gpu)


def _moves_itself(obj: object) -> bool:
    return callable(getattr(type(obj), "to", None))


def _is_small(batch: Any) -> bool:
    """Whether it is a plain container of a few small host tensors, each there once."""
    values, total = batch.values() if type(batch) is dict else batch if type(batch) in (list, tuple) else [None], 0
    for value in values:
        if type(value) is not torch.Tensor or not value.is_cpu or value.layout is not torch.strided:
            return False
        total += value.nbytes
    return total <= _SMALL_BYTES and len(set(map(id, values))) == len(values)


class Transfer:
    def __init__(self, gpu: int) -> None:
        if gpu >= torch.cuda.device_count():
            raise CudaError(f"there is no cuda:{gpu}: PyTorch sees {torch.cuda.device_count()} GPU(s)")
        self.gpu, self.device = gpu, torch.device("cuda", gpu)
        # The time that the GPU has spent on finished copies.
        self.seconds = 0.0
        self._in_flight: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    def has_room(self) -> bool:
        return len(self._in_flight) < _COPIES_IN_FLIGHT or self._in_flight[0][1].query()

    def start(self, batch: Any) -> Arriving:
        if _is_small(batch):
            return batch, [], None
        if len(self._in_flight) == _COPIES_IN_FLIGHT:
            begun, copied = self._in_flight.popleft()
            copied.synchronize()
            self.seconds += begun.elapsed_time(copied) / 1000
        else:
            begun, copied = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        stream, device = _copy_stream(self.gpu), self.device
        tensors: list[torch.Tensor] = []

        def note(array: Any) -> Any:
            if isinstance(array, torch.Tensor) and array.is_cuda:
                tensors.append(array)
            return array

        def copy(obj: Any) -> Any:
            if isinstance(obj, torch.Tensor) and not (obj.is_cpu and obj.layout is torch.strided):
                # It may be the result of work on the caller's stream, or have parts that cannot be recorded.
                return obj.to(device)
            with stream:
                if isinstance(obj, torch.Tensor):
                    return note(obj.to(device, non_blocking=True))
                # Such as a PackedSequence, which knows which of its tensors must stay behind.
                moved = obj.to(device)
                return _tree.map_arrays(obj if moved is None else moved, note)

        # The guard comes first, or leaving the stream would create a context on the current GPU.
        with torch.cuda.device(self.gpu):
            begun.record(stream)
            moved = _tree.map_arrays(batch, copy, _moves_itself)
            copied.record(stream)
        self._in_flight.append((begun, copied))
        try:
            return moved, tensors.copy(), copied
        finally:
            # The walk's closures refer to each other, and would keep these until a collection.
            tensors.clear()

    def finish(self, arriving: Arriving) -> Any:
        """The batch, ready on the current stream."""
        batch, tensors, copied = arriving
        if copied is None:
            if type(batch) is dict:
                return {key: value.to(self.device, non_blocking=True) for key, value in batch.items()}
            return type(batch)([value.to(self.device, non_blocking=True) for value in batch])
        stream = torch.cuda.current_stream(self.gpu)
        # If the event has been reused, it stands for a later copy on the same stream.
        stream.wait_event(copied)
        for tensor in tensors:
            tensor.record_stream(stream)
        return batch
