"""What a call computes on: one batch, or the weighted mean over many."""

import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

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

    def versions(self) -> "list[tuple[torch.Tensor, int]]":
        """The tensors in its tuples, lists and dicts whose writes torch counts, and the counts."""
        found, seen, tensor_class = [], set(), sys.modules["torch"].Tensor
        pending = [*self.args, *self.keywords.values()]
        for value in pending:
            if isinstance(value, tensor_class):
                if not value.is_inference():
                    found.append((value, value._version))
            elif isinstance(value, (tuple, list, dict)) and id(value) not in seen:
                seen.add(id(value))
                # A long list is data, such as token ids, and searching it would cost each step.
                pending += itertools.islice(
                    value.values() if isinstance(value, dict) else value, 64
                )
        return found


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
