"""Mending and resizing a block file in place. Seals name a block's key and not its slot, so slots can be moved."""

from __future__ import annotations

import os

import numpy as np

from blockmgr.cache.tiers.disk.files import open_private, read_at, read_start, write_at, zero_at
from blockmgr.cache.tiers.disk.index import Entries, IndexFile
from blockmgr.errors import FormatError
from blockmgr.layouts.file import MAGIC, NO_CELL, VERSION, BlockFile, FileShape, decode_header, encode_header
from blockmgr.layouts.framing import HEADER_BYTES, allocate, unframe
from blockmgr.layouts.geometry import Geometry, Ints
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.transfer.packing import packed_shape


def recorded_shape(path: str) -> FileShape | None:
    """What a block file's header says, or None if the file is missing or the header is damaged."""
    header = read_start(path, HEADER_BYTES)
    if unframe(header, MAGIC, VERSION, path) is None:
        return None
    try:
        shape = decode_header(header, path)[0]
    except FormatError:
        return None
    return shape if shape in (FileShape(shape.config), packed_shape(shape.config)) else None


def whole_slots(path: str, shape: FileShape) -> int:
    """How many slots the file is long enough for."""
    size = os.path.getsize(path) if os.path.exists(path) else 0
    return max(size - HEADER_BYTES, 0) // shape.slot_bytes


def open_layout(path: str, shape: FileShape, entries: Entries, *, read_only: bool = False) -> PhysicalLayout:
    file = BlockFile(path, shape.config, packed_bytes=shape.packed_bytes, read_only=read_only)
    if shape.packed_bytes:
        file.cells[entries.slots] = entries.cells
    return PhysicalLayout(Geometry.packed(shape.config), file)


def fit(path: str, shape: FileShape) -> None:
    """Give the file this shape's header and size, and keep the slots that remain."""
    with open_private(path) as file:
        fit_open(file.fileno(), shape)


def fit_open(fd: int, shape: FileShape) -> None:
    header = encode_header(shape, allocated=True)
    if os.fstat(fd).st_size != shape.file_bytes or os.pread(fd, HEADER_BYTES, 0) != header:
        allocate(fd, shape.file_bytes)
        write_at(fd, header, 0)
        os.ftruncate(fd, shape.file_bytes)
        os.fsync(fd)


def erase_others(fd: int, shape: FileShape, slots: Ints, cells: Ints) -> None:
    """Zero all but the header and these slots and cells, durably."""
    cells = cells[cells != NO_CELL]
    starts = np.concatenate([shape.slot_offset(slots), shape.cell_offset(cells)])
    ends = starts + np.repeat([shape.slot_bytes, shape.cell_bytes], [len(slots), len(cells)])
    size = os.fstat(fd).st_size
    starts, ends = np.append(np.sort(starts), size).clip(max=size), np.append(HEADER_BYTES, np.sort(ends))
    for start, stop in np.stack([ends, starts], axis=1)[ends < starts].tolist():
        zero_at(fd, stop - start, start)
    os.fsync(fd)


def consistent(entries: Entries, shape: FileShape, slots: int) -> Entries:
    """Those that lie in the first `slots`. Where a lost record leaves two claims to one place, the later one wins."""
    hosts = entries.cells // shape.cells_per_slot
    if not (inside := (entries.slots < slots) & (hosts < slots) & (entries.cells >= NO_CELL)).all():
        entries, hosts = entries.where(inside), hosts[inside]
    if not len(raw := np.flatnonzero(entries.cells != NO_CELL)[::-1]):
        return entries
    kept, row_in = entries.cells == NO_CELL, np.full(slots, -1)
    kept[raw[np.unique(entries.cells[raw], return_index=True)[1]]] = True
    row_in[entries.slots] = np.arange(len(kept))
    rivals = row_in[hosts[raw]]
    kept[np.minimum(rivals, raw)[rivals >= 0]] = False
    return entries.where(kept)


def shrink(path: str, shape: FileShape, index: IndexFile, entries: Entries, before: int) -> Entries:
    """Bring the kept and most recent entries that fit from a file of `before` slots into this shape's.

    The caller records it.
    """
    capacity, per_slot = shape.config.num_blocks, shape.cells_per_slot
    entries = entries.where(np.argsort(entries.labels["keep"], kind="stable"))
    needed = np.arange(1, len(entries.slots) + 1) - (-np.cumsum(entries.cells[::-1] != NO_CELL) // per_slot)
    entries = entries.where(needed[::-1] <= capacity)
    slots, cells = entries.slots, entries.cells
    raw = np.flatnonzero(cells != NO_CELL)
    hosts = np.unique(cells[raw] // per_slot)
    if max(slots.max(initial=0), hosts.max(initial=0)) < capacity:
        return entries
    index.rewrite(entries, before)  # Here and below, what is about to be overwritten loses its record first.
    hosts = hosts[: -(-len(raw) // per_slot)]
    if len(strays := raw[~np.isin(cells[raw] // per_slot, hosts)]):
        free = np.setdiff1d(hosts[:, None] * per_slot + np.arange(per_slot), cells)[: len(strays)]
        _move(path, shape.cell_offset(cells[strays]), shape.cell_offset(free), shape.cell_bytes)
        cells[strays] = free
        index.rewrite(entries, before)
    used, place = np.concatenate([slots, hosts]), np.arange(before)
    outside = used[used >= capacity]
    place[outside] = np.setdiff1d(np.arange(capacity), used)[: len(outside)]
    _move(path, shape.slot_offset(outside), shape.slot_offset(place[outside]), shape.slot_bytes)
    slots[:], cells[raw] = place[slots], place[cells[raw] // per_slot] * per_slot + cells[raw] % per_slot
    return entries


def _move(path: str, sources: Ints, targets: Ints, size: int) -> None:
    with open_private(path) as file:
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            write_at(file.fileno(), read_at(file.fileno(), size, source), target)
        os.fdatasync(file.fileno())
