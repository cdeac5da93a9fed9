"""CuPy arrays, of any dtype."""

from typing import Any

import cupy

from .. import _native
from .._native import Tensor

ARRAY = cupy.ndarray
SENT = (cupy.ndarray,)


def wrap(array: Any, copy: bool | None = None) -> Tensor:
    gpu, is_named = array.device.id, array.dtype.isnative and array.dtype.name in _native.dtype_names()
    dtype, stream = array.dtype.name if is_named else array.itemsize, cupy.cuda.get_current_stream(gpu).ptr
    tensor = _native.wrap_pointer(array, (array.data.ptr, False), array.shape, array.strides, dtype, gpu, stream)
    return tensor if is_named else tensor._with_dtype(array.dtype)


def view(tensor: Tensor, dtype: Any, cls: type, state: dict[str, Any] | None) -> Any:
    if tensor.device == "cpu":
        return tensor._with_dtype(dtype).numpy()
    reaches = [(size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True) if tensor.nbytes]
    before = -sum(reach for reach in reaches if reach < 0)
    size = sum(map(abs, reaches)) + dtype.itemsize
    gpu = tensor.__dlpack_device__()[1]
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr - before, size, tensor, gpu)
    array = cupy.ndarray(tensor.shape, dtype, cupy.cuda.MemoryPointer(memory, before), tensor.strides)
    if cls is not cupy.ndarray:
        array = array.view(type=cls)
        vars(array).update(state or {})
    return array


def _description(array: Any) -> tuple[Any, ...]:
    return array.dtype, type(array), getattr(array, "__dict__", None)


def reduce(array: Any) -> Any:
    return view, (wrap(array), *_description(array))


def share(arrays: list[Any]) -> list[Any]:
    pairs = ((array, wrap(array)) for array in arrays)
    return [array if tensor.is_shared() else view(tensor._share(), *_description(array)) for array, tensor in pairs]
