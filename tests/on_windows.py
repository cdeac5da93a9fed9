"""What the tests ask of Windows. `on_posix.py` has the same names, and describes them."""

import _winapi
import ctypes
import itertools
import mmap
import multiprocessing
import os
import pickle
import struct
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from ctypes import byref, c_size_t, c_ulong, c_void_p
from multiprocessing.connection import PipeConnection

from on_any import work_and_leave

SIMULATOR = "target/x86_64-pc-windows-gnu/checked/simulated_cuda.dll"
DRIVER = "nvcuda.dll"
KILLED = 9
OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW}

kernel, nt, security = map(ctypes.WinDLL, ["kernel32", "ntdll", "advapi32"])
kernel.MapViewOfFile.restype = kernel.GetModuleHandleW.restype = c_void_p
_children, _names = {}, itertools.count()


@contextmanager
def closing(handle):
    try:
        yield handle
    finally:
        _winapi.CloseHandle(handle)


def opened(pid, access=_winapi.PROCESS_ALL_ACCESS):
    return closing(_winapi.OpenProcess(access, False, pid))


class ByValue:
    """Arrives as the closure that it holds."""

    def __init__(self, work):
        self.work = work

    def __reduce__(self):
        import cloudpickle

        return pickle.loads, (cloudpickle.dumps(self.work),)


def in_child(work):
    process = multiprocessing.get_context("spawn").Process(target=work_and_leave, args=(ByValue(work),))
    process.start()
    _children[process.pid] = process
    return process.pid


def exit_code(pid):
    (process := _children.pop(pid)).join()
    return process.exitcode


def kill(pid):
    with opened(pid) as process:
        _winapi.TerminateProcess(process, KILLED)


def suspend(pid):
    with opened(pid) as process:
        assert nt.NtSuspendProcess(process) == 0


def resume(pid):
    with opened(pid) as process:
        assert nt.NtResumeProcess(process) == 0


def _has_a_suspended_thread(pid):
    snap_threads, query_information, suspend_count = 4, 0x40, 35
    # THREADENTRY32: its size, and the thread and its process as the third and fourth fields.
    entry, count = (c_ulong * 7)(28), c_ulong()
    with closing(kernel.CreateToolhelp32Snapshot(snap_threads, 0)) as snapshot:
        more = kernel.Thread32First(snapshot, entry)
        while more and not count.value:
            if entry[3] == pid and (thread := kernel.OpenThread(query_information, False, entry[2])):
                with closing(thread):
                    nt.NtQueryInformationThread(thread, suspend_count, byref(count), 4, None)
            more = kernel.Thread32Next(snapshot, entry)
    return count.value > 0


def comes_to_a_stop(pid):
    while not has_ended(pid):
        if _has_a_suspended_thread(pid):
            return True
        time.sleep(0.02)
    return False


_PRESS = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1])) and kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def press_ctrl_c(pid):
    """Only a process on the same console can send the event."""
    subprocess.run([sys.executable, "-S", "-c", _PRESS, str(pid)], check=True)


def has_ended(pid):
    try:
        with opened(pid, _winapi.SYNCHRONIZE) as process:
            return _winapi.WaitForSingleObject(process, 0) == _winapi.WAIT_OBJECT_0
    except OSError:
        return True


def handles_of(pid):
    extended_handle_information, size = 64, 1 << 20
    while nt.NtQuerySystemInformation(
        extended_handle_information, table := ctypes.create_string_buffer(size), size, None
    ):
        size *= 2
        assert size < 1 << 30
    entries = table.raw[16 : 16 + 40 * struct.unpack_from("Q", table)[0]]
    return [handle for owner, handle in struct.iter_unpack("8xQQ16x", entries) if owner == pid]


def open_handles(pid):
    return len(handles_of(pid))


def _regions(process, address=0):
    """From `address` on: each region's allocation, size, and whether it is committed and is a section's view."""
    while kernel.VirtualQueryEx(
        c_void_p(process), c_void_p(address), info := ctypes.create_string_buffer(48), c_size_t(48)
    ):
        base, allocation, size, state, kind = struct.unpack("QQ8xQI4xI4x", info)
        yield allocation, size, state == _winapi.MEM_COMMIT, kind == _winapi.MEM_MAPPED
        address = base + size


def mappings(pid):
    with opened(pid) as process:
        return len({allocation for allocation, _, _, is_view in _regions(process) if is_view})


def resident(keeper):
    """What counts on Windows is the memory that is committed to the keeper's sections."""
    total, me = 0, _winapi.GetCurrentProcess()
    with opened(keeper) as process:
        for theirs in handles_of(keeper):
            with (
                suppress(OSError),
                closing(_winapi.DuplicateHandle(process, theirs, me, _winapi.FILE_MAP_READ, False)) as handle,
            ):
                if view := kernel.MapViewOfFile(handle, _winapi.FILE_MAP_READ, 0, 0, c_size_t(0)):
                    regions = itertools.takewhile(lambda region, view=view: region[0] == view, _regions(me, view))
                    total += sum(size for _, size, is_committed, _ in regions if is_committed)
                    kernel.UnmapViewOfFile(c_void_p(view))
    return total


def is_loaded(library):
    return kernel.GetModuleHandleW(library) is not None


class _Section(mmap.mmap):
    def __reduce__(self):
        return shared_bytes, (len(self), self.name)


def shared_bytes(size, name=None):
    name = name or f"tensorferry-test-{os.getpid()}-{next(_names)}"
    section = _Section(-1, size, name)
    section.name = name
    return section


def sleep_call(seconds):
    return ctypes.cast(kernel.Sleep, c_void_p).value, int(seconds * 1e3)


def door_of(group):
    return rf"\\.\pipe\tensorferry-{group}"


def connect(address):
    """Retries while the keeper is between two callers."""
    access = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE
    while True:
        try:
            pipe = _winapi.CreateFile(address, access, 0, 0, _winapi.OPEN_EXISTING, _winapi.FILE_FLAG_OVERLAPPED, 0)
            break
        except OSError as error:
            if error.winerror != _winapi.ERROR_PIPE_BUSY:
                raise ConnectionRefusedError(address) from error
            time.sleep(0.01)
    _winapi.SetNamedPipeHandleState(pipe, _winapi.PIPE_READMODE_MESSAGE, None, None)
    return PipeConnection(pipe)


def doorkeeper(address):
    with connect(address) as link:
        if not kernel.GetNamedPipeServerProcessId(link.fileno(), byref(pid := c_ulong())):
            raise ConnectionResetError(address)
    return pid.value


def exchange(address, packet):
    """After each packet come the sender's pid and a handle, or zeros."""
    with connect(address) as link:
        try:
            link.send_bytes(packet + bytes(8))
            reply = link.recv_bytes()
        except (BrokenPipeError, EOFError):
            return b"", 0
    return reply[:-8], int(any(reply[-4:]))


def this_user():
    query, token_user, token, text = 8, 1, c_void_p(), ctypes.c_wchar_p()
    assert security.OpenProcessToken(c_void_p(_winapi.GetCurrentProcess()), query, byref(token))
    with closing(token.value):
        assert security.GetTokenInformation(token, token_user, answer := (c_void_p * 32)(), 256, byref(c_ulong()))
    assert security.ConvertSidToStringSidW(c_void_p(answer[0]), byref(text))
    return text.value


def false_keeper(address, reply, owner=None):
    rule, descriptor = f"O:{owner or this_user()}D:(A;;GA;;;{this_user()})", c_void_p()
    assert security.ConvertStringSecurityDescriptorToSecurityDescriptorW(rule, 1, byref(descriptor), None)
    attributes = (c_void_p * 3)(24, descriptor)
    mode = _winapi.PIPE_TYPE_MESSAGE | _winapi.PIPE_READMODE_MESSAGE
    access = _winapi.PIPE_ACCESS_DUPLEX | _winapi.FILE_FLAG_OVERLAPPED
    link = PipeConnection(
        _winapi.CreateNamedPipe(address, access, mode, 1, 4096, 4096, 0, ctypes.addressof(attributes))
    )

    def serve():
        with link, suppress(EOFError, BrokenPipeError):
            _winapi.ConnectNamedPipe(link.fileno(), overlapped=True).GetOverlappedResult(True)
            link.recv_bytes()
            link.send_bytes(reply + bytes(8))
            link.recv_bytes()

    return serve
