"""The cache's policy: which tier a block goes to, and which it comes from.

- A store goes to the first tier. What does not fit there also goes straight to the next.
- Whatever lands in a tier is written through to the tiers below it, in the background.
- A load takes each block from the first tier that has it, and then promotes the hit to the first tier.
- A flush brings the durable tiers whatever only the others hold.
- A tier that fails or hangs is skipped while its circuit breaker is open.
"""

from __future__ import annotations

import contextlib
import copy
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from blockmgr.cache.breaker import CircuitBreaker
from blockmgr.cache.events import EventQueue
from blockmgr.cache.groups import Groups, Mask, Offers
from blockmgr.cache.inflight import InFlight
from blockmgr.cache.locations import Locations
from blockmgr.cache.metrics import CACHE_COUNTERS, CACHE_GAUGES, Snapshot
from blockmgr.cache.tasks import Steps, Task, TaskOptions
from blockmgr.cache.tiers.base import Blocks, Rows, Selector, Source, Tier, TierContext, TierOptions, at
from blockmgr.cache.transfers import LoadHandle, LoadProgress, TierTransfer
from blockmgr.errors import ClosedError, StorageError, TransferCancelledError, TransferTimeoutError
from blockmgr.runtime.handle import TransferHandle, completion_of
from blockmgr.transfer.engine import TransferEngine

Answers: TypeAlias = dict[Tier, TransferHandle[list[Mask]]]

_log = logging.getLogger(__name__)

_FAILURES_TO_FORGET = 3  # Blocks whose read keeps failing lie on a bad spot.


class CacheRequest(NamedTuple):
    """The keys of each layer group's blocks. A request is void once the chain has left its `epoch`."""

    keys: list[list[bytes]]
    epoch: int


class TierChain:
    """Owns the tiers, the fastest first, with their breakers, and the named pins.

    Any thread calls the public methods, and only `open` and `close` wait. The others run under `lock`.
    """

    def __init__(
        self, groups: Groups, options: TierOptions, engine: TransferEngine, queue_bytes: int, events: EventQueue | None
    ) -> None:
        self.lock = threading.RLock()
        self._counts = dict.fromkeys(CACHE_COUNTERS | CACHE_GAUGES, 0)
        self.context = TierContext(groups, options, engine, self.lock, events, self._counts, self._local, self._fail)
        self.groups = groups
        self.tiers: list[Tier] = []
        self.breakers: dict[Tier, CircuitBreaker] = {}
        self.pins: dict[str, list[Callable[[], object]]] = {}
        self.epoch = 0
        self._queue_bytes = queue_bytes
        self.work = InFlight(self.lock)

    def open(self, kind: type[Tier]) -> None:
        """Add a tier below the others, unless the options leave it out."""
        if (tier := kind.open(self.context)) is not None:
            with self.lock:
                self.breakers[tier] = CircuitBreaker()
                self.tiers.append(tier)

    # Lookups

    def ask(self, request: CacheRequest, *, prefix: bool = True, patient: bool = False) -> Answers:
        """Ask the remote tiers, all at once, for what the local ones lack."""
        with self.lock:
            if request.epoch != self.epoch or not (remote := self._remote()):
                return {}
            held = self.find(request, {}).held
            if self.groups.is_whole(held):
                return {}
            wanted = [~mask for mask in held]
            return {tier: tier.lookup(request.keys, wanted, prefix=prefix, patient=patient) for tier in remote}

    def find(self, request: CacheRequest, answers: Answers, tiers: Sequence[Tier] | None = None) -> Locations:
        """Where a request's blocks are: in the local tiers now, and in the remote ones that have answered."""
        found = Locations(self.groups, request.keys)
        with self.lock:
            for tier in (self._usable() if tiers is None else tiers) if request.epoch == self.epoch else ():
                answer = completion_of(answers[tier]).result if tier in answers else None
                for group, keys in enumerate(request.keys):
                    if found.lacks(group):
                        found.add(tier, group, tier.contains(group, keys) if answer is None else answer[group])
        return found

    def match(self, request: CacheRequest, answers: Answers, pin: str | None, queried: int) -> int:
        """The hit. Under the name `pin`, its blocks are kept in the first tier that has each."""
        with self.lock:
            found = self.find(request, answers)
            hit = found.hit()
            if pin is not None:
                releases = [
                    tier.pin(group, at(request.keys[group], rows)).release
                    for group, needed in enumerate(self.groups.needed(hit))
                    for tier, rows in found.locate(group, needed)
                ]
                self.unpin(pin)
                self.pins[pin] = releases
            self._counts["queried_blocks"] += queried
            self._counts["matched_blocks"] += hit if queried else 0
        return hit

    def match_later(self, request: CacheRequest, pin: str | None, queried: int, patient: bool) -> TransferHandle[int]:
        """`match`, once the remote tiers have answered. If it is cancelled first, it pins nothing."""

        def steps(task: Task[int]) -> Steps[int]:
            answers = self.ask(request, patient=patient)
            yield from task.wait(list(answers.values()), task.options.remaining)
            return 0 if task.stopped else self.match(request, answers, pin, queried)

        return self.work.run(steps).handle

    def unpin(self, pin: str) -> None:
        with self.lock:
            for release in self.pins.pop(pin, ()):
                release()

    def _ask_patiently(self, task: Task[Any], request: CacheRequest) -> Steps[Answers]:
        """This gets half of the task's time, which leaves the rest for what can be done without the answers."""
        answers = self.ask(request, patient=True)
        yield from task.wait(list(answers.values()), task.options.remaining / 2)
        return answers

    # Stores

    def store(self, request: CacheRequest, ids: list[Offers], count: int, stream: Any) -> TransferHandle[int]:
        options = TaskOptions(
            self.work.patience(self.groups.nbytes(request.keys)), stream, background=True, offload=True
        )
        return self.work.run(partial(self._store, request, ids, count), options).handle

    def _store(self, request: CacheRequest, ids: list[Offers], count: int, task: Task[int]) -> Steps[int]:
        if request.epoch != self.epoch:
            return 0
        admit = self.work.queued_bytes < self._queue_bytes
        writes: list[TierTransfer] = []
        dropped = sum(
            self._place(task, group, keys, offered, writes, admit)
            for group, (keys, offered) in enumerate(zip(request.keys, ids, strict=True))
        )
        self._counts["dropped_blocks"] += dropped
        yield from task.wait([write.handle for write in writes])
        yield from self._announce(task, writes)
        if request.epoch != self.epoch:
            return 0
        if dropped or not all(write.whole for write in writes):
            for mask, offered, rule in zip(self.find(request, {}).held, ids, self.groups.rules, strict=True):
                lost = (row for row, block in enumerate(offered) if block is not None and not mask[row])
                count = min(count, next(lost, count) * rule.stride)
        return count

    def _place(
        self, task: Task[int], group: int, keys: list[bytes], offered: Offers, writes: list[TierTransfer], admit: bool
    ) -> int:
        """Go down the tiers until every offered block has a place. Returns how many found none."""
        rows: Rows = range(len(keys))
        if None in offered:
            rows = [row for row in rows if offered[row] is not None]
        engine = Blocks(self.groups.layouts[group], cast(list[int], offered))

        def offload(tier: Tier, fit: Rows, write: TierTransfer) -> Steps[Rows]:
            return self._write(
                write, tier, keys, fit, lambda rows, into: self.context.copy(write, engine.take(rows), into)
            )

        homeless, before = rows, len(writes)
        for tier in self._usable():
            lacking, joined = self.work.lacking(tier, group, keys, rows)
            if len(writes) == before:
                self._counts["merged_blocks"] += len(joined)
            writes += set(joined)
            fit = lacking[: tier.room(group, keys, len(lacking))] if admit else ()
            if fit:
                options = copy.copy(task.options)
                writes.append(
                    self.work.transfer(task, tier, group, at(keys, fit), options, partial(offload, tier, fit))
                )
            else:
                tier.touch(group, keys, stored=True)
            homeless = list(set(lacking[len(fit) :]).intersection(homeless))
            if not homeless:
                if not fit:
                    self._write_through(task, tier, group, keys)
                break
        return len(homeless)

    def _write_through(
        self, task: Task[Any], tier: Tier, group: int, keys: list[bytes], origin: Tier | None = None
    ) -> None:
        """Copy what a tier holds of these keys to each tier below it, but for the one that they came from."""
        below = [lower for lower in self._usable(after=tier) if lower is not origin]
        rows = np.flatnonzero(tier.contains(group, keys)).tolist() if below else []
        for lower in below:
            if not self._copy(task, tier, lower, group, keys, self.work.lacking(lower, group, keys, rows)[0]):
                lower.touch(group, keys, stored=True)

    def _announce(self, task: Task[Any], writes: list[TierTransfer]) -> Steps[None]:
        remote = self._remote()
        # Failed writes too: one may have placed its blocks, and a later store would skip them.
        if remote and (keys := [key for write in writes for key in write.keys]):
            yield from task.wait([tier.announce(keys) for tier in remote], task.options.remaining)

    # Loads

    def load(
        self, request: CacheRequest, ids: list[Offers], pin: str | None, options: TaskOptions
    ) -> TransferHandle[int]:
        progress = LoadProgress()
        task = self.work.run(partial(self._load, request, ids, pin, progress), options)
        if not progress.all_started.ended:
            task.handle.add_done_callback(lambda _: progress.all_started.end(False))
        return LoadHandle(task.state, self.groups.layers, progress, lambda: request.epoch != self.epoch)

    def _load(
        self, request: CacheRequest, ids: list[Offers], pin: str | None, progress: LoadProgress, task: Task[int]
    ) -> Steps[int]:
        pinned = [] if pin is None else self.pins.pop(pin, [])
        try:
            yield from task.wait(
                [each.handle for each in self.work.prefetches(request.keys)], task.options.remaining / 2
            )
            found = self.find(request, (yield from self._ask_patiently(task, request)))
            hit = found.hit(ids)
            reads = self._read_hit(task, found, hit, ids, progress)
        finally:
            for release in pinned:
                release()
        yield from task.wait([read.handle for read in reads])
        if request.epoch != self.epoch:
            return 0
        for read in reads:
            read.tier.stats.counts["hit_blocks"] += len(read.state.result or ())
        for tier, (group, used) in product(self._usable(), enumerate(self.groups.needed(hit))):
            tier.touch(group, request.keys[group][used.start : used.stop])
        if not all(read.whole for read in reads):
            arrived = Locations(self.groups, request.keys)
            for read, rows in reads.items():
                arrived.held[read.group][at(rows, read.state.result or ())] = True
            hit = arrived.hit()
        if any(read.tier not in self.tiers[:1] and not read.tier.remote and not read.stopped for read in reads):
            self._promote(task, self.find(request, {}), hit, None)
        return hit

    def _read_hit(
        self, task: Task[int], found: Locations, hit: int, ids: list[Offers], progress: LoadProgress
    ) -> dict[TierTransfer, Rows]:
        def steps(into: Blocks, read: TierTransfer) -> Steps[Rows]:
            return self._guard(read.tier, partial(self._read, read, read.group, read.keys, into))

        reads, needed = {}, self.groups.needed(hit)
        whole = all(rows.stop == len(keys) for rows, keys in zip(needed, found.keys, strict=True))
        progress.expect(sum(map(len, needed)), whole)
        for group, keys in enumerate(found.keys):
            engine = Blocks(self.groups.layouts[group], cast(list[int], ids[group]), on_copy=progress.add)
            for tier, rows in found.locate(group, needed[group]):
                read = partial(steps, engine.take(rows))
                reads[self.work.transfer(task, tier, group, at(keys, rows), task.options, read)] = rows
        return reads

    def prefetch(self, request: CacheRequest, timeout: float) -> TransferHandle[int]:
        return self.work.run(partial(self._prefetch, request), TaskOptions(timeout)).handle

    def _prefetch(self, request: CacheRequest, task: Task[int]) -> Steps[int]:
        # A corrupt block fails its whole copy. The second round fetches the hit that is left without it.
        for _ in range(2) if self._top() else ():
            found = self.find(request, (yield from self._ask_patiently(task, request)))
            own, joined = self._promote(task, found, found.hit(), task.options)
            yield from task.wait([write.handle for write in own])
            yield from task.wait([write.handle for write in joined], task.options.remaining)
            yield from self._announce(task, own)
            if task.options.remaining <= 0 or task.stopped or all(write.state.result for write in own):
                break
        return self.find(request, {}, self._top()).hit()

    def _promote(
        self, task: Task[Any], found: Locations, hit: int, options: TaskOptions | None
    ) -> tuple[list[TierTransfer], set[TierTransfer]]:
        """Bring a hit into the first tier. Returns those transfers, and others that were doing so already."""
        own, joined = [], set[TierTransfer]()
        for top, (group, needed) in product(self._top(), enumerate(self.groups.needed(hit))):
            lacking, others = self.work.lacking(top, group, found.keys[group], needed)
            joined.update(others)
            for tier, rows in found.locate(group, lacking):
                own += self._copy(task, tier, top, group, found.keys[group], rows, options)
        return own, joined

    # Flushing and clearing

    def flush(self) -> TransferHandle[None]:
        return self.work.run(self._flush).handle

    def _flush(self, task: Task[None]) -> Steps[None]:
        # A store is followed by its write-through. Stores that begin meanwhile are not waited for.
        for _ in range(2):
            yield from task.wait([write.handle for write in self.work.writes])
        # A durable tier may have evicted blocks, or missed them while its breaker was open.
        writes = [write for tier in self.tiers if tier.durable for write in self._catch_up(task, tier)]
        yield from task.wait([write.handle for write in writes])
        yield from self._sync(task)
        for write in writes:
            if isinstance(error := write.state.error, StorageError):
                raise error
            if error is not None or write.stopped:
                raise StorageError(f"cannot write blocks to the {write.tier.name} tier: {error or 'it is stuck'}")

    def _catch_up(self, task: Task[None], target: Tier) -> Iterator[TierTransfer]:
        for tier, group in product(self.tiers, range(len(self.groups.layouts))):
            held = [] if tier.durable else tier.held(group)
            rows, joined = self.work.lacking(target, group, held, range(len(held)))
            yield from {write for write in joined if not write.options.offload}
            if rows:
                kept = target.pin(group, held)
                unrelated = [key for row in rows for key in (held[row], b"")]
                writes = self._copy(task, tier, target, group, unrelated, range(0, len(unrelated), 2))
                kept.release()
                yield from writes

    def drop(self, selector: Selector) -> None:
        """Void all work in flight, and drop blocks from every tier."""
        with self.lock:
            self.epoch += 1
            self.work.arriving.clear()
            for tier in self.tiers:
                tier.drop(selector)

    def sync(self) -> TransferHandle[None]:
        """Make what the tiers have stored and dropped survive a crash."""
        return self.work.run(self._sync).handle

    def _sync(self, task: Task[None]) -> Steps[None]:
        flushes, limit = {tier: tier.flush() for tier in self.tiers}, 2 * self.work.patience()
        yield from task.wait(list(flushes.values()), limit)
        if task.stopped:
            raise ClosedError("the BlockManager was closed during the flush")
        for tier, flush in flushes.items():
            if not flush.done():
                raise TransferTimeoutError(f"the {tier.name} tier did not flush in {limit:g} s; try again")
            flush.wait()

    # Moving blocks

    def _copy(
        self,
        task: Task[Any],
        origin: Tier,
        tier: Tier,
        group: int,
        keys: list[bytes],
        rows: Rows,
        options: TaskOptions | None = None,
    ) -> list[TierTransfer]:
        """The transfer between two tiers of as many rows as fit, if any do. With no options, it outlives `task`."""
        if not rows or not (rows := rows[: tier.room(group, keys, len(rows))]):
            return []
        upward = self.tiers.index(tier) < self.tiers.index(origin)

        def steps(write: TierTransfer) -> Steps[Rows]:
            def source(rows: Rows, into: Blocks) -> Steps[Rows]:
                return (self._read if upward else origin.load)(write, group, at(keys, rows), into)

            write.on_release(origin.pin(group, write.keys).release)
            return (yield from self._write(write, tier, keys, rows, source, origin))

        # The slower tier answers for a failure.
        return [self.work.transfer(task, origin if upward else tier, group, at(keys, rows), options, steps)]

    def _write(
        self, write: TierTransfer, tier: Tier, keys: list[bytes], rows: Rows, source: Source, origin: Tier | None = None
    ) -> Steps[Rows]:
        epoch = self.epoch

        def unless_void(rows: Rows, into: Blocks) -> Steps[Rows]:
            arrived = yield from source(rows, into)
            return arrived if epoch == self.epoch else ()

        with self.work.writing(write, tier):
            stored = yield from self._guard(
                write.tier, partial(tier.store, write, write.group, keys, rows, unless_void)
            )
        if stored:
            tier.stats.counts["stored_blocks"] += len(stored)
            tier.stats.record("store", len(stored) * write.block_bytes, write.options.began)
            self._write_through(write, tier, write.group, keys, origin)
        return stored

    def _read(self, read: TierTransfer, group: int, keys: list[bytes], into: Blocks) -> Steps[Rows]:
        tier = read.tier
        try:
            rows = yield from tier.load(read, group, keys, into)
        except StorageError:
            if tier in self._usable() and self.breakers[tier].failures + 1 >= _FAILURES_TO_FORGET:
                tier.discard(group, keys)
            raise
        if rows:
            tier.stats.record("load", len(rows) * read.block_bytes, read.options.began)
        return rows

    # Circuit breaking

    def _usable(self, after: Tier | None = None) -> list[Tier]:
        tiers = self.tiers if after not in self.tiers else self.tiers[self.tiers.index(after) + 1 :]
        return [tier for tier in tiers if self.breakers[tier].usable]

    def _local(self) -> list[Tier]:
        return [tier for tier in self._usable() if not tier.remote]

    def _remote(self) -> list[Tier]:
        """Nobody else has the keys of weights that have no name."""
        return [tier for tier in self._usable() if tier.remote and not self.context.options.naming().private]

    def _top(self) -> list[Tier]:
        """The tier to promote to, if there is one: the first, if it is memory and in use."""
        return [tier for tier in self.tiers[:1] if not tier.durable and tier in self._local()]

    def _guard(self, tier: Tier, steps: Callable[[], Steps[Rows]]) -> Steps[Rows]:
        epoch = self.epoch
        try:
            rows = yield from steps()
        except Exception as error:
            if isinstance(error, TransferCancelledError | ClosedError) or epoch != self.epoch:
                return ()
            self._fail(tier, error)
            raise
        if rows:
            self.breakers[tier].succeed()
        return rows

    def _fail(self, tier: Tier, why: object) -> None:
        with self.lock:
            tier.stats.counts["failures"] += 1
            if tier in self.breakers and (pause := self.breakers[tier].fail()) is not None:
                _log.warning("the %s tier's circuit breaker is open for %g s: %s", tier.name, pause, why)

    # Statistics and closing

    def snapshot(self) -> Snapshot:
        with self.lock:
            tiers = {tier.name: tier.stats.read(each.usable, *tier.gauges()) for tier, each in self.breakers.items()}
            return Snapshot(self._counts | {"queued_bytes": self.work.queued_bytes}, tiers)

    def check_integrity(self) -> None:
        with self.lock:
            for tier in self.tiers:
                tier.check_integrity()
            self.work.check_integrity()

    def close(self) -> None:
        """End what is in flight, and close the tiers."""
        with contextlib.ExitStack() as closing:
            with self.lock:
                while self.tiers:
                    closing.callback(self.tiers.pop(0).close)
                self.pins.clear()
            self.work.close()
