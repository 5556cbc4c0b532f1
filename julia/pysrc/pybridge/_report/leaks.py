"""Checking, in a test, that a block of code leaves no tensor behind."""

import collections
import contextlib
from collections.abc import Iterator

from pybridge import _torch_private as private
from pybridge._governor.budget import format_bytes
from pybridge._governor.pressure import reclaim
from pybridge._governor.readings import loaded_torch
from pybridge._ownership import stats
from pybridge._report.report import Report, take_report


class LeakCheck:
    """Compares what is left after a `reclaim`, now and later."""

    def __init__(self) -> None:
        self._before, self._ledger = _settled()

    def complaint(self) -> str | None:
        after, ledger = _settled()
        was = {use.device: use.in_use for use in self._before.devices}
        lines = [
            f"{format_bytes(growth)} more is in use on {use.device}"
            for use in after.devices
            if (growth := use.in_use - was.get(use.device, 0)) > 0
        ]
        for key, what in (("borrowed", "tensors held by Julia"), ("lent", "arrays lent by Julia")):
            if ledger[key] > self._ledger[key]:
                lines.append(f"{what}: {ledger[key] - self._ledger[key]} more")
        if not lines:
            return None
        earlier = collections.Counter[str]()
        for holder in self._before.holders:
            earlier[holder.name] += holder.nbytes
        grown = [h for h in after.holders if h.nbytes > earlier[h.name]]
        for holder in grown[:10]:
            made = f", made at {holder.made_at}" if holder.made_at else ""
            size = format_bytes(holder.nbytes - earlier[holder.name])
            lines.append(f"  {holder.name}{made}: {size} more; {holder.cure}")
        return "\n".join(["memory leaked:", *lines])


def _settled() -> tuple[Report, dict[str, int]]:
    torch = loaded_torch()
    if torch and torch.cuda.is_initialized():
        # The first matrix product on each stream and thread allocates one, which torch keeps.
        private.free_blas_workspaces()
    reclaim()
    return take_report(with_arrays=False), stats()


@contextlib.contextmanager
def assert_no_leaks() -> Iterator[None]:
    """Fail if the block leaves more tensor memory, or more handles, held in either language.

    Both collectors run first, so garbage is no leak. A variable that the block assigns is one.

    Raises:
        AssertionError: It names the holders that grew.
    """
    check = LeakCheck()
    yield
    complaint = check.complaint()
    if complaint is not None:
        raise AssertionError(complaint)
