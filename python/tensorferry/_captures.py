"""Tells the core when a CUDA graph is being captured, which the driver cannot.

The libraries' capture methods are wrapped as soon as they are imported, so that no capture can
begin unseen.
"""

import functools
import gc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import _native

# By module: its classes, the method that begins a capture, and those that end one.
_CAPTURERS = {
    "torch.cuda.graphs": (["CUDAGraph"], "capture_begin", ["capture_end", "capture_end_pre"]),
    "torch.accelerator.graphs": (["Graph"], "capture_begin", ["capture_end"]),
    "cupy.cuda": (["Stream", "ExternalStream"], "begin_capture", ["end_capture"]),
}

# The ids of the graphs and streams that are capturing.
_capturing: set[int] = set()
_has_begun = False


def any_graph() -> bool:
    """Whether this process has begun a capture. A graph records addresses, so its tensors must not move."""
    return _has_begun or _has_older_graph()


@functools.cache
def _has_older_graph() -> bool:
    """Whether PyTorch has a graph that may have been captured before this package was imported."""
    modules = {name: sys.modules[name] for name in _CAPTURERS if name.startswith("torch") and name in sys.modules}
    classes = tuple(getattr(module, cls, ()) for name, module in modules.items() for cls in _CAPTURERS[name][0])
    return any(issubclass(type(obj), classes) for obj in gc.get_objects())


def _finish(capturer: object) -> None:
    if id(capturer) in _capturing:
        _capturing.discard(id(capturer))
        _native.capture_ended()


def _beginning(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def begin(self: object, *args: Any, **kwargs: Any) -> Any:
        global _has_begun
        _has_begun = True
        if id(self) in _capturing:
            return method(self, *args, **kwargs)
        _capturing.add(id(self))
        _native.capture_started()
        try:
            return method(self, *args, **kwargs)
        except BaseException:
            _finish(self)
            raise

    return begin


def _ending(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def end(self: object, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        finally:
            _finish(self)

    return end


def _wrap(module: ModuleType) -> None:
    classes, begin, ends = _CAPTURERS[module.__name__]
    for cls in [getattr(module, name, None) for name in classes]:
        for name, wrapper in [(begin, _beginning), *[(end, _ending) for end in ends]]:
            if hasattr(cls, name):
                setattr(cls, name, wrapper(getattr(cls, name)))


class _ImportWatcher:
    """Finds nothing itself; has the watched modules wrapped once they have run."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _CAPTURERS:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _ImportWatcher))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                if module.__name__ == name:
                    _wrap(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def track() -> None:
    sys.meta_path.insert(0, _ImportWatcher())
    for name in _CAPTURERS.keys() & sys.modules.keys():
        _wrap(sys.modules[name])
