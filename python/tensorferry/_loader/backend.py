"""What the loader takes from PyTorch if that is installed, and from NumPy if not."""

import importlib.util
import sys
from typing import TYPE_CHECKING

HAS_TORCH = sys.modules["torch"] is not None if "torch" in sys.modules else bool(importlib.util.find_spec("torch"))

if TYPE_CHECKING or HAS_TORCH:
    from . import seams as chosen
    from .transfer import Transfer
else:
    from . import plain as chosen
    from .plain import Transfer

__all__ = ["HAS_TORCH", "Transfer", "chosen", "get_worker_info"]

get_worker_info = chosen.get_worker_info
