"""Undoing what a failed step did to a model's running statistics."""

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
