"""What a publication can hold beyond the native encoding, with no pickle.

Each such value is taken apart into its contents, and the name of one of the builders below with
that builder's further arguments. A reader in Rust gets the contents alone.
"""

import contextlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import _libraries, _native
from ._native import Tensor


def _ordered_dict(contents: dict[Any, Any], attributes: dict[str, Any]) -> OrderedDict[Any, Any]:
    """A `state_dict()` keeps its modules' versions in an attribute."""
    built = OrderedDict(contents)
    vars(built).update(attributes)
    return built


def _torch(tensor: Any, is_parameter: bool, requires_grad: bool) -> Any:
    import torch

    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def _spell(dtype: Any) -> Any:
    """Plain data that `_dtype` makes `dtype` of again, or None if there is none."""
    import numpy as np

    is_added = dtype.isbuiltin == 2
    with contextlib.suppress(ValueError, TypeError):
        spelling = dtype.name if is_added else np.lib.format.dtype_to_descr(dtype)
        if _dtype(spelling) == dtype:
            return spelling
    return None


def _dtype(spelling: Any) -> Any:
    import numpy as np

    from ._libraries import numpy

    return numpy.dtype_named(spelling) if isinstance(spelling, str) else np.lib.format.descr_to_dtype(spelling)


def _cupy(tensor: Tensor, dtype: Any) -> Any:
    from ._libraries import cupy

    return cupy.view(tensor, _dtype(dtype), cupy.ARRAY, None)


def _jax(*parts: Any) -> Any:
    from ._libraries import jax

    return jax.restore(*parts)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "same": lambda contents: contents,
    "int": lambda data: int.from_bytes(data, "little", signed=True),
    "str": lambda data: data.decode(errors="surrogatepass"),
    "complex": lambda parts: complex(*parts),
    "bytearray": bytearray,
    "set": set,
    "frozenset": frozenset,
    "OrderedDict": _ordered_dict,
    "torch": _torch,
    "numpy": lambda raw, dtype: raw.view(_dtype(dtype))[..., 0],
    "numpy scalar": lambda array: array[()],
    "cupy": _cupy,
    "jax": _jax,
    "tensorferry": lambda tensor, dtype: tensor._with_dtype(_dtype(dtype)),
}


def build(contents: Any, recipe: tuple[Any, ...]) -> Any:
    return _BUILDERS[recipe[0]](contents, *recipe[1:])


def _torch_apart(tensor: Any) -> tuple[Any, ...] | None:
    import torch

    from ._libraries import torch_memory

    is_named = str(tensor.dtype).removeprefix("torch.") in _native.dtype_names()
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not (is_named and torch_memory.is_shareable(tensor)):
        return None
    values = tensor.detach().resolve_conj().resolve_neg()
    # Autograd's lazy zeros have no memory until they are cloned.
    values = values if values.data_ptr() or not values.numel() else values.clone()
    return values, "torch", type(tensor) is torch.nn.Parameter, tensor.requires_grad


def _array_apart(obj: Any, adapter: _libraries.Adapter) -> tuple[Any, ...] | None:
    match adapter.__name__.rpartition(".")[2], type(obj).__name__:
        case "torch", _:
            return _torch_apart(obj)
        case "numpy", "memmap":
            return obj.view(adapter.ARRAY), "same"
        case "numpy", "ndarray" if not obj.dtype.hasobject and obj.itemsize and _spell(obj.dtype):
            return obj[..., None].view("u1"), "numpy", _spell(obj.dtype)
        case "cupy", "ndarray" if _spell(obj.dtype):
            return adapter.wrap(obj, None)._with_dtype(None), "cupy", _spell(obj.dtype)
        case "jax", _ if (reduced := adapter.reduce(obj)) is not NotImplemented:
            return reduced[1][0], "jax", *reduced[1][1:]
        case "ferry", _ if _spell(obj._numpy_dtype):
            return obj._with_dtype(None), "tensorferry", _spell(obj._numpy_dtype)
    return None


def _apart(obj: Any) -> tuple[Any, ...] | None:
    if _libraries.is_array(obj) and (adapter := _libraries.adapter_for(obj)):
        return _array_apart(obj, adapter)
    if (np := sys.modules.get("numpy")) and isinstance(obj, np.generic) and not obj.dtype.hasobject:
        return np.asarray(obj), "numpy scalar"
    if type(obj) is OrderedDict:
        return dict(obj), "OrderedDict", vars(obj)
    if type(obj) is int:
        return obj.to_bytes(obj.bit_length() // 8 + 1, "little", signed=True), "int"
    if type(obj) is str:
        return obj.encode(errors="surrogatepass"), "str"
    if type(obj) is complex:
        return (obj.real, obj.imag), "complex"
    if type(obj) in (set, frozenset, bytearray):
        return bytes(obj) if type(obj) is bytearray else list(obj), type(obj).__name__
    for base, plain in [(Mapping, dict), (tuple, tuple), (list, list)]:
        if isinstance(obj, base):
            return plain(obj), "same"
    return None


def take_apart(obj: Any, tree: Any) -> tuple[Any, tuple[Any, ...]]:
    """The contents of `obj`, which is somewhere in `tree`, and the recipe for `build`."""
    if (parts := _apart(obj)) is not None:
        return parts[0], parts[1:]
    kind = [f"{type(obj).__module__}.{type(obj).__qualname__}".removeprefix("builtins.")]
    if _libraries.is_array(obj):
        kind += [str(getattr(obj, name)) for name in ("dtype", "layout", "device") if hasattr(obj, name)]
    where = next(_paths(tree, obj, "tree", set()), "a part of the tree")
    raise TypeError(f"cannot publish {where} ({', '.join(kind)}): only dense arrays and plain data can be published")


def _paths(node: Any, wanted: Any, path: str, seen: set[int]) -> Iterator[str]:
    if node is wanted:
        yield path
    elif isinstance(node, Mapping | list | tuple) and id(node) not in seen:
        seen.add(id(node))
        for key, value in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _paths(value, wanted, f"{path}[{key!r}]", seen)
