"""Copying batches to a GPU, on a stream of their own and into PyTorch's own memory."""

import functools
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch

from .. import _tree
from .._errors import CudaError

# Enough to keep the bus busy. Without a limit, workers that outrun it would fill the memory.
_COPIES_IN_FLIGHT = 3


@functools.cache
def _copy_stream(gpu: int) -> torch.cuda.Stream:
    """One for all loaders, because PyTorch caches GPU memory for each stream separately."""
    return torch.cuda.Stream(gpu)


@dataclass
class Arriving:
    """A batch whose copy has been queued."""

    gpu: int
    batch: Any
    tensors: list[torch.Tensor]
    copied: torch.cuda.Event

    def finish(self) -> Any:
        """The batch, ready on the current stream."""
        stream = torch.cuda.current_stream(self.gpu)
        stream.wait_event(self.copied)
        for tensor in self.tensors:
            tensor.record_stream(stream)
        return self.batch


class Transfer:
    def __init__(self, gpu: int) -> None:
        if gpu >= torch.cuda.device_count():
            raise CudaError(f"there is no cuda:{gpu}: PyTorch sees {torch.cuda.device_count()} GPU(s)")
        self.gpu = gpu
        self._in_flight: deque[torch.cuda.Event] = deque()

    def has_room(self) -> bool:
        return len(self._in_flight) < _COPIES_IN_FLIGHT or self._in_flight[0].query()

    def start(self, batch: Any) -> Arriving:
        if len(self._in_flight) == _COPIES_IN_FLIGHT:
            self._in_flight.popleft().synchronize()
        stream, device = _copy_stream(self.gpu), torch.device("cuda", self.gpu)
        tensors: list[torch.Tensor] = []

        def copy(array: Any) -> Any:
            if not isinstance(array, torch.Tensor):
                return array
            if not array.is_cpu or array.layout is not torch.strided:
                return array.to(device)
            with torch.cuda.device(self.gpu), stream:
                tensors.append(array.to(device, non_blocking=True))
            return tensors[-1]

        moved = _tree.map_arrays(batch, copy)
        self._in_flight.append(stream.record_event())
        arriving = Arriving(self.gpu, moved, tensors.copy(), self._in_flight[-1])
        tensors.clear()
        return arriving
