"""One rank's directory: whose it is, and opening it for a budget."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from blockmgr.cache.tiers.disk import blocks, index, migration
from blockmgr.cache.tiers.disk.files import Occupied, WriterLock, open_private, read_start, zero_from
from blockmgr.cache.tiers.disk.index import Entries, IndexFile, Scan
from blockmgr.errors import FormatError
from blockmgr.layouts import file as block_file
from blockmgr.layouts.config import LayoutConfig, encode_config, first_difference
from blockmgr.layouts.file import FileShape
from blockmgr.layouts.framing import HEADER_BYTES
from blockmgr.layouts.geometry import Ints
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.transfer.packing import packed_shape

ENGINE_FILE = "engine-hashes"
"""An integration may keep its own names of the blocks in this file. Any deletion takes it."""


class Budget(NamedTuple):
    """The shapes that new files get. `split` gives any shapes as many slots as the budget has room for."""

    wanted: Sequence[FileShape]
    split: Callable[[Sequence[FileShape]], list[FileShape]]


def costs(shape: FileShape) -> tuple[int, int]:
    """What the files of one layer group take beside their slots, and for each slot."""
    least, four = (index.index_bytes(slots, bool(shape.packed_bytes)) for slots in (0, 4))
    return HEADER_BYTES + least, shape.slot_bytes + (four - least) // 4


def rank_directories(disk_dir: str, rank: int | None = None) -> list[str]:
    """Those of one rank, or of all, in order."""
    found = filter(None, (re.fullmatch(r"rank-(\d+)(?:\.(\d+))?", name) for name in os.listdir(disk_dir)))
    numbered = sorted((int(name[1]), int(name[2] or 0), os.path.join(disk_dir, name[0])) for name in found)
    return [path for own, _, path in numbered if rank in (None, own) and os.path.isdir(path)]


def groups_in(directory: str) -> list[int]:
    found = (re.fullmatch(r"group-(0|[1-9]\d{0,2})\.(index|blocks)", name) for name in os.listdir(directory))
    return sorted({int(name[1]) for name in found if name})


def group_paths(directory: str, group: int) -> tuple[str, str]:
    """The index file and the block file."""
    return os.path.join(directory, f"group-{group}.index"), os.path.join(directory, f"group-{group}.blocks")


def shown_name(model: str) -> str:
    """The header has room for this much of a model's name. Its identity covers all of it."""
    return model[:200]


def owner_fields(model: str, rank: int, world_size: int, groups: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The header of each group's index."""
    whole = hashlib.sha256(json.dumps([model, rank, world_size, groups], sort_keys=True).encode()).hexdigest()[:32]
    shared = {"model": shown_name(model), "rank": rank, "world_size": world_size, "groups": len(groups)}
    return [{**shared, **group, "identity": f"{whole}-{number}"} for number, group in enumerate(groups)]


class CacheDirectory:
    """The lock and the open files of one rank. `found` has what each group held; the caller takes it.

    Once it is open, it writes only through its descriptors, and only the thread that writes the index calls it.
    `scan` saves the work if the first index has not changed since.
    """

    def __init__(self, path: str, owners: Sequence[Mapping[str, Any]], budget: Budget, scan: Scan | None) -> None:
        self.path = os.path.abspath(path)
        self.indexes: list[IndexFile] = []
        self.layouts: list[PhysicalLayout] = []
        self.found: list[Entries] = []
        self._block_files: list[io.FileIO] = []
        with contextlib.ExitStack() as self._opened, self._failing_to("use"):
            os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
            os.makedirs(self.path, 0o700, exist_ok=True)
            self._lock = self._opened.enter_context(contextlib.closing(WriterLock(self.path)))
            for group, (owner, shape) in enumerate(zip(owners, budget.wanted, strict=True)):
                self._check_owner(group, owner, shape.config)
            self._migrate(owners, budget)
            self._shapes = budget.split([self._present(*pair) for pair in enumerate(budget.wanted)])
            for group, (owner, shape) in enumerate(zip(owners, self._shapes, strict=True)):
                self._open(group, {**owner, "packed": True} if shape.packed_bytes else owner, shape, scan)
            self._lock.mark_used()
            block_file.sync_directory(self.path)
            block_file.sync_directory(os.path.dirname(self.path))
            self._opened = self._opened.pop_all()

    def check_owned(self) -> None:
        """Call it before each write: the path may have gone to a successor."""
        with self._failing_to("use"):
            self._lock.check()

    def sync(self) -> None:
        self.check_owned()
        with self._failing_to("flush"):
            for layout, file in zip(self.layouts, self.indexes, strict=True):
                layout.flush()
                file.sync()

    def mend(self) -> None:
        """Give a truncated block file its size back. The slots that it lost read as corrupt."""
        self.check_owned()
        with self._failing_to("mend"):
            for file, shape in zip(self._block_files, self._shapes, strict=True):
                if os.fstat(file.fileno()).st_nlink:
                    blocks.fit_open(file.fileno(), shape)

    def erase(self) -> None:
        """Zero every record, and durably every slot.

        A seal names only its key. If that key were stored again, and the write lost, the old bytes would verify.
        """
        self.check_owned()
        with self._failing_to("clear"):
            for index_file, file in zip(self.indexes, self._block_files, strict=True):
                index_file.erase()
                zero_from(file.fileno(), HEADER_BYTES)
                os.fsync(file.fileno())
        self.mend()

    def erase_others(self, group: int, slots: Ints, cells: Ints) -> None:
        """`erase`, but for these slots and cells."""
        self.check_owned()
        with self._failing_to("erase blocks in"):
            blocks.erase_others(self._block_files[group].fileno(), self._shapes[group], slots, cells)

    def erase_old_keys(self) -> None:
        """An index holds a key until its record happens to be overwritten."""
        self.check_owned()
        with self._failing_to("erase keys in"):
            for file, shape in zip(self.indexes, self._shapes, strict=True):
                file.rewrite(file.read(), shape.config.num_blocks)

    def close(self) -> None:
        self._opened.close()

    @contextlib.contextmanager
    def _failing_to(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise block_file.storage_error(error, f"{action} {self.path!r} for the disk tier") from error.__cause__

    def _check_owner(self, group: int, owner: Mapping[str, Any], config: LayoutConfig) -> None:
        index_path, blocks_path = group_paths(self.path, group)
        header = read_start(index_path, HEADER_BYTES)
        try:
            theirs, stored = index.decode_header(header, index_path), blocks.recorded_shape(blocks_path)
        except FormatError as error:
            raise Occupied(str(error)) from None
        if theirs is not None:
            difference = first_difference(owner, dict.fromkeys(owner) | theirs | {"values": owner.get("values")})
        elif stored is not None:
            both = config, stored.config
            difference = first_difference(*(encode_config(replace(one, num_blocks=1)) for one in both))
        else:
            difference = None
            starts = header[: len(index.MAGIC)], read_start(blocks_path, len(block_file.MAGIC))
            if any(any(start) for start in starts) and not {index.MAGIC, block_file.MAGIC}.intersection(starts):
                raise Occupied(f"{self.path!r} holds files that are not blockmgr's")
        if difference is not None:
            name, ours, found = difference
            raise Occupied(f"{self.path!r} holds another setup, with {name} {found!r:.210} and not {ours!r}")

    def _present(self, group: int, wanted: FileShape) -> FileShape:
        """Files stay packed or unpacked, as either of their headers says."""
        index_path, blocks_path = group_paths(self.path, group)
        if (stored := blocks.recorded_shape(blocks_path)) is not None:
            packed = bool(stored.packed_bytes)
        elif (fields := index.decode_header(read_start(index_path, HEADER_BYTES), index_path)) is not None:
            packed = bool(fields.get("packed"))
        else:
            return wanted
        return packed_shape(wanted.config) if packed else FileShape(wanted.config)

    def _migrate(self, owners: Sequence[Mapping[str, Any]], budget: Budget) -> None:
        """The groups share the budget, so none is packed unless all would keep their blocks."""
        for group, owner in enumerate(owners):
            migration.settle(group_paths(self.path, group), owner)
        shapes = [own if own.packed_bytes else self._present(group, own) for group, own in enumerate(budget.wanted)]
        moves = []
        for group, shape in enumerate(budget.split(shapes)):
            old = blocks.recorded_shape((paths := group_paths(self.path, group))[1])
            if shape.packed_bytes and old is not None and not old.packed_bytes:
                move = migration.Migration(paths, owners[group], old)
                if (room := move.room_needed(shape.config.num_blocks)) is None:
                    return
                moves.append((move, room))
        for move, room in moves:
            move.run(room)

    def _open(self, group: int, owner: Mapping[str, Any], shape: FileShape, scan: Scan | None) -> None:
        index_path, blocks_path = group_paths(self.path, group)
        before, capacity = blocks.whole_slots(blocks_path, shape), shape.config.num_blocks
        stored = blocks.recorded_shape(blocks_path)
        # A truncated block file has fewer slots than its index was laid out for.
        recorded = min(stored.config.num_blocks if stored else 0, index.indexed_slots(index_path))
        file = self._opened.enter_context(contextlib.closing(IndexFile(index_path, owner, max(before, recorded, 1))))
        self.indexes.append(file)
        entries = blocks.consistent(read := file.read(scan), shape, before)
        if before != capacity or recorded > before or len(entries.slots) < len(read.slots):
            entries = blocks.shrink(blocks_path, shape, file, entries, before)
            if before < capacity:
                # Lost slots must leave the index before they exist again; the index grows once its blocks have room.
                file.rewrite(entries, max(before, 1))
                blocks.fit(blocks_path, shape)
            file.rewrite(entries, capacity)
        self._block_files.append(self._opened.enter_context(open_private(blocks_path)))
        blocks.fit_open(self._block_files[-1].fileno(), shape)
        self.layouts.append(blocks.open_layout(blocks_path, shape, entries))
        self._opened.callback(self.layouts[-1].close)
        self.found.append(entries)
