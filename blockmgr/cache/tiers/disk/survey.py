"""Looking at a cache directory from outside: what it holds, and whether its blocks are sound."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from blockmgr.cache.tiers.disk import blocks, index, migration
from blockmgr.cache.tiers.disk.directory import group_paths, groups_in, rank_directories
from blockmgr.cache.tiers.disk.files import Occupied, WriterLock, read_start
from blockmgr.cache.tiers.disk.index import Entries, IndexFile, Scan
from blockmgr.errors import FormatError, IntegrityError, StorageError
from blockmgr.layouts.file import FileShape, storage_error
from blockmgr.layouts.framing import HEADER_BYTES
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.transfer.engine import TransferEngine

_BATCH_BYTES = 64 << 20
_BATCH_BLOCKS = 8192


@dataclass(frozen=True)
class Holding:
    """One layer group of one rank. `problems` says what is wrong with its files, as far as a look can tell."""

    directory: str
    group: int
    owner: dict[str, Any] | None
    shape: FileShape | None
    entries: Entries
    problems: tuple[str, ...]
    file_bytes: int
    scan: Scan | None

    def blocks_by_tag(self) -> Counter[bytes]:
        """How many blocks each set of weights has, by the last bytes of their keys."""
        tags, counts = np.unique(self.entries.tags(), return_counts=True)
        return Counter({int(tag).to_bytes(3, "little"): int(count) for tag, count in zip(tags, counts, strict=True)})


def cache_directories(path: str, *, required: bool = True) -> list[str]:
    """The ranks' directories under a `disk_dir`, or `path` itself if it is one of them."""
    with _reading(path):
        holding = [path] if groups_in(path) else list(filter(groups_in, rank_directories(path)))
    if holding or not required:
        return holding
    raise FormatError(f"{path!r} holds no cache; pass a disk_dir, or a shared store that has been written to")


def survey(directory: str) -> list[Holding]:
    """Reads only, so it works beside a running engine."""
    with _reading(directory):
        return [holding_of(directory, group) for group in groups_in(directory)]


def scrub(directory: str, engine: TransferEngine, *, repair: bool) -> Iterator[tuple[Holding, int]]:
    """Each holding with the number of its corrupt blocks. `repair` takes those out of the index."""
    with _reading(directory), contextlib.closing(WriterLock(directory)):
        for holding in survey(directory):
            paths = index_path, blocks_path = group_paths(directory, holding.group)
            if repair and holding.owner is not None:
                migration.settle(paths, holding.owner)
                holding = holding_of(directory, holding.group)
            if migration.is_under_way(paths):
                yield holding, 0
                continue
            if repair and holding.shape is not None:
                blocks.fit(blocks_path, holding.shape)
            bad = _corrupt(holding, engine)
            if repair and holding.owner is not None and holding.shape is not None and (bad.any() or holding.problems):
                with contextlib.closing(IndexFile(index_path, holding.owner, holding.shape.config.num_blocks)) as file:
                    file.read(holding.scan)
                    file.rewrite(holding.entries.where(~bad), holding.shape.config.num_blocks)
            yield holding, int(bad.sum())


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except Occupied as error:
        raise StorageError(f"{error}; stop that server first, or use `blockmgr inspect`") from None
    except OSError as error:
        raise storage_error(error, f"read {path!r}") from error.__cause__


def holding_of(directory: str, group: int) -> Holding:
    paths = group_paths(directory, group)
    index_path, blocks_path = migration.current_index(paths), paths[1]
    owner = index.decode_header(read_start(index_path, HEADER_BYTES), index_path)
    shape, problems = blocks.recorded_shape(blocks_path), []
    entries, scan = Entries.empty(np.zeros(0, np.int64)), None
    if owner is None:
        problems.append("the index is missing, or its header is damaged")
    if shape is None:
        problems.append("the block file is missing, or its header is damaged")
    if owner is not None and shape is not None:
        capacity = shape.config.num_blocks
        scan = index.scan_file(index_path, owner, capacity)
        entries = blocks.consistent(scan.entries, shape, capacity)
        if damaged := scan.damaged + len(scan.entries.slots) - len(entries.slots):
            problems.append(f"{damaged:,} index records are damaged")
        if os.path.getsize(index_path) != index.index_bytes(capacity, bool(owner.get("packed"))):
            problems.append("the index has the wrong size")
        if migration.is_under_way(paths):
            problems.append("it is partly packed; the next start finishes that, and so does verify --repair")
        elif blocks.whole_slots(blocks_path, shape) < capacity:
            problems.append("the block file is truncated")
    size = sum(os.path.getsize(path) for path in paths if os.path.exists(path))
    return Holding(directory, group, owner, shape, entries, tuple(problems), size, scan)


def _corrupt(holding: Holding, engine: TransferEngine) -> np.typing.NDArray[np.bool_]:
    shape, (keys, slots, cells, _) = holding.shape, holding.entries
    if shape is None or not len(slots):
        return np.zeros(len(slots), np.bool_)
    config, path = shape.config, group_paths(holding.directory, holding.group)[1]
    bad = np.maximum(slots, cells // shape.cells_per_slot) >= (whole := blocks.whole_slots(path, shape))
    if whole < config.num_blocks:
        return bad  # The engine reads no truncated file. The rest is checked once a repair has given it its size.
    step, order = max(min(_BATCH_BYTES // config.block_bytes, _BATCH_BLOCKS, len(slots)), 1), np.argsort(slots)
    scratch = PhysicalLayout.builder(replace(config, num_blocks=step)).fully_contiguous().allocate_system().build()
    with contextlib.closing(blocks.open_layout(path, shape, holding.entries, read_only=True)) as disk:
        batches = [order[start : start + step] for start in range(0, len(order), step)][::-1]
        while batches:
            rows = batches.pop()
            try:
                engine.copy(disk, slots[rows], scratch, range(len(rows)), _tags=keys[rows]).wait()
            except IntegrityError as error:
                bad[rows[error.blocks]] = True
            except StorageError:  # A bad sector fails its whole batch.
                if len(rows) > 1:
                    batches += np.array_split(rows, 2)
                else:
                    bad[rows] = True
    return bad
