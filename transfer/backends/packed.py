"""Block files whose slots hold packed blocks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from blockmgr.layouts.file import NO_CELL, BlockFile, FileShape
from blockmgr.layouts.geometry import Ints
from blockmgr.transfer.backends.disk import DiskSide, SlotWindow, window
from blockmgr.transfer.job import Chunk, Job
from blockmgr.transfer.kernels.host import HostKernel
from blockmgr.transfer.packing import logical_block
from blockmgr.transfer.pipeline import run_kernel
from blockmgr.transfer.plan import Mode, Parts, plan_blocks
from blockmgr.transfer.region import Region
from blockmgr.transfer.resources import Resources
from blockmgr.transfer.sides import Image
from blockmgr.transfer.staging import Buffer

Slots: TypeAlias = NDArray[np.uint8]  # [slot, byte]


class PackedSide(DiskSide):
    """A packed file as one end of one copy, whose workers share it.

    A chunk's buffer has unpacked slots and then packed ones. Seals are checked and made in the unpacked slots, but
    only the bytes of blocks that do not pack, or whose other end is a GPU or packed too, pass through those.
    """

    def __init__(self, file: BlockFile, slots: Ints, tags: Parts | None = None) -> None:
        super().__init__(file, slots, tags)
        self._cells = file.cells[slots]
        self._raw = self._cells != NO_CELL

    def room(self, region: Region) -> int:
        return super().room(region) + window(self._config, region.layers, self.file.shape.packed_bytes).room

    def read(self, chunk: Chunk, buffer: Buffer) -> Image:
        return super().read(chunk, buffer)._replace(recode=partial(self._unpack, chunk, buffer))

    @contextlib.contextmanager
    def open(self, chunk: Chunk, buffer: Buffer) -> Iterator[Image]:
        whole = chunk.region == Region.of(self._config)  # Only whole blocks pack.
        self._raw[chunk.rows] = True
        with super().open(chunk, buffer) as image:
            yield image._replace(recode=partial(self._pack, chunk, buffer) if whole else None)

    def requests(self, chunk: Chunk) -> tuple[Ints, Ints, Ints]:
        shape, raw, cells = self.file.shape, self._raw[chunk.rows], self._cells[chunk.rows, None]
        plain, (packed, start) = window(self._config, chunk.region.layers), self._packed_window(chunk)
        rows, slots = np.arange(chunk.blocks)[:, None], shape.slot_offset(self._slots[chunk.rows, None])
        kinds = [(~raw, start + rows * packed.room + packed.at, slots + packed.offsets, packed.sizes)]
        if (celled := raw & (cells[:, 0] != NO_CELL)).any():
            at, inside = rows * plain.room + plain.at, np.clip(shape.slot_bytes - plain.offsets, 0, plain.sizes)
            in_cells = shape.cell_offset(cells) + plain.offsets + inside - shape.slot_bytes
            kinds += (celled, at, slots + plain.offsets, inside), (celled, at + inside, in_cells, plain.sizes - inside)
        found = [np.stack(np.broadcast_arrays(*columns))[:, chosen].reshape(3, -1) for chosen, *columns in kinds]
        at, offsets, sizes = np.concatenate(found, axis=1)
        return at[sizes > 0], offsets[sizes > 0], sizes[sizes > 0]

    def move(self, chunk: Chunk, buffer: Buffer, *, write: bool) -> None:
        raw = self._raw[chunk.rows]
        if write:
            self.file.overflowed[self._slots[chunk.rows]] = raw
            _carry_seals(*self._both(chunk, buffer))
        if (~raw | (self._cells[chunk.rows] != NO_CELL)).any():
            super().move(chunk, buffer, write=write)

    def _unpack(self, chunk: Chunk, buffer: Buffer, resources: Resources, job: Job, dst: Image, mode: Mode) -> Parts:
        raw, staged = self._raw[chunk.rows], self.image(chunk, buffer)
        if raw.all():
            return run_kernel(resources, job, staged, dst, chunk.region, mode, 1)
        fused = dst.device is None and dst.recode is None
        rows = np.flatnonzero(~raw)
        parts, failed = self._recode(chunk, buffer, resources, job, dst if fused else staged, mode, rows)
        plain, layout, packed, packed_layout = self._both(chunk, buffer)
        plain[rows, layout.data_end :] = 0
        sound = rows[~failed]  # The others keep seals of zero, which match nothing.
        plain[sound, layout.seals] = packed[sound, packed_layout.seals]
        if not fused:
            return run_kernel(resources, job, staged, dst, chunk.region, mode, 1)
        return _with_raw(resources, job, chunk, staged, dst, mode, raw, parts)

    def _pack(self, chunk: Chunk, buffer: Buffer, resources: Resources, job: Job, src: Image, mode: Mode) -> Parts:
        staged = self.image(chunk, buffer)
        if src.device is not None or src.recode is not None:
            parts = run_kernel(resources, job, src, staged, chunk.region, mode, 1)
            self._raw[chunk.rows] = self._recode(chunk, buffer, resources, job, staged, Mode.COPY)[1]
            return parts
        parts, raw = self._recode(chunk, buffer, resources, job, src, mode)
        self._raw[chunk.rows] = raw
        return _with_raw(resources, job, chunk, src, staged, mode, raw, parts[~raw])

    def _recode(
        self,
        chunk: Chunk,
        buffer: Buffer,
        resources: Resources,
        job: Job,
        other: Image,
        mode: Mode,
        unpack: Ints | None = None,
    ) -> tuple[Parts, NDArray[np.bool_]]:
        """Pack the chunk from `other`, or `unpack` these rows into it. Gives each one's parts, and which failed."""
        (staged, start), rows = self._packed_window(chunk), np.arange(chunk.blocks) if unpack is None else unpack
        sides = [(other.geometry, other.ids[rows]), (logical_block(self._config), rows)]
        (src, src_ids), (dst, dst_ids) = sides if unpack is None else sides[::-1]
        parts, ends = resources.host.recode(
            plan_blocks(src, dst, chunk.region, mode),
            src_ids,
            dst_ids,
            buffer.address + start,
            staged.packing,
            pack=unpack is None,
            other_base=other.base,
            threads=1,
            background=job.request.background,
            stop=job.stop,
        )
        return parts.reshape(len(rows), -1), ends < 0

    def _packed_window(self, chunk: Chunk) -> tuple[SlotWindow, int]:
        """With where the packed slots start in the buffer."""
        packed = window(self._config, chunk.region.layers, self.file.shape.packed_bytes)
        return packed, chunk.blocks * super().room(chunk.region)

    def _both(self, chunk: Chunk, buffer: Buffer) -> tuple[Slots, SlotWindow, Slots, SlotWindow]:
        packed, start = self._packed_window(chunk)
        slots = buffer.array[start : start + chunk.blocks * packed.room].reshape(chunk.blocks, -1)
        return self._staged(chunk, buffer)[0], window(self._config, chunk.region.layers), slots, packed


def _with_raw(
    resources: Resources,
    job: Job,
    chunk: Chunk,
    src: Image,
    dst: Image,
    mode: Mode,
    raw: NDArray[np.bool_],
    rest: Parts,
) -> Parts:
    """Copy the `raw` blocks as they are, and join their parts with those of the `rest`."""
    if not raw.any():
        return rest.ravel()
    src, dst = src._replace(ids=src.ids[raw]), dst._replace(ids=dst.ids[raw])
    found = run_kernel(resources, job, src, dst, chunk.region, mode, 1)
    parts = np.empty((chunk.blocks, rest.shape[1]), np.uint64)
    parts[raw], parts[~raw] = found.reshape(int(raw.sum()), rest.shape[1]), rest
    return parts.ravel()


def _carry_seals(plain: Slots, layout: SlotWindow, packed: Slots, packed_layout: SlotWindow) -> None:
    packed[:, packed_layout.data_end : packed_layout.seals.start] = 0
    packed[:, packed_layout.seals] = plain[:, layout.seals]


def pack_slots(shape: FileShape, plain: Slots) -> tuple[Slots, NDArray[np.bool_]]:
    """Whole unpacked slots as packed ones, and which did not pack. They keep their seals, so damage stays visible."""
    config, rows = shape.config, np.arange(len(plain))
    layout, packed_layout = window(config, config.layers), window(config, config.layers, shape.packed_bytes)
    packed = np.empty((len(plain), shape.packed_bytes), np.uint8)
    plan = plan_blocks(layout.geometry, logical_block(config), Region.of(config), Mode.COPY)
    _, ends = HostKernel().recode(
        plan, rows, rows, packed.ctypes.data, packed_layout.packing, pack=True, other_base=plain.ctypes.data
    )
    _carry_seals(plain, layout, packed, packed_layout)
    return packed, ends < 0
