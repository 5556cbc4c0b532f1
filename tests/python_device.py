"""A torch device that only allocates and copies. Autograd gives it a thread, as it does a GPU."""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "toy"

_setup_privateuseone_for_python_backend(NAME)
_values = {}
_tensors = []  # so that no key is used twice


def _key(tensor):
    return tensor.untyped_storage()._cdata


def _empty(size, *_, dtype=None, **_options):
    tensor = torch._C._acc.create_empty_tensor(size, dtype or torch.float32)
    _tensors.append(tensor.untyped_storage())
    _values[_key(tensor)] = torch.zeros(size, dtype=dtype)
    return tensor


def _copy(source, target, non_blocking=False):
    source, into = (t if t.is_cpu else _values[_key(t)] for t in (source, target))
    into.copy_(source)
    return target


for name, kernel in {
    "empty_strided": _empty,
    "empty.memory_format": _empty,
    "_copy_from": _copy,
}.items():
    torch.library.impl(f"aten::{name}", "PrivateUse1", kernel)
