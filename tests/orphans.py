"""The child in `test_kills.py`, where a spawned process can import it."""

import numpy as np

from helpers import eventually, has_ended


def carry_on(q, parent):
    eventually(lambda: has_ended(parent))
    assert (q.get_nowait() == 7).all()
    q.put(np.ones(100 << 20, np.uint8))
    assert q.get_nowait().all()
    print("worked")
