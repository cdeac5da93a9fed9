"""Device spellings, what the caller has made current, and the end of a process that has sent CUDA tensors."""

import operator
import re
import sys
import threading
from multiprocessing import util
from typing import Any

from . import _native

_finalizer: "util.Finalize | None" = None


class _Thread(threading.local):
    # The GPU chosen through us, and the one that the other libraries had current at that moment.
    choice: tuple[int, int] | None = None
    # The choices that enclosing guards will restore.
    outer: tuple[tuple[int, int] | None, ...] = ()


thread = _Thread()


def _spelling(device: Any) -> str:
    if type(device).__name__ == "Device" and hasattr(device, "id"):
        # CuPy's, and JAX's, which also has a platform.
        is_host = getattr(device, "platform", "gpu") == "cpu"
        return "cpu" if is_host else f"cuda:{getattr(device, 'local_hardware_id', device.id)}"
    if hasattr(device, "__index__") and not isinstance(device, bool):
        return f"cuda:{operator.index(device)}"
    return str(device)


def is_bare(device: object) -> bool:
    """Whether `device` is "cuda", with no index."""
    return _spelling(device) == "cuda"


def gpu_index(device: object) -> int | None:
    """The index of the GPU that `device` names, in any library's spelling; None for the CPU."""
    match = re.fullmatch(r"(cpu|cuda)(?::([0-9]{1,9}))?", _spelling(device))
    if match is None:
        raise ValueError(f"a device must be 'cpu', 'cuda', 'cuda:N' or a GPU's index, not {device!r}")
    if match[1] == "cpu":
        return None
    return current_gpu() if match[2] is None else int(match[2])


def libraries_gpu() -> int:
    """The GPU that the other libraries have current. PyTorch keeps a choice to itself until it has a context there."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return _native.bound_device() or 0


def current_gpu() -> int:
    """This thread's latest choice, whether it was made through us or through another library."""
    theirs = libraries_gpu()
    return thread.choice[0] if thread.choice is not None and thread.choice[1] == theirs else theirs


def current_stream(gpu: int) -> int:
    """The stream that PyTorch, or else CuPy, has current on `gpu`; 0 is the legacy default stream."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    stream = _native.torch_stream(gpu) if torch is not None and torch.cuda.is_initialized() else 0
    return int(stream or (cupy.cuda.get_current_stream(gpu).ptr if cupy is not None else 0))


def finish_sends_at_exit() -> None:
    """Has a normal exit wait for queued copies. Unlike `atexit`, this also covers `multiprocessing`'s children."""
    global _finalizer
    if util.is_exiting():
        _native.finish_sends()
    elif _finalizer is None or not _finalizer.still_active():
        _finalizer = util.Finalize(None, _native.finish_sends, exitpriority=-100)
