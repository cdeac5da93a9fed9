import gc
import multiprocessing
import os
import signal
import sys

import pytest

import reuse
import tensorferry as ferry
from helpers import WINDOWS, eventually, system

collect_ignore = ["test_cuda_header.py"] if WINDOWS else ["test_windows.py"]


def pytest_configure():
    # A shell ignores Ctrl-C for its background jobs, and their children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if WINDOWS:
        system.kernel.SetConsoleCtrlHandler(None, False)


def pytest_collection_modifyitems(items):
    for item in items:
        if WINDOWS and (mark := item.get_closest_marker("posix")):
            item.add_marker(pytest.mark.skipif(True, reason=f"Windows has no {mark.args[0]}"), append=False)
        if os.environ.get("TENSORFERRY_CUDA_TRANSPORT") == "staged" and item.get_closest_marker("aliasing"):
            item.add_marker(pytest.mark.skip(reason="it needs shared GPU memory"))
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing:
        import torch

        # Asks NVML, and so leaves this process able to fork.
        if torch.cuda.device_count() == 0:
            for item in needing:
                item.add_marker(pytest.mark.skip(reason="this machine has no CUDA GPU"))


@pytest.fixture(autouse=True)
def a_whole_ration_of_searches():
    """What earlier tests spent on finding views must not decide whether this one's tensors fall back."""
    if torch_views := sys.modules.get("tensorferry._libraries.torch_views"):
        torch_views._paid_at = 0.0


@pytest.fixture(params=multiprocessing.get_all_start_methods())
def context(request):
    return multiprocessing.get_context(request.param)


def pytest_sessionfinish():
    reuse.end_interpreters()


@pytest.fixture
def quick_workers(monkeypatch):
    """Where there is no fork, has loaders that name no start method reuse interpreters for their workers."""
    if WINDOWS:
        monkeypatch.setattr(multiprocessing.context._default_context, "_actual_context", reuse.Reusing())


@pytest.fixture(autouse=True)
def nothing_left(request):
    """Every test that passes ends its processes and gives back its memory."""

    def in_use():
        stats = ferry.stats()
        return stats["host_bytes_in_use"], stats["device_bytes_in_use"]

    def collected():
        gc.collect()
        reuse.collect_garbage()
        return in_use() <= before

    before, failures = in_use(), request.session.testsfailed
    yield
    if WINDOWS and multiprocessing.active_children():
        # A loader in a reference cycle ends its workers, and so spares their interpreters.
        gc.collect()
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
    if request.session.testsfailed == failures and in_use() > before:
        eventually(collected)
