"""Memory that processes share. Python's `mmap` cannot choose an address, so these go through libc."""

from __future__ import annotations

import ctypes
import mmap
import os

_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p


def replace_pages(address: int, nbytes: int, file: int | None, *, writable: bool = True) -> None:
    """Put a file's pages, or with None fresh private ones, in the place of memory that the caller has mapped."""
    access = mmap.PROT_READ | mmap.PROT_WRITE * writable
    flags, descriptor = (mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1) if file is None else (mmap.MAP_SHARED, file)
    if _libc.mmap(*_span(address, nbytes), access, flags | _MAP_FIXED, descriptor, ctypes.c_long()) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _libc.madvise(*_span(address, nbytes), mmap.MADV_HUGEPAGE)


def make_huge(address: int, nbytes: int) -> None:
    """Most systems give shared memory huge pages only like this, from Linux 6.1 on. Touch each huge page first."""
    _libc.madvise(*_span(address, nbytes), _MADV_COLLAPSE)


def _span(address: int, nbytes: int) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(address), ctypes.c_size_t(nbytes)
