"""JAX arrays on one device. Those that span several are left to JAX's own pickling."""

from typing import Any

import jax
import numpy as np

from .. import _dlpack, _native
from .._native import Tensor
from . import numpy

ARRAY = jax.Array
SENT = (jax.Array,)


def _device(array: Any) -> Any:
    """Its one CPU or GPU, if it is an array of plain values."""
    if isinstance(array, jax.core.Tracer) or not isinstance(array.dtype, np.dtype) or len(array.devices()) != 1:
        return None
    (device,) = array.devices()
    return device if device.platform == "cpu" or "cuda" in device.client.platform_version else None


def wrap(array: Any, copy: bool | None = None) -> Tensor:
    device = _device(array)
    if device is None:
        raise TypeError("can only wrap a JAX array of plain values on one CPU or CUDA GPU")
    with jax.enable_x64(True):
        return _dlpack.wrap(array)


def _parts(array: Any, device: Any) -> tuple[Any, ...]:
    """The array's contents and, if those are a NumPy array, an empty tensor on the array's device."""
    if array.dtype.name not in _native.dtype_names():
        return np.asarray(array), _native.from_bytes(b"", [0], "uint8").to(device)
    if device.platform == "cpu":
        return numpy.wrap(np.asarray(array)), None
    if (tensor := wrap(array)).is_shared():
        return tensor, None
    # A later call may donate the array's buffer, and overwrite it on a stream that does not wait for ours.
    with jax.enable_x64(True):
        return wrap(jax.numpy.copy(array)), None


def _rebuild(contents: Any, beside: Tensor | None, committed: bool) -> Any:
    place = contents if beside is None else beside
    with jax.enable_x64(True):
        if beside is None and place.device != "cpu":
            return jax.dlpack.from_dlpack(contents)
        device = jax.local_devices(backend="cpu")[0] if place.device == "cpu" else _gpu_of(place)
        with jax.default_device(device):
            return jax.device_put(contents.numpy() if beside is None else contents, device if committed else None)


def _weaken(array: Any) -> Any:
    """The same values with a weak type, which JAX has no public call for: they replace those of a weak array."""
    with jax.enable_x64(array.dtype in (np.int64, np.float64, np.complex128)), jax.default_device(array.device):
        weak = jax.numpy.full(array.shape, np.zeros((), array.dtype).item())
        return weak.at[...].set(array) if weak.dtype == array.dtype else array


def _gpu_of(tensor: Tensor) -> Any:
    index = tensor.__dlpack_device__()[1]
    return next(device for device in jax.local_devices(backend="gpu") if device.local_hardware_id == index)


def restore(contents: Any, beside: Tensor | None, committed: bool, weak_type: bool) -> Any:
    array = _rebuild(contents, beside, committed)
    return _weaken(array) if weak_type else array


def reduce(array: Any) -> Any:
    device = _device(array)
    return NotImplemented if device is None else (restore, (*_parts(array, device), array.committed, array.weak_type))


def _share(array: Any) -> Any:
    device = _device(array)
    if device is None:
        return array
    contents, beside = _parts(array, device)
    shared = contents._share() if isinstance(contents, Tensor) else numpy.share([contents])[0]
    return restore(shared, beside, array.committed, array.weak_type)


def share(arrays: list[Any]) -> list[Any]:
    return [_share(array) for array in arrays]
