"""Python objects for the tests of both halves, which watch the bridge from outside."""

import ctypes
import resource
import weakref
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

import numpy  # noqa: F401 (for the tests' expressions)
import psutil
import torch

DELETER = ctypes.CFUNCTYPE(None, c_void_p)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", DELETER),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


class Plain(ctypes.Structure):
    _fields_ = (("tensor", Tensor), ("context", c_void_p), ("deleter", DELETER))


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_producers = []  # a deleter must outlive every export


class Producer:
    """Six floats, 0 to 5, from a producer that counts its exports and its deleter's calls."""

    def __init__(self, shape=(2, 3), *, versioned=True, major=1, flags=0, **fields):
        self.values = (ctypes.c_float * 6)(*range(6))
        self.exported = self.deleted = 0
        self._shape = (c_int64 * len(shape))(*shape)
        self._deleter = DELETER(self._delete)
        tensor = Tensor(ctypes.addressof(self.values), 1, 0, len(shape), 2, 32, 1, self._shape)
        for name, value in fields.items():
            setattr(tensor, name, value)
        self._name = b"dltensor_versioned" if versioned else b"dltensor"
        self._managed = (
            Versioned(major, 0, None, self._deleter, flags, tensor)
            if versioned
            else Plain(tensor, None, self._deleter)
        )
        _producers.append(self)

    def _delete(self, _managed):
        self.deleted += 1

    def __dlpack__(self, **options):
        if options and self._name == b"dltensor":
            raise TypeError("unexpected keyword argument")
        self.exported += 1
        return _new_capsule(ctypes.addressof(self._managed), self._name, None)


def linear_model():
    model = torch.nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])})
    return model


def squared_error(model, x, y):
    return (model(x) - y).square().sum()


_watched = []


def watch(value):
    _watched.append(weakref.ref(value))


def count_watched():
    """How many of the watched values are alive."""
    return sum(reference() is not None for reference in _watched)


def failing_loss(model, elements=1000):
    large = torch.ones(elements)
    watch(large)
    raise ValueError("no good")


def resident_bytes():
    return psutil.Process().memory_info().rss


def limit_address_space(room):
    limit = psutil.Process().memory_info().vms + room
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))


def noisy_model():
    """Dropout and batch norm, which make two evaluations at one point differ."""
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(
        nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 1)
    )


def rosenbrock(model):
    x = model["x"]
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def rosenbrock_model(length):
    start = torch.tensor([-1.2, 1.0], dtype=torch.float64).repeat(length // 2)
    return torch.nn.ParameterDict({"x": start})


_USED = {b"dltensor_versioned": b"used_dltensor_versioned", b"dltensor": b"used_dltensor"}


class NativeConsumer:
    """Takes Julia's capsules, and runs each deleter as a new thread, with no GIL and no runtime."""

    def __init__(self):
        self._taken = []

    def from_dlpack(self, producer):
        api, capsule = ctypes.pythonapi, ctypes.py_object(producer.__dlpack__())
        api.PyCapsule_GetPointer.restype = c_void_p
        name = next(name for name in _USED if api.PyCapsule_IsValid(capsule, name))
        kind = Plain if name == b"dltensor" else Versioned
        self._taken.append(kind.from_address(api.PyCapsule_GetPointer(capsule, name)))
        api.PyCapsule_SetName(capsule, _USED[name])

    def delete_all(self):
        libc, threads = ctypes.CDLL(None), []
        while self._taken:
            managed = self._taken.pop()
            threads.append(c_void_p())
            assert not libc.pthread_create(
                ctypes.byref(threads[-1]), None, managed.deleter, ctypes.byref(managed)
            )
        for thread in threads:
            libc.pthread_join(thread, None)
