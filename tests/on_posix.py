"""What the tests ask of Linux. `on_windows.py` has the same names, and `helpers.py` chooses."""

import ctypes
import mmap
import os
import signal
import socket
import struct
from contextlib import suppress
from pathlib import Path

from on_any import work_and_leave

SIMULATOR = "target/checked/libsimulated_cuda.so"
DRIVER = "libcuda.so.1"
# The exit code after `kill`.
KILLED = -signal.SIGKILL
# Options of `subprocess.Popen` for a program that `press_ctrl_c` reaches, along with its children and nobody else.
OWN_CONSOLE = {"start_new_session": True}


def fork(work):
    """Runs `work` in a bare forked child, and returns its pid."""
    if pid := os.fork():
        return pid
    work_and_leave(work)


# Runs a closure in a child, and returns its pid. It may count on no state but what it refers to.
in_child = fork


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def kill(pid):
    os.kill(pid, signal.SIGKILL)


def suspend(pid):
    os.kill(pid, signal.SIGSTOP)


def resume(pid):
    os.kill(pid, signal.SIGCONT)


def comes_to_a_stop(pid):
    """Waits until a child has stopped, or else has ended."""
    return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED


def press_ctrl_c(pid):
    os.killpg(pid, signal.SIGINT)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def open_handles(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def mappings(pid):
    return len(Path(f"/proc/{pid}/maps").read_text().splitlines())


def resident(keeper):
    """The bytes that the kernel has in all the shared memory of a keeper's group."""
    total = 0
    for descriptor in Path(f"/proc/{keeper}/fd").iterdir():
        with suppress(OSError):
            total += descriptor.stat().st_blocks * 512 * ("memfd" in os.readlink(descriptor))
    return total


def is_loaded(library):
    return library.partition(".")[0] in Path("/proc/self/maps").read_text()


def shared_bytes(size):
    """Zeroed memory that a closure shares with its child, without the library's help."""
    return mmap.mmap(-1, size)


def sleep_call(seconds):
    """The address of a C function and its argument."""
    return ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value, int(seconds * 1e6)


def door_of(group):
    return f"\0tensorferry-{group}"


def connect(address):
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.connect(address)
    return link


def doorkeeper(address):
    with connect(address) as link:
        return struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


def exchange(address, packet):
    """Sends a packet to a keeper. Returns its reply, if any, and how many handles came with it."""
    with connect(address) as link:
        try:
            link.send(packet)
            reply, descriptors, *_ = socket.recv_fds(link, 64, 1)
        except (BrokenPipeError, ConnectionResetError):
            return b"", 0
    for descriptor in descriptors:
        os.close(descriptor)
    return reply, len(descriptors)


def false_keeper(address, reply):
    """Opens a door, and returns the function that gives one caller `reply`."""
    door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    door.bind(address)
    door.listen()

    def serve():
        with door, door.accept()[0] as link:
            link.recv(64)
            link.send(reply)

    return serve
