"""What a call computes on, one batch or the weighted mean over many, and the metrics of that."""

import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pybridge import _torch_private as private
from pybridge._memory.trees import leaves, map_tensors

if TYPE_CHECKING:
    import torch

_MISMATCH = "there must be as many weights as batches. Give one for each, or none."

# Told a batch's position, and those of its tensors that the loss has written.
Watch = Callable[[int, "list[torch.Tensor]"], None]


class Batch(NamedTuple):
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    watch: Watch | None = None
    position: int = 0

    def each(self) -> "Iterator[tuple[Batch, float]]":
        yield self, 1.0

    def versions(self) -> "list[tuple[torch.Tensor, int]]":
        """The tensors in it whose writes torch counts, and the counts."""
        tensor = sys.modules["torch"].Tensor
        # A long list is data, such as token ids, and searching it would cost each step.
        found = leaves([*self.args, *self.keywords.values()], most=64)
        return [
            (x, private.version(x)) for x in found if isinstance(x, tensor) and not x.is_inference()
        ]


def written_batch(consequence: str) -> RuntimeError:
    return RuntimeError(
        f"the loss writes to its batch, as a first layer with inplace=True does, so {consequence}. "
        "Clone the batch in the loss, or turn inplace off."
    )


class Batches(NamedTuple):
    batches: Iterable[Any]
    weights: Sequence[float] | None
    keywords: dict[str, Any]
    watch: Watch | None = None

    def each(self) -> Iterator[tuple[Batch, float]]:
        """Each batch that counts, and its weight. It holds none while the next is made."""
        given = None if self.weights is None else [float(weight) for weight in self.weights]
        if given is not None and not (all(0 <= w < math.inf for w in given) and any(given)):
            raise ValueError("the weights must be finite, none negative, and not all zero.")
        shares = itertools.repeat(1.0) if given is None else iter(given)
        count = 0  # `enumerate` would hold the last batch
        for item in self.batches:
            batch, share = self._as_batch(item), next(shares, None)
            if share is None:
                raise ValueError(_MISMATCH)
            if share:  # an empty batch's mean is NaN, which no weight would cancel
                yield batch._replace(watch=self.watch, position=count), share
            count += 1
            del item, batch
        if not count and given is None:
            raise ValueError("there are no batches to accumulate. Is the iterator used up?")
        if given is not None and next(shares, None) is not None:
            raise ValueError(_MISMATCH)

    def _as_batch(self, item: Any) -> Batch:
        if isinstance(item, Mapping):
            return Batch((), {**self.keywords, **{str(key): item[key] for key in item}})
        if not isinstance(item, (tuple, list)):
            raise TypeError(
                "each batch must be a tuple of the loss's arguments, or a dict of its keywords, "
                f"not a {type(item).__name__}. For one argument, write (x,)."
            )
        return Batch(tuple(item), self.keywords)


def data_of(args: tuple[Any, ...], keywords: dict[str, Any]) -> Batch | Batches:
    """Every call takes one batch, or `batches` and `weights`. Other keywords are the loss's."""
    if "batches" not in keywords:
        return Batch(args, keywords)
    if args:
        raise TypeError("this takes one batch, or `batches`. Leave out one or the other.")
    return Batches(keywords.pop("batches"), keywords.pop("weights", None), keywords)


def split_metrics(result: Any) -> tuple[Any, Any]:
    """The loss, and its metrics or None. They hold no graph and no device."""
    if not (isinstance(result, tuple) and len(result) == 2):
        return result, None
    return result[0], map_tensors(result[1], _plain)


def _plain(tensor: "torch.Tensor") -> Any:
    return tensor.item() if tensor.ndim == 0 else tensor.detach().to("cpu", copy=True)


def blend(mean: Any, new: Any, share: float, seen: dict[int, Any]) -> Any:
    """`new`, with each number replaced by its running mean, of which it makes up `share`."""
    if isinstance(mean, (int, float, complex)) and isinstance(new, (int, float, complex)):
        return mean if mean == new else mean * (1 - share) + new * share
    if id(new) in seen:
        return seen[id(new)][1]
    seen[id(new)] = new, new
    if isinstance(mean, Mapping) and isinstance(new, dict):
        for key in new.keys() & mean.keys():
            new[key] = blend(mean[key], new[key], share, seen)
    elif isinstance(new, (tuple, list)) and type(mean) is type(new) and len(mean) == len(new):
        items = [blend(old, item, share, seen) for old, item in zip(mean, new, strict=True)]
        seen[id(new)] = new, type(new)(*items) if hasattr(new, "_fields") else type(new)(items)
    return seen[id(new)][1]
