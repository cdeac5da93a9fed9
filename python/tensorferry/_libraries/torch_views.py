"""Finding the tensors on a storage. PyTorch only counts them, so they are looked for among the collector's objects."""

import gc
import time
from typing import Any

import torch

from . import torch_seams

Families = dict[torch.UntypedStorage, dict[int, torch.Tensor]]
"""By storage, its known tensors by id."""

# Rationed searches may take this share of the time, and this many seconds in a row: enough for a
# program's set-up, in which a search of a few hundred thousand objects takes tens of milliseconds.
_SHARE, _BURST = 0.02, 0.5
# When the time that they have taken so far will have been earned.
_paid_at = 0.0

_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is a strided view of one storage on the host or a CUDA GPU."""
    is_strided = tensor.layout is torch.strided and not tensor.is_nested and (tensor.is_cpu or tensor.is_cuda)
    return is_strided and torch_seams.has_storage(tensor) and type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH


def is_complete(storage: torch.UntypedStorage, family: dict[int, torch.Tensor]) -> bool:
    return torch_seams.storage_users(storage) == len(family)


def complete(families: Families, *, rationed: bool = False) -> None:
    """Adds the tensors that are missing and that Python can reach. Rationed, it may look only at the newest objects."""
    global _paid_at
    wanted = {storage: family for storage, family in families.items() if not is_complete(storage, family)}
    # A view is usually about as young as its storage, and the youngest generation has a few hundred objects.
    for generation in range(3):
        start = time.monotonic()
        is_free = not rationed or (generation == 0 and gc.isenabled())
        if not wanted or not (is_free or _paid_at - start < _BURST / _SHARE):
            return
        with torch_seams.as_plain_tensors():
            _search(gc.get_objects(generation), wanted)
        if not is_free:
            _paid_at = max(_paid_at, start) + (time.monotonic() - start) / _SHARE


def _search(objects: list[Any], wanted: Families) -> None:
    tensor_class = torch.Tensor
    for obj in reversed(objects):
        # Not `isinstance`, which would run the `__class__` of proxies.
        if issubclass(type(obj), tensor_class) and is_dense(obj) and (storage := obj.untyped_storage()) in wanted:
            wanted[storage][id(obj)] = obj
            if is_complete(storage, wanted[storage]):
                del wanted[storage]
                if not wanted:
                    return
