"""Our own tensors."""

from .. import _tensor
from .._native import Tensor

ARRAY = Tensor
SENT = (Tensor,)

reduce = _tensor.reduce_dtype


def wrap(tensor: Tensor, copy: bool | None) -> Tensor:
    return tensor


def share(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor if tensor.is_shared() else tensor._share() for tensor in tensors]
