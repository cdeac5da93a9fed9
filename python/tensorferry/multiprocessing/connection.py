"""`Pipe`: the standard library's own, so that `wait`, `poll` and the end of the file work, with holds for cargo."""

import contextlib
import sys
from multiprocessing import connection, queues
from multiprocessing.connection import wait
from typing import Any

from ._hold import Hold, clear
from ._parcel import Parcel, pack

__all__ = ["Connection", "Pipe", "wait"]

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as _Plain
    from multiprocessing.connection import reduce_pipe_connection as _reduce_plain  # type: ignore[attr-defined]
else:
    from multiprocessing.connection import Connection as _Plain
    from multiprocessing.connection import reduce_connection as _reduce_plain  # type: ignore[attr-defined]


class Connection(_Plain):
    """An end of a `Pipe`, on which a torch tensor is shared by being sent."""

    _incoming: Hold | None = None
    _outgoing: Hold | None = None

    def send(self, obj: Any) -> None:
        if (hold := self._outgoing) is None:
            raise OSError("handle is closed" if self.closed else "connection is read-only")
        self._send_parcel(pack(obj, hold.parcels), hold)

    def _send_parcel(self, parcel: Parcel, hold: Hold) -> None:
        try:
            self.send_bytes(parcel if isinstance(parcel, bytes) else hold.deposit(parcel))
        except ConnectionError:
            clear(hold.parcels)
            raise

    def close(self) -> None:
        self._incoming = self._outgoing = None
        super().close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (*_reduce_plain(self), self._incoming, self._outgoing)


def _adopt(end: Any, incoming: Hold | None, outgoing: Hold | None) -> Connection:
    end.__class__ = Connection
    end._incoming, end._outgoing = incoming, outgoing
    adopted: Connection = end
    return adopted


def _rebuild(build: Any, arguments: tuple[Any, ...], incoming: Hold | None, outgoing: Hold | None) -> Connection:
    return _adopt(build(*arguments), incoming, outgoing)


def Pipe(duplex: bool = True) -> tuple[Connection, Connection]:
    """Two connected ends. Without `duplex`, the first only receives and the second only sends."""
    forth, back = Hold(), Hold() if duplex else None
    first, second = connection.Pipe(duplex)
    return _adopt(first, forth, back), _adopt(second, back, forth)


class PipedQueue(queues.SimpleQueue):  # type: ignore[type-arg]
    """A `SimpleQueue` over such a pipe, for the standard library's pools, which use its ends and locks directly."""

    _reader: Connection
    _writer: Connection
    _rlock: Any
    _wlock: Any

    def __init__(self, *, ctx: Any) -> None:
        super().__init__(ctx=ctx)
        hold = Hold()
        _adopt(self._reader, hold, None)
        _adopt(self._writer, None, hold)

    def put(self, obj: Any) -> None:
        if (hold := self._writer._outgoing) is None:
            raise OSError("handle is closed")
        parcel = pack(obj, hold.parcels)
        with self._wlock or contextlib.nullcontext():
            self._writer._send_parcel(parcel, hold)

    def get(self) -> Any:
        # Collecting under the lock keeps two readers from passing each other's parcels around.
        with self._rlock:
            return self._reader.recv()
