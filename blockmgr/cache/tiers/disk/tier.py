"""The tier on a local disk."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from blockmgr.cache.tasks import Steps, Task
from blockmgr.cache.tiers.base import Blocks, Rows, Selector, Tier, TierContext, at
from blockmgr.cache.tiers.disk.directory import FIXED_BYTES, INDEX_BYTES_PER_SLOT, owner_fields
from blockmgr.cache.tiers.disk.setups import Setup, open_directory
from blockmgr.cache.tiers.disk.writer import IndexWriter
from blockmgr.cache.tiers.slots import SlotTier
from blockmgr.errors import DiskFullError, FormatError, StorageError
from blockmgr.layouts.file import slot_bytes
from blockmgr.runtime.handle import Completion, TransferHandle

_log = logging.getLogger(__name__)

_QUIET_SECONDS = 1.0


class DiskTier(SlotTier):
    """Owns a directory, all of whose files `disk_bytes` covers, and its `IndexWriter`. It is called as any tier is.

    Blocks are sealed under their keys, so an index that is wrong gives a miss and never a wrong block.
    """

    name = "disk"
    durable = True

    @classmethod
    def open(cls, context: TierContext) -> Tier | None:
        if (path := context.options.disk_dir) is None:
            return None
        _check_room(path, context.options.disk_bytes)
        try:
            return cls(context, path)
        except (StorageError, FormatError) as error:
            _log.warning("starting without the disk tier: %s", error)
            context.counts["cold_starts"] += 1
            return _NoDisk(context, error)

    def __init__(self, context: TierContext, path: str) -> None:
        groups, options, naming = context.groups, context.options, context.options.naming()
        configs = [layout.config for layout in groups.layouts]
        sizes = [slot_bytes(config) + INDEX_BYTES_PER_SLOT for config in configs]
        counts = groups.split(options.disk_bytes, sizes, FIXED_BYTES * len(sizes), "disk_bytes")
        owners = owner_fields(options.model, options.rank, options.world_size, groups.describe())
        setup = Setup(options.rank, owners, naming.own.tag, naming.unnamed_tag, options.settings)
        sized = [replace(config, num_blocks=slots) for config, slots in zip(configs, counts, strict=True)]
        self._last_read = -_QUIET_SECONDS
        self._clears = recovered = 0
        with contextlib.ExitStack() as parts:
            self._directory, cold = open_directory(path, setup, sized)
            parts.callback(self._directory.close)
            if cold is not None:
                _log.warning("the disk tier starts cold in %r, because %s", self._directory.path, cold)
                context.counts["cold_starts"] += 1
            super().__init__(context, self._directory.layouts)
            for pool in self.pools:
                entries = self._directory.found.pop(0)
                pool.index.load(entries.key_list(), entries.slots)
                pool.tags[entries.slots] = entries.tags()
                recovered += int((entries.tags() == int.from_bytes(naming.own.tag, "little")).sum())
            self._writer = IndexWriter(self._directory, context.lock, partial(context.report_failure, self))
            parts.callback(self._writer.close)
            self._parts = parts.pop_all()
        self._summary = f" in {self._directory.path!r}, with {recovered:,} blocks of these weights recovered"

    def __str__(self) -> str:
        return super().__str__() + self._summary

    def load(self, task: Task[Any], group: int, keys: list[bytes], into: Blocks) -> Steps[Rows]:
        if not task.options.background:
            self._last_read = time.monotonic()
        return self._mending(super().load(task, group, keys, into))

    def drop(self, selector: Selector) -> None:
        if selector == Selector():
            self._clears += 1
            self._writer.repairs.append(self._directory.erase)
        super().drop(selector)

    def flush(self) -> TransferHandle[None]:
        return self._writer.write(sync=True)

    def close(self) -> None:
        self.pools = []
        self._parts.close()

    def _blocks(self, group: int, keys: list[bytes], slots: list[int]) -> Blocks:
        tags = np.frombuffer(b"".join(keys), np.uint64).reshape(-1, 2)
        return Blocks(self._directory.layouts[group], slots, tags=tags)

    def _fill(
        self, task: Task[Any], group: int, keys: list[bytes], slots: list[int], pull: Callable[[Blocks], Steps[Rows]]
    ) -> Steps[Rows]:
        task.on_release(partial(self._erase_if_cleared, self._clears, group, slots))
        # The slots' old keys leave the index file first, so that a kill leaves no entry for a half-written slot.
        yield from task.wait([written := self._writer.write()])
        if not written.done():
            return ()
        written.wait()
        # A write that holds the engine's blocks takes the disk's full speed, unless loads are using the disk.
        if task.options.offload:
            task.options.background = time.monotonic() - self._last_read < _QUIET_SECONDS
        return (yield from self._mending(pull(self._blocks(group, keys, slots))))

    def _erase_if_cleared(self, clears: int, group: int, slots: list[int]) -> None:
        """A write that was under way at a clear may have landed after the files were erased."""
        if clears != self._clears:
            self._writer.repairs.append(partial(self._directory.erase_slots, group, slots))
            self._writer.write(awaited=False)

    def _mending(self, steps: Steps[Rows]) -> Steps[Rows]:
        try:
            return (yield from steps)
        except StorageError:
            self._writer.mend_first()
            raise

    def _note_used(self, group: int, keys: list[bytes]) -> None:
        # The tail comes first, so that after a restart it is evicted before the blocks that it depends on.
        rows, slots = self.pools[group].find(keys := keys[::-1])
        if rows:
            self._writer.journals[group].append((slots, at(keys, rows)))
            self._writer.write(awaited=False)

    def _note_gone(self, group: int, slots: Sequence[int]) -> None:
        if len(slots):
            self._writer.journals[group].append((slots, None))
            self._writer.write(awaited=False)


class _NoDisk(Tier):
    """Stands for a disk tier that could not be opened, so that statistics and `flush` tell of it. It owns nothing."""

    name = DiskTier.name

    def __init__(self, context: TierContext, error: Exception) -> None:
        super().__init__(context)
        self._kind, self._why = DiskFullError if isinstance(error, DiskFullError) else StorageError, str(error)

    def flush(self) -> TransferHandle[None]:
        failed: Completion[None] = Completion()
        failed.end(error=self._kind(f"the manager started without its disk tier: {self._why}"))
        return TransferHandle(failed)

    def gauges(self) -> tuple[bool, int, int]:
        return False, 0, 0


def _check_room(path: str, budget: int) -> None:
    """Refuse a budget that the file system can never give, before an index of that size is built in memory."""
    existing = os.path.abspath(path)
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    status = os.statvfs(existing)
    if 0 < (total := status.f_blocks * status.f_frsize) < budget:
        raise DiskFullError(f"disk_bytes is {budget:,}, but the file system of {path!r} has {total:,}; ask for less")
