"""Managers whose connections send tensors our way. A call waits for its answer, so its tickets are opened at once."""

from multiprocessing import connection, managers
from typing import Any

from ._parcel import Call, pack, unpack

SERIALIZER = "tensorferry"


class _End:
    def __init__(self, plain: Any) -> None:
        self.plain, self.recv = plain, plain.recv

    def send(self, obj: object) -> None:
        if isinstance(parcel := pack(obj), bytes):
            self.plain.send_bytes(parcel)
        else:
            self.plain.send(Call(unpack, parcel))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)


class _Listener(connection.Listener):
    def accept(self) -> Any:
        return _End(super().accept())


def _client(*args: Any, **kwargs: Any) -> _End:
    return _End(connection.Client(*args, **kwargs))


managers.listener_client[SERIALIZER] = _Listener, _client  # type: ignore[attr-defined]
