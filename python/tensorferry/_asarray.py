"""Wrapping other libraries' arrays."""

import sys
from typing import Any

from . import _dlpack, _gpu, _interface, _libraries, _native
from ._native import Tensor

# The kinds of the struct module's format characters.
_FORMATS = {"?": "b", "Zf": "c", "Zd": "c"} | {
    char: kind for chars, kind in [("bhilqn", "i"), ("BHILQNc", "u"), ("efd", "f")] for char in chars
}


def asarray(obj: object, device: object = None, copy: bool | None = None) -> Tensor:
    """A `Tensor` over the memory of `obj`, which it keeps alive.

    `obj` has DLPack, `__cuda_array_interface__` or the buffer protocol, or is a DLPack capsule.

    With no `device`, or a bare "cuda", GPU memory stays where it is. With an index, the result is
    on that GPU: at the same address if that GPU can reach the memory, or else a copy.
    `copy=True` always copies; `copy=False` raises rather than copy.
    """
    copy = None if copy is None else bool(copy)
    is_explicit = device is not None and not _gpu.is_bare(device)
    tensor = _wrap(obj, _gpu.gpu_index(device) if is_explicit else None, copy)
    target = device if is_explicit or (device is not None and tensor.device == "cpu") else tensor.device
    if tensor is obj and not copy and _gpu.gpu_index(target) == _gpu.gpu_index(tensor.device):
        return tensor
    return tensor._place(target, copy)


def _wrap(obj: Any, gpu: int | None, copy: bool | None) -> Tensor:
    adapter = _libraries.adapter_for(obj)
    if adapter is not None and isinstance(obj, adapter.ARRAY):
        return adapter.wrap(obj, copy)
    if type(obj).__name__ == "PyCapsule":
        return _dlpack.wrap_capsule(obj)
    if hasattr(obj, "__dlpack__"):
        return _dlpack.wrap(obj)
    if (interface := getattr(obj, "__cuda_array_interface__", None)) is not None:
        return _interface.wrap(obj, interface, gpu)
    try:
        view = memoryview(obj)
    except TypeError:
        protocols = "DLPack, __cuda_array_interface__ or the buffer protocol"
        raise TypeError(f"cannot wrap an object of type {type(obj).__name__}: it has none of {protocols}") from None
    return _from_buffer(view)


def _from_buffer(view: memoryview) -> Tensor:
    kind = _FORMATS.get(view.format.lstrip("@=<" if sys.byteorder == "little" else "@=>!"))
    if kind is not None and (name := _interface.dtype_name(kind, view.itemsize)) is not None:
        return _native.wrap_buffer(view, name)

    import numpy as np

    return _native.wrap_array(np.asarray(view))
