"""The CUDA driver through ctypes: the real one, or the one that `TENSORFERRY_CUDA_DRIVER` names."""

import ctypes
import functools
import os
import struct
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint64

import numpy as np

import tensorferry as ferry
from helpers import WINDOWS, system

HANDLE_TYPE = 2 if WINDOWS else 1
# An OBJECT_ATTRIBUTES with nothing but its length.
ATTRIBUTES = (c_uint64 * 6)(48)


@functools.cache
def library():
    return ctypes.CDLL(os.environ.get("TENSORFERRY_CUDA_DRIVER", system.DRIVER))


def status(name, *arguments):
    return getattr(library(), name)(*[c_uint64(each) if isinstance(each, int) else each for each in arguments])


def call(name, *arguments):
    assert (code := status(name, *arguments)) == 0, f"{name} returned {code}"


def make(name, *arguments):
    """Calls a function whose first argument is its result."""
    call(name, byref(result := c_uint64()), *arguments)
    return result.value


def is_active(gpu):
    call("cuDevicePrimaryCtxGetState", gpu, byref(c_int()), byref(active := c_int()))
    return bool(active.value)


@contextmanager
def context(gpu=0):
    call("cuInit", 0)
    call("cuCtxPushCurrent_v2", handle := make("cuDevicePrimaryCtxRetain", gpu))
    try:
        yield handle
    finally:
        make("cuCtxPopCurrent_v2")


def create(size, gpu=0):
    """Memory that can be exported."""
    properties = struct.pack("4iQ8x", 1, HANDLE_TYPE, 1, gpu, ctypes.addressof(ATTRIBUTES) if WINDOWS else 0)
    return make("cuMemCreate", size, properties, 0)


def new_stream():
    return make("cuStreamCreate", 1)


def delay(stream=0, seconds=0.3):
    call("cuLaunchHostFunc", stream, *system.sleep_call(seconds))


def write(address, array, stream=0):
    call("cuMemcpyAsync", address, array.ctypes.data, array.nbytes, stream)
    call("cuStreamSynchronize", stream)


def read(address, count, stream=0):
    array = np.empty(count, np.int32)
    call("cuMemcpyAsync", array.ctypes.data, address, array.nbytes, stream)
    call("cuStreamSynchronize", stream)
    return array.tolist()


def allocate(values):
    """The address of new memory in the current context, with these 32-bit integers."""
    array = np.asarray(values, np.int32)
    write(address := make("cuMemAlloc_v2", array.nbytes), array)
    return address


class Exporter:
    """Another library's array of 32-bit integers."""

    def __init__(self, address, shape, **fields):
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": "<i4",
            "data": (address, False),
        } | fields


def on_gpu(values, device):
    return ferry.asarray(np.asarray(values, np.int32), device=device)


def values(tensor):
    return tensor.to("cpu").numpy().tolist()
