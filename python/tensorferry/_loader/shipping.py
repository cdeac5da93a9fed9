"""Getting a dataset to spawned workers: pickled once, and stored once.

As with PyTorch, torch tensors are shared, so everyone sees a worker's writes, and other arrays are
each worker's own. Those share their pages until they are written to. Classes and functions that a
worker could not import, such as lambdas and a notebook's, travel by value.
"""

import ast
import ctypes
import functools
import io
import pickle
import socket
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from .. import _libraries, _native, _pickling, _tensor
from .._native import Tensor

_ALIGN = 64
# An instance is shared memory if `multiprocessing` made it.
_CTYPES = (ctypes.Array, ctypes.Structure, ctypes.Union, ctypes._SimpleCData)
# The classes that have been sent by value, by id, so that instances in batches come back as theirs.
_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
# In a worker, keeps those classes' ids from being reused.
_received_classes: list[type] = []


@dataclass
class Shipment:
    # The pickle, and after it the buffers that it left out of band.
    blob: Tensor
    spans: list[tuple[int, int]]
    # What goes by reference in a message.
    references: list[Any]


@functools.cache
def _importable_from_main() -> frozenset[str]:
    """The classes and functions that a spawned child gets by importing the main module."""
    main = sys.modules["__main__"]
    path, name = getattr(main, "__file__", None), getattr(getattr(main, "__spec__", None), "name", "")
    if not path or not path.endswith((".py", ".pyw")) or not Path(path).is_file() or name.split(".")[-1] == "__main__":
        return frozenset()
    return frozenset(_bound_on_import(ast.parse(Path(path).read_bytes())))


def _bound_on_import(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        yield node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    else:
        is_guard = isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
        for child in node.orelse if is_guard and isinstance(node, ast.If) else ast.iter_child_nodes(node):
            yield from _bound_on_import(child)


def _is_importable_from_main(obj: Any) -> bool:
    names = obj.__qualname__.split(".")
    found: Any = sys.modules["__main__"]
    for name in names:
        found = getattr(found, name, None)
    return found is obj and names[0] in _importable_from_main()


def _must_be_inherited(obj: object) -> bool:
    """Locks, values, queues and the like, which `multiprocessing` pickles only for a child that it is starting."""
    if isinstance(obj, _CTYPES):
        return "_wrapper" in getattr(obj, "__dict__", ())
    return any(str(cls.__module__).startswith("multiprocessing.") or cls is socket.socket for cls in type(obj).__mro__)


def _apart(kind: str, index: int) -> None:
    raise AssertionError("the unpickler supplies its own")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, keep_buffer: Callable[[pickle.PickleBuffer], None]) -> None:
        super().__init__(file, 5, keep_buffer)
        self.apart: dict[str, list[Any]] = {"references": [], "inherited": []}
        self.classes: dict[int, type] = {}
        self.is_inherited: dict[type, bool] = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType):
            if obj.__module__ in ("__main__", "__mp_main__") and _is_importable_from_main(obj):
                return NotImplemented
            reduced = super().reducer_override(obj)
            if isinstance(obj, type) and reduced is not NotImplemented:
                self.classes[id(obj)] = obj
            return reduced
        if type(obj) not in self.is_inherited or isinstance(obj, _CTYPES):
            self.is_inherited[type(obj)] = _must_be_inherited(obj)
        kind = "inherited" if self.is_inherited[type(obj)] else "references" if _goes_by_reference(obj) else None
        if kind is None:
            return NotImplemented
        self.apart[kind].append(obj)
        return _apart, (kind, len(self.apart[kind]) - 1)


def _goes_by_reference(obj: Any) -> bool:
    if isinstance(obj, _native.Queue):
        return True
    if not _libraries.is_array(obj):
        return False
    is_numpy = isinstance(obj, getattr(sys.modules.get("numpy"), "ndarray", ()))
    return not is_numpy or (not obj.dtype.hasobject and _native.wrap_array(obj.__array__()).is_shared())


def pack(job: object) -> tuple[Shipment, list[Any]]:
    """The shipment, and what each worker must get among its `Process` arguments."""
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(file, buffers.append)
    pickler.dump(job)
    # In a second pickle with the same memo, as only now is the set complete.
    pickler.dump(dict(pickler.classes))
    _sent_classes.update(pickler.classes)
    if torch := sys.modules.get("torch"):
        from .._libraries import torch_memory

        tensors = [each for each in pickler.apart["references"] if isinstance(each, torch.Tensor)]
        # Where a GPU's memory cannot be shared, each worker gets a copy.
        tensors = [each for each in tensors if not (each.is_cuda and _native.why_staged(each.get_device()))]
        torch_memory.move([each for each in tensors if torch_memory.is_shareable(each)], leave_aliases=True)
    parts, spans, end = [file.getbuffer(), *(buffer.raw() for buffer in buffers)], [], 0
    for part in parts:
        spans.append((end, end + part.nbytes))
        end += -(-part.nbytes // _ALIGN) * _ALIGN
    blob = _tensor.empty(end, "uint8")
    with memoryview(blob) as memory:
        for (start, stop), part in zip(spans, parts, strict=True):
            memory[start:stop] = part
    return Shipment(blob, spans, pickler.apart["references"]), pickler.apart["inherited"]


def _sent_class(key: int) -> type:
    return _sent_classes[key]


def unpack(shipment: Shipment, inherited: list[Any]) -> Any:
    apart = {"references": shipment.references, "inherited": inherited}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == (__name__, _apart.__name__):
                return lambda kind, index: apart[kind][index]
            return super().find_class(module, name)

    memory = memoryview(shipment.blob._copy_on_write())
    data, *buffers = (memory[start:stop] for start, stop in shipment.spans)
    unpickler = Unpickler(io.BytesIO(data), buffers=buffers)
    job = unpickler.load()
    for key, cls in unpickler.load().items():
        _received_classes.append(cls)
        _pickling.nameless_classes[id(cls)] = _sent_class, (key,)
    return job
