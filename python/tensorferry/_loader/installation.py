"""Running PyTorch's own DataLoader on our engine, and its multiprocessing on ours."""

import multiprocessing
from typing import Any

from .backend import HAS_TORCH, chosen
from .engine import Carrier, Engine, Options
from .iterator import Iterator

_KEY = "tensorferry.install"


class _Installation:
    """Kept where `multiprocessing` hands it down to every child. Unpickling it installs us there."""

    def __init__(self, options: Options) -> None:
        from ..multiprocessing import _takeover

        self.options = options
        _takeover.begin()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Installation, (self.options,)


def _inherited() -> dict[str, Any]:
    return multiprocessing.current_process()._config  # type: ignore[attr-defined,no-any-return]


def install(**defaults: Any) -> None:
    """Makes `torch.utils.data.DataLoader` and `torch.multiprocessing` run on us, here and in child processes.

    This reaches code that builds its own loaders and queues. `defaults` are the loader's options that PyTorch lacks:
    `device`, `seed_per_sample`, `max_restarts` and `on_error`.
    """
    if not HAS_TORCH:
        raise ModuleNotFoundError("install() changes PyTorch's DataLoader, and PyTorch is not installed", name="torch")
    _inherited()[_KEY] = _Installation(Options(**defaults))


def uninstall() -> None:
    """Undoes `install` for the iterators, queues and processes that are made from now on."""
    from ..multiprocessing import _takeover

    _inherited().pop(_KEY, None)
    _takeover.end()


def _iterator_for(loader: Any) -> Iterator | None:
    if isinstance(loader.timeout, Carrier) and loader.timeout.belongs_with(loader.dataset):
        return Iterator(loader, loader.timeout.engine)
    if (installation := _inherited().get(_KEY)) is None:
        return None
    engine = vars(loader).get("_tensorferry_engine")
    if engine is None or engine.options is not installation.options:
        engine = vars(loader)["_tensorferry_engine"] = Engine(installation.options)
    return Iterator(loader, engine)


chosen.replace_iterators(_iterator_for)
