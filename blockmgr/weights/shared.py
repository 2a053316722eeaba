"""Staged shards in memory that receivers on the same machine map, and then copy and digest in one pass."""

from __future__ import annotations

import logging
import mmap
import os
import weakref
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from blockmgr.errors import CapacityError
from blockmgr.layouts import device as gpus
from blockmgr.layouts.memory import HUGE_PAGE, allocate_host
from blockmgr.layouts.pages import make_huge, replace_pages
from blockmgr.transfer.backends.ucx import memfd
from blockmgr.weights.table import HOST

log = logging.getLogger(__name__)


class SharedTicket(NamedTuple):
    """The file, and where its owner has mapped it."""

    file: memfd.Ticket
    address: int


class SharedBuffer:
    """Owns a memory file of zeroed bytes, page-locked if they are `for_gpu`. Any thread may use it.

    `ticket` is what `attach` takes while this object lives.
    """

    def __init__(self, nbytes: int, for_gpu: int) -> None:
        nbytes = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        if (created := memfd.create(nbytes)) is None:
            raise OSError("memfd_create is not allowed")
        handle, ticket = created
        weakref.finalize(self, handle.close).atexit = False
        file = handle.fileno()
        array = _map(file, nbytes, writable=True)
        address = array.ctypes.data
        if for_gpu == HOST or gpus.page_lock_array(array, for_gpu) is not None:
            # Small pages cost a reader as much as its copy.
            array[::HUGE_PAGE] = 0
            make_huge(address, nbytes - nbytes % HUGE_PAGE)
            os.posix_fallocate(file, 0, nbytes)
        self.buffer = torch.from_numpy(array)
        self.ticket = SharedTicket(ticket, address)


def create(nbytes: int, for_gpu: int) -> SharedBuffer | None:
    """None where the system refuses shared memory of this size."""
    try:
        with torch.inference_mode(False):
            return SharedBuffer(nbytes, for_gpu)
    except OSError as error:
        log.info("receivers on this machine will not map the staged weights: %s", error)
        return None


def attach(ticket: SharedTicket | None, start: int, end: int) -> tuple[NDArray[np.uint8], int] | None:
    """A read-only mapping, and what to add to the owner's addresses.

    None if the buffer is out of reach, or lacks any of the owner's addresses from `start` to `end`.
    """
    inside = ticket is not None and ticket.address <= start and end - ticket.address <= ticket.file.nbytes
    if inside and ticket is not None and (file := memfd.attach(ticket.file)) is not None:
        with file, suppress(OSError, CapacityError):
            array = _map(file.fileno(), ticket.file.nbytes, writable=False)
            return array, array.ctypes.data - ticket.address
    return None


def _map(file: int, nbytes: int, *, writable: bool) -> NDArray[np.uint8]:
    """Over private memory, which gives it the alignment of a huge page and unmaps it with its last view."""
    array = allocate_host(nbytes).array
    replace_pages(array.ctypes.data, nbytes, file, writable=writable)
    return array
