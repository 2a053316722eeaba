"""Reads and writes between a file and a buffer on a GPU, through NIXL's GDS_MT backend."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections import defaultdict
from typing import Any

import numpy as np

from blockmgr.driver import Gpu
from blockmgr.errors import StorageError
from blockmgr.layouts.geometry import Ints
from blockmgr.transfer.backends.nixl import Agent, bindings

# NIXL's other GDS backend uses cuFile's batches, which report a failed request as done, are limited to the bounce
# buffer's size in older releases, and can hang in compatibility mode. This one makes plain calls on a few threads.
BACKEND, SEGMENT = "GDS_MT", "VRAM_SEG"
_THREADS = 2  # For each disk thread. The default is half of the machine's cores.
_SPIN_SECONDS = 200e-6

# Dropping an agent closes the cuFile driver, which all of them share, so none is ever dropped.
_all: list[Agent] = []
_idle: defaultdict[Gpu, list[GdsChannel]] = defaultdict(list)
_taking = threading.Lock()
_local = threading.local()


def new_agent() -> Agent:
    _all.append(agent := Agent(BACKEND, {"thread_count": str(_THREADS)}))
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
        # cuFile knows a file by its descriptor's number, in the whole process. After a failure that number is still
        # registered, and requests may still use it, so it stays open and is never given to another file.
        fd = os.dup(fd)
        with self._gpu.current():
            try:
                self._exchange(fd, at + self.address, offsets, sizes, write)
            except Exception as error:  # NIXL's exception classes share no base of their own.
                self.broken = True  # Other requests may still land in the buffer.
                raise StorageError(f"NIXL's {BACKEND} backend failed: {error}") from error
        os.close(fd)

    def _exchange(self, fd: int, addresses: Ints, offsets: Ints, sizes: Ints, write: bool) -> None:
        nixl, agent = bindings(), self._agent
        in_memory = np.stack([addresses, sizes, np.full_like(sizes, self._gpu.index)], axis=1).astype(np.uint64)
        in_file = np.stack([offsets, sizes, np.full_like(sizes, fd)], axis=1).astype(np.uint64)
        file = nixl.nixlRegDList(nixl.FILE_SEG, [(0, int((offsets + sizes).max()), fd, "")])
        agent.raw.registerMem(file, [])
        lists = nixl.nixlXferDList(getattr(nixl, SEGMENT), in_memory), nixl.nixlXferDList(nixl.FILE_SEG, in_file)
        complete(
            agent, agent.raw.createXferReq(nixl.NIXL_WRITE if write else nixl.NIXL_READ, *lists, agent.name, "", [])
        )
        agent.raw.deregisterMem(file, [])


def complete(agent: Agent, request: Any) -> None:
    """Pauses stay a small share of the time already spent."""
    status, start = agent.raw.postXferReq(request, ""), time.perf_counter()
    while status == bindings().NIXL_IN_PROG:
        if (spent := time.perf_counter() - start) < _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(spent / 12, 0.005))
        status = agent.raw.getXferStatus(request)
    agent.raw.releaseXferReq(request)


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
