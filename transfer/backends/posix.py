"""File reads and writes through NIXL's POSIX backend."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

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

_Rows = NDArray[np.uint64]  # NIXL's descriptors: [piece, (address, size, device or file)].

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
            in_memory = np.stack([at + buffer.address, sizes, np.zeros_like(at)], axis=1).astype(np.uint64)
            in_file = np.stack([offsets, sizes, np.full_like(at, fd)], axis=1).astype(np.uint64)
            regions = (
                nixl.nixlRegDList(nixl.DRAM_SEG, [(buffer.address, len(buffer.array), 0, "")]),
                nixl.nixlRegDList(nixl.FILE_SEG, [(0, int((offsets + sizes).max()), fd, "")]),
            )
            try:
                for region in regions:
                    agent.raw.registerMem(region, [])
                for request, pieces in batches(agent, nixl.DRAM_SEG, in_memory, in_file, MAX_REQUESTS, write=write):
                    complete(agent, request, pieces, limiter)
                for region in regions:
                    agent.raw.deregisterMem(region, [])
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


def batches(
    agent: Agent, segment: Any, in_memory: _Rows, in_file: _Rows, most: int, *, write: bool
) -> Iterator[tuple[Any, int]]:
    """NIXL requests of at most `most` pieces, each with its count. One is made only when it is asked for."""
    nixl = bindings()
    operation = nixl.NIXL_WRITE if write else nixl.NIXL_READ
    for rows in (slice(first, first + most) for first in range(0, len(in_file), most)):
        lists = nixl.nixlXferDList(segment, in_memory[rows]), nixl.nixlXferDList(nixl.FILE_SEG, in_file[rows])
        yield agent.raw.createXferReq(operation, *lists, agent.name, "", []), len(in_file[rows])


def complete(agent: Agent, request: Any, pieces: int = 1, limiter: IoDepthLimiter | None = None) -> None:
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
