"""NumPy arrays whose dtype or class the native code does not take."""

from multiprocessing import reduction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._native import Tensor
from . import alias_through_multiprocessing

ARRAY = np.ndarray
SENT = (np.ndarray,)

# NumPy's limit, which leaves no room for a dimension of bytes.
_MAX_DIMS = 64


def wrap(array: NDArray[Any], copy: bool | None = None) -> Tensor:
    if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
        raise ValueError("cannot wrap an array that has a mask; call filled() first")
    return _native.wrap_array(np.asarray(array))


def _from_bytes(raw: NDArray[np.uint8], dtype: np.dtype[Any]) -> NDArray[Any]:
    return raw.view(dtype)[..., 0]


def reduce(array: NDArray[Any]) -> Any:
    if type(array) is np.ndarray and not array.dtype.hasobject and array.itemsize > 0 and array.ndim < _MAX_DIMS:
        return _from_bytes, (array[..., None].view(np.uint8), array.dtype)
    if is_shared(array):
        return _restore, (array.view(np.ndarray), type(array), getattr(array, "__dict__", None))
    return NotImplemented


def _restore(array: NDArray[Any], cls: type[NDArray[Any]], state: dict[str, Any] | None) -> NDArray[Any]:
    restored = array.view(cls)
    if state:
        vars(restored).update(state)
    return restored


def is_shared(array: NDArray[Any]) -> bool:
    return not array.dtype.hasobject and _native.wrap_array(np.asarray(array)).is_shared()


def _share(array: NDArray[Any]) -> NDArray[Any]:
    tensor = _native.wrap_array(np.asarray(array))
    shared = tensor._share()
    if tensor.is_shared():
        alias_through_multiprocessing()
        return array
    # A subclass's attributes describe the array, such as a mask, unless they describe its old memory.
    if type(array) is np.ndarray or isinstance(array, np.memmap):
        return shared.numpy()
    return _restore(shared.numpy(), type(array), getattr(array, "__dict__", None))


def share(arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
    return [_share(array) for array in arrays]


def _view(tensor: Tensor) -> NDArray[Any]:
    return tensor.numpy()


def register_reducers() -> None:
    reduction.register(np.ndarray, lambda array: (_view, (wrap(array),)) if is_shared(array) else array.__reduce__())


def dtype_named(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8", "float4")):
        try:
            import ml_dtypes  # noqa: F401  (importing it adds its dtypes to NumPy)
        except ImportError:
            raise TypeError(f"NumPy has no {name} without the package ml_dtypes") from None
    return np.dtype(name)


def convert(array: NDArray[Any], dtype: Any, copy: bool | None) -> NDArray[Any]:
    return np.array(array, dtype=dtype, copy=copy)


def empty(shape: list[int], spelling: Any, device: object) -> Tensor:
    if spelling is None:
        raise TypeError("empty() needs a dtype, such as 'float32'")
    dtype = np.dtype(spelling)
    if dtype.hasobject:
        raise TypeError(f"dtype {dtype} holds Python objects, which cannot be in shared memory")
    shape, dtype = [*shape, *dtype.shape], dtype.base
    if dtype.isnative and dtype.names is None and dtype.name in _native.dtype_names():
        return _native.empty(shape, dtype.name, device)
    return _native.empty(shape, dtype.itemsize, device)._with_dtype(dtype)
