"""Default collation that writes each sample once, into the arena."""

from typing import Any

import torch

from .. import _native
from . import seams


def into_arena_of(queue: _native.Queue[Any]) -> None:
    """Redirects this worker's `default_collate`, also where a user's `collate_fn` calls it."""

    def tensors(batch: list[Any], *, collate_fn_map: Any = None) -> Any:
        stacked = _native.stack(batch, queue)
        if stacked is not None:
            return stacked
        first = batch[0]
        if first.is_nested or first.layout is not torch.strided:
            return seams.collate_tensors(batch, collate_fn_map=collate_fn_map)
        # As in PyTorch's workers: the first sample's dtype, row-major order, and no gradients.
        return torch.stack(batch, 0, out=first.new_empty((len(batch), *first.shape)))

    def arrays(batch: list[Any], *, collate_fn_map: Any = None) -> Any:
        stacked = _native.stack(batch, queue) if collate_fn_map[torch.Tensor] is tensors else None
        return seams.collate_arrays(batch, collate_fn_map=collate_fn_map) if stacked is None else stacked

    # A user's own entries stay.
    for cls, function in seams.collate_functions.items():
        if function is seams.collate_tensors:
            seams.collate_functions[cls] = tensors
        elif function is seams.collate_arrays:
            seams.collate_functions[cls] = arrays
