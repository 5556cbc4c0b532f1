"""Undoing what a failed step did: to running statistics, and to the random generators."""

import random
import sys
from collections.abc import Iterable

import torch
from torch import nn


class BufferCheckpoint:
    """Copies of the persistent buffers. The others are masks and caches, often large."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._saved = [
            (module, name, buffer, buffer.detach().clone())
            for module in modules
            for name, buffer in module._buffers.items()
            if buffer is not None
            and buffer.layout is torch.strided
            and name not in module._non_persistent_buffers_set
        ]

    def restore(self) -> None:
        for module, name, buffer, values in self._saved:
            module._buffers[name] = buffer
            if buffer.shape != values.shape:
                buffer.data = values.clone()
            elif not torch.equal(buffer, values):
                buffer.detach().copy_(values)


class RandomCheckpoint:
    """The global generators of torch, on the host and on `device`, of NumPy and of Python."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backend = None if device.type == "cpu" else torch.get_device_module(device)
        self._numpy = sys.modules.get("numpy.random")
        self._torch_state = torch.get_rng_state()
        self._device_state = self._backend and self._backend.get_rng_state(device)
        self._numpy_state = self._numpy and self._numpy.get_state(legacy=False)
        self._python_state = random.getstate()

    def restore(self) -> None:
        torch.set_rng_state(self._torch_state)
        if self._backend:
            self._backend.set_rng_state(self._device_state, self._device)
        if self._numpy:
            self._numpy.set_state(self._numpy_state)
        random.setstate(self._python_state)
