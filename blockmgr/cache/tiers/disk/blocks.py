"""Mending and resizing a block file in place. Seals name a block's key and not its slot, so slots can be moved."""

from __future__ import annotations

import os
from collections.abc import Iterable

from blockmgr.cache.tiers.disk.files import open_private, read_at, read_start, write_at
from blockmgr.errors import FormatError
from blockmgr.layouts.config import LayoutConfig
from blockmgr.layouts.file import MAGIC, VERSION, decode_header, encode_header, file_bytes, slot_bytes
from blockmgr.layouts.framing import HEADER_BYTES, allocate, unframe


def recorded_config(path: str) -> LayoutConfig | None:
    """The config in a block file's header, or None if the file is missing or the header is damaged."""
    header = read_start(path, HEADER_BYTES)
    if unframe(header, MAGIC, VERSION, path) is None:
        return None
    try:
        return decode_header(header, path)[0]
    except FormatError:
        return None


def whole_slots(path: str, config: LayoutConfig) -> int:
    """How many slots the file is long enough for."""
    size = os.path.getsize(path) if os.path.exists(path) else 0
    return max(size - HEADER_BYTES, 0) // slot_bytes(config)


def fit(path: str, config: LayoutConfig) -> None:
    """Give the file this config's header and size, and keep the slots that remain."""
    with open_private(path) as file:
        fit_open(file.fileno(), config)


def fit_open(fd: int, config: LayoutConfig) -> None:
    header = encode_header(config, allocated=True)
    if os.fstat(fd).st_size != file_bytes(config) or os.pread(fd, HEADER_BYTES, 0) != header:
        allocate(fd, file_bytes(config))
        write_at(fd, header, 0)
        os.ftruncate(fd, file_bytes(config))
        os.fsync(fd)


def move_slots(path: str, config: LayoutConfig, moves: Iterable[tuple[int, int]]) -> None:
    size = slot_bytes(config)
    with open_private(path) as file:
        for source, target in moves:
            data = read_at(file.fileno(), size, HEADER_BYTES + source * size)
            write_at(file.fileno(), data, HEADER_BYTES + target * size)
        os.fdatasync(file.fileno())
