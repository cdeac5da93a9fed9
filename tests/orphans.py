"""The child in `test_kills.py`, where a spawned process can import it."""

import numpy as np

from helpers import eventually, has_ended


class Pause:
    """Among a child's arguments: says that the child is reading them, and holds it up until its parent has ended."""

    def __init__(self, parent, path):
        self.parent, self.path = parent, path

    def __reduce__(self):
        return _pause, (self.parent, self.path)


def _pause(parent, path):
    path.touch()
    eventually(lambda: has_ended(parent))
    return parent


def carry_on(parent, q):
    eventually(lambda: has_ended(parent))
    assert (q.get_nowait() == 7).all()
    q.put(np.ones(100 << 20, np.uint8))
    assert q.get_nowait().all()
    print("worked")
