"""Reads and writes between a file and a buffer on a GPU, through NIXL's GDS backend."""

from __future__ import annotations

import os
import threading
import weakref
from collections import defaultdict

from blockmgr.driver import Gpu
from blockmgr.errors import StorageError
from blockmgr.layouts.geometry import Ints
from blockmgr.transfer.backends import posix
from blockmgr.transfer.backends.nixl import Agent, bindings

BACKEND, SEGMENT = "GDS", "VRAM_SEG"
MAX_REQUESTS = 1024  # The backend has 16 batches of 128.
REQUEST_BYTES = 16 << 20  # It cuts a longer request into pieces of this size.

# Dropping an agent closes the cuFile driver, which all of them share, so none is ever dropped.
_all: list[Agent] = []
_idle: defaultdict[Gpu, list[GdsChannel]] = defaultdict(list)
_taking = threading.Lock()
_local = threading.local()


def new_agent() -> Agent:
    _all.append(agent := Agent(BACKEND))
    return agent


class GdsChannel:
    """An agent, and a buffer on the GPU that is registered with it. One thread uses it at a time."""

    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        self._gpu = gpu
        self.broken = False
        with gpu.current():
            self._agent = new_agent()
            self.address, self.nbytes = gpu.memory.take(nbytes)
            nixl = bindings()
            region = nixl.nixlRegDList(getattr(nixl, SEGMENT), [(self.address, self.nbytes, gpu.index, "")])
            self._agent.raw.registerMem(region, [])

    def transfer(self, fd: int, at: Ints, offsets: Ints, sizes: Ints, *, write: bool) -> None:
        """Move `sizes` bytes between the buffer's `at` and the file's `offsets`."""
        segment, pieces = getattr(bindings(), SEGMENT), (at + self.address, offsets, sizes)
        # cuFile knows a file by its descriptor's number, in the whole process. After a failure that number is still
        # registered, and requests may still use it, so it stays open and is never given to another file.
        fd = os.dup(fd)
        with self._gpu.current():
            try:
                posix.exchange(self._agent, segment, self._gpu.index, fd, pieces, MAX_REQUESTS, write=write)
            except Exception as error:  # NIXL's exception classes share no base of their own.
                self.broken = True  # Other requests of the batch may still land in the buffer.
                raise StorageError(f"NIXL's {BACKEND} backend failed: {error}") from error
        os.close(fd)


class _ChannelLease:
    """A thread's hold on a channel, which ends with the thread."""

    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        idle = _idle[gpu]
        with _taking:
            fitting = next((channel for channel in idle if channel.nbytes >= nbytes and not channel.broken), None)
            if fitting is not None:
                idle.remove(fitting)
        self.channel = fitting or GdsChannel(gpu, nbytes)
        weakref.finalize(self, idle.append, self.channel).atexit = False


def thread_channel(gpu: Gpu, nbytes: int) -> GdsChannel:
    leases: dict[Gpu, _ChannelLease] = vars(_local).setdefault("leases", {})
    if gpu not in leases or leases[gpu].channel.broken or leases[gpu].channel.nbytes < nbytes:
        leases[gpu] = _ChannelLease(gpu, nbytes)
    return leases[gpu].channel
