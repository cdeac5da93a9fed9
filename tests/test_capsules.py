"""DLPack capsules, built and read by hand."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

import numpy as np
import pytest

import tensorferry as ferry

API = ctypes.pythonapi
NEW = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(("PyCapsule_New", API))
NAME = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", API))
POINTER_IN = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", API))
DELETER = ctypes.CFUNCTYPE(None, c_void_p)
VERSIONED = b"dltensor_versioned"


class Description(ctypes.Structure):
    _fields_ = [
        *[("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)],
        *[("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)],
        *[("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)],
    ]


class Managed(ctypes.Structure):
    """By default, four 32-bit integers on the host."""

    _anonymous_ = ("tensor",)
    _fields_ = [
        *[("major", c_uint32), ("minor", c_uint32), ("context", c_void_p), ("deleter", DELETER)],
        *[("flags", c_uint64), ("tensor", Description)],
    ]
    alive = []

    def __init__(self, **fields):
        self.array, self.deletions = np.arange(4, dtype=np.int32), []
        defaults = {
            "major": 1,
            "data": self.array.ctypes.data,
            "device_type": 1,
            "ndim": 1,
            "bits": 32,
            "lanes": 1,
            "shape": [4],
        }
        for name, value in (defaults | {"deleter": DELETER(self.deletions.append)} | fields).items():
            setattr(self, name, (c_int64 * len(value))(*value) if isinstance(value, list) else value)

    def capsule(self):
        self.alive.append(self)
        return NEW(ctypes.addressof(self), VERSIONED, None)

    @classmethod
    def tensor_in(cls, capsule):
        address = POINTER_IN(capsule, NAME(capsule))
        return cls.from_address(address) if NAME(capsule) == VERSIONED else Description.from_address(address)


def test_a_capsule_is_used_once_and_deleted_once_with_its_last_view():
    managed = Managed(byte_offset=4, shape=[2], strides=[2])
    capsule = managed.capsule()
    view = np.from_dlpack(ferry.asarray(capsule))
    with pytest.raises(TypeError, match="unused DLPack capsule"):
        ferry.asarray(capsule)
    assert view.tolist() == [1, 3] and managed.deletions == []
    del view
    assert managed.deletions == [ctypes.addressof(managed)]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"major": 2}, "version"),
        ({"data": None}, "'data'"),
        ({"device_type": 10}, "'device'"),
        ({"device_type": 2, "device_id": -1}, "'device'"),
        ({"ndim": -1}, "'ndim'"),
        ({"ndim": 100_000}, "'ndim'"),
        ({"code": 99}, "'dtype'"),
        ({"lanes": 3}, "'dtype'"),
        ({"shape": None}, "'shape'"),
        ({"shape": [-4]}, "'shape'"),
        ({"ndim": 2, "shape": [2**40, 2**40]}, "shape"),
        ({"strides": [2**62]}, "strides"),
        ({"byte_offset": 2**64 - 1}, "'byte_offset'"),
    ],
    ids=str,
)
def test_a_malformed_capsule_names_its_field_and_stays_unused(fields, named):
    managed = Managed(**fields)
    capsule = managed.capsule()
    with pytest.raises((TypeError, ValueError, BufferError), match=named):
        ferry.asarray(capsule)
    assert NAME(capsule) == VERSIONED and managed.deletions == []


def test_the_version_and_the_flags_of_an_export():
    tensor = ferry.asarray(Managed(flags=1).capsule())
    assert NAME(tensor.__dlpack__(max_version=(0, 8))) == b"dltensor"
    capsules = [tensor.__dlpack__(max_version=(1, 0), copy=copy) for copy in (None, False, True)]
    exports = [Managed.tensor_in(capsule) for capsule in capsules]
    assert [(export.major, export.flags, export.data == tensor.data_ptr) for export in exports] == [
        (1, 1, True),
        (1, 1, True),
        (1, 2, False),
    ]
    legacy = tensor.__dlpack__()
    assert Managed.tensor_in(legacy).data != tensor.data_ptr
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__(copy=False)
    with pytest.raises(BufferError, match="dl_device"):
        tensor.__dlpack__(dl_device=(10, 0))
