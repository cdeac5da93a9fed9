"""What we assume of the driver. The same checks run against the real one and the simulated one."""

import ctypes
import mmap
import os
from ctypes import byref, c_int, c_uint64

import numpy as np
import pytest

import tensorferry as ferry
from driver import (
    HANDLE_TYPE,
    Exporter,
    allocate,
    call,
    context,
    create,
    delay,
    is_active,
    make,
    new_stream,
    read,
    status,
    values,
    write,
)
from helpers import SIMULATOR, eventually, exit_code, fork, in_child, kill, run, system, through_queue

SIZE = 2 << 20
INVALID_VALUE, NOT_INITIALIZED, INVALID_CONTEXT, NOT_READY = 1, 3, 201, 600
MEMORY_TYPE, ORDINAL, ACCESS = 2, 9, 16


def map_memory(handle, accessible=True):
    call("cuMemMap", address := make("cuMemAddressReserve", SIZE, 0, 0, 0), SIZE, 0, handle, 0)
    call("cuMemRelease", handle)
    if accessible:
        call("cuMemSetAccess", address, SIZE, (c_int * 3)(1, 0, 3), 1)
    return address


def pinned():
    page = np.frombuffer(mmap.mmap(-1, 4096), np.int32)
    call("cuMemHostRegister_v2", page.ctypes.data, page.nbytes, 3)
    return page


def only_initialisation_spoils_a_fork():
    assert status("cuDeviceGetCount", byref(c_int())) == NOT_INITIALIZED
    assert exit_code(fork(lambda: call("cuInit", 0))) == 0
    call("cuInit", 0)
    assert exit_code(fork(lambda: os._exit(status("cuInit", 0)))) == NOT_INITIALIZED


def only_a_retain_creates_a_context():
    call("cuInit", 0)
    address = map_memory(create(SIZE))
    assert [make("cuPointerGetAttribute", attribute, address + 5) for attribute in (MEMORY_TYPE, ORDINAL)] == [2, 0]
    assert make("cuDeviceCanAccessPeer", 0, 0) == 0 and not is_active(0)
    with context():
        assert is_active(0) and make("cuCtxGetDevice") == 0
    assert status("cuCtxGetDevice", byref(c_int())) == INVALID_CONTEXT


def pointers_know_their_kind_and_who_may_use_them():
    with context():
        page, pageable = pinned(), np.ones(4)
        addresses = [
            allocate([1]),
            map_memory(create(SIZE)),
            map_memory(create(SIZE), accessible=False),
            page.ctypes.data,
        ]
        assert [make("cuPointerGetAttribute", MEMORY_TYPE, address) for address in addresses] == [2, 2, 2, 1]
        assert [make("cuPointerGetAttribute", ACCESS, address) for address in addresses] == [3, 3, 0, 3]
        assert status("cuPointerGetAttribute", byref(c_uint64()), MEMORY_TYPE, pageable.ctypes.data) == INVALID_VALUE
        call("cuCtxSynchronize")


def exported_memory_outlives_its_killed_creator():
    q = ferry.Queue()

    def creator():
        with context():
            call(
                "cuMemExportToShareableHandle", byref(descriptor := c_uint64()), handle := create(SIZE), HANDLE_TYPE, 0
            )
            write(map_memory(handle), np.arange(4, dtype=np.int32))
            q.put(ferry._native.Handle(descriptor.value))
        kill(os.getpid())

    assert exit_code(in_child(creator)) == system.KILLED
    exported = q.get_nowait()
    with context():
        address = map_memory(make("cuMemImportFromShareableHandle", exported.fileno(), HANDLE_TYPE))
        assert read(address, 4) == [0, 1, 2, 3]


def a_stream_writes_its_fence_after_its_late_copy():
    with context():
        page, source, target, stream = pinned(), allocate([7]), allocate([0]), new_stream()
        delay(stream, 1)
        call("cuMemcpyAsync", target, source, 4, stream)
        call("cuStreamWriteValue32_v2", stream, make("cuMemHostGetDevicePointer_v2", page.ctypes.data, 0), 1, 0)
        assert page[0] == 0 and status("cuStreamQuery", stream) == NOT_READY
        eventually(lambda: page[0] == 1)
        assert read(target, 1) == [7]


def an_event_covers_its_stream_and_a_context_event_covers_all():
    with context() as handle:
        late, waiting = new_stream(), new_stream()
        on_default, on_late, on_context = (make("cuEventCreate", 2) for _ in range(3))
        delay(late, 1)
        call("cuEventRecord", on_default, 0)
        eventually(lambda: status("cuEventQuery", on_default) == 0)
        call("cuCtxRecordEvent", handle, on_context)
        call("cuEventRecord", on_late, late)
        call("cuStreamWaitEvent", waiting, on_late, 0)
        call("cuEventDestroy_v2", on_late)
        assert status("cuEventQuery", on_context) == status("cuStreamQuery", waiting) == NOT_READY
        eventually(lambda: status("cuEventQuery", on_context) == status("cuStreamQuery", waiting) == 0)


def a_context_event_breaks_a_capture():
    with context() as handle:
        stream, event = new_stream(), make("cuEventCreate", 2)
        call("cuStreamBeginCapture_v2", stream, 0)
        call("cuStreamIsCapturing", stream, byref(capturing := c_int()))
        assert capturing.value == 1 and status("cuCtxRecordEvent", handle, event) == 900
        assert status("cuStreamEndCapture", stream, byref(ctypes.c_void_p())) == 901


def unpinning_waits_for_the_gpu_and_unmapping_does_not():
    with context():
        page, address, stream = pinned(), map_memory(create(SIZE)), new_stream()
        delay(stream, 1)
        # Host functions alone do not count as the GPU's work.
        call("cuMemcpyAsync", make("cuMemAlloc_v2", 4), make("cuMemAlloc_v2", 4), 4, stream)
        call("cuMemUnmap", address, SIZE)
        assert status("cuStreamQuery", stream) == NOT_READY
        call("cuMemHostUnregister", page.ctypes.data)
        assert status("cuStreamQuery", stream) == 0


def the_gather_kernel_packs_strided_memory():
    with context():
        host = np.arange(240, dtype=np.int32).reshape(4, 6, 10)
        address = allocate(host)
    for view in [host[::-1, 1::2], host[..., 3], host[1:, :, 2:6].transpose(1, 0, 2)]:
        exporter = Exporter(address + view.ctypes.data - host.ctypes.data, view.shape, strides=view.strides)
        assert values(through_queue(ferry.asarray(exporter))) == view.tolist()


CHECKS = [
    only_a_retain_creates_a_context,
    pointers_know_their_kind_and_who_may_use_them,
    exported_memory_outlives_its_killed_creator,
    a_stream_writes_its_fence_after_its_late_copy,
    an_event_covers_its_stream_and_a_context_event_covers_all,
    a_context_event_breaks_a_capture,
    unpinning_waits_for_the_gpu_and_unmapping_does_not,
    the_gather_kernel_packs_strided_memory,
]


@pytest.mark.parametrize(
    "check",
    [
        pytest.param(only_initialisation_spoils_a_fork.__name__, marks=pytest.mark.posix("fork")),
        *(check.__name__ for check in CHECKS),
    ],
)
@pytest.mark.parametrize("driver", ["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def test_the_driver_conforms(driver, check):
    path = SIMULATOR if driver == "simulated" else system.DRIVER
    run(f"import test_conformance; test_conformance.{check}()", TENSORFERRY_CUDA_DRIVER=path)
