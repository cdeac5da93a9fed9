"""Taking another library's memory through DLPack."""

from typing import Any

from . import _gpu, _native
from ._native import Tensor

_VERSION = (1, 3)
_GPUS = (2, 13)  # CUDA, and CUDA's managed memory


def wrap(obj: Any) -> Tensor:
    """The memory of `obj`, which its library makes ready on the caller's current stream."""
    kind, index = obj.__dlpack_device__()
    # DLPack's name for the legacy default stream is 1.
    options = {"stream": _gpu.current_stream(index) or 1} if kind in _GPUS else {}
    try:
        capsule = obj.__dlpack__(**options, max_version=_VERSION)
    except TypeError:
        capsule = obj.__dlpack__(**options)
    return wrap_capsule(capsule)


def wrap_capsule(capsule: object) -> Tensor:
    """The memory in `capsule`. If that is said to be on a GPU, the pointer and the GPU's index are checked."""
    tensor = _native.wrap_capsule(capsule)
    return tensor if tensor.device == "cpu" else tensor._located(False)
