"""File reads and writes through NIXL's POSIX backend."""

from __future__ import annotations

import os
import threading
import time
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from blockmgr.errors import StorageError, UnavailableError
from blockmgr.layouts.file import BlockFile, storage_error
from blockmgr.layouts.geometry import Ints
from blockmgr.transfer.backends.iodepth import IoDepthLimiter
from blockmgr.transfer.backends.nixl import Agent, bindings
from blockmgr.transfer.staging import Buffer

MAX_REQUESTS = 4096  # An agent has a record for each, and after refusing more it refuses the next transfer too.

# Linux AIO comes first: it is as fast here, containers allow it, and tearing it down waits for I/O in flight.
_QUEUES = ("use_aio", "use_uring", "use_posix_aio")
_REQUESTS_A_POLL = 64  # NIXL submits and reaps no more.
_SPIN_SECONDS = 200e-6
_MERGED_BYTES = 2 << 20

_local = threading.local()


def transfer(
    file: BlockFile,
    buffer: Buffer,
    at: Ints,
    offsets: Ints,
    sizes: Ints,
    *,
    write: bool,
    limiter: IoDepthLimiter | None = None,
) -> None:
    """Move `sizes` bytes between `buffer[at]` and the file's `offsets`. Returns only when the kernel has let go."""
    nixl = bindings()
    at, offsets, sizes = _merged(at, offsets, sizes)
    try:
        with file.descriptor() as fd:
            file.check_size(fd)
            agent = thread_agent()
            memory = nixl.nixlRegDList(nixl.DRAM_SEG, [(buffer.address, len(buffer.array), 0, "")])
            pieces = at + buffer.address, offsets, sizes
            try:
                agent.raw.registerMem(memory, [])
                exchange(agent, nixl.DRAM_SEG, 0, fd, pieces, MAX_REQUESTS, write=write, limiter=limiter)
                agent.raw.deregisterMem(memory, [])
            except Exception as error:  # NIXL's exception classes share no base of their own.
                # Releasing a request in flight corrupts the heap, so the whole agent goes, with its queue.
                del _local.agent
                agent.close()
                file.check_size(fd)
                _find_cause(fd, buffer, at, offsets, sizes, write)
                raise StorageError(f"NIXL failed on {file.path!r}: {error}; check the disk and try again") from error
    except OSError as error:
        raise storage_error(error, f"{'write' if write else 'read'} {file.path!r}") from error.__cause__


def _merged(at: Ints, offsets: Ints, sizes: Ints) -> tuple[Ints, Ints, Ints]:
    """Neighbouring requests as one, up to about a huge page."""
    if len(at) < 2:
        return at, offsets, sizes
    page = at // _MERGED_BYTES
    apart = (at[1:] != at[:-1] + sizes[:-1]) | (offsets[1:] != offsets[:-1] + sizes[:-1]) | (page[1:] != page[:-1])
    first = np.flatnonzero(np.concatenate([[True], apart]))
    return at[first], offsets[first], np.add.reduceat(sizes, first)


def exchange(
    agent: Agent,
    segment: Any,
    device: int,
    fd: int,
    pieces: tuple[Ints, Ints, Ints],
    most: int,
    *,
    write: bool,
    limiter: IoDepthLimiter | None = None,
) -> None:
    """Move pieces, `most` to a request. They are addresses in registered memory, offsets in the file, and sizes."""
    nixl, (addresses, offsets, sizes) = bindings(), pieces
    in_memory = np.stack([addresses, sizes, np.full_like(sizes, device)], axis=1).astype(np.uint64)
    in_file = np.stack([offsets, sizes, np.full_like(sizes, fd)], axis=1).astype(np.uint64)
    file = nixl.nixlRegDList(nixl.FILE_SEG, [(0, int((offsets + sizes).max()), fd, "")])
    agent.raw.registerMem(file, [])
    for rows in (slice(first, first + most) for first in range(0, len(sizes), most)):
        lists = nixl.nixlXferDList(segment, in_memory[rows]), nixl.nixlXferDList(nixl.FILE_SEG, in_file[rows])
        request = agent.raw.createXferReq(nixl.NIXL_WRITE if write else nixl.NIXL_READ, *lists, agent.name, "", [])
        complete(agent, request, len(sizes[rows]), limiter)
    agent.raw.deregisterMem(file, [])


def complete(agent: Agent, request: Any, pieces: int, limiter: IoDepthLimiter | None) -> None:
    """NIXL's I/O advances only while it is polled. Pauses stay a small share of the time already spent."""

    def post() -> Any:  # Not a bound method: an error's traceback would keep the agent, and its I/O, alive.
        return agent.raw.postXferReq(request, "")

    with nullcontext(post()) if limiter is None else limiter.take(post) as status:
        pending, start = bindings().NIXL_IN_PROG, time.perf_counter()
        while status == pending:
            spent = time.perf_counter() - start
            pieces -= _REQUESTS_A_POLL
            if spent < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(spent / 12, _SPIN_SECONDS / 2 if pieces > 0 else 0.005))
            status = agent.raw.getXferStatus(request)
    agent.raw.releaseXferReq(request)


def thread_agent() -> Agent:
    """One for each thread, so that a request that hangs or fails disturbs no other."""
    if not hasattr(_local, "agent"):
        for queue in _QUEUES:
            with nullcontext() if queue == _QUEUES[-1] else suppress(UnavailableError):
                _local.agent = Agent("POSIX", {queue: "true", "ios_pool_size": str(MAX_REQUESTS)})
                break
    kept: Agent = _local.agent
    return kept


def _find_cause(fd: int, buffer: Buffer, at: Ints, offsets: Ints, sizes: Ints, write: bool) -> None:
    """NIXL hides errno. Repeating the requests by hand raises it."""
    move = os.pwritev if write else os.preadv
    for start, offset, size in zip(at.tolist(), offsets.tolist(), sizes.tolist(), strict=True):
        done = 0
        while done < size and (moved := move(fd, [buffer.array[start + done : start + size].data], offset + done)):
            done += moved
