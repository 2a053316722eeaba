"""A block file as one end of a copy that runs as chunks: slots are staged, and their seals are checked or renewed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blockmgr.layouts.config import LayoutConfig
from blockmgr.layouts.file import ALIGNMENT, SEAL_BYTES, BlockFile, round_up, slot_bytes
from blockmgr.layouts.geometry import Geometry, Ints
from blockmgr.transfer.backends import posix
from blockmgr.transfer.job import Chunk, Job
from blockmgr.transfer.packing import Packing, body_bytes
from blockmgr.transfer.plan import Parts
from blockmgr.transfer.region import Region, within
from blockmgr.transfer.seal import seal, slot_tags
from blockmgr.transfer.sides import Image
from blockmgr.transfer.staging import Buffer

_MAX_IO_BYTES = 1 << 30  # Linux cuts a single read or write short at 2 GiB.


class SlotWindow(NamedTuple):
    """The aligned pieces of a slot that hold some layers and the seals, and where they sit once staged.

    They are `head` bytes from `start`, and the rest of `room` from `tail`. The blocks are found through `geometry` in
    unpacked slots, and through `packing` in packed ones.
    """

    start: int
    head: int
    tail: int
    offsets: Ints
    at: Ints
    sizes: Ints
    room: int
    data_end: int
    seals: slice
    geometry: Geometry
    packing: Packing


@lru_cache(maxsize=1024)
def window(config: LayoutConfig, layers: range, packed_bytes: int = 0) -> SlotWindow:
    held, layer = within(layers, config.layers), body_bytes(config) if packed_bytes else config.layer_bytes
    start, end = held.start * layer // ALIGNMENT * ALIGNMENT, round_up(held.stop * layer, ALIGNMENT)
    data, slot = config.num_layers * layer, packed_bytes or slot_bytes(config)
    tail = data // ALIGNMENT * ALIGNMENT
    spans = [(start, slot)] if end >= tail else [(start, end), (tail, slot)]
    pieces = [(at, min(_MAX_IO_BYTES, stop - at)) for first, stop in spans for at in range(first, stop, _MAX_IO_BYTES)]
    offsets, sizes = np.array(pieces, np.int64).T
    room = int(sizes.sum())
    first_seal = round_up(data_end := room - (slot - data), SEAL_BYTES)
    seals = slice(first_seal, first_seal + Region.of(config).parts * SEAL_BYTES)
    geometry = Geometry.packed(config, start=-start, block_stride=room)
    packing = Packing(config.layer_bytes, config.num_layers, room, -start, seals.stop, room - seals.stop)
    at = np.cumsum(sizes) - sizes
    return SlotWindow(start, spans[0][1] - start, tail, offsets, at, sizes, room, data_end, seals, geometry, packing)


class DiskSide:
    """A block file as one end of one copy, whose workers share it."""

    needs_digests = True

    def __init__(self, file: BlockFile, slots: Ints, tags: Parts | None = None) -> None:
        self.file = file
        self._config = file.config
        self._slots = slots
        self._tags = slot_tags(slots) if tags is None else tags
        self._unsealed: dict[int, tuple[Parts, NDArray[np.bool_], int]] = {}

    def room(self, region: Region) -> int:
        return window(self._config, region.layers).room

    def read(self, chunk: Chunk, buffer: Buffer) -> Image:
        self.move(chunk, buffer, write=False)
        return self.image(chunk, buffer)

    def check(self, chunk: Chunk, buffer: Buffer, parts: Parts) -> NDArray[np.bool_]:
        bad = (self._stored_seals(chunk, buffer, chunk.region) != self.seals(chunk, parts)).any(axis=(1, 2, 3))
        for padding in self._padding(chunk, buffer):
            bad |= padding.any(axis=1)
        return np.asarray(bad)

    @contextlib.contextmanager
    def open(self, chunk: Chunk, buffer: Buffer) -> Iterator[Image]:
        if chunk.region == Region.of(self._config):
            yield self.image(chunk, buffer)
        else:
            slots = self._slots[chunk.rows]
            with self.file.rewriting(int(slots.min()), int(slots.max())):
                self.move(chunk, buffer, write=False)
                yield self.image(chunk, buffer)

    def write(self, job: Job, chunk: Chunk, buffer: Buffer, parts: Parts, bad: NDArray[np.bool_]) -> None:
        """Where a copy brings its blocks a few layers at a time, no layer is sealed before the last is in.

        Such chunks of the same blocks never get here at once: `open` has locked their slots.
        """
        if chunk.region == job.request.region:
            self._write(chunk, buffer, chunk, parts, bad)
            return
        whole = Chunk(chunk.rows, job.request.region)
        layers, heads = whole.region
        fresh = np.zeros((chunk.blocks, len(layers), len(heads), 2), np.uint64), np.zeros_like(bad), len(layers)
        all_parts, any_bad, missing = self._unsealed.pop(chunk.rows.start, fresh)
        all_parts[:, within(chunk.region.layers, layers)] = chunk.shaped(parts)
        any_bad |= bad
        if missing := missing - len(chunk.region.layers):
            self._unsealed[chunk.rows.start] = all_parts, any_bad, missing
        self._write(chunk, buffer, whole, all_parts, any_bad | job.mismatches(whole, all_parts) | bool(missing))

    def _write(self, chunk: Chunk, buffer: Buffer, sealed: Chunk, parts: Parts, bad: NDArray[np.bool_]) -> None:
        seals = self.seals(sealed, parts)
        seals[bad] = 0  # What is known to be wrong must not verify later.
        self._stored_seals(chunk, buffer, sealed.region)[...] = seals
        for padding in self._padding(chunk, buffer):
            padding[...] = 0
        self.move(chunk, buffer, write=True)

    def seals(self, chunk: Chunk, parts: Parts) -> Parts:
        return seal(chunk.shaped(parts), self._tags[chunk.rows], self._config, chunk.region)

    def requests(self, chunk: Chunk) -> tuple[Ints, Ints, Ints]:
        """The chunk's I/O: offsets in the staging buffer, offsets in the file, and sizes."""
        staged = window(self._config, chunk.region.layers)
        at = np.arange(chunk.blocks)[:, None] * staged.room + staged.at
        offsets = self.file.shape.slot_offset(self._slots[chunk.rows, None]) + staged.offsets
        return at.ravel(), offsets.ravel(), np.tile(staged.sizes, chunk.blocks)

    def move(self, chunk: Chunk, buffer: Buffer, *, write: bool) -> None:
        posix.transfer(self.file, buffer, *self.requests(chunk), write=write)

    def image(self, chunk: Chunk, buffer: Buffer) -> Image:
        return Image(window(self._config, chunk.region.layers).geometry, np.arange(chunk.blocks), buffer.address)

    def _staged(self, chunk: Chunk, buffer: Buffer) -> tuple[NDArray[np.uint8], slice]:
        staged = window(self._config, chunk.region.layers)
        return buffer.array[: chunk.blocks * staged.room].reshape(chunk.blocks, -1), staged.seals

    def _stored_seals(self, chunk: Chunk, buffer: Buffer, region: Region) -> Parts:
        config = self._config
        slots, seals = self._staged(chunk, buffer)
        layers, heads = region.within(Region.of(config))
        return slots[:, seals].view(np.uint64).reshape(-1, config.num_layers, config.num_heads, 2)[:, layers, heads]

    def _padding(self, chunk: Chunk, buffer: Buffer) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """The bytes on both sides of the seals. They are zero, so no bit of a slot changes unnoticed."""
        slots, seals = self._staged(chunk, buffer)
        return slots[:, window(self._config, chunk.region.layers).data_end : seals.start], slots[:, seals.stop :]
