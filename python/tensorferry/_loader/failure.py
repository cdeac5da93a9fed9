"""An exception on its way from a worker to the training process."""

import contextlib
import pickle
import reprlib
import traceback
from dataclasses import dataclass
from typing import Any

from .. import _pickling
from . import randomness

_SHORT = reprlib.Repr()
_SHORT.maxlist = _SHORT.maxtuple = 64
_SHORT.maxstring = _SHORT.maxother = 200


def brief(indices: object) -> str:
    return _SHORT.repr(randomness.plain(indices))


def activity(doing: tuple[str, Any]) -> str:
    return doing[0] if doing[1] is None else f"{doing[0]} {brief(doing[1])}"


class _Verbatim(str):
    """`KeyError` shows the `repr` of its argument."""

    def __repr__(self) -> str:
        return str(self)


def _pickled(obj: object) -> bytes | None:
    try:
        data, leaves = _pickling.dumps(obj)
    except Exception:
        return None
    return None if leaves else data


@dataclass
class Failure:
    text: str
    # Pickles of its class and that class's bases, and of the exception itself, as far as they can be made.
    classes: list[bytes]
    original: bytes | None

    @classmethod
    def of(cls, error: Exception, where: str) -> "Failure":
        text = f"Caught {type(error).__name__} {where}.\nOriginal {''.join(traceback.format_exception(error))}"
        bases = [_pickled(base) for base in type(error).__mro__ if issubclass(base, Exception)]
        return cls(text, [base for base in bases if base is not None], _pickled(error))

    def exception(self) -> Exception:
        """One of the same class with the whole text as its message, or failing that as a note."""
        original = _loaded(self.original)
        kind: type[Exception] = next(filter(None, map(_loaded, self.classes)))
        try:
            error = kind(_Verbatim(self.text))
        except Exception:
            error = original if type(original) is kind else kind.__new__(kind, _Verbatim(self.text))
        if original is not None and error is not original:
            vars(error).update((name, value) for name, value in vars(original).items() if name != "__notes__")
            if isinstance(error, OSError):
                error.errno = original.errno
        with contextlib.suppress(Exception):
            if self.text in str(error):
                return error
        error.add_note(self.text)
        return error


def _loaded(data: bytes | None) -> Any:
    with contextlib.suppress(Exception):
        return None if data is None else pickle.loads(data)
