"""One adapter for each array library. None is imported before an object of its library turns up."""

import functools
import importlib
import sys
from typing import Any, Protocol, cast

from .._native import Tensor

_ADAPTERS = {"numpy": "numpy", "torch": "torch", "cupy": "cupy", "jax": "jax", "jaxlib": "jax", "tensorferry": "ferry"}


class Adapter(Protocol):
    __name__: str

    ARRAY: type
    """The library's array class."""

    SENT: tuple[type, ...]
    """The classes that `reduce` takes."""

    def wrap(self, array: Any, copy: bool | None) -> Tensor:
        """The array's memory, or a copy if its values are not its bytes and `copy` allows one."""

    def reduce(self, obj: Any) -> Any:
        """As `Pickler.reducer_override`, for an object that is not a leaf itself."""

    def share(self, arrays: list[Any]) -> list[Any]:
        """For each array, one with its contents in shared memory: itself, if possible."""


@functools.lru_cache(maxsize=1024)
def _adapter_for(cls: type) -> Adapter | None:
    for base in cls.__mro__:
        if name := _ADAPTERS.get(str(base.__module__).partition(".")[0]):
            adapter = cast(Adapter, importlib.import_module(f"{__name__}.{name}"))
            if issubclass(cls, adapter.SENT):
                return adapter
    return None


def adapter_for(obj: object) -> Adapter | None:
    cls: Any = type(obj)
    return _adapter_for(cls) if type(cls).__hash__ is not None else None


def is_array(obj: object) -> bool:
    adapter = adapter_for(obj)
    return adapter is not None and isinstance(obj, adapter.ARRAY)


_NOT_YET_ALIASED = {"numpy": "numpy", "torch": "torch_memory"}
_ALIASABLE = tuple(_NOT_YET_ALIASED)


def alias_through_multiprocessing() -> None:
    """Keeps the imported libraries' shared arrays shared as `Process` arguments, and through pipes and pools."""
    for library in _ALIASABLE if _NOT_YET_ALIASED else ():
        if library in _NOT_YET_ALIASED and sys.modules.get(library) and (name := _NOT_YET_ALIASED.pop(library, None)):
            importlib.import_module(f"{__name__}.{name}").register_reducers()
