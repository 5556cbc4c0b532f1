"""Moving, copying and comparing tensors, and walking the containers that hold them."""

import collections
from typing import Any

# By device, the pinned rings that `pipeline.py` is not using. They are here since `reclaim` and
# `report` must not import torch.
idle_rings: dict[Any, list[Any]] = collections.defaultdict(list)


def drop_idle_rings() -> None:
    for rings in list(idle_rings.values()):
        while rings:
            rings.pop().up.synchronize()  # or torch could not free what a copy still reads
