"""What `install()` does to `torch.multiprocessing`.

Its names become ours. A queue or a name that was taken from it earlier is the standard library's,
so PyTorch's reducers are replaced too, and tensors travel there as tickets.
"""

import functools
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .. import multiprocessing as ours
from ._parcel import Packed

_NAMES = "JoinableQueue Manager Pipe Pool Process Queue SimpleQueue get_context spawn start_processes".split()  # noqa: SIM905

# PyTorch's own, while ours stand in for them.
_originals: dict[str, Any] = {}


def begin() -> None:
    import torch.multiprocessing as theirs

    _register_reducers()
    for name in _NAMES:
        _originals.setdefault(name, getattr(theirs, name))
        setattr(theirs, name, getattr(ours, name))


def end() -> None:
    if _originals:
        import torch.multiprocessing as theirs

        vars(theirs).update(_originals)
        _originals.clear()


@functools.cache
def _register_reducers() -> None:
    import torch

    from .._libraries import torch_memory, torch_sharing

    def reduce(previous: Any, obj: Any) -> Any:
        # A parcel has such a storage as its cargo, for PyTorch to export.
        is_exported = isinstance(obj, torch.UntypedStorage) and torch_memory.is_shared_by_torch(obj)
        return Packed(obj).__reduce__() if _originals and not is_exported else previous(obj)

    for cls in (*torch_sharing.PLAIN_CLASSES, torch.UntypedStorage):
        ForkingPickler.register(cls, functools.partial(reduce, ForkingPickler._extra_reducers[cls]))  # type: ignore[attr-defined]
