"""From byte budgets to the local tiers."""

from __future__ import annotations

import os
from collections import deque
from dataclasses import replace

import numpy as np

from blockmgr.cache.events import EventQueue
from blockmgr.cache.eviction import BlockIndex
from blockmgr.cache.groups import Groups
from blockmgr.cache.tier import DISK, HOST, Shelf, Tier
from blockmgr.cache.tiers.disk.directory import FIXED_BYTES, INDEX_BYTES_PER_SLOT, CacheDirectory
from blockmgr.cache.tiers.disk.setups import Setup, open_directory
from blockmgr.errors import DiskFullError
from blockmgr.layouts.file import SEAL_BYTES, slot_bytes
from blockmgr.layouts.layout import PhysicalLayout


def host_shelves(groups: Groups, budget: int, eviction: str, events: EventQueue | None) -> list[Shelf]:
    """The budget covers the blocks and their digests."""
    configs = [layout.config for layout in groups.layouts]
    sizes = [config.block_bytes + config.num_layers * config.num_heads * SEAL_BYTES for config in configs]
    tier, shelves = Tier(HOST), []
    for group, slots in enumerate(groups.split(budget, sizes, 0, "host_bytes")):
        config, device = replace(configs[group], num_blocks=slots), groups.layouts[group].device
        memory = PhysicalLayout.builder(config).fully_contiguous()
        # Page-locking needs a CUDA context, which an engine on the CPU has no other use for.
        layout = (memory.allocate_system() if device is None else memory.allocate_pinned(device)).build()
        digests = np.zeros((slots, config.num_layers, config.num_heads, 2), np.uint64)
        shelves.append(Shelf(tier, group, layout, BlockIndex(slots, eviction), events, digests=digests))
    return shelves


def disk_shelves(
    groups: Groups,
    path: str,
    setup: Setup,
    budget: int,
    eviction: str,
    events: EventQueue | None,
) -> tuple[CacheDirectory, list[Shelf], str | None]:
    """The budget covers every file. The text says why the tier starts cold beside other directories."""
    configs = [layout.config for layout in groups.layouts]
    sizes = [slot_bytes(config) + INDEX_BYTES_PER_SLOT for config in configs]
    counts = groups.split(budget, sizes, FIXED_BYTES * len(sizes), "disk_bytes")
    _check_room(path, budget)
    indexes = [BlockIndex(slots, eviction) for slots in counts]
    sized = [replace(config, num_blocks=slots) for config, slots in zip(configs, counts, strict=True)]
    (directory, cold), tier = open_directory(path, setup, sized), Tier(DISK)
    try:
        for index in indexes:
            entries = directory.found.pop(0)
            index.load(entries.key_list(), entries.slots)
    except BaseException:
        directory.close()
        raise
    pairs = enumerate(zip(directory.layouts, indexes, strict=True))
    shelves = [Shelf(tier, group, layout, index, events, journal=deque()) for group, (layout, index) in pairs]
    return directory, shelves, cold


def _check_room(path: str, budget: int) -> None:
    """Refuse a budget that the file system can never give, before an index of that size is built in memory."""
    existing = os.path.abspath(path)
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    status = os.statvfs(existing)
    if 0 < (total := status.f_blocks * status.f_frsize) < budget:
        raise DiskFullError(f"disk_bytes is {budget:,}, but the file system of {path!r} has {total:,}; ask for less")
