"""What `on_posix.py` and `on_windows.py` have in common."""

import os
import traceback


def work_and_leave(work):
    """Runs `work` and ends this process with no clean-up. The exit code is 1 if `work` raised."""
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
