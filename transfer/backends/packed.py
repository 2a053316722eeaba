"""Block files whose slots hold packed blocks."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from blockmgr.layouts.file import NO_CELL, BlockFile, FileShape
from blockmgr.layouts.geometry import Ints
from blockmgr.transfer.backends import posix
from blockmgr.transfer.backends.disk import DiskSide, window
from blockmgr.transfer.backends.slots import slot_copy, windows
from blockmgr.transfer.job import Chunk, Job
from blockmgr.transfer.kernels import _host
from blockmgr.transfer.kernels.host import NEVER, HostKernel
from blockmgr.transfer.native import NativeCopy
from blockmgr.transfer.packing import logical_block
from blockmgr.transfer.plan import Mode, Parts, plan_blocks
from blockmgr.transfer.region import Region
from blockmgr.transfer.sides import Image
from blockmgr.transfer.staging import Buffer

Slots: TypeAlias = NDArray[np.uint8]  # [slot, byte]


class PackedSide(DiskSide):
    """A packed file as one end of one copy with a GPU, a peer or another file. The copy's workers share it.

    A chunk's buffer has unpacked slots for the other end's kernel, and then the staging of a native copy between those
    and the file. Only whole blocks pack: a part of one is written as into an unpacked slot, whose end is in its cell.
    """

    def __init__(self, file: BlockFile, slots: Ints, tags: Parts | None = None) -> None:
        super().__init__(file, slots, tags)
        self._kernel = HostKernel(1)
        self._cells = file.cells[slots]
        self._unpacked: dict[int, NativeCopy] = {}  # By the address of its buffer.

    def room(self, region: Region) -> int:
        return super().room(region) + windows(self.file.shape, region, len(region.layers))[1]

    def read(self, chunk: Chunk, buffer: Buffer) -> Image:
        self._unpacked[buffer.address] = self._run(chunk, buffer, NEVER)
        return self.image(chunk, buffer)

    def check(self, chunk: Chunk, buffer: Buffer, parts: Parts) -> NDArray[np.bool_]:
        copy = self._unpacked.pop(buffer.address)
        changed = (chunk.shaped(parts) != chunk.shaped(copy.parts)).any(axis=(1, 2, 3))
        return np.asarray(changed | np.frombuffer(copy.bad, np.bool_))

    def write(self, job: Job, chunk: Chunk, buffer: Buffer, parts: Parts, bad: NDArray[np.bool_]) -> None:
        if chunk.region == Region.of(self._config):
            self._run(chunk, buffer, job.stop, parts, bad)
        else:
            self.file.overflowed[self._slots[chunk.rows]] = True
            super().write(job, chunk, buffer, parts, bad)

    def requests(self, chunk: Chunk) -> tuple[Ints, Ints, Ints]:
        shape, plain = self.file.shape, window(self._config, chunk.region.layers)
        rows = np.flatnonzero(self._cells[chunk.rows] != NO_CELL)[:, None]
        at, inside = rows * plain.room + plain.at, np.clip(shape.slot_bytes - plain.offsets, 0, plain.sizes)
        in_slots = shape.slot_offset(self._slots[chunk.rows][rows]) + plain.offsets
        in_cells = shape.cell_offset(self._cells[chunk.rows][rows]) + plain.offsets + inside - shape.slot_bytes
        kinds = (at, in_slots, inside), (at + inside, in_cells, plain.sizes - inside)
        at, offsets, sizes = np.concatenate([np.reshape(np.broadcast_arrays(*kind), (3, -1)) for kind in kinds], axis=1)
        return at, offsets, sizes

    def _run(
        self,
        chunk: Chunk,
        buffer: Buffer,
        stop: bytearray,
        parts: Parts | None = None,
        bad: NDArray[np.bool_] | None = None,
    ) -> NativeCopy:
        """Write the blocks that have these parts, or without them, read."""
        staging = buffer.split(chunk.blocks * super().room(chunk.region))[1]
        budget = chunk.blocks * (self.room(chunk.region) - super().room(chunk.region))
        ends = self.file, self._slots[chunk.rows], self._tags[chunk.rows], self.image(chunk, buffer), chunk.region
        copy = slot_copy(self._kernel, *ends, write=parts is not None, budget=budget, stop=stop, expect=parts)
        if bad is not None:
            copy.bad[:] = bad.tobytes()
        copy.check(_host.run_slots(copy.handle, posix.thread_agent(), staging.address))
        return copy


def pack_slots(shape: FileShape, plain: Slots) -> tuple[Slots, NDArray[np.bool_]]:
    """Whole unpacked slots as packed ones, and which did not pack. They keep their seals, so damage stays visible."""
    config, rows = shape.config, np.arange(len(plain))
    layout, packed_layout = window(config, config.layers), window(config, config.layers, shape.packed_bytes)
    packed = np.empty((len(plain), shape.packed_bytes), np.uint8)
    plan = plan_blocks(layout.geometry, logical_block(config), Region.of(config), Mode.COPY)
    _, ends = HostKernel().recode(
        plan, rows, rows, packed.ctypes.data, packed_layout.packing, pack=True, other_base=plain.ctypes.data
    )
    packed[:, packed_layout.data_end : packed_layout.seals.start] = 0
    packed[:, packed_layout.seals] = plain[:, layout.seals]
    return packed, ends < 0
