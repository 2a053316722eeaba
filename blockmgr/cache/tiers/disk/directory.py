"""One rank's directory: whose it is, and opening it for a budget."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from blockmgr.cache.tiers.disk import blocks, index
from blockmgr.cache.tiers.disk.files import WriterLock, read_start
from blockmgr.cache.tiers.disk.index import Entries, IndexFile
from blockmgr.errors import ConfigError, FormatError
from blockmgr.layouts import file as block_file
from blockmgr.layouts.config import LayoutConfig, encode_config, first_difference
from blockmgr.layouts.framing import HEADER_BYTES
from blockmgr.layouts.layout import PhysicalLayout

# What the files of one layer group take beside their slots, and what each slot adds to its index.
FIXED_BYTES = HEADER_BYTES + index.index_bytes(0)
INDEX_BYTES_PER_SLOT = index.RECORD_BYTES * 5 // 4

_SHOWN_NAME = 200  # The header has room for this much of a model's name. Its identity covers all of it.


def rank_path(disk_dir: str, rank: int) -> str:
    return os.path.join(disk_dir, f"rank-{rank}")


def group_paths(directory: str, group: int) -> tuple[str, str]:
    """The index file and the block file."""
    return os.path.join(directory, f"group-{group}.index"), os.path.join(directory, f"group-{group}.blocks")


def owner_fields(model: str, rank: int, world_size: int, groups: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The header of each group's index."""
    whole = hashlib.sha256(json.dumps([model, rank, world_size, groups], sort_keys=True).encode()).hexdigest()[:32]
    shared = {"model": model[:_SHOWN_NAME], "rank": rank, "world_size": world_size, "groups": len(groups)}
    return [{**shared, **group, "identity": f"{whole}-{number}"} for number, group in enumerate(groups)]


class CacheDirectory:
    """Locked and open. `found` has what each group held; the caller takes it."""

    def __init__(self, path: str, owners: Sequence[Mapping[str, Any]], configs: Sequence[LayoutConfig]) -> None:
        self.path = os.path.abspath(path)
        self.indexes: list[IndexFile] = []
        self.layouts: list[PhysicalLayout] = []
        self.found: list[Entries] = []
        self._lock: WriterLock | None = None
        try:
            try:
                os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
                os.makedirs(self.path, 0o700, exist_ok=True)
                self._lock = WriterLock(self.path)
                for group, (owner, config) in enumerate(zip(owners, configs, strict=True)):
                    self._check_owner(group, owner, config)
                for group, (owner, config) in enumerate(zip(owners, configs, strict=True)):
                    self._open(group, owner, config)
                block_file.sync_directory(self.path)
                block_file.sync_directory(os.path.dirname(self.path))
            except OSError as error:
                raise block_file.storage_error(error, f"use {self.path!r} for the disk tier") from error.__cause__
        except BaseException:
            self.close()
            raise

    def sync(self) -> None:
        try:
            for layout, file in zip(self.layouts, self.indexes, strict=True):
                layout.flush()
                file.sync()
        except OSError as error:
            raise block_file.storage_error(error, f"flush {self.path!r}") from error.__cause__

    def mend(self) -> None:
        """Give a truncated block file its size back. The slots that it lost read as corrupt."""
        try:
            for group, layout in enumerate(self.layouts):
                if os.path.exists(path := group_paths(self.path, group)[1]):
                    blocks.fit(path, layout.config)
        except OSError as error:
            raise block_file.storage_error(error, f"mend {self.path!r}") from error.__cause__

    def close(self) -> None:
        for layout in self.layouts:
            layout.close()
        for file in self.indexes:
            file.close()
        if self._lock is not None:
            self._lock.close()

    def _check_owner(self, group: int, owner: Mapping[str, Any], config: LayoutConfig) -> None:
        index_path, blocks_path = group_paths(self.path, group)
        header = read_start(index_path, HEADER_BYTES)
        theirs, stored = index.decode_header(header, index_path), blocks.recorded_config(blocks_path)
        if theirs is not None:
            difference = first_difference(owner, dict.fromkeys(owner) | theirs)
        elif stored is not None:
            difference = first_difference(*(encode_config(replace(one, num_blocks=1)) for one in (config, stored)))
        else:
            difference = None
            starts = header[: len(index.MAGIC)], read_start(blocks_path, len(block_file.MAGIC))
            if any(any(start) for start in starts) and not {index.MAGIC, block_file.MAGIC}.intersection(starts):
                raise FormatError(f"{self.path!r} holds files that are not blockmgr's; choose another disk_dir")
        if difference is not None:
            name, ours, found = difference
            raise ConfigError(
                f"{self.path!r} holds the cache of another model or layout, with {name} {found!r:.210} and not "
                f"{ours!r}, and was left as it is; choose another disk_dir, or delete it"
            )

    def _open(self, group: int, owner: Mapping[str, Any], config: LayoutConfig) -> None:
        index_path, blocks_path = group_paths(self.path, group)
        before, capacity = blocks.whole_slots(blocks_path, config), config.num_blocks
        stored = blocks.recorded_config(blocks_path)
        # A truncated block file has fewer slots than its index was laid out for.
        recorded = min(stored.num_blocks if stored else 0, indexed_slots(index_path))
        file = IndexFile(index_path, owner, max(before, recorded, 1))
        self.indexes.append(file)
        entries = file.read()
        if before != capacity or recorded > before:
            entries = entries.where(entries.slots < before).where(slice(-capacity, None))
            if (outside := np.flatnonzero(entries.slots >= capacity)).size:
                file.rewrite(entries, before)  # The slots that are about to be overwritten lose their keys first.
                free = np.setdiff1d(np.arange(capacity), entries.slots)[: len(outside)]
                blocks.move_slots(blocks_path, config, zip(entries.slots[outside].tolist(), free.tolist(), strict=True))
                entries.slots[outside] = free
            if before < capacity:
                # Lost slots must leave the index before they exist again; the index grows once its blocks have room.
                file.rewrite(entries, max(before, 1))
                blocks.fit(blocks_path, config)
            file.rewrite(entries, capacity)
        blocks.fit(blocks_path, config)
        self.layouts.append(PhysicalLayout.builder(config).fully_contiguous().allocate_disk(blocks_path).build())
        self.found.append(entries)


def indexed_slots(index_path: str) -> int:
    """A bound that no header can inflate."""
    return os.path.getsize(index_path) // index.RECORD_BYTES if os.path.exists(index_path) else 0
