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
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress, product, repeat
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from blockmgr.cache import transfers
from blockmgr.cache.breaker import CircuitBreaker
from blockmgr.cache.events import EventQueue
from blockmgr.cache.groups import Groups, Mask, Offers
from blockmgr.cache.holdings import Holdings
from blockmgr.cache.metrics import CACHE_COUNTERS, CACHE_GAUGES, Snapshot
from blockmgr.cache.tasks import Steps, Task, TaskOptions
from blockmgr.cache.tiers.base import Blocks, Rows, Selector, Source, Tier, TierContext, TierOptions, at
from blockmgr.cache.transfers import LoadHandle, LoadProgress, TierTransfer
from blockmgr.errors import ClosedError, StorageError, TransferCancelledError, TransferTimeoutError
from blockmgr.runtime.handle import RELEASE_SECONDS, TransferHandle, completion_of
from blockmgr.runtime.timers import Timer
from blockmgr.transfer.deadlines import deadline_for
from blockmgr.transfer.engine import TransferEngine

T = TypeVar("T")

Answers: TypeAlias = dict[Tier, TransferHandle[list[Mask]]]

_log = logging.getLogger(__name__)

_FAILURES_TO_FORGET = 3  # Blocks whose read keeps failing lie on a bad spot.


class CacheRequest(NamedTuple):
    """The keys of each layer group's blocks. A request is void once the chain has left its `epoch`."""

    keys: list[list[bytes]]
    epoch: int


class TierChain:
    """Owns the tiers, the fastest first, with their breakers, the named pins and all work in flight.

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
        self.tasks: set[Task[Any]] = set()
        self.epoch = 0
        self._queue_bytes = queue_bytes
        self._moving_bytes = 0
        self._arriving: defaultdict[tuple[Tier, int], dict[bytes, TierTransfer]] = defaultdict(dict)
        self._writes: set[TierTransfer] = set()
        self._closed = False
        self._timer = Timer("cache-deadlines")
        self._timer.start()

    def open(self, kind: type[Tier]) -> None:
        """Add a tier below the others, unless the options leave it out."""
        if (tier := kind.open(self.context)) is not None:
            with self.lock:
                self.breakers[tier] = CircuitBreaker()
                self.tiers.append(tier)

    def patience(self, nbytes: int = 0) -> float:
        """The seconds that so many bytes may take, behind all that is in flight."""
        return deadline_for(nbytes + self._moving_bytes, transfers.BASE_SECONDS)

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

    def find(self, request: CacheRequest, answers: Answers, tiers: Sequence[Tier] | None = None) -> Holdings:
        """Where a request's blocks are: in the local tiers now, and in the remote ones that have answered."""
        found = Holdings(request.keys)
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
            hit = self.groups.hit(found.held)
            if pin is not None:
                releases = [
                    tier.pin(group, at(request.keys[group], rows)).release
                    for group, rule in enumerate(self.groups.rules)
                    for tier, rows in found.locate(group, rule.needed(hit))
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

        return self._run(steps, TaskOptions(self.patience())).handle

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
        options = TaskOptions(self.patience(self.groups.nbytes(request.keys)), stream, background=True, offload=True)
        return self._run(partial(self._store, request, ids, count), options).handle

    def _store(self, request: CacheRequest, ids: list[Offers], count: int, task: Task[int]) -> Steps[int]:
        if request.epoch != self.epoch:
            return 0
        admit = self._counts["queued_bytes"] < self._queue_bytes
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

        def pull(write: TierTransfer, rows: Rows, into: Blocks) -> Steps[Rows]:
            return self.context.copy(write, engine.take(rows), into)

        homeless, before = rows, len(writes)
        for tier in self._usable():
            lacking, joined = self._lacking(tier, group, keys, rows)
            if len(writes) == before:
                self._counts["merged_blocks"] += len(joined)
            writes += set(joined)
            fit = lacking[: tier.room(group, keys, len(lacking))] if admit else ()
            if fit:
                writes.append(write := self._transfer(tier, group, at(keys, fit), copy.copy(task.options)))
                task.adopt(write, self._write(write, tier, group, keys, fit, partial(pull, write)))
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
            if not self._copy(task, tier, lower, group, keys, self._lacking(lower, group, keys, rows)[0]):
                lower.touch(group, keys, stored=True)

    def _announce(self, task: Task[Any], writes: list[TierTransfer]) -> Steps[None]:
        remote = self._remote()
        if remote and (keys := [key for write in writes if write.state.result for key in write.keys]):
            yield from task.wait([tier.announce(keys) for tier in remote], task.options.remaining)

    # Loads

    def load(
        self, request: CacheRequest, ids: list[Offers], pin: str | None, options: TaskOptions
    ) -> TransferHandle[int]:
        progress = LoadProgress()
        task = self._run(partial(self._load, request, ids, pin, progress), options, self.groups.layers)
        if not progress.all_started.ended:
            task.handle.add_done_callback(lambda _: progress.all_started.end(False))
        return LoadHandle(task.state, progress, lambda: request.epoch != self.epoch)

    def _load(
        self, request: CacheRequest, ids: list[Offers], pin: str | None, progress: LoadProgress, task: Task[int]
    ) -> Steps[int]:
        groups, pinned = self.groups, self.pins.pop(pin, []) if pin is not None else []
        try:
            yield from task.wait(self._prefetches(request), task.options.remaining / 2)
            found = self.find(request, (yield from self._ask_patiently(task, request)))
            for mask, offered in zip(found.held, ids, strict=True):
                if None in offered:
                    mask &= [block is not None for block in offered]
            hit = groups.hit(found.held)
            needed = [rule.needed(hit) for rule in groups.rules]
            whole = all(rows.stop == len(keys) for rows, keys in zip(needed, request.keys, strict=True))
            progress.expect(sum(map(len, needed)), whole)
            reads = []
            for group, keys in enumerate(request.keys):
                engine = Blocks(groups.layouts[group], cast(list[int], ids[group]), on_copy=progress.add)
                for tier, rows in found.locate(group, needed[group]):
                    read = self._transfer(tier, group, at(keys, rows), task.options)
                    task.adopt(read, self._guard(tier, self._read(read, group, read.keys, engine.take(rows))))
                    reads.append((read, group, rows))
        finally:
            for release in pinned:
                release()
        yield from task.wait([read.handle for read, *_ in reads])
        if request.epoch != self.epoch:
            return 0
        for read, *_ in reads:
            read.tier.stats.counts["hit_blocks"] += len(read.state.result or ())
        for tier in self._usable():
            for group, (keys, rows) in enumerate(zip(request.keys, needed, strict=True)):
                tier.touch(group, keys[rows.start : rows.stop])
        if not all(read.whole for read, *_ in reads):
            arrived = [np.zeros(len(keys), np.bool_) for keys in request.keys]
            for read, group, rows in reads:
                arrived[group][list(at(rows, read.state.result or ()))] = True
            hit = groups.hit(arrived)
        if any(read.tier not in self.tiers[:1] and not read.tier.remote and not read.stopped for read, *_ in reads):
            self._promote(task, self.find(request, {}), hit, None)
        return hit

    def prefetch(self, request: CacheRequest, timeout: float) -> TransferHandle[int]:
        return self._run(partial(self._prefetch, request), TaskOptions(timeout)).handle

    def _prefetch(self, request: CacheRequest, task: Task[int]) -> Steps[int]:
        # A corrupt block fails its whole copy. The second round fetches the hit that is left without it.
        for _ in range(2) if self._top() else ():
            found = self.find(request, (yield from self._ask_patiently(task, request)))
            own, joined = self._promote(task, found, self.groups.hit(found.held), task.options)
            yield from task.wait([write.handle for write in own])
            yield from task.wait([write.handle for write in joined], task.options.remaining)
            yield from self._announce(task, own)
            if task.options.remaining <= 0 or task.stopped or all(write.state.result for write in own):
                break
        return self.groups.hit(self.find(request, {}, self._top()).held)

    def _promote(
        self, task: Task[Any], found: Holdings, hit: int, options: TaskOptions | None
    ) -> tuple[list[TierTransfer], set[TierTransfer]]:
        """Bring a hit into the first tier. Returns those transfers, and others that were doing so already."""
        own, joined = [], set[TierTransfer]()
        for top in self._top():
            for group, (keys, rule) in enumerate(zip(found.keys, self.groups.rules, strict=True)):
                lacking, others = self._lacking(top, group, keys, rule.needed(hit))
                joined.update(others)
                for tier, rows in found.locate(group, lacking):
                    own += self._copy(task, tier, top, group, keys, rows, options)
        return own, joined

    def _prefetches(self, request: CacheRequest) -> list[TransferHandle[Rows]]:
        """The prefetches that are bringing some of these blocks."""
        writes = {
            write
            for (_, group), arriving in self._arriving.items()
            if arriving
            for write in map(arriving.get, request.keys[group])
        }
        return [write.handle for write in writes if write and not (write.options.background or write.options.offload)]

    # Flushing and clearing

    def flush(self) -> TransferHandle[None]:
        return self._run(self._flush, TaskOptions(self.patience())).handle

    def _flush(self, task: Task[None]) -> Steps[None]:
        # A store is followed by its write-through. Stores that begin meanwhile are not waited for.
        for _ in range(2):
            yield from task.wait([write.handle for write in self._writes])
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
            rows, joined = self._lacking(target, group, held, range(len(held)))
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
            self._arriving.clear()
            for tier in self.tiers:
                tier.drop(selector)

    def sync(self) -> TransferHandle[None]:
        """Make what the tiers have stored and dropped survive a crash."""
        return self._run(self._sync, TaskOptions(self.patience())).handle

    def _sync(self, task: Task[None]) -> Steps[None]:
        flushes, limit = {tier: tier.flush() for tier in self.tiers}, 2 * self.patience()
        yield from task.wait(list(flushes.values()), limit)
        if task.stopped:
            raise ClosedError("the BlockManager was closed during the flush")
        for tier, flush in flushes.items():
            if not flush.done():
                raise TransferTimeoutError(f"the {tier.name} tier did not flush in {limit:g} s; try again")
            flush.wait()

    # Transfers

    def _lacking(self, tier: Tier, group: int, keys: list[bytes], rows: Rows) -> tuple[Rows, list[TierTransfer]]:
        """The rows that a tier lacks, one for each key; and for each that is on its way there, its transfer."""
        if (held := tier.contains(group, at(keys, rows))).any():
            rows = list(compress(rows, (~held).tolist()))
        lacking, arriving = at(keys, rows), self._arriving[tier, group]
        if len(different := set(lacking)) == len(rows) and arriving.keys().isdisjoint(different):
            return rows, []
        first = dict(zip(reversed(lacking), reversed(rows), strict=True))
        joined = [arriving[key] for key in first if key in arriving]
        return sorted(row for key, row in first.items() if key not in arriving), joined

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
        # The slower tier answers for a failure.
        write = self._transfer(origin if upward else tier, group, at(keys, rows), options)
        write.on_release(origin.pin(group, write.keys).release)

        def source(rows: Rows, into: Blocks) -> Steps[Rows]:
            return (self._read if upward else origin.load)(write, group, at(keys, rows), into)

        task.adopt(write, self._write(write, tier, group, keys, rows, source, origin), detached=options is None)
        return [write]

    def _write(
        self,
        write: TierTransfer,
        tier: Tier,
        group: int,
        keys: list[bytes],
        rows: Rows,
        source: Source,
        origin: Tier | None = None,
    ) -> Steps[Rows]:
        arriving, epoch = self._arriving[tier, group], self.epoch

        def unless_void(rows: Rows, into: Blocks) -> Steps[Rows]:
            arrived = yield from source(rows, into)
            return arrived if epoch == self.epoch else ()

        self._writes.add(write)
        try:
            arriving.update(dict.fromkeys(write.keys, write))
            stored = yield from self._guard(write.tier, tier.store(write, group, keys, rows, unless_void))
        finally:
            self._writes.remove(write)
            deque(map(arriving.pop, write.keys, repeat(None)), 0)
        if stored:
            tier.stats.counts["stored_blocks"] += len(stored)
            tier.stats.record("store", len(stored) * write.block_bytes, write.options.began)
            self._write_through(write, tier, group, keys, origin)
        return stored

    def _read(self, read: TierTransfer, group: int, keys: list[bytes], into: Blocks) -> Steps[Rows]:
        tier, breaker = read.tier, self.breakers[read.tier]
        try:
            rows = yield from tier.load(read, group, keys, into)
        except StorageError:
            if tier in self._usable() and breaker.failures + 1 >= _FAILURES_TO_FORGET:
                tier.discard(group, keys)
            raise
        if rows:
            tier.stats.record("load", len(rows) * read.block_bytes, read.options.began)
        return rows

    def _transfer(self, tier: Tier, group: int, keys: list[bytes], options: TaskOptions | None) -> TierTransfer:
        size = self.groups.layouts[group].config.block_bytes
        options = options or TaskOptions(self.patience(len(keys) * size), background=True)
        transfer = TierTransfer(self.lock, self._timer, options, tier, keys, size)
        self._track(transfer, len(keys) * size)
        return transfer

    def _run(self, steps: Callable[[Task[T]], Steps[T]], options: TaskOptions, layers: range = range(0)) -> Task[T]:
        task: Task[T] = Task(self.lock, self._timer, options, layers)
        with self.lock:
            self._track(task, 0)
            task.begin(steps(task))
        task.start()
        return task

    def _track(self, task: Task[Any], nbytes: int) -> None:
        queued = nbytes if task.options.offload else 0

        def forget() -> None:
            self.tasks.remove(task)
            self._moving_bytes -= nbytes
            self._counts["queued_bytes"] -= queued

        task.stopped = self._closed
        task.on_release(forget)
        self.tasks.add(task)
        self._moving_bytes += nbytes
        self._counts["queued_bytes"] += queued

    # Circuit breaking

    def _usable(self, after: Tier | None = None) -> list[Tier]:
        tiers = self.tiers if after is None or self._closed else self.tiers[self.tiers.index(after) + 1 :]
        return [tier for tier in tiers if self.breakers[tier].usable]

    def _local(self) -> list[Tier]:
        return [tier for tier in self._usable() if not tier.remote]

    def _remote(self) -> list[Tier]:
        """Nobody else has the keys of weights that have no name."""
        return [tier for tier in self._usable() if tier.remote and not self.context.options.naming().private]

    def _top(self) -> list[Tier]:
        """The tier to promote to, if there is one: the first, if it is memory and in use."""
        return [tier for tier in self.tiers[:1] if not tier.durable and tier in self._local()]

    def _guard(self, tier: Tier, steps: Steps[Rows]) -> Steps[Rows]:
        epoch = self.epoch
        try:
            rows = yield from steps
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

    # The whole

    def snapshot(self) -> Snapshot:
        with self.lock:
            tiers = {tier.name: tier.stats.read(each.usable, *tier.gauges()) for tier, each in self.breakers.items()}
            return Snapshot(dict(self._counts), tiers)

    def check_integrity(self) -> None:
        with self.lock:
            for tier in self.tiers:
                tier.check_integrity()
            arriving = {write for writes in self._arriving.values() for write in writes.values()}
            assert arriving <= self._writes <= self.tasks, "a block waits for a transfer that is over"
            assert self.tasks or not self._moving_bytes + self._counts["queued_bytes"], "bytes are in flight for ever"

    def close(self) -> None:
        """End what is in flight, wait a while for it to let go, and close the tiers."""
        deadline = time.monotonic() + RELEASE_SECONDS
        with self.lock:
            self._closed, tasks, tiers, self.tiers = True, list(self.tasks), self.tiers, []
            self.pins.clear()
        with contextlib.ExitStack() as closing:
            closing.callback(self._timer.close, deadline)
            for tier in tiers:
                closing.callback(tier.close)
            for task in tasks:
                task.stop()
            for task in tasks:
                with contextlib.suppress(TransferTimeoutError):
                    task.handle.wait_released(max(deadline - time.monotonic(), 0))
