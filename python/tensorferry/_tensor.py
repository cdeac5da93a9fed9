"""Making and pickling a `Tensor`."""

import operator
import sys
from collections.abc import Iterable
from typing import Any, SupportsIndex

from . import _native
from ._native import Tensor


def empty(shape: SupportsIndex | Iterable[SupportsIndex], dtype: object, device: object = "cpu") -> Tensor:
    """A tensor born in shared memory, with unspecified contents. Queues send it by reference.

    `dtype` is a name such as "float32", or a dtype of PyTorch, NumPy, CuPy or JAX.
    """
    try:
        sizes = [operator.index(shape)]  # type: ignore[arg-type]
    except TypeError:
        sizes = [operator.index(size) for size in shape]  # type: ignore[union-attr]
    if not all(0 <= size < 2**63 for size in sizes):
        raise ValueError(f"a shape's sizes must be from 0 to 2**63 - 1, not {tuple(sizes)}")
    is_torch = type(dtype).__module__ == "torch"
    name = str(dtype).removeprefix("torch.") if is_torch or isinstance(dtype, str) else None
    if name is not None and (is_torch or name in _native.dtype_names()):
        return _native.empty(sizes, name, device)

    from ._libraries import numpy

    return numpy.empty(sizes, dtype, device)


def _with_dtype(tensor: Tensor, dtype: object) -> Tensor:
    return tensor._with_dtype(dtype)


def reduce_dtype(tensor: Tensor) -> tuple[Any, ...]:
    """Separates a tensor's memory from a dtype that only NumPy can describe."""
    return _with_dtype, (tensor._with_dtype(None), tensor._numpy_dtype)


def _from_bytes(data: bytes, shape: list[int], dtype: str | int, device: str) -> Tensor:
    return _native.from_bytes(data, shape, dtype).to(device)


def reduce_by_value(tensor: Tensor) -> tuple[Any, ...]:
    """A pickle that holds the elements, and so can be stored."""
    if tensor._numpy_dtype is not None:
        return reduce_dtype(tensor)
    return _from_bytes, (*tensor.to("cpu")._to_bytes(), tensor.device)


def is_called_by_torch() -> bool:
    """Whether `__dlpack__`'s caller is PyTorch, which ignores the read-only flag and aborts on negative strides."""
    caller = sys._getframe().f_back
    return caller is not None and str(caller.f_globals.get("__name__")).partition(".")[0] == "torch"
