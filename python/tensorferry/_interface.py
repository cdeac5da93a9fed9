"""`__cuda_array_interface__`: writing version 3, and reading any up to that."""

import operator
import re
from collections.abc import Mapping
from typing import Any

from . import _gpu, _native
from ._native import Tensor

_KINDS = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}


def dtype_name(kind: str, size: int) -> str | None:
    """Our name for one of NumPy's kinds with `size` bytes, if it has one."""
    name = "bool" if (kind, size) == ("b", 1) else f"{_KINDS.get(kind)}{8 * size}"
    return name if name in _native.dtype_names() and name != "complex32" else None


_TYPESTRS = {
    name: f"{'|' if size == 1 else '<'}{kind}{size}"
    for kind in _KINDS
    for size in (1, 2, 4, 8, 16)
    if (name := dtype_name(kind, size))
}


def describe(tensor: Tensor) -> dict[str, Any]:
    dtype = tensor._numpy_dtype
    typestr = _TYPESTRS.get(tensor.dtype) if dtype is None else dtype.str
    if tensor.device == "cpu" or typestr is None:
        raise AttributeError(f"{tensor!r} has no __cuda_array_interface__: that needs a GPU, and a dtype of NumPy's")
    tensor._order()
    return {
        "version": 3,
        "shape": tensor.shape,
        "typestr": typestr,
        "descr": [("", typestr)] if dtype is None else dtype.descr,
        "data": (tensor.data_ptr if tensor.nbytes else 0, tensor.readonly),
        "strides": tensor.strides,
        "stream": _gpu.current_stream(tensor.__dlpack_device__()[1]) or 1,
    }


def _invalid(field: str, value: object, expected: str, kind: type[Exception] = ValueError) -> Exception:
    return kind(f"the field {field!r} of __cuda_array_interface__ must be {expected}, not {value!r:.200}")


def _integer(field: str, value: Any, lowest: int, highest: int) -> int:
    if not hasattr(value, "__index__"):
        raise _invalid(field, value, "made of integers", TypeError)
    if not lowest <= operator.index(value) <= highest:
        raise _invalid(field, value, f"from {lowest} to {highest}")
    return operator.index(value)


def _integers(field: str, values: object, lowest: int) -> list[int]:
    if not isinstance(values, tuple | list):
        raise _invalid(field, values, "a tuple", TypeError)
    return [_integer(field, value, lowest, 2**63 - 1) for value in values]


def _dtype(interface: Mapping[str, Any]) -> tuple[str | int, object]:
    """Our name or size for the elements, and NumPy's dtype if only that can describe them."""
    typestr = interface["typestr"]
    match = (
        re.fullmatch(r"([<>|=])([biufcmMSUV])([1-9][0-9]{0,8})(\[\w+\])?", typestr)
        if isinstance(typestr, str)
        else None
    )
    if match is None:
        raise _invalid("typestr", typestr, "a dtype such as '<f4'", TypeError)
    if (match[1] != ">" or match[3] == "1") and not match[4] and (name := dtype_name(match[2], int(match[3]))):
        return name, None

    import numpy as np

    descr = interface.get("descr")
    field, spelling = (
        ("descr", descr) if match[2] == "V" and descr and descr != [("", typestr)] else ("typestr", typestr)
    )
    try:
        dtype = np.lib.format.descr_to_dtype(spelling)
    except (TypeError, ValueError, IndexError):
        raise _invalid(field, spelling, "a dtype that NumPy knows", TypeError) from None
    if dtype.hasobject or dtype.itemsize != np.dtype(typestr).itemsize:
        raise _invalid(field, spelling, "plain data of the size that 'typestr' gives", TypeError)
    return dtype.itemsize, dtype


def wrap(owner: object, interface: object, wanted_gpu: int | None) -> Tensor:
    """The memory that `interface` describes, on the GPU that its pointer names."""
    if not isinstance(interface, Mapping):
        raise TypeError(f"__cuda_array_interface__ must be a dict, not a {type(interface).__name__}")
    for field in ("version", "shape", "typestr", "data"):
        if field not in interface:
            raise ValueError(f"__cuda_array_interface__ lacks the field {field!r}")
    _integer("version", interface["version"], 0, 3)
    if interface.get("mask") is not None:
        raise _invalid("mask", interface["mask"], "None, as masked arrays are not supported")
    data, strides, stream = interface["data"], interface.get("strides"), interface.get("stream")
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise _invalid("data", data, "an address and a read-only flag", TypeError)
    shape = _integers("shape", interface["shape"], 0)
    if strides is not None and len(strides := _integers("strides", strides, -(2**63))) != len(shape):
        raise _invalid("strides", interface["strides"], "as long as 'shape'")
    stream = None if stream is None else _integer("stream", stream, 1, 2**64 - 1)
    data, (dtype, numpy_dtype) = (_integer("data", data[0], 0, 2**64 - 1), bool(data[1])), _dtype(interface)

    def on(gpu: int, stream: int) -> Tensor:
        return _native.wrap_pointer(owner, data, shape, strides, dtype, gpu, stream)

    gpu = on(_gpu.current_gpu() if wanted_gpu is None else wanted_gpu, 0)._located(True).__dlpack_device__()[1]
    if stream is not None:
        # The stream may belong to either GPU's context, and only waiting on the host works for both.
        for index in {gpu, gpu if wanted_gpu is None else wanted_gpu}:
            on(index, stream)._synchronise()
    return on(gpu, _gpu.current_stream(gpu))._with_dtype(numpy_dtype)
