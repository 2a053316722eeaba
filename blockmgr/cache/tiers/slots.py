"""What the host and disk tiers have in common: each block has a slot in a layout of fixed size."""

from __future__ import annotations

import logging
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import groupby
from typing import Any, cast

import numpy as np

from blockmgr.cache.events import CacheEvent
from blockmgr.cache.eviction import BlockIndex
from blockmgr.cache.eviction.slots import Slots, batch
from blockmgr.cache.groups import Mask
from blockmgr.cache.labels import NO_TENANT, UNKNOWN_TENANT, Labels
from blockmgr.cache.tasks import Steps, Task
from blockmgr.cache.tiers.base import Blocks, Pin, Rows, Selector, Source, Tier, TierContext, TierOptions, at
from blockmgr.cache.tiers.retention import Retention
from blockmgr.layouts.layout import PhysicalLayout

_log = logging.getLogger(__name__)

_NO_TAG = -1
_FREE_SECONDS = 0.5  # Freeing a cleared index's keys takes the GIL, so it waits until the files are erased.


class SlotPool:
    """Owns one layer group's slots in a tier, with keys, labels and pins. It is called under the cache's lock."""

    def __init__(self, layout: PhysicalLayout, options: TierOptions) -> None:
        self.layout = layout
        self.index = BlockIndex(layout.config.num_blocks, options.eviction)
        self.retention = Retention(self.index, options.tenant_share, options.keep_share)
        self.tags = np.full(layout.config.num_blocks, _NO_TAG, np.int32)  # Of each slot's last key, as a number.
        self.pins: dict[object, Collection[int]] = {}

    def find(self, keys: list[bytes]) -> tuple[Rows, list[int]]:
        """The rows of the keys that are held, and their slots."""
        slots = list(map(self.index.slots.get, keys))
        if None not in slots:
            return range(len(keys)), cast(list[int], slots)
        rows = [row for row, slot in enumerate(slots) if slot is not None]
        return rows, cast(list[int], at(slots, rows))

    def pin(self, slots: list[int]) -> Callable[[], None]:
        """Returns what lets go of the slots, and of the reserved ones that have been added to the list by then."""
        self.index.pin(slots)
        self.pins[holder := object()] = slots
        return lambda: self.index.unpin([*self.pins.pop(holder)])

    def check_integrity(self) -> None:
        self.index.check_integrity()
        self.retention.check_integrity()
        pins = Counter(slot for slots in self.pins.values() for slot in slots)
        pins.update(np.flatnonzero(self.retention.keep).tolist() + self.retention.shield.slots.tolist())
        for slot in range(self.index.capacity):
            assert self.index.pins(slot) == pins[slot], f"slot {slot} has pins that nobody holds"


class SlotTier(Tier, ABC):
    """Owns a `SlotPool` for each layer group, and evicts from it. It is called as any tier is."""

    def __init__(self, context: TierContext, layouts: Sequence[PhysicalLayout]) -> None:
        super().__init__(context)
        self.pools = [SlotPool(layout, context.options) for layout in layouts]
        context.engine.warmup(*context.groups.layouts, *layouts)

    def contains(self, group: int, keys: list[bytes]) -> Mask:
        self._expire(group)
        return np.frombuffer(bytes(map(self.pools[group].index.slots.__contains__, keys)), np.bool_)

    def held(self, group: int) -> list[bytes]:
        self._expire(group)
        return list(self.pools[group].index)

    def pin(self, group: int, keys: list[bytes]) -> Pin:
        self._expire(group)
        rows, slots = (pool := self.pools[group]).find(keys)
        blocks = partial(self._blocks, group, at(keys, rows), slots)
        return Pin(rows, pool.pin(slots), blocks, lambda: pool.retention.labels[batch(slots)])

    def load(self, task: Task[Any], group: int, keys: list[bytes], into: Blocks) -> Steps[Rows]:
        pool = self.pools[group]
        rows, slots = pool.find(keys)
        if not rows:
            return ()
        task.on_release(pool.pin(slots))
        keys, into = at(keys, rows), into.take(rows)
        if into.sink is not None:
            into.report(pool.retention.labels[batch(slots)])
        good = yield from self.context.copy(task, self._blocks(group, keys, slots), into)
        if len(good) < len(rows):
            # A block that was dropped meanwhile proves nothing, and one that was stored again has another slot.
            failed = set(range(len(rows))).difference(good)
            if bad := [keys[row] for row in failed if pool.index.slots.get(keys[row]) == slots[row]]:
                _log.warning("dropped %d corrupt blocks of the %s tier", len(bad), self.name)
                self.stats.counts["corrupt_blocks"] += len(bad)
                self._removed(group, pool.index.remove(bad))
        return at(rows, good)

    def room(self, group: int, keys: list[bytes], count: int, tenant: int) -> int:
        pool = self.pools[group]
        count = pool.retention.room(tenant, keys, count)
        if pool.index.available >= len(keys):
            return count
        return min(count, pool.index.available - list(map(pool.index.pins, set(pool.find(keys)[1]))).count(0))

    def store(
        self, task: Task[Any], group: int, keys: list[bytes], rows: Rows, source: Source, labels: Labels
    ) -> Steps[Rows]:
        pool, tenant = self.pools[group], labels["tenant"].item(rows[0])
        # The request must not evict its own beginning. Its old and new blocks are let go at once, to be of one age.
        task.on_release(pool.pin(pinned := pool.find(keys)[1] if len(rows) < len(keys) else []))
        self._trim(group, tenant, len(rows))
        pinned += (slots := self._reserve(group, len(rows), tenant))
        good = yield from self._fill(task, group, at(keys, rows), slots, lambda some, to: source(at(rows, some), to))
        if good:
            pool.tags[slots] = _number(keys[rows[0]])
            if np.count_nonzero(labels["tenant"] != tenant):  # The source has said whose they are.
                pool.retention.tenants[slots] = UNKNOWN_TENANT
            self._insert(group, keys, labels, at(rows, good), at(slots, good))
        return at(rows, good)

    def touch(self, group: int, keys: list[bytes], labels: Labels | None = None) -> None:
        if labels is not None:
            self._insert(group, keys, labels, (), [])
        else:
            self.pools[group].retention.shield.reused(self.pools[group].index.touch(keys))
            self._note_used(group, keys)

    def is_piece(self, group: int, parent: bytes, count: int) -> bool:
        return self.pools[group].index.is_piece(parent, count)

    def unkeep(self) -> None:
        for group, pool in enumerate(self.pools):
            self._note_used(group, cast(list[bytes], list(map(pool.index.key_at, pool.retention.unkeep()))))

    def discard(self, group: int, keys: list[bytes]) -> None:
        self._removed(group, self.pools[group].index.remove(keys))

    def drop(self, selector: Selector) -> None:
        if selector.tenant is not None:
            for group, pool in enumerate(self.pools):
                slots = np.flatnonzero(pool.index.keyed & selector.matches(pool.retention.tenants))
                self._remove(group, slots, "forgotten_blocks")
            return
        if self.context.events is not None:
            self.context.events.add(CacheEvent("cleared", self.name))
        for group, pool in enumerate(self.pools):
            staying = pool.tags == (_NO_TAG - 1 if selector.keep_tag is None else _number(selector.keep_tag))
            slots = np.flatnonzero(~staying & (pool.tags != _NO_TAG))
            pool.tags[slots] = _NO_TAG
            self._note_gone(group, slots.data)
            if staying.any():  # Only blocks that were recovered can be of the coming weights.
                pool.index.remove(filter(None, map(pool.index.key_at, slots.tolist())))
                self._announce_found(group, cast(bytes, selector.keep_tag))
            else:
                self.context.timer.call_later(_FREE_SECONDS, pool.index.clear())
            pool.retention.release(slots.data)

    def gauges(self) -> tuple[bool, int, int]:
        used = capacity = kept = 0
        for group, pool in enumerate(self.pools):
            self._expire(group)
            size = pool.layout.config.block_bytes
            used, capacity = used + len(pool.index) * size, capacity + pool.index.capacity * size
            kept += pool.retention.kept * size
        self.stats.counts["kept_bytes"] = kept
        return True, used, capacity

    def check_integrity(self) -> None:
        for pool in self.pools:
            pool.check_integrity()

    @abstractmethod
    def _blocks(self, group: int, keys: list[bytes], slots: list[int]) -> Blocks:
        """These slots as the source of a copy, with what verifies them."""

    @abstractmethod
    def _fill(self, task: Task[Any], group: int, keys: list[bytes], slots: list[int], pull: Source) -> Steps[Rows]:
        """Pull blocks into reserved slots. Gives the positions that can be kept."""

    def _note_used(self, group: int, keys: list[bytes]) -> None:
        """For a tier that keeps a journal, as is `_note_gone`."""

    def _note_gone(self, group: int, slots: Sequence[int]) -> None:
        pass

    def _announce_found(self, group: int, tag: bytes) -> int:
        """Tell of the blocks of these weights that an earlier process stored. Returns how many they are."""
        self._expire(group)
        pool = self.pools[group]
        slots = np.flatnonzero(pool.index.keyed & (pool.tags == _number(tag)))
        if self.context.events is not None:
            keys = cast(list[bytes], list(map(pool.index.key_at, slots.tolist())))
            self.context.events.add_found(self.name, group, keys)
        return len(slots)

    def _expire(self, group: int) -> None:
        if self.pools[group].retention.next_expiry < math.inf:
            self._remove(group, self.pools[group].retention.expired(), "expired_blocks")

    def _trim(self, group: int, tenant: int, room: int) -> None:
        self._remove(group, self.pools[group].retention.excess(tenant, room), "evicted_blocks")

    def _remove(self, group: int, slots: Slots, counter: str) -> None:
        if len(slots):
            self.stats.counts[counter] += len(slots)
            self.discard(group, cast(list[bytes], list(map(self.pools[group].index.key_at, slots.tolist()))))

    def _reserve(self, group: int, count: int, tenant: int = NO_TENANT) -> list[int]:
        slots, evicted = self.pools[group].index.reserve(count)
        self.pools[group].retention.reserve(slots, tenant)
        self.stats.counts["evicted_blocks"] += len(evicted)
        self._removed(group, evicted)
        return slots

    def _insert(self, group: int, keys: list[bytes], labels: Labels, rows: Rows, slots: list[int]) -> None:
        pool = self.pools[group]
        offered: Sequence[int | None] = slots
        if len(rows) < len(keys):
            offered = list(map(dict(zip(rows, slots, strict=True)).get, range(len(keys))))
        if len(reused := pool.index.insert(keys, offered)):
            pool.retention.shield.reused(reused)
        held, places = (rows, slots) if len(rows) == len(keys) else pool.find(keys)
        grown = pool.retention.label(batch(places), labels if len(held) == len(keys) else labels[batch(held)])
        self._note_used(group, keys)
        if self.context.events is not None:
            for _, neighbours in groupby(enumerate(rows), lambda pair: pair[1] - pair[0]):
                run = [row for _, row in neighbours]
                parent = keys[run[0] - 1] or None if run[0] else None
                self.context.events.add(CacheEvent("stored", self.name, tuple(at(keys, run)), parent, group))
        for tenant in grown:
            self._trim(group, tenant, 0)

    def _removed(self, group: int, gone: list[tuple[bytes, int]]) -> None:
        if not gone:
            return
        self._note_gone(group, slots := [slot for _, slot in gone])
        self.pools[group].retention.release(slots)
        if self.context.events is not None:
            self.context.events.add(CacheEvent("removed", self.name, tuple(key for key, _ in gone), None, group))


def _number(key: bytes) -> int:
    """The tag that a key ends with."""
    return int.from_bytes(key[-3:], "little")
