"""Moving, copying and comparing tensors, and walking the containers that hold them."""

import collections
from typing import Any

# By device, the pinned rings that `pipeline.py` is not using. `reclaim` empties it, and must not
# import torch to do so.
idle_rings: dict[Any, list[Any]] = collections.defaultdict(list)
