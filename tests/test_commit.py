"""On Windows a segment counts against the commit limit from its creation until nobody maps it."""

import pytest

from helpers import WINDOWS, run

pytestmark = pytest.mark.skipif(not WINDOWS, reason="only Windows commits memory up front")


def test_a_group_starts_small_and_a_member_that_never_calls_again_lets_segments_go():
    run("""
        import numpy as np
        q, keeper = ferry.Queue(), keeper_pid()
        through_queue(np.ones(10_000))
        assert resident(keeper) < 5 << 20 and ferry.stats()["host_bytes_reserved"] < 3 << 20
        before = system.mappings(os.getpid())
        assert through_queue(np.ones(100 << 20, np.uint8)).all() and system.mappings(os.getpid()) > before
        eventually(lambda: resident(keeper) < 5 << 20 and system.mappings(os.getpid()) <= before)
    """)


def test_the_commit_limit_is_a_memory_error_that_names_the_paging_file_and_what_to_lower():
    run("""
        import numpy as np, pytest
        q, block = ferry.Queue(), np.ones(90 << 20, np.uint8)
        q.put(block[: 60 << 20])
        with pytest.raises(MemoryError, match=r"commit limit.*unread messages.*60.0 MiB.*paging file.*num_workers"):
            q.put(block)
        assert q.qsize() == 1 and q.get().all()
        # It fits only once the first segment has been given back.
        q.put(block)
        assert q.get().all()
    """, TENSORFERRY_TEST_COMMIT_LIMIT=str(100 << 20))  # fmt: skip
