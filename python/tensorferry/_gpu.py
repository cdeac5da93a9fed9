"""What the caller's libraries have made current, and the end of a process that has sent CUDA tensors."""

import re
import sys
from multiprocessing import util

from . import _native

_finalizer: "util.Finalize | None" = None


def gpu_index(device: object) -> int | None:
    """The index of the GPU that `device` names, in any library's spelling; None for the CPU."""
    match = re.fullmatch(r"(cpu|cuda)(?::(\d{1,9}))?", f"cuda:{device}" if type(device) is int else str(device))
    if match is None:
        raise ValueError(f"a device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if match[1] == "cpu":
        return None
    if match[2] is not None:
        return int(match[2])
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) if torch is not None and torch.cuda.is_initialized() else 0


def current_stream(gpu: int) -> int:
    """The stream that PyTorch, or else CuPy, has current on `gpu`; 0 is the legacy default stream."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    stream = torch.cuda.current_stream(gpu).cuda_stream if torch is not None and torch.cuda.is_initialized() else 0
    return int(stream or (cupy.cuda.get_current_stream(gpu).ptr if cupy is not None else 0))


def finish_sends_at_exit() -> None:
    """Has a normal exit wait for queued copies. Unlike `atexit`, this also covers `multiprocessing`'s children."""
    global _finalizer
    if _finalizer is None or not _finalizer.still_active():
        _finalizer = util.Finalize(None, _native.finish_sends, exitpriority=-100)
