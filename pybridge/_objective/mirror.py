"""The staged mode: host copies of the flat buffers, for a model that Julia cannot reach."""

from collections.abc import Iterable

import torch

from pybridge._objective.flat import FlatWeights, Slot


class HostMirror:
    """The host's weights win, except where torch has written a parameter since the last copy."""

    def __init__(self, flat: FlatWeights) -> None:
        self._flat = flat
        pinned = flat.data.is_cuda or flat.data.is_xpu
        self.data, self.gradient = (
            torch.zeros(len(flat.data), dtype=flat.data.dtype, device="cpu", pin_memory=pinned)
            for _ in range(2)
        )
        self._versions: dict[Slot, int] = {}

    def pull_weights(self, moved: Iterable[Slot] = ()) -> None:
        """Fetch the parameters that torch has `moved`, or written as `load_state_dict` does."""
        for slot in moved:
            self._versions.pop(slot, None)
        for slot in self._flat.slots.values():
            version = slot.parameter._version
            if self._versions.get(slot) != version:
                part = slice(slot.span.start, slot.span.stop)
                self.data[part].copy_(self._flat.data[part])
                self._versions[slot] = version

    # Both copies block: Julia may touch the mirrors as soon as the call returns.

    def push_weights(self) -> None:
        self._flat.data.copy_(self.data)

    def pull_gradient(self) -> None:
        self.gradient.copy_(self._flat.gradient)
