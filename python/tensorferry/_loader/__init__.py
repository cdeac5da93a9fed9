"""The DataLoader.

`loader` is the public class, and `engine` what it remembers between epochs. An `iterator` draws
index batches (`sampling`) and has them fetched (`fetch`), here or by a `crew` of `worker`
processes. `backend` is what differs with and without PyTorch.
"""

from .backend import get_worker_info
from .installation import install, uninstall
from .loader import DataLoader

__all__ = ["DataLoader", "get_worker_info", "install", "uninstall"]
