"""The cache's policy: which tier a block goes to, and which it comes from.

- A store goes to the first tier. What does not fit there also goes straight to the next.
- A store is dropped if the queue is full, or if the piece of its request that it continues was lost.
- Whatever lands in a tier is written through to the tiers below it, in the background. A remote one that has fallen
  far behind is left out.
- A load takes each block from the first tier that has it, and then promotes the hit to the first tier.
- A block takes its labels with it from tier to tier.
- A flush brings the local durable tiers whatever only the others hold.
- A tier that fails or hangs is skipped while its circuit breaker is open.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakValueDictionary

import numpy as np

from blockmgr.cache.groups import Offers, first_offered
from blockmgr.cache.inflight import InFlight, released_within
from blockmgr.cache.labels import Labels, Terms
from blockmgr.cache.locations import CacheRequest, Locations
from blockmgr.cache.pieces import StoreEnds
from blockmgr.cache.tasks import Steps, Task, TaskOptions
from blockmgr.cache.tiers.base import Blocks, Epoch, Rows, Selector, Tier, TierContext, at
from blockmgr.cache.transfers import LoadHandle, TierTransfer
from blockmgr.errors import ClosedError, StorageError, TransferTimeoutError
from blockmgr.runtime.handle import RELEASE_SECONDS, TransferHandle, completion_of, finished

T = TypeVar("T")

_log = logging.getLogger(__name__)

_BACKLOG_SHARE = 0.5  # Of a tier. Blocks that wait for a remote one are pinned, and leave no room for new ones.


class PinnedHit(NamedTuple):
    releases: list[Callable[[], object]]
    sources: list[tuple[str, int]]


_NO_PIN = PinnedHit([], [])


class TierChain:
    """Owns the tiers, the named pins, and the ends of recent stores.

    Any thread calls the public methods, and only `delete` and `close` wait. The others run under `lock`.
    """

    def __init__(self, context: TierContext, queue_bytes: int) -> None:
        self.context, self.lock, self.groups, self.tiers = context, context.lock, context.groups, context.tiers
        self.pins: dict[str, PinnedHit] = {}
        self.work = InFlight(context)
        self._queue_bytes, self._deletions = queue_bytes, 0
        self._ends = [StoreEnds() for _ in self.groups.rules]
        self._pending: WeakValueDictionary[int, Labels] = WeakValueDictionary()  # Labels that no write has yet.

    # Lookups

    def look_up(
        self, request: CacheRequest, read: Callable[[Locations], T], *, prefix: bool = True
    ) -> TransferHandle[T]:
        """What `read` makes of where the blocks are. It runs under the lock, unless the lookup is cancelled first."""

        def steps(task: Task[T]) -> Steps[T]:
            found = yield from self._search(task, request, prefix=prefix)
            if task.stopped:
                raise ClosedError("the BlockManager was closed during the lookup")
            return read(found)

        with self.lock:
            if not self._remote():
                return finished(read(self._find(request)))
        return self.work.run(steps).handle

    def pin(self, name: str, found: Locations, hit: int) -> None:
        """Keep a hit's blocks in the first tier that has each. The caller holds the lock."""
        releases = [
            tier.pin(group, at(found.keys[group], rows)).release
            for group, needed in enumerate(self.groups.needed(hit))
            for tier, rows in found.locate(group, needed)
        ]
        self.unpin(name)
        self.pins[name] = PinnedHit(releases, found.sources(hit))

    def unpin(self, name: str) -> None:
        with self.lock:
            for release in self.pins.pop(name, _NO_PIN).releases:
                release()

    def sources(self, name: str) -> list[tuple[str, int]]:
        return list(self.pins.get(name, _NO_PIN).sources)

    def unkeep(self) -> None:
        with self.lock:
            self._ends = [StoreEnds() for _ in self._ends]
            for tier in self.tiers:
                tier.unkeep()
            for labels in [*self._pending.values(), *(write.labels for write in self.work.writes)]:
                assert labels is not None
                labels["keep"] = False

    def discard(self, request: CacheRequest, first: int) -> None:
        """Evict a request's blocks from the local tiers, from the key `first` on, except those that are kept."""
        with self.lock:
            for tier, (group, keys) in product(self.context.local_tiers(), enumerate(request.keys)):
                pin = tier.pin(group, keys := keys[first // self.groups.rules[group].stride :])
                rows = np.asarray(pin.rows, np.intp)[~pin.labels()["keep"]].tolist() if pin.labels else pin.rows
                pin.release()
                tier.discard(group, at(keys, rows))

    def _find(self, request: CacheRequest) -> Locations:
        return Locations(self.groups, request).search(self.context.local_tiers())

    def _search(self, task: Task[Any], request: CacheRequest, *, prefix: bool = True) -> Steps[Locations]:
        """Ask the remote tiers, all at once, for what the local ones lack. They get half of the task's time."""
        found = self._find(request)
        if request.epoch.over or not (remote := self._remote()) or self.groups.is_whole(found.held):
            return found
        wanted = [~mask for mask in found.held]
        asked = {tier: tier.lookup(request.keys, wanted, prefix=prefix) for tier in remote}
        yield from task.wait(list(asked.values()), task.options.remaining / 2)
        answers = {tier: completion_of(handle).result for tier, handle in asked.items()}
        return Locations(self.groups, request).search(self.context.usable(), answers)

    def _remote(self) -> list[Tier]:
        """Nobody else has the keys of weights that have no name."""
        return [tier for tier in self.context.usable() if tier.remote and not self.context.options.naming().private]

    # Stores

    def store(self, request: CacheRequest, ids: list[Offers], stream: Any, local: bool = False) -> TransferHandle[int]:
        timeout = self.work.patience(self.groups.nbytes(request.keys))
        options = TaskOptions(timeout, stream, background=True, offload=True, local=local)
        return self.work.run(partial(self._store, request, ids), options).handle

    def _store(self, request: CacheRequest, ids: list[Offers], task: Task[int]) -> Steps[int]:
        if request.epoch.over:
            return 0
        pieces = list(enumerate(zip(request.keys, ids, map(first_offered, ids), strict=True)))
        behind_hole = any(self._is_lost(group, keys[first - 1]) for group, (keys, _, first) in pieces if first)
        admit = self.work.queued_bytes < self._queue_bytes and not behind_hole
        writes: list[TierTransfer] = []
        dropped = 0
        for group, (keys, offered, first) in pieces:
            start, terms = self._settled(group, keys, first, request.terms), request.terms
            labels = terms._replace(keep=terms.keep // self.groups.rules[group].stride - start).labels(
                len(keys) - start
            )
            dropped += self._place(task, group, keys[start:], offered[start:], labels, writes, admit)
        self.context.counts["dropped_blocks"] += dropped
        yield from task.wait([write.handle for write in writes])
        yield from self._announce(task, writes)
        if dropped or not all(write.whole for write in writes):
            found = self._find(request)
            for write in writes:
                if write.tier.remote and write.whole:  # Such a tier does not know what it holds without asking.
                    found.held[write.group] |= list(map(set(write.keys).__contains__, request.keys[write.group]))
            return 0 if request.epoch.over else found.accepted(ids)
        return 0 if request.epoch.over else request.length

    def _is_lost(self, group: int, key: bytes) -> bool:
        """Whether an earlier store ended with a block that all later ones need, and it was dropped or evicted."""
        if self.groups.rules[group].reach is not None or key not in self._ends[group]:
            return False
        tiers = [tier for tier in self.context.usable() if tier.writable]
        return not any(
            tier.remote or tier.contains(group, [key])[0] or key in self.work.arriving[tier, group] for tier in tiers
        )

    def _settled(self, group: int, keys: list[bytes], first: int, terms: Terms) -> int:
        """How many leading keys earlier stores have seen to. This one offers blocks from the row `first` on."""

        def is_piece(parent: bytes, count: int) -> bool:
            return all(tier.is_piece(group, parent, count) for tier in self.context.local_tiers())

        if not (start := self._ends[group].resume(keys, terms, is_piece)):
            return 0
        tiers = [tier for tier in self.context.local_tiers() if tier.gauges()[0]]
        # A tier that the request outgrows must see all keys, or it would evict the beginning.
        roomy = all(tier.room(group, keys, len(keys) - start, terms.tenant) == len(keys) - start for tier in tiers)
        for top in tiers[:1] if first <= start else ():
            # If the earlier store's last block were stored again by itself, nothing would tie it to its prefix.
            if self.work.lacking(top, group, keys, [start])[0] or not top.contains(group, keys[first:start]).all():
                return 0
        return start if roomy else 0

    def _place(
        self,
        task: Task[int],
        group: int,
        keys: list[bytes],
        offered: Offers,
        labels: Labels,
        writes: list[TierTransfer],
        admit: bool,
    ) -> int:
        """Go down the tiers until every offered block has a place. Returns how many found none."""
        rows: Rows = range(len(keys))
        if None in offered:
            rows = [row for row in rows if offered[row] is not None]
        engine = Blocks(self.groups.layouts[group], cast(list[int], offered))
        homeless, before = rows, len(writes)
        for tier in self.context.local_tiers() if task.options.local else self.context.usable():
            if tier.is_erasing():  # A write-through can wait for that, but the engine needs its blocks back.
                continue
            lacking, joined = self.work.lacking(tier, group, keys, rows)
            if len(writes) == before:
                self.context.counts["merged_blocks"] += len(joined)
            options = TaskOptions(**vars(task.options))
            own = self._write(task, engine, tier, group, keys, lacking, labels, options) if admit else []
            writes += [*set(joined), *own]
            self._label_after(joined, keys, labels)
            if not own:
                tier.touch(group, keys, labels)
            homeless = list(set(lacking[sum(len(write.keys) for write in own) :]).intersection(homeless))
            if not homeless:
                if not own:
                    self._write_through(task, tier, group, keys, labels)
                break
        return len(homeless)

    def _write(
        self,
        task: Task[Any],
        source: Blocks | Tier,
        tier: Tier,
        group: int,
        keys: list[bytes],
        rows: Rows,
        labels: Labels,
        options: TaskOptions | None = None,
    ) -> list[TierTransfer]:
        """The transfer into a tier of as many rows as fit, if any do. With no options, it outlives `task`."""
        if not rows or not (rows := rows[: tier.room(group, keys, len(rows), labels["tenant"].item(rows[0]))]):
            return []

        def steps(write: TierTransfer) -> Steps[Rows]:
            if stored := (yield from self.work.write(write, source, tier, keys, rows, labels)):
                self._write_through(write, tier, group, keys, labels)
            return stored

        slower = max(source, tier, key=self.tiers.index) if isinstance(source, Tier) else tier
        return [self.work.transfer(task, slower, group, at(keys, rows), options, steps)]

    def _write_through(self, task: Task[Any], tier: Tier, group: int, keys: list[bytes], labels: Labels) -> None:
        """Copy what a tier holds of these keys to each tier below it. Only an engine's store goes on to remote ones."""
        spreads = task.options.offload and not task.options.local
        below = [lower for lower in self.context.usable(after=tier) if spreads or not lower.remote]
        rows = np.flatnonzero(tier.contains(group, keys)).tolist() if below else []
        for lower in below:
            lacking, joined = self.work.lacking(lower, group, keys, rows)
            self._label_after(joined if task.options.offload else [], keys, labels)
            if lower.remote and self.work.arriving_bytes(lower) > tier.gauges()[2] * _BACKLOG_SHARE:
                if all(each.remote for each in below):  # Otherwise a local tier below offers them again.
                    self.context.counts["dropped_blocks"] += len(lacking)
                lacking = []
            if not self._write(task, tier, lower, group, keys, lacking, labels.copy()) and task.options.offload:
                lower.touch(group, keys, labels)

    def _label_after(self, joined: list[TierTransfer], keys: list[bytes], labels: Labels) -> None:
        """A store may ask for more than the writes that it joins. Their blocks get that when they have landed."""

        def label(group: int) -> None:
            for tier in self.context.local_tiers():
                tier.touch(group, keys, labels)
                self._label_after(self.work.lacking(tier, group, keys, range(len(keys)))[1], keys, labels)

        for write in set(joined):
            assert write.labels is not None
            if labels["keep"].any() or labels["expires"].max() > write.labels["expires"].min():
                self._pending[id(labels)] = labels
                write.on_release(partial(label, write.group))

    def _announce(self, task: Task[Any], writes: list[TierTransfer]) -> Steps[None]:
        remote = self._remote()
        # Failed writes too: one may have placed its blocks, and a later store would skip them.
        if remote and (keys := [key for write in writes for key in write.keys]):
            yield from task.wait([tier.announce(keys) for tier in remote], task.options.remaining)

    # Loads

    def load(self, request: CacheRequest, ids: list[Offers], pin: str | None, options: TaskOptions) -> LoadHandle:
        task: Task[int] = Task(self.lock, self.context.timer, options)
        handle = LoadHandle(task.state, self.groups.layers, request.epoch)
        self.work.start(task, self._load(task, request, ids, pin, handle))
        return handle

    def _load(
        self, task: Task[int], request: CacheRequest, ids: list[Offers], pin: str | None, handle: LoadHandle
    ) -> Steps[int]:
        pinned = [] if pin is None else self.pins.pop(pin, _NO_PIN).releases
        undeleted, tops, promotions = self.context.undeleted, self._top(), {}
        try:
            yield from task.wait(self.work.prefetches(request.keys), task.options.remaining / 2)
            found = yield from self._search(task, request)
            hit = found.hit(ids)
            needed, reads = self.groups.needed(hit), {}
            handle.expect(needed, request.keys, self.groups.layouts)
            for group, keys in enumerate(request.keys):
                engine = Blocks(
                    self.groups.layouts[group], cast(list[int], ids[group]), on_copy=partial(handle.add, group)
                )
                for tier, rows in found.locate(group, needed[group]):
                    into = engine.take(rows)
                    if promoted := tops and tier not in tops and tier.writable:
                        labels = _fetched(request, group, rows)
                        into = into._replace(sink=(labels, np.asarray(rows, np.intp)))
                    steps = partial(self.work.read, into=into)
                    reads[read := self.work.transfer(task, tier, group, at(keys, rows), task.options, steps)] = rows
                    if promoted:
                        promotions[read], self._pending[id(labels)] = (rows, labels), labels
        finally:
            for release in pinned:
                release()
        yield from task.wait([finished(None)])  # The copies start here, and run beside the bookkeeping.
        for tier, (group, used) in product(self.context.usable(), enumerate(needed)):
            tier.touch(group, request.keys[group][used.start : used.stop])
        yield from task.wait([read.handle for read in reads])
        if request.epoch.over:
            return 0
        for read in reads:
            read.tier.stats.counts["hit_blocks"] += len(read.state.result or ())
        if not all(read.whole for read in reads):
            arrived = Locations(self.groups, request)
            for read, rows in reads.items():
                arrived.held[read.group][at(rows, read.state.result or ())] = True
            hit = arrived.hit()
        if writes := [] if undeleted.over else list(self._promote(task, request, ids, promotions, handle)):
            yield from task.wait([write.handle for write in writes])
            if any(read.tier.remote for read in promotions):
                yield from self._announce(task, writes)
        return 0 if request.epoch.over else hit

    def _promote(
        self,
        task: Task[int],
        request: CacheRequest,
        ids: list[Offers],
        reads: dict[TierTransfer, tuple[Rows, Labels]],
        handle: LoadHandle,
    ) -> Iterator[TierTransfer]:
        """Copy what a lower tier has put in the engine's blocks on to the first tier, so that it is read once."""
        for top, (read, (rows, labels)) in product(self._top(), reads.items()):
            if read.whole and not task.stopped:
                group, keys = read.group, request.keys[read.group]
                # Its digests are checked again, since an engine that waits by layer is at work on the blocks by now.
                source = handle.delivered(group, Blocks(self.groups.layouts[group], cast(list[int], ids[group])))
                lacking, _ = self.work.lacking(top, group, keys, rows)
                yield from self._write(task, source, top, group, keys, lacking, labels, task.options)

    def prefetch(self, request: CacheRequest, timeout: float) -> TransferHandle[int]:
        return self.work.run(partial(self._prefetch, request), TaskOptions(timeout)).handle

    def _prefetch(self, request: CacheRequest, task: Task[int]) -> Steps[int]:
        # A corrupt block fails its whole copy. The second round fetches the hit that is left without it.
        undeleted = self.context.undeleted
        for _ in range(2) if self._top() else ():
            found = yield from self._search(task, request)
            if undeleted.over:
                break
            own, joined = self._fetch(task, request, found)
            yield from task.wait([write.handle for write in own])
            yield from task.wait([write.handle for write in joined], task.options.remaining)
            yield from self._announce(task, own)
            if task.options.remaining <= 0 or task.stopped or all(write.state.result for write in own):
                break
        return Locations(self.groups, request).search(self._top()).hit()

    def _fetch(
        self, task: Task[int], request: CacheRequest, found: Locations
    ) -> tuple[list[TierTransfer], set[TierTransfer]]:
        """Bring a hit into the first tier. Returns those transfers, and others that were doing so already."""
        own, joined = [], set[TierTransfer]()
        for top, (group, needed) in product(self._top(), enumerate(self.groups.needed(found.hit()))):
            lacking, others = self.work.lacking(top, group, found.keys[group], needed)
            joined.update(others)
            for tier, rows in found.locate(group, lacking):
                labels = _fetched(request, group, rows)
                own += self._write(task, tier, top, group, found.keys[group], rows, labels, task.options)
        return own, joined

    def _top(self) -> list[Tier]:
        """The tier to promote to, if there is one: the first, if it is memory and in use."""
        return [tier for tier in self.tiers[:1] if not tier.durable and tier in self.context.local_tiers()]

    # Flushing, clearing and closing

    def flush(self) -> TransferHandle[None]:
        return self.work.run(self._flush).handle

    def _flush(self, task: Task[None]) -> Steps[None]:
        # A store is followed by its write-through. Stores that begin meanwhile are not waited for.
        for _ in range(2):
            yield from task.wait([write.handle for write in self.work.writes])
        # A durable tier may have evicted blocks, or missed them while its breaker was open.
        targets = [tier for tier in self.tiers if tier.durable and not tier.remote]
        for _ in range(2):  # A `forget` voids a write that has other tenants' blocks too.
            writes = [write for tier in targets for write in self._catch_up(task, tier)]
            yield from task.wait([write.handle for write in writes])
            if not any(write.epoch.over for write in writes):
                break
        yield from self._sync(task)
        for write in writes:
            if isinstance(error := write.state.error, StorageError):
                raise error
            if error is not None or (write.stopped and not write.epoch.over):
                raise StorageError(f"cannot write blocks to the {write.tier.name} tier: {error or 'it is stuck'}")

    def _catch_up(self, task: Task[None], target: Tier) -> Iterator[TierTransfer]:
        for tier, group in product(self.tiers, range(len(self.groups.layouts))):
            held = [] if tier.durable else tier.held(group)
            rows, joined = self.work.lacking(target, group, held, range(len(held)))
            yield from {write for write in joined if not write.options.offload}
            if rows:
                kept = target.pin(group, held)
                unrelated = [key for row in rows for key in (held[row], b"")]
                labels = Terms().labels(len(unrelated))
                yield from self._write(task, tier, target, group, unrelated, range(0, len(unrelated), 2), labels)
                kept.release()

    def drop(self, selector: Selector) -> list[TierTransfer]:
        """Drop blocks from every tier, and void their work in flight. Returns the writes among that."""
        with self.lock:
            writes = self.work.void(selector)
            if selector.tenant is None:
                self._ends = [StoreEnds() for _ in self._ends]
            for tier in self.tiers:
                tier.drop(selector)
            return writes

    def delete(self, selector: Selector) -> None:
        """Drop blocks, and wait until their bytes are gone. Meanwhile none moves up from a tier that still has it."""
        try:
            with self.lock:
                self._deletions += 1
                self.context.undeleted.over = True
                writes, tiers = self.drop(selector), list(self.tiers)
                # Their slots may still have the bytes of such blocks, which were evicted for them.
                others = [write for write in self.work.writes.difference(writes) if not write.tier.remote]
            for write in writes:
                write.stop()
            stuck = not (released_within(writes, RELEASE_SECONDS) and released_within(others, self.work.patience()))
            with contextlib.ExitStack() as steps:  # One that fails does not hold up the others.
                steps.callback(lambda: self.work.run(self._sync).handle.wait())
                for tier in reversed(tiers):
                    steps.callback(tier.purge, selector)
            if stuck and selector.tenant is not None:
                raise TransferTimeoutError("a store is stuck, and its blocks are erased only when it ends; try again")
            if stuck:
                _log.warning("a store was stuck during the clear, and its blocks are erased only when it ends")
        finally:
            with self.lock:
                self._deletions -= 1
                self.context.undeleted = Epoch(over=self._deletions > 0)

    def _sync(self, task: Task[None]) -> Steps[None]:
        flushes, limit = {tier: tier.flush() for tier in self.tiers}, 2 * self.work.patience()
        yield from task.wait(list(flushes.values()), limit)
        if task.stopped:
            raise ClosedError("the BlockManager was closed during the flush")
        for tier, flush in flushes.items():
            if not flush.done():
                raise TransferTimeoutError(f"the {tier.name} tier did not flush in {limit:g} s; try again")
            flush.wait()

    def close(self) -> None:
        """End what is in flight, and close the tiers."""
        with contextlib.ExitStack() as closing:
            with self.lock:
                while self.tiers:
                    closing.callback(self.tiers.pop(0).close)
                self.pins.clear()
            self.work.close()


def _fetched(request: CacheRequest, group: int, rows: Rows) -> Labels:
    """Labels for a request whose blocks at `rows` move up, until their tier reports. Its other blocks keep theirs."""
    labels = Terms().labels(len(request.keys[group]))
    labels[np.asarray(rows, np.intp)] = request.terms.labels(1)
    return labels
