"""Giving pages of the host's memory back to Linux, while their addresses stay valid."""

import contextlib
import ctypes
import mmap
import sys

import torch

_LINUX = sys.platform == "linux"
_MADV_PAGEOUT = 21

# Below this, the page faults would cost a fast step more than the memory is worth.
DISCARD_FROM = 4 * 2**20


class Zeros:
    """A vector that is zeroed at every step. A large one takes no memory until it is written."""

    def __init__(self, length: int, dtype: torch.dtype, device: torch.device) -> None:
        self._pages = None
        if _LINUX and device.type == "cpu" and length * dtype.itemsize >= DISCARD_FROM:
            self._pages = mmap.mmap(-1, length * dtype.itemsize, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # a kernel without them only faults more often
                self._pages.madvise(mmap.MADV_HUGEPAGE)
            self.tensor = torch.frombuffer(self._pages, dtype=dtype)
        else:
            self.tensor = torch.zeros(length, dtype=dtype, device=device)

    def clear(self) -> None:
        if self._pages is not None:
            with contextlib.suppress(OSError):  # the pages are locked
                return self._pages.madvise(mmap.MADV_DONTNEED)
        self.tensor.zero_()


def page_out(tensor: torch.Tensor) -> None:
    """Say that `tensor`, which may lie in a mapped file, will not be read again. It stays valid.

    A file stays mapped while any of its tensors is in use, and so would all that was read of it.
    """
    if _LINUX and tensor.is_cpu and not tensor.untyped_storage().resizable():
        before = tensor.data_ptr() % mmap.PAGESIZE
        start, size = tensor.data_ptr() - before, tensor.nbytes + before
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_PAGEOUT)
