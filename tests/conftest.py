import gc
import multiprocessing
import signal

import pytest

import tensorferry as ferry
from helpers import eventually


def pytest_configure():
    # A shell ignores Ctrl-C for its background jobs, and their children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing:
        import torch

        # Asks NVML, and so leaves this process able to fork.
        if torch.cuda.device_count() == 0:
            for item in needing:
                item.add_marker(pytest.mark.skip(reason="this machine has no CUDA GPU"))


@pytest.fixture(params=["fork", "spawn", "forkserver"])
def context(request):
    return multiprocessing.get_context(request.param)


@pytest.fixture(autouse=True)
def nothing_left(request):
    """Every test that passes ends its processes and gives back its memory."""

    def in_use():
        stats = ferry.stats()
        return stats["host_bytes_in_use"], stats["device_bytes_in_use"]

    def collected():
        gc.collect()
        return in_use() <= before

    before, failures = in_use(), request.session.testsfailed
    yield
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
    if request.session.testsfailed == failures and in_use() > before:
        eventually(collected)
