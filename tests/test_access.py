"""Only the same user, with the same protocol version, gets in."""

import os
import struct
import threading

import pytest

import tensorferry as ferry
from helpers import WINDOWS, exit_code, fork, keeper_address, run, system, through_queue

NOBODY = 65534
VERSION, JOIN, DONE, REFUSED = 1, 1, 0, 3
as_root = pytest.mark.skipif(not WINDOWS and os.geteuid() != 0, reason="becoming another user needs root")
sets_user = pytest.mark.posix("setuid; test_windows.py has the counterpart")


def ask_to_join(address, version=VERSION):
    """The keeper's reply, if any, and the number of handles that came with it."""
    reply, handles = system.exchange(address, struct.pack("<4sIII", b"tfry", version, JOIN, 0))
    return struct.unpack("<4xII4x", reply) if reply else None, handles


@as_root
@sets_user
def test_the_keeper_gives_another_user_nothing():
    address = keeper_address()
    assert ask_to_join(address) == ((VERSION, DONE), 1)

    def stranger():
        os.setuid(NOBODY)
        assert ask_to_join(address) == (None, 0)

    assert exit_code(fork(stranger)) == 0 and through_queue(1) == 1


@as_root
@sets_user
def test_a_keeper_run_by_another_user_is_refused():
    run(f"""
        import pickle, pytest, socket
        near, far = socket.socketpair()

        def stranger():
            near.close()
            os.setuid({NOBODY})
            # On a thread, since this user may not be able to run the interpreter.
            ferry._native.set_keeper_command([])
            far.send(pickle.dumps(ferry.Queue()))
            far.recv(1)

        pid = fork(stranger)
        with pytest.raises(PermissionError, match="belongs to user {NOBODY}"):
            pickle.loads(near.recv(4096))
        near.close()
        assert exit_code(pid) == 0
    """)


def test_the_keeper_refuses_another_version_and_names_its_own():
    assert ask_to_join(keeper_address(), version=999) == ((VERSION, REFUSED), 0)


def test_a_member_names_both_versions_when_the_keepers_differs():
    name = os.urandom(16)
    threading.Thread(
        target=system.false_keeper(system.door_of(name[::-1].hex()), struct.pack("<4sI", b"tfry", 999))
    ).start()
    with pytest.raises(PermissionError, match=f"version 999, and this process version {VERSION}"):
        ferry._native.open_ticket(f"04{name.hex()}{'00' * 16}02")
