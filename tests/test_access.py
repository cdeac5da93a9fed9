"""Only the same user, with the same protocol version, gets in."""

import os
import socket
import struct
import threading

import pytest

import tensorferry as ferry
from helpers import connect, exit_code, fork, keeper_address, run, through_queue

NOBODY = 65534
VERSION, JOIN, DONE, REFUSED = 1, 1, 0, 3
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")


def ask_to_join(address, version=VERSION):
    """The keeper's reply, if any, and the descriptors that came with it."""
    with connect(address) as link:
        try:
            link.send(struct.pack("<4sIII", b"tfry", version, JOIN, 0))
            reply, descriptors, *_ = socket.recv_fds(link, 64, 1)
        except (BrokenPipeError, ConnectionResetError):
            return None, 0
    for descriptor in descriptors:
        os.close(descriptor)
    return struct.unpack("<4xII4x", reply) if reply else None, len(descriptors)


@as_root
def test_the_keeper_gives_another_user_nothing():
    address = keeper_address()
    assert ask_to_join(address) == ((VERSION, DONE), 1)

    def stranger():
        os.setuid(NOBODY)
        assert ask_to_join(address) == (None, 0)

    assert exit_code(fork(stranger)) == 0 and through_queue(1) == 1


@as_root
def test_a_keeper_run_by_another_user_is_refused():
    run(f"""
        import pickle, pytest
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
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as door:
        door.bind(f"\0tensorferry-{name[::-1].hex()}")
        door.listen()

        def future_keeper():
            with door.accept()[0] as link:
                link.recv(64)
                link.send(struct.pack("<4sI", b"tfry", 999))

        threading.Thread(target=future_keeper).start()
        with pytest.raises(PermissionError, match=f"version 999, and this process version {VERSION}"):
            ferry._native.open_ticket(f"04{name.hex()}{'00' * 16}02")
