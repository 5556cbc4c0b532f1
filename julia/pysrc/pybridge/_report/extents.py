"""The addresses behind a tensor, and which of them belong to one allocation."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pybridge import _torch_private as private
from pybridge._report.edges import array_class, whole_array


class Extent(NamedTuple):
    device: str
    start: int
    stop: int


def of_storage(storage: Any) -> Extent:
    start = storage.data_ptr()
    return Extent(str(storage.device), start, start + storage.nbytes())


def of_array(array: Any) -> Extent:
    whole, kind = whole_array(array), array_class()
    start, _ = kind.__array_interface__.__get__(whole)["data"]
    nbytes, is_dense = kind.nbytes.__get__(whole), kind.flags.__get__(whole).forc
    # Only a strided array's first byte is surely its own: the rest may lie before it.
    return Extent("cpu", start, start + (nbytes if is_dense else min(nbytes, 1)))


def storages(torch: Any, tensor: Any) -> Iterator[tuple[Any, int]]:
    """The storages behind a tensor or a storage, and how many bytes of each it uses."""
    try:
        if type(tensor) is torch.UntypedStorage:
            used = [(tensor, tensor.nbytes())]
        else:
            if tensor.layout is torch.strided:
                parts = [tensor]
            elif tensor.is_sparse:
                tables = (private.sparse_indices, private.sparse_values)
                parts = [table(tensor.detach()) for table in tables]
            else:
                parts = [tensor.detach().values()]
            used = [(x.untyped_storage(), x.numel() * x.element_size()) for x in parts]
        yield from [(x, n) for x, n in used if x.device.type != "meta" and x.data_ptr()]
    except RuntimeError:  # a wrapper with no memory of its own; what it wraps is found apart
        return


def blocks(extents: Iterable[Extent]) -> dict[Extent, Extent]:
    """For each extent, the first of those that overlap it, directly or through others.

    Storages overlap when one borrows from another, as `from_numpy` and DLPack do. The borrower
    keeps all of the other alive, so such a block is freed only as a whole.
    """
    first_of: dict[Extent, Extent] = {}
    first, reach = Extent("", 0, 0), ("", 0)
    for extent in sorted(set(extents)):
        if (extent.device, extent.start) >= reach:
            first = extent
        first_of[extent] = first
        reach = max(reach, (extent.device, extent.stop))
    return first_of


def covered(extents: Iterable[Extent]) -> int:
    """How many bytes are in any of these, which are on one device."""
    total = reach = 0
    for _, start, stop in sorted(extents):
        total += max(stop - max(start, reach), 0)
        reach = max(reach, stop)
    return total
