"""Memory that UCX may read and write, and lists of places in it."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from blockmgr import driver
from blockmgr.errors import BlockmgrError, UnavailableError
from blockmgr.layouts.geometry import Ints
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.runtime import rpc
from blockmgr.runtime.handle import TransferHandle
from blockmgr.runtime.rpc.loop import resolve
from blockmgr.runtime.threads import WorkerPool
from blockmgr.transfer.backends.nixl import Agent, bindings
from blockmgr.transfer.backends.ucx.transport.network import Network
from blockmgr.transfer.capabilities.rules import RDMA_LOCKED_BYTES
from blockmgr.transfer.kernels import _host
from blockmgr.transfer.kernels.host import ONE_PAIR
from blockmgr.transfer.plan import Runs

HOST_REGION_BYTES = 1 << 30  # Every other call of NIXL waits while one region is pinned.

_log = logging.getLogger(__name__)
_KEPT_BYTES = 8 << 20
_PAIR_BYTES = 2 * 3 * 8


class RegisteredMemory(NamedTuple):
    """Registered memory, ours or a peer's. `metadata` lets a peer reach it, and `cuts` are where its regions touch.

    NIXL knows its regions by the `serial`, in place of a device's number, which UCX does not use. So regions of two
    registrations may overlap, and an address that is used again never meets its old key.
    """

    serial: int
    device: int | None
    metadata: bytes
    cuts: bytes


class HeldMemory(NamedTuple):
    """An object that keeps some ranges of addresses alive."""

    owner: object
    spans: Callable[[], tuple[Ints, Ints]]
    device: int | None

    @classmethod
    def of(cls, layout: PhysicalLayout) -> HeldMemory:
        return cls(layout, lambda: (layout._geometry.starts, layout._geometry.ends), layout.device)


class BlockRuns(NamedTuple):
    """The runs of the pair of blocks (0, 0), how far each moves for one more in a block's id, and the pairs."""

    first: Runs
    src_steps: Ints
    dst_steps: Ints
    src_ids: Ints = ONE_PAIR
    dst_ids: Ints = ONE_PAIR

    @classmethod
    def once(cls, runs: Runs) -> BlockRuns:
        return cls(runs, runs.nbytes, runs.nbytes)

    @property
    def nbytes(self) -> int:
        return int(self.first.nbytes.sum()) * len(self.src_ids)


class DescriptorLists:
    """Owns the one buffer that NIXL's lists are copied from, which so stays in the cache. Any thread may call it."""

    def __init__(self) -> None:
        self._rows, self._lock = bytearray(), threading.Lock()
        # malloc keeps freed blocks only up to the largest that it has seen. Else each batch's lists take new pages.
        bytes(_KEPT_BYTES)

    def of(self, runs: BlockRuns, src: RegisteredMemory, dst: RegisteredMemory) -> list[Any]:
        """The source's and the destination's. Each descriptor lies within one region at both ends."""
        sizes = runs.first.nbytes.tobytes()
        one = runs.first.src.tobytes(), runs.src_steps.tobytes(), runs.src_ids.tobytes(), src.cuts, src.serial
        other = runs.first.dst.tobytes(), runs.dst_steps.tobytes(), runs.dst_ids.tobytes(), dst.cuts, dst.serial
        with self._lock:
            while (count := _host.descriptors(self._rows, sizes, one, other)) * _PAIR_BYTES > len(self._rows):
                self._rows = bytearray(count * _PAIR_BYTES)
            ends = zip((src, dst), np.frombuffer(self._rows, np.int64).reshape(2, -1, 3), strict=True)
            return [bindings().nixlXferDList(_segment(end.device), rows[:count]) for end, rows in ends]


def _segment(device: int | None) -> Any:
    return bindings().DRAM_SEG if device is None else bindings().VRAM_SEG


class Registrations:
    """Owns what an agent has registered. Any thread may call it, and the `worker` does what takes long."""

    def __init__(self, agent: Agent, network: Network, loop: rpc.EventLoop, worker: WorkerPool) -> None:
        self._agent, self._network, self._loop, self._worker = agent, network, loop, worker
        self._serials = itertools.count(1)
        self._regions: dict[int, Any] = {}
        self._held: weakref.WeakKeyDictionary[object, TransferHandle[RegisteredMemory | None]]
        self._held = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def add(self, starts: Ints, ends: Ints, device: int | None = None) -> RegisteredMemory:
        """Register these ranges now, until they are removed."""
        serial, segment, raw = next(self._serials), _segment(device), self._agent.raw
        with contextlib.ExitStack() as undo:
            try:
                with contextlib.nullcontext() if device is None else driver.active().gpu(device).current():
                    spans = [(start, end - start, serial, "") for start, end in _regions(starts, ends, device)]
                    for span in spans:
                        raw.registerMem(region := bindings().nixlRegDList(segment, [span]), [])
                        undo.callback(raw.deregisterMem, region, [])
                metadata = raw.getLocalPartialMD(regions := bindings().nixlRegDList(segment, spans), True, [])
            except Exception as error:  # NIXL's exception classes share no base of their own.
                raise UnavailableError(f"NIXL cannot register memory with UCX: {error}") from error
            undo.pop_all()
        self._regions[serial] = regions
        cuts = [after[0] for before, after in itertools.pairwise(spans) if before[0] + before[1] == after[0]]
        return RegisteredMemory(serial, device, metadata, np.array(cuts, np.int64).tobytes())

    def remove(self, memory: RegisteredMemory) -> None:
        if (regions := self._regions.pop(memory.serial, None)) is not None and (raw := self._agent.raw) is not None:
            raw.deregisterMem(regions, [])

    def begin(self, holder: HeldMemory) -> TransferHandle[RegisteredMemory | None]:
        """Register its memory once, and for as long as it lives. The result is None if UCX refuses it."""
        with self._lock:
            if holder.owner not in self._held:
                self._held[holder.owner] = self._worker.call(self._hold, holder)
            return self._held[holder.owner]

    async def of(self, holder: HeldMemory) -> RegisteredMemory | None:
        """`begin`, and wait on the loop's thread."""
        if not (handle := self.begin(holder)).done():
            ended: asyncio.Future[None] = asyncio.Future()
            handle.add_done_callback(lambda _: self._loop.soon(resolve, ended, None))
            await ended
        return handle.wait()

    def end(self, holder: HeldMemory) -> None:
        """Undo `begin`, and wait for that. Nothing may be using the memory."""
        with self._lock:
            handle = self._held.pop(holder.owner, None)
        if handle is not None and (memory := handle.wait()) is not None:
            self.remove(memory)

    def _hold(self, holder: HeldMemory) -> RegisteredMemory | None:
        try:
            starts, ends = merged(*holder.spans())
            if holder.device is None:  # It must leave room for the windows, which nothing can do without.
                self._network.check_locked_memory(int((ends - starts).sum()) + RDMA_LOCKED_BYTES // 2)
            memory = self.add(starts, ends, holder.device)
        except UnavailableError as error:
            _log.warning("%s; this memory goes through staging", error)
            return None
        weakref.finalize(holder.owner, self._loop.soon, self._let_go, memory).atexit = False
        return memory

    def _let_go(self, memory: RegisteredMemory) -> None:
        with contextlib.suppress(BlockmgrError):  # The agent has closed, with all that it had.
            self._worker.submit(lambda: self.remove(memory))


def _regions(starts: Ints, ends: Ints, device: int | None) -> list[tuple[int, int]]:
    """UCX exports only the first allocation of a range on a GPU, so no region has two."""
    regions = []
    for start, end in zip(*(each.tolist() for each in merged(starts, ends)), strict=True):
        while start < end:
            limit = start + HOST_REGION_BYTES if device is None else driver.active().gpu(device).allocation_end(start)
            regions.append((start, min(end, limit)))
            start = limit
    return regions


def merged(starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """The union of address ranges, as sorted ranges that do not touch."""
    order = np.argsort(starts)
    starts, ends = starts[order], np.maximum.accumulate(ends[order])
    first = np.ones(len(starts), np.bool_)
    first[1:] = starts[1:] > ends[:-1]
    return starts[first], ends[np.roll(first, -1)]
