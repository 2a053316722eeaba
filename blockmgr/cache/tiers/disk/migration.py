"""Packing a group's unpacked files, with little spare room, so that a kill at any point loses nothing.

Blocks go in batches from the end of the old block file to a new pair of files, and the old file is cut after each
batch. So a block is in the old file if that still reaches it, and else in the new one. The old index never changes.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from blockmgr.cache.tiers.disk import blocks, index
from blockmgr.cache.tiers.disk.files import open_private, write_at
from blockmgr.cache.tiers.disk.index import Change, Entries, IndexFile
from blockmgr.errors import DiskFullError
from blockmgr.layouts.file import NO_CELL, FileShape, storage_error, sync_directory
from blockmgr.layouts.framing import allocate
from blockmgr.runtime.signals import check_signals
from blockmgr.transfer.backends.packed import Slots, pack_slots
from blockmgr.transfer.packing import packed_shape

_log = logging.getLogger(__name__)

NEW = ".new"
_BATCH_BYTES = 32 << 20
_LEAST_BATCHES = 16
_SAMPLE_BLOCKS = 64


def is_under_way(paths: tuple[str, str]) -> bool:
    """Whether a migration has cut the old block file, and not yet replaced it. `paths` is the index and that file."""
    old = blocks.recorded_shape(paths[1]) if os.path.exists(paths[1] + NEW) else None
    return old is not None and not old.packed_bytes and blocks.whole_slots(paths[1], old) < old.config.num_blocks


def current_index(paths: tuple[str, str]) -> str:
    """The block file is replaced first, and then its index."""
    shape = blocks.recorded_shape(paths[1]) if os.path.exists(paths[0] + NEW) else None
    return paths[0] + NEW if shape is not None and shape.packed_bytes else paths[0]


def settle(paths: tuple[str, str], owner: Mapping[str, Any]) -> None:
    """Finish a migration that was interrupted, or forget one that had changed nothing."""
    if is_under_way(paths) and (old := blocks.recorded_shape(paths[1])):
        Migration(paths, owner, old).finish()
    elif (path := current_index(paths)) != paths[0]:
        os.replace(path, paths[0])
    else:
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path + NEW)


class Migration:
    """Owns the move of one group's blocks. The thread that holds the directory's lock calls it."""

    def __init__(self, paths: tuple[str, str], owner: Mapping[str, Any], old: FileShape) -> None:
        self._paths, self._owner, self._old, self._new = paths, owner, old, packed_shape(old.config)
        self._all = index.scan_file(paths[0], {"identity": owner["identity"]}, old.config.num_blocks).entries
        left = self._all.where(self._all.slots < blocks.whole_slots(paths[1], old))
        self._left = left.where(np.argsort(-left.slots))
        self._batch = max(min(_BATCH_BYTES // old.slot_bytes, len(left.slots) // _LEAST_BATCHES), 1)

    def room_needed(self, capacity: int) -> int | None:
        """The spare bytes that it takes. None if the blocks would not fit so many slots, or mostly do not pack.

        It packs blocks on trial until the rest cannot change the answer, which for real KV is under a tenth of them.
        """
        if blocks.whole_slots(self._paths[1], self._old) < self._old.config.num_blocks:
            return None  # It would look half moved. This start mends it.
        count, size, per_slot = len(self._left.slots), self._new.slot_bytes, self._new.cells_per_slot

        def growth(moved: int, raw: int) -> int:
            return moved * (size - self._old.slot_bytes) + raw * size // per_slot

        batches, seen, raw, peak = self._batches(), 0, 0, 0
        while True:
            worst = raw + count - seen
            fits = count + -(-worst // per_slot) <= capacity
            if fits and growth(count, worst) <= peak:
                return int(self._new.slot_offset(2 * self._batch + 1)) + peak
            if seen == count or count > capacity or raw > max(seen // 2, _SAMPLE_BLOCKS):
                return None
            overflowed = pack_slots(self._new, next(batches)[1])[1]
            seen, raw = seen + len(overflowed), raw + int(overflowed.sum())
            peak = max(peak, growth(seen, raw))

    def run(self, room: int) -> None:
        """Without so much room, it leaves the files as they are."""
        try:
            with open_private(self._paths[1] + NEW) as file:
                allocate(file.fileno(), room)
            self.finish()
        except OSError as error:
            if is_under_way(self._paths) or not isinstance(storage_error(error, "pack"), DiskFullError):
                raise
            settle(self._paths, self._owner)
            _log.warning("%r stays unpacked until its file system has %d MiB free", self._paths[1], (room >> 20) + 2)

    def finish(self) -> None:
        (index_path, blocks_path), shape = self._paths, self._new
        _log.info("packing %d blocks of %r", len(self._left.slots), blocks_path)
        per_slot, folder = shape.cells_per_slot, os.path.dirname(blocks_path)
        most = shape.config.num_blocks + shape.config.num_blocks // per_slot + 1
        with (
            open_private(blocks_path) as old,
            open_private(blocks_path + NEW) as new,
            contextlib.closing(IndexFile(index_path + NEW, {**self._owner, "packed": True}, most)) as file,
        ):
            done, again = file.read(), set(self._left.key_list())
            done = done.where(np.array([key not in again for key in done.key_list()], np.bool_))
            file.rewrite(done, most)
            sync_directory(folder)
            cell = int(done.cells.max(initial=NO_CELL))
            used = max(int(done.slots.max(initial=-1)), cell // per_slot) + 1
            for entries, plain in self._batches():
                (packed, overflowed), slots, cells = pack_slots(shape, plain), [], np.full(len(plain), NO_CELL)
                for row, raw in enumerate(overflowed):
                    if raw:
                        if (cell := cell + 1) % per_slot == 0:
                            cell, used = used * per_slot, used + 1
                        write_at(new.fileno(), plain[row, shape.slot_bytes :], shape.cell_offset(cell))
                        cells[row], packed[row] = cell, plain[row, : shape.slot_bytes]
                    write_at(new.fileno(), packed[row], shape.slot_offset(used))
                    slots.append(used)
                    used += 1
                os.fdatasync(new.fileno())
                file.append([Change(slots, entries.key_list(), cells, entries.labels)])
                file.sync()
                os.ftruncate(old.fileno(), self._old.slot_offset(int(entries.slots[-1])))
            done, rank = file.read(), {key: row for row, key in enumerate(self._all.key_list())}
            file.rewrite(done.where(np.argsort([rank.get(key, -1) for key in done.key_list()])), max(used, 1))
            blocks.fit_open(new.fileno(), shape.resized(max(used, 1)))
        for path in (blocks_path, index_path):
            os.replace(path + NEW, path)
            sync_directory(folder)

    def _batches(self) -> Iterator[tuple[Entries, Slots]]:
        """The slots that are left in the old file, from its end."""
        with open_private(self._paths[1], write=False) as file:
            for start in range(0, len(self._left.slots), self._batch):
                check_signals()
                entries = self._left.where(slice(start, start + self._batch))
                plain = np.zeros((len(entries.slots), self._old.slot_bytes), np.uint8)
                for row, offset in zip(plain, self._old.slot_offset(entries.slots).tolist(), strict=True):
                    try:
                        os.preadv(file.fileno(), [row.data], offset)
                    except OSError as error:
                        if error.errno != errno.EIO:  # A bad sector costs only its block, which will not verify.
                            raise
                yield entries, plain
