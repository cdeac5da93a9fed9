"""The same programs give the same results on `torch.multiprocessing` and on ours."""

import gc
import multiprocessing

import pytest
import torch
import torch.multiprocessing

import mp_programs as programs
import tensorferry.multiprocessing
from helpers import WINDOWS

LIBRARIES = torch.multiprocessing, tensorferry.multiprocessing


@pytest.fixture(autouse=True)
def nothing_left():
    """The processes here serve many tests, and keep what they are sent."""


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    yield request.param
    programs.kept.clear()
    gc.collect()


@pytest.fixture(scope="module")
def peers(device):
    peers = [programs.Peer(mp.get_context("spawn"), model=programs.linear(device)) for mp in LIBRARIES]
    yield peers
    for peer in peers:
        peer.close()


@pytest.fixture(scope="module")
def pools(device):
    method = "fork" if not WINDOWS and device == "cpu" else "spawn"
    pools = [mp.get_context(method).Pool(2, torch.set_num_threads, [1]) for mp in LIBRARIES]
    yield pools
    for pool in pools:
        pool.terminate()
        pool.join()


@pytest.mark.parametrize("route", programs.ROUTES)
@pytest.mark.parametrize("program", programs.PEER_PROGRAMS)
def test_a_program_sees_the_same(program, route, peers, device):
    for peer in peers:
        peer.route = route
    expected = program(peers[0], device)
    with programs.fallbacks() as count:
        assert program(peers[1], device) == expected
    assert count == [3 if program is programs.unmovable else 0]


def test_the_mailbox_really_is_shared(peers, device):
    assert programs.mailbox(peers[1], device)[-3:] == [[23.0] * 3, [33.0] * 3, True]


@pytest.mark.parametrize("share_first", [False, True])
def test_hogwild_training(share_first, pools, device):
    assert [programs.hogwild(pool, device, share_first) for pool in pools] == [[1, -2, 3, 0.5]] * 2


def test_the_map_family(pools, device):
    expected = programs.map_family(pools[0], device)
    with programs.fallbacks() as count:
        assert programs.map_family(pools[1], device) == expected
    assert count == [0] and expected[1] == [[i, i] for i in range(6)]


def test_a_result_of_autograd_is_refused(pools, device):
    for pool in pools:
        with pytest.raises(RuntimeError, match="non-leaf tensor which requires_grad"):
            pool.apply(programs.identity, [torch.ones(1, device=device, requires_grad=True) * 2])


def test_an_error_from_spawn(device):
    theirs, ours = (programs.launch(mp.spawn, "raise", device, 1) for mp in LIBRARIES)
    assert ours == theirs and ours[0] is tensorferry.multiprocessing.ProcessRaisedException
    assert "ValueError: no luck" in ours[1] and ours[3] == [1, 1]


@pytest.mark.posix("fork")
@pytest.mark.parametrize("ending", ["return", "raise", "exit", "signal"])
def test_the_endings_of_started_processes(ending):
    theirs, ours = (programs.launch(mp.start_processes, ending, "cpu", 2, start_method="fork") for mp in LIBRARIES)
    assert ours == theirs and (ours[0] is type(None)) == (ending == "return")


def test_it_has_the_same_names_and_settings():
    theirs, ours = LIBRARIES
    assert {name for name in dir(theirs) if not name.startswith("_") and not hasattr(ours, name)} <= {
        # Modules that it happens to have imported.
        "multiprocessing",
        "sys",
        "torch",
    }
    assert set(theirs.__all__) <= set(ours.__all__)
    assert ours.get_all_sharing_strategies() == theirs.get_all_sharing_strategies()
    strategy, method = ours.get_sharing_strategy(), ours.get_start_method(allow_none=True)
    try:
        ours.set_sharing_strategy("file_system")
        ours.set_start_method("spawn", force=True)
        assert theirs.get_sharing_strategy() == "file_system" and multiprocessing.get_start_method() == "spawn"
        assert ours.get_context() is ours.get_context("spawn") is not theirs.get_context("spawn")
    finally:
        ours.set_sharing_strategy(strategy)
        ours.set_start_method(method, force=True)
    with pytest.raises(ValueError, match="teleport"):
        ours.get_context("teleport")
