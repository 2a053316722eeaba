"""An allocator and prefix cache over the engine's own blocks, for engines that have none."""

from __future__ import annotations

import contextlib
import operator
import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from blockmgr.cache.eviction import BlockIndex
from blockmgr.cache.keys import Keys
from blockmgr.cache.manager import BlockManager
from blockmgr.errors import BlockIdError, CapacityError, ConfigError, TransferTimeoutError
from blockmgr.runtime.entry import entry_point
from blockmgr.runtime.handle import TransferHandle, finished, seconds
from blockmgr.runtime.wakeup import Wakeup

_Run: TypeAlias = tuple[list[bytes], list[int | None]]  # Keys that continue each other, and their blocks.


class BlockPool:
    """Owns the block ids of a manager's layout, and hands them out. Any thread may use it.

    Each id that a method returns carries one reference, which `release` gives back. A block is reused only when no
    reference is left and no transfer touches it. A committed block can be shared until then, and is never written.
    """

    @entry_point
    def __init__(self, cache: BlockManager, *, eviction: str = "adaptive") -> None:
        group = cache.groups[0]
        if len(cache.groups) > 1 or group.window is not None or group.state:
            raise ConfigError("a pool serves one layout with no window or state; allocate other groups in the engine")
        self.num_blocks: int = group.layout.config.num_blocks
        """The ids run from 0 to this, less one."""
        self._cache = cache
        self._index = BlockIndex(self.num_blocks, eviction)  # a reference is a pin there, and so is a transfer
        self._references: Counter[int] = Counter()
        self._parents: list[bytes | None] = [None] * self.num_blocks
        self._tenants: list[int | None] = [None] * self.num_blocks
        self._epochs = cache._context.epoch, cache._context.undeleted
        self._lock = threading.RLock()  # Never held across a call to the manager, whose callbacks take it.
        self._waiters: list[Wakeup] = []

    @property
    def available(self) -> int:
        """How many blocks have no reference, and so can be allocated."""
        return self.num_blocks - len(self._references)

    @entry_point(undo="release")
    def allocate(self, count: int, *, timeout: float = 30.0) -> list[int]:
        """Blocks to write into: all `count`, or CapacityError. Evicted blocks that no tier holds are stored first."""
        if isinstance(count, bool) or not hasattr(count, "__index__") or count < 0:
            raise ConfigError(f"count is {count!r:.80}; give a number of blocks, 0 or more")
        return self._allocate(operator.index(count), time.monotonic() + seconds(timeout))

    @entry_point(undo="release")
    def share(self, keys: Sequence[bytes]) -> list[int]:
        """The blocks of the leading keys that are in the pool. Nothing is copied."""
        keys = self._current(keys)
        with self._lock:
            found = keys[: self._index.match(keys)]
            ids = list(map(self._index.slots.__getitem__, found))
            self._index.pin(ids)
            self._index.touch(found)
            self._references.update(ids)
        return ids

    @entry_point(undo="release")
    def onboard(self, keys: Sequence[bytes], *, timeout: float = 30.0) -> list[int]:
        """As `share`, followed by the blocks that the tiers hold, as far as they fit, arrive in time and verify."""
        deadline = time.monotonic() + seconds(timeout)
        keys, pin = self._current(keys), f"pool-{id(self)}-{threading.get_ident()}"
        ids, kept = self.share(keys), 0
        try:
            good = len(ids)
            with contextlib.suppress(CapacityError, TransferTimeoutError):
                # The pin keeps the hit in its tier while the blocks evicted to make room are stored there.
                ids += self._allocate(min(self._cache.match(keys[good:], pin=pin), self.available), deadline)
                if new := ids[good:]:
                    left = max(deadline - time.monotonic(), 0)
                    good += self._hold(new, self._cache.load(keys[good : len(ids)], new, pin=pin, timeout=left)).wait()
                    self._publish(keys[:good], ids[:good])
            kept = good
        finally:
            self.release(ids[kept:])
            self._cache.unpin(pin)
        return ids[:kept]

    @entry_point
    def retain(self, block_ids: Iterable[int]) -> None:
        """Add a reference to blocks that have one, as when a request forks."""
        with self._lock:
            ids = self._referenced(block_ids)
            self._index.pin(ids)
            self._references.update(ids)

    @entry_point
    def commit(self, keys: Sequence[bytes], block_ids: Iterable[int], *, stream: Any = None) -> TransferHandle[int]:
        """Declare a request's full blocks, from its first, as written. They can be shared at once.

        They are stored in the tiers in the background. The result is that store's handle, and need not be waited for.
        """
        with self._lock:
            ids = self._referenced(block_ids)
        if len(keys) != len(ids) or len(set(ids)) != len(ids):
            raise BlockIdError(f"{len(keys)} keys need as many different blocks, not {ids!r:.80}; pass the full ones")
        if not (keys := self._current(keys)):
            return finished(0)
        self._publish(keys, ids)
        return self._hold(ids, self._cache.store(keys, ids, stream=stream))

    @entry_point
    def release(self, block_ids: Iterable[int]) -> None:
        """Give back one reference to each block. This may be called while a store still reads them."""
        with self._lock:
            ids = self._referenced(block_ids)
            for block in ids:
                self._references[block] -= 1
                if not self._references[block]:
                    del self._references[block]
            self._unpin(ids)

    @entry_point
    def clear(self) -> None:
        """Forget every committed block, here and in the tiers. References stay valid."""
        self._cache.clear()

    @entry_point
    def check_integrity(self) -> None:
        """Raise AssertionError if the bookkeeping contradicts itself. For an engine's tests."""
        with self._lock:
            self._index.check_integrity()
            for block, count in self._references.items():
                assert 0 < count <= self._index.pins(block), f"block {block} has a reference without a pin"

    def _allocate(self, count: int, deadline: float) -> list[int]:
        self._follow_cache()
        woken = Wakeup()
        while (taken := self._take(count, woken)) is None:
            if not woken.wait(deadline - time.monotonic()):
                raise TransferTimeoutError("the free blocks are still being copied; try again, or wait longer")
        ids, evicted = taken
        try:
            for store in [self._offload(keys, blocks) for keys, blocks in evicted]:
                store.wait_released(max(deadline - time.monotonic(), 0))
        except BaseException:
            self.release(ids)
            raise
        return ids

    def _take(self, count: int, woken: Wakeup) -> tuple[list[int], list[_Run]] | None:
        """New blocks, and what they held. None while transfers hold too many; `woken` then hears of a change."""
        with self._lock:
            if count > self.available:
                raise CapacityError(
                    f"{count} blocks are needed, but {self.available} of {self.num_blocks} have no reference; "
                    "release a request first"
                )
            if count > self._index.available:
                self._waiters.append(woken)
                return None
            ids, evicted = self._index.reserve(count)
            self._references.update(ids)
            return ids, self._runs(evicted)

    def _current(self, keys: Sequence[bytes]) -> Sequence[bytes]:
        """The keys in the manager's spelling, or none if they were made under other weights."""
        self._follow_cache()
        keys = self._cache.bind(keys)
        return keys if self._cache.is_current(keys) else []

    def _follow_cache(self) -> None:
        """Forget the committed blocks if the weights have changed or the cache has deleted any."""
        with self._lock:
            if any(epoch.over for epoch in self._epochs):
                self._epochs = self._cache._context.epoch, self._cache._context.undeleted
                self._index.clear()

    def _referenced(self, block_ids: Iterable[int]) -> list[int]:
        try:
            ids = list(map(operator.index, block_ids))
        except TypeError:
            raise BlockIdError(f"block ids are {block_ids!r:.80}; give a list of whole numbers") from None
        for block, count in Counter(ids).items():
            if count > self._references[block]:
                raise BlockIdError(f"block {block} has {self._references[block]} references; was it released already?")
        return ids

    def _publish(self, keys: Sequence[bytes], ids: list[int]) -> None:
        with self._lock:
            before = list(map(self._index.key_at, ids))
            for key, old, block in zip(keys, before, ids, strict=True):
                if old not in (None, key):
                    raise BlockIdError(f"block {block} is committed under another key; allocate a new one to write in")
            self._index.insert(keys, [None if old else block for old, block in zip(before, ids, strict=True)])
            for block, parent in zip(ids, [None, *keys], strict=False):
                self._parents[block], self._tenants[block] = parent, getattr(keys, "tenant", None)

    def _runs(self, evicted: list[tuple[bytes, int]]) -> list[_Run]:
        """Evicted blocks, which come tail first, as runs. Each starts at its parent, for the tiers to link it."""
        runs: list[_Run] = []
        for key, block in reversed(evicted):
            parent = self._parents[block]
            if not runs or runs[-1][0][-1] != parent:
                start = Keys([] if parent is None else [parent], tenant=self._tenants[block])
                runs.append((start, [None] * len(start)))
            runs[-1][0].append(key)
            runs[-1][1].append(block)
        return runs

    def _offload(self, keys: list[bytes], blocks: list[int | None]) -> TransferHandle[int]:
        if not self._cache.is_current(keys):
            return finished(0)
        held = self._cache.contains(keys)
        missing = [None if there else block for there, block in zip(held, blocks, strict=True)]
        if blocks[0] is None and not held[0]:  # The parent is still in the pool, so these lie behind no hole.
            keys, missing = keys[1:], missing[1:]
        if not (read := [block for block in missing if block is not None]):
            return finished(0)
        return self._hold(read, self._cache.store(keys, missing))

    def _hold(self, ids: list[int], handle: TransferHandle[int]) -> TransferHandle[int]:
        """Keep referenced blocks from reuse until a transfer has let go of them."""
        with self._lock:
            self._index.pin(ids)
        handle.add_done_callback(lambda _: self._unpin(ids), released=True)
        return handle

    def _unpin(self, ids: list[int]) -> None:
        with self._lock:
            self._index.unpin(ids)
            while self._waiters:
                self._waiters.pop().ring()
