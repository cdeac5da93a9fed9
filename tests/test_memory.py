"""Small containers, the budget, and what stays resident."""

import os

import pytest

from helpers import THOROUGH, run, small_container


def test_large_messages_and_many_tensors_in_a_small_container():
    run("""
        import numpy as np, shutil
        assert WINDOWS or shutil.disk_usage("/dev/shm").total == 1 << 20
        q = ferry.Queue()
        sender = in_child(lambda: [q.put(np.full((256, 3, 224, 224), number, np.uint8)) for number in range(20)])
        assert all((q.get() == number).all() for number in range(20)) and exit_code(sender) == 0
        sender = in_child(lambda: [q.put(np.full(2100, number, np.int32)) for number in range(100_000)])
        held = [q.get() for _ in range(100_000)]
        assert exit_code(sender) == 0 and in_use() >= 100_000 * 8400
        assert all(array[0] == array[-1] == number for number, array in enumerate(held))
        assert WINDOWS or exit_code(fork(held.clear)) == 0
        del held
        assert in_use() == 0
    """, wrapper=small_container())  # fmt: skip


def test_ten_thousand_queues_leak_nothing():
    run("""
        import numpy as np, psutil
        keeper = keeper_pid()

        def cycle(count):
            for number in range(count):
                q = ferry.Queue()
                q.put([np.ones(10), np.ones(5000), bytes(5000)])
                if number % 2:
                    q.get()
            del q
            ferry.trim()
            me = os.getpid()
            return ferry.stats(), system.mappings(me), system.mappings(keeper), system.open_handles(me), psutil.Process().memory_info().rss

        *before, rss = cycle(100)
        limit = system.open_handles(keeper) + 4 if WINDOWS else 16
        *after, new_rss = cycle(10_000)
        assert before == after and new_rss < rss + (2 << 20) and system.open_handles(keeper) < limit
        assert after[0]["host_bytes_in_use"] == after[0]["queue_bytes"] == 0
        alive = [ferry.Queue() for _ in range(10_000)]
        assert ferry.stats()["queue_bytes"] < 50 << 20
    """, wrapper=small_container())  # fmt: skip


def test_past_the_budget_put_names_it_and_the_holders_and_recovers():
    run("""
        import numpy as np, pytest
        q, taken, release = ferry.Queue(), ferry.Queue(), ferry.Queue()
        block = np.ones(30 << 20, np.uint8)
        holder = in_child(lambda: (q.get(), taken.put(0), release.get()))
        q.put(block)
        taken.get()
        q.put(block[: 20 << 20])
        with pytest.raises(MemoryError) as caught:
            q.put([block[: 1 << 20], block])
        text = str(caught.value)
        assert "budget of 64.0 MiB" in text and "TENSORFERRY_MAX_BYTES" in text, text
        assert f"process {holder}, 30.0 MiB" in text and "unread messages and unopened handles, 20.0 MiB" in text, text
        assert q.qsize() == 1 and in_use() == 50 << 20
        release.put(0)
        assert exit_code(holder) == 0
        q.put(block)
        assert q.get().all() and q.get().all()

        with pytest.raises(MemoryError, match="small messages in queues"):
            while True:
                q.put(bytes(1000))
        assert all(q.get() == bytes(1000) for _ in range(q.qsize()))
        q.put(block)
    """, wrapper=small_container(), TENSORFERRY_MAX_BYTES=str(64 << 20))  # fmt: skip


def test_growing_sizes_do_not_take_resident_memory_past_the_budget():
    run("""
        import numpy as np
        q, keeper, source = ferry.Queue(), keeper_pid(), np.ones(120 << 20, np.uint8)
        for size in range(35 << 20, 120 << 20, 5 << 20):
            q.put(source[:size])
            assert q.get().size == size and resident(keeper) < 130 << 20
    """, TENSORFERRY_MAX_BYTES=str(128 << 20))  # fmt: skip


@pytest.mark.parametrize("text", ["", "0", "-5", "1.5", "lots"])
def test_a_bad_budget_is_named(text):
    run("""
        import pytest
        with pytest.raises(ValueError, match="TENSORFERRY_MAX_BYTES"):
            ferry.Queue()
    """, TENSORFERRY_MAX_BYTES=text)  # fmt: skip


def test_idle_memory_goes_back_by_itself_even_under_a_trickle():
    run("""
        import numpy as np
        q, keeper = ferry.Queue(), keeper_pid()
        if WINDOWS:
            # Only whole segments go back there, so the trickle must have one of its own.
            through_queue(np.ones(50_000))
        through_queue(np.ones(300 << 20, np.uint8))
        assert resident(keeper) > 300 << 20
        eventually(lambda: through_queue(np.ones(50_000)).all() and resident(keeper) < 10 << 20)
    """)


@pytest.mark.timeout(3600)
def test_changing_sizes_keep_resident_memory_near_the_peak_in_use():
    count = int(os.environ.get("TENSORFERRY_TEST_MESSAGES", 30_000 if THOROUGH else 3000))
    source = f"""
        import numpy as np, random
        q, keeper, choices = ferry.Queue(), keeper_pid(), random.Random(0)
        data, held, used, peak, most = np.ones(16 << 20, np.uint8), [np.ones(0)] * 200, 0, 0, 0
        for number in range({count}):
            q.put(data[: int(data.size ** choices.random())])
            slot, array = choices.randrange(200), q.get()
            peak = max(peak, used + array.nbytes)
            used += array.nbytes - held[slot].nbytes
            held[slot] = array
            if number % 200 == 0:
                most = max(most, now := resident(keeper))
                assert now <= 1.5 * peak + (64 << 20), (number, now, peak)
        print(f"peak in use {{peak >> 20}} MiB, peak resident {{most >> 20}} MiB")
    """
    print(run(source, seconds=3600))
