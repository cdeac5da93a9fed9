"""Where the cargo of a pipe's messages waits: a native queue, which lasts as long as any end of the pipe.

The pipe itself carries a pickle that collects the parcel, by the hold's name and the parcel's label.
"""

import os
import pickle
import weakref
from queue import Empty
from typing import Any

from .. import _native
from .._errors import DeviceUnavailable, MessageLost
from ._parcel import Call, Parcel, handles_in, unpack

# Bytes added to a message for each descriptor in its cargo, so that the pipe fills before the group's table does.
_BALLAST = 96

_holds: "weakref.WeakValueDictionary[bytes, Hold]" = weakref.WeakValueDictionary()


class Hold:
    def __init__(self, name: bytes | None = None, parcels: _native.Queue[tuple[bytes, Parcel]] | None = None) -> None:
        self.name, self.parcels = name or os.urandom(16), parcels or _native.Queue()
        _holds[self.name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name, self.parcels)

    def deposit(self, parcel: Parcel) -> bytes:
        """Returns the pickle that collects it."""
        label = os.urandom(8)
        self.parcels.put((label, parcel))
        return pickle.dumps(Call(_collect, self.name, label)) + bytes(_BALLAST * handles_in(parcel))

    def take(self, wanted: bytes) -> Parcel:
        """It is the first, unless two senders overlapped or one was stopped between its deposit and its write."""
        failure: Exception = MessageLost("the tensors of this message were taken by an earlier read of it")
        for _ in range(self.parcels.qsize()):
            try:
                label, parcel = self.parcels.get()
            except (MessageLost, DeviceUnavailable) as error:
                failure = error
                if isinstance(error, DeviceUnavailable):
                    error.discard()
                continue
            if label == wanted:
                return parcel
            self.parcels.put((label, parcel))
        raise failure


def clear(parcels: _native.Queue[Any]) -> None:
    """Drops what nobody will read."""
    while True:
        try:
            parcels.get_nowait()
        except DeviceUnavailable as error:
            error.discard()
        except MessageLost:
            continue
        except Empty:
            return


def _named(name: bytes, parcels: _native.Queue[Any]) -> Hold:
    return _holds.get(name) or Hold(name, parcels)


def _collect(name: bytes, label: bytes) -> Any:
    if (hold := _holds.get(name)) is None:
        raise MessageLost("a message with tensors can be unpickled only where an end of its pipe is open")
    return unpack(hold.take(label))
