"""JAX arrays on one device. Those that span several are left to JAX's own pickling."""

from typing import Any

import jax
import numpy as np

from .. import _gpu, _native, _tensor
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


def _wrap(array: Any, gpu: int) -> Tensor:
    # DLPack's name for the legacy default stream is 1.
    return _native.wrap_capsule(array.__dlpack__(stream=_gpu.current_stream(gpu) or 1))


def _parts(array: Any, device: Any) -> tuple[Any, ...]:
    """The array's contents, and a tensor that is on its GPU if the contents are not."""
    if device.platform == "cpu":
        return np.asarray(array), None
    gpu = device.local_hardware_id
    if array.dtype.name not in _native.dtype_names():
        return np.asarray(array), _tensor.empty(0, "uint8", gpu)
    if (tensor := _wrap(array, gpu)).is_shared():
        return tensor, None
    # A later call may donate the array's buffer, and overwrite it on a stream that does not wait for ours.
    with jax.enable_x64(True):
        return _wrap(jax.numpy.copy(array), gpu), None


def _rebuild(contents: Any, beside: Tensor | None, committed: bool) -> Any:
    with jax.enable_x64(True):
        if isinstance(contents, Tensor):
            return jax.dlpack.from_dlpack(contents)
        device = jax.local_devices(backend="cpu")[0] if beside is None else _gpu_of(beside)
        with jax.default_device(device):
            return jax.device_put(contents, device if committed else None)


def _weaken(array: Any) -> Any:
    """The same values with a weak type, which JAX has no public call for: they replace those of a weak array."""
    with jax.enable_x64(array.dtype in (np.int64, np.float64, np.complex128)), jax.default_device(array.device):
        weak = jax.numpy.full(array.shape, np.zeros((), array.dtype).item())
        return weak.at[...].set(array) if weak.dtype == array.dtype else array


def _gpu_of(tensor: Tensor) -> Any:
    index = tensor.__dlpack_device__()[1]
    return next(device for device in jax.local_devices(backend="gpu") if device.local_hardware_id == index)


def _restore(contents: Any, beside: Tensor | None, committed: bool, weak_type: bool) -> Any:
    array = _rebuild(contents, beside, committed)
    return _weaken(array) if weak_type else array


def reduce(array: Any) -> Any:
    device = _device(array)
    return NotImplemented if device is None else (_restore, (*_parts(array, device), array.committed, array.weak_type))


def _share(array: Any) -> Any:
    device = _device(array)
    if device is None:
        return array
    contents, beside = _parts(array, device)
    shared = contents._share() if isinstance(contents, Tensor) else numpy.share([contents])[0]
    return _restore(shared, beside, array.committed, array.weak_type)


def share(arrays: list[Any]) -> list[Any]:
    return [_share(array) for array in arrays]
