"""The exceptions that the standard library has no name for."""

from collections.abc import Callable
from typing import Any


class CudaError(RuntimeError):
    """CUDA, or the GPU asked for, cannot be used, or a driver call failed."""


class DeviceUnavailable(CudaError):
    """The next message is on a GPU that this process cannot use. It is still queued for another consumer."""

    def __init__(self, reason: str, discard: Callable[[], bool] | None = None) -> None:
        super().__init__(reason if discard is None else f"{reason}. To drop the message, call this error's discard()")
        self._discard = discard

    def discard(self) -> bool:
        """Drops the message, and says whether it was still there. Only the process that got the error can."""
        return self._discard is not None and self._discard()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args


class MessageLost(RuntimeError):
    """A CUDA message's sender was killed, or hit a CUDA fault, before its copy finished. The queue goes on."""


class KeeperLost(RuntimeError):
    """The call needs the group's keeper process, which was killed. Tensors already held stay valid."""


class HandleExpired(RuntimeError):
    """A pickled queue or shared tensor was opened twice, or after its group had ended."""


class PublisherGone(RuntimeError):
    """The writer of a publication has closed it or has died. Its last version stays readable."""
