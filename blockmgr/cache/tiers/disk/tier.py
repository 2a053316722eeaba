"""The tier on a local disk."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import time
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from blockmgr.cache.labels import expiry
from blockmgr.cache.tasks import Steps, Task
from blockmgr.cache.tiers.base import Blocks, Rows, Selector, Source, Tier, TierContext, at
from blockmgr.cache.tiers.disk.directory import ENGINE_FILE, Budget, costs, owner_fields
from blockmgr.cache.tiers.disk.idle import purge_idle
from blockmgr.cache.tiers.disk.index import Change, Entries
from blockmgr.cache.tiers.disk.overflow import OverflowCells
from blockmgr.cache.tiers.disk.setups import Setup, open_directory
from blockmgr.cache.tiers.disk.writer import IndexWriter
from blockmgr.cache.tiers.slots import SlotTier
from blockmgr.errors import DiskFullError, FormatError, StorageError
from blockmgr.layouts.file import NO_CELL, BlockFile, FileShape
from blockmgr.runtime.handle import Completion, TransferHandle, finished
from blockmgr.transfer.engine import resources_of
from blockmgr.transfer.packing import packed_shape, packs

_log = logging.getLogger(__name__)

_QUIET_SECONDS = 1.0
_NO_WRITE, _WRITING, _AFTER_ERASING = range(3)  # A slot's state. The last is a write that waits for the next erasing.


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
        budget = _budget(context)
        owners = owner_fields(options.model, options.rank, options.world_size, groups.describe())
        for owner, member in zip(owners, groups.members, strict=True):
            if member.dtype is not None:
                owner["values"] = str(member.dtype)
        setup = Setup(options.rank, owners, naming.own.tag, naming.unnamed_tag, options.settings)
        self._overflows: dict[int, OverflowCells] = {}
        self._last_read = -_QUIET_SECONDS
        self._deletions = recovered = 0
        self._clearing = self._unerased = False
        self._last_clear = finished(None)
        with contextlib.ExitStack() as parts:
            self._directory, cold = open_directory(path, setup, budget)
            parts.callback(self._directory.close)
            if cold is not None:
                _log.warning("the disk tier starts cold in %r, because %s", self._directory.path, cold)
                context.counts["cold_starts"] += 1
            super().__init__(context, self._directory.layouts)
            self._writes = [np.full(pool.index.capacity, _NO_WRITE, np.int8) for pool in self.pools]
            self._writer = IndexWriter(self._directory, context.lock, partial(context.report_failure, self))
            parts.callback(self._writer.close)
            with context.lock:
                for group in range(len(self.pools)):
                    self._recover(group, self._directory.found.pop(0))
                    recovered += self._announce_found(group, naming.own.tag)
            self._parts = parts.pop_all()
        self.path = self._directory.path
        self._summary = f" in {self._directory.path!r}, with {recovered:,} blocks of these weights recovered"

    def __str__(self) -> str:
        return super().__str__() + self._summary

    def load(self, task: Task[Any], group: int, keys: list[bytes], into: Blocks) -> Steps[Rows]:
        if not task.options.background:
            self._last_read = time.monotonic()
        return self._mending(super().load(task, group, keys, into))

    def is_erasing(self) -> bool:
        return not self._last_clear.done()

    def drop(self, selector: Selector) -> None:
        self._clearing = selector.keep_tag is None and selector.tenant is None
        super().drop(selector)
        self._deletions += selector.keep_tag is None
        if self._clearing:
            self._writer.repairs.append(self._directory.erase)
            self._last_clear = self._writer.write()
        elif selector.tenant is not None:
            self._erase_soon()
            self._writer.repairs.append(self._directory.erase_old_keys)
        self._clearing = False

    def purge(self, selector: Selector) -> None:
        with contextlib.suppress(OSError):  # A disk that fails is reported by the flush that follows.
            os.unlink(os.path.join(self.path, ENGINE_FILE))
        _purge_idle(self.context, selector)

    def flush(self) -> TransferHandle[None]:
        return self._writer.write(sync=True)

    def check_integrity(self) -> None:
        super().check_integrity()
        for overflow in self._overflows.values():
            overflow.check_integrity()

    def close(self) -> None:
        self._parts.close()
        self.pools, self._overflows = [], {}

    def _blocks(self, group: int, keys: list[bytes], slots: list[int]) -> Blocks:
        tags = np.frombuffer(b"".join(keys), np.uint64).reshape(-1, 2)
        return Blocks(self._directory.layouts[group], slots, tags=tags)

    def _recover(self, group: int, entries: Entries) -> None:
        pool, file = self.pools[group], self._directory.layouts[group]._storage
        assert isinstance(file, BlockFile)
        overflow = OverflowCells(pool, file, partial(self._reserve, group))
        # Only a slot with a key can be pinned, and it stays so when the key is removed.
        stand_ins = {b"%16d" % slot: slot for slot in overflow.slots_in_use()}
        pool.index.load([*stand_ins, *entries.key_list()], np.insert(entries.slots, 0, list(stand_ins.values())))
        pool.tags[entries.slots] = entries.tags()
        if file.shape.packed_bytes:
            self._overflows[group] = overflow
            overflow.recover()
            pool.index.remove(stand_ins)
        # Blocks from before a default time to live was set get that from now.
        ttl, expires = self.context.options.ttl, entries.labels["expires"]
        if limited := ttl is not None and math.inf in expires:
            expires[expires == math.inf] = expiry(ttl)
        pool.retention.recover(entries.slots[::-1], entries.labels[::-1])
        if limited:
            self._note_used(group, entries.key_list()[::-1])

    def _fill(self, task: Task[Any], group: int, keys: list[bytes], slots: list[int], pull: Source) -> Steps[Rows]:
        self._writes[group][slots] = _AFTER_ERASING if self._unerased else _WRITING
        task.on_release(partial(self._after_write, self._deletions, group, slots))
        write, epoch = partial(self._write, task, self._blocks(group, keys, slots), pull), self.context.epoch
        if (overflow := self._overflows.get(group)) is None:
            return (yield from write(range(len(slots))))
        if overflow.expected:
            overflow.assign(slots, [])
        good = list((yield from write(range(len(slots)))))
        written = np.array(slots)[good]
        raw = overflow.file.overflowed[written]
        overflow.expected = bool(2 * raw.sum() > len(raw))
        overflow.settle(written[~raw].tolist())
        if (left := raw & (overflow.file.cells[written] == NO_CELL)).any():
            overflow.assign(written[left].tolist(), kept := written.tolist())
            again = list(compress(good := good[: len(kept)], left))
            lost = set(again).difference(at(again, (yield from write(again))))
            good = [row for row in good if row not in lost]
        return () if epoch.over else good

    def _write(self, task: Task[Any], into: Blocks, pull: Source, rows: Rows) -> Steps[Rows]:
        # The old keys of the slots and cells leave the index file first, so that a kill leaves none half-written.
        yield from task.wait([written := self._writer.write()])
        if not written.done() or not rows:
            return ()
        written.wait()
        # A write that holds the engine's blocks takes the disk's full speed, unless loads are using the disk.
        if task.options.offload:
            task.options.background = time.monotonic() - self._last_read < _QUIET_SECONDS
        return (yield from self._mending(pull(rows, into.take(rows))))

    def _after_write(self, deletions: int, group: int, slots: list[int]) -> None:
        self._writes[group][slots] = _NO_WRITE
        if overflow := self._overflows.get(group):
            overflow.settle(slots)
        if deletions != self._deletions:  # The write may have landed after the erasing, or left what was there.
            self._erase_soon()

    def _erase_soon(self) -> None:
        if not self._unerased:
            self._unerased = True
            self._writer.repairs.append(self._erase_unused)
        self._writer.write(awaited=False)

    def _erase_unused(self) -> None:
        """On the writer's thread, for which every later write waits. Free room may still have anyone's bytes."""
        with self.context.lock:
            self._unerased, in_use = False, []
            for group, (pool, writes) in enumerate(zip(self.pools, self._writes, strict=True)):
                slots = np.flatnonzero(pool.index.keyed | (writes == _WRITING))
                in_use.append(
                    (slots, self._overflows[group].file.cells[slots] if group in self._overflows else slots[:0])
                )
                writes[writes == _AFTER_ERASING] = _WRITING
        for group, (slots, cells) in enumerate(in_use):
            self._directory.erase_others(group, slots, cells)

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
            cells = self._overflows[group].file.cells[slots] if group in self._overflows else NO_CELL
            labels = self.pools[group].retention.labels.take(slots)
            self._writer.journals[group].append(Change(slots, at(keys, rows), cells, labels))
            self._writer.write(awaited=False)

    def _note_gone(self, group: int, slots: Sequence[int]) -> None:
        if len(slots) and not self._clearing:
            self._writer.journals[group].append(Change(slots))
            self._writer.write(awaited=False)
        if len(slots) and group in self._overflows:
            self._overflows[group].release(slots)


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

    def purge(self, selector: Selector) -> None:
        _purge_idle(self.context, selector)

    def gauges(self) -> tuple[bool, int, int]:
        return False, 0, 0


def _purge_idle(context: TierContext, selector: Selector) -> None:
    if context.options.disk_dir is not None and (selector.tenant is not None or not selector.local):
        purge_idle(context.options.disk_dir, context.options.model, selector)


def _budget(context: TierContext) -> Budget:
    """Blocks are packed where the budget then holds more. With GDS they are not, since only the host can unpack."""
    groups = context.groups

    def split(shapes: Sequence[FileShape]) -> list[FileShape]:
        fixed, sizes = zip(*map(costs, shapes), strict=True)
        counts = groups.split(context.options.disk_bytes, sizes, sum(fixed), "disk_bytes")
        return [shape.resized(count) for shape, count in zip(shapes, counts, strict=True)]

    plain = split([FileShape(layout.config) for layout in groups.layouts])
    if groups.layouts[0].device is not None and resources_of(context.engine).capabilities.why_not("GDS") is None:
        return Budget(plain, split)
    pairs = zip(plain, groups.members, strict=True)
    packed = split([packed_shape(one.config) if packs(one.config, member.dtype) else one for one, member in pairs])
    return Budget(packed if packed[0].config.num_blocks > plain[0].config.num_blocks else plain, split)


def _check_room(path: str, budget: int) -> None:
    """Refuse a budget that the file system can never give, before an index of that size is built in memory."""
    existing = os.path.abspath(path)
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    status = os.statvfs(existing)
    if 0 < (total := status.f_blocks * status.f_frsize) < budget:
        raise DiskFullError(f"disk_bytes is {budget:,}, but the file system of {path!r} has {total:,}; ask for less")
