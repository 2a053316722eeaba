"""The shared store as the chain sees it."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from blockmgr.cache.breaker import CircuitBreaker
from blockmgr.cache.groups import Mask
from blockmgr.cache.labels import LABEL, Labels
from blockmgr.cache.shards import shards_of
from blockmgr.cache.tasks import Steps, Task
from blockmgr.cache.tiers.base import Blocks, Rows, Selector, Source, Tier, TierContext, at
from blockmgr.cache.tiers.shared.client import StoreClient
from blockmgr.cache.tiers.shared.collector import STEPS, StoreLimits, purge
from blockmgr.cache.tiers.shared.names import ObjectName, short_hash
from blockmgr.cache.tiers.shared.placement import NewObject, lasting_rows, place
from blockmgr.cache.tiers.shared.reader import ObjectReader, Wanted
from blockmgr.cache.tiers.shared.runs import RunFinder, Walk
from blockmgr.cache.tiers.shared.upkeep import Upkeep
from blockmgr.cache.tiers.shared.url import parse_url
from blockmgr.cache.tiers.shared.writer import ObjectShapes, ObjectWriter, Owner
from blockmgr.errors import ClosedError, ConfigError, DiskFullError, IntegrityError, StorageError
from blockmgr.runtime.handle import RELEASE_SECONDS, Completion, TransferHandle, completion_of, finished
from blockmgr.runtime.threads import WorkerPool
from blockmgr.sizes import format_size
from blockmgr.transfer.engine import resources_of

_log = logging.getLogger(__name__)

LOOKUP_SECONDS = 0.8  # A scheduler gives up after a second, and then loses the local tiers' hit too.
_UPLOAD_SECONDS = 1.0  # How long a store of the engine's blocks waits for the objects, once it has staged them.
_WATCH_SECONDS = 0.25
_WALKERS, _LISTERS = 8, 16


class GroupWalk(NamedTuple):
    """A walk for a layer group's keys from the row `first` on."""

    group: int
    first: int
    walk: Walk


class SharedTier(Tier):
    """Owns one rank's use of a shared store. It is called as any tier is, and leaves all I/O to its workers.

    Failed writes open a circuit breaker of their own, so a store that is full or read-only still gives its hits.
    """

    name = "shared"
    durable = remote = True

    @classmethod
    def open(cls, context: TierContext) -> SharedTier | None:
        return None if context.options.shared is None else cls(context, parse_url(context.options.shared))

    def __init__(self, context: TierContext, client: StoreClient) -> None:
        super().__init__(context)
        options, groups, resources = context.options, context.groups, resources_of(context.engine)
        self._client, self._write_breaker = client, CircuitBreaker()
        self._limits = StoreLimits(options.shared_bytes, options.tenant_share, options.keep_share)
        self._shards = shards_of(groups, options.rank, options.world_size)
        self._shapes = [ObjectShapes(group, resources, options.shared_bytes // STEPS) for group in groups.members]
        if (least := sum(shapes.plain.object_bytes(1) for shapes in self._shapes)) > self._limits.after_collection():
            raise ConfigError(
                f"shared_bytes is {options.shared_bytes:,} bytes, but one block needs {least:,}, with some to spare; "
                "raise it, or leave the tier out"
            )
        self._walkers, self._listers = WorkerPool("shared-lookup", _WALKERS), WorkerPool("shared-list", _LISTERS)
        self._upkeep = upkeep = Upkeep(self, client, self._limits, self._write_failed)
        self._finders = [RunFinder(client, each.config, self._listers, upkeep.damaged) for each in groups.layouts]
        self._reader = ObjectReader(client, resources, upkeep.damaged)
        self._writer = ObjectWriter(client, resources, self._wrote, self._write_failed)
        upkeep.start()

    def __str__(self) -> str:
        return f"{self.name} at {self._client.url!r}, of {format_size(self._limits.nbytes)} for all who use it"

    def gauges(self) -> tuple[bool, int, int]:
        return self._write_breaker.usable and not self._client.stalled, self._upkeep.used_bytes, self._limits.nbytes

    def lookup(
        self, keys: Sequence[list[bytes]], wanted: Sequence[Mask], *, prefix: bool
    ) -> TransferHandle[list[Mask]]:
        walks = [
            each for group, mask in enumerate(wanted) if mask.any() for each in self._walks(group, keys[group], prefix)
        ]
        completion: Completion[list[Mask]] = Completion()

        def answer(search: TransferHandle[None]) -> None:
            if (error := completion_of(search).error) is not None and not isinstance(error, ClosedError):
                self.context.report_failure(self, error)
            held = list(map(np.zeros_like, wanted))
            for group, first, walk in walks:
                for rows, _, _ in walk.held():
                    held[group][first + rows.start : first + rows.stop] = True
            completion.end([found & mask for found, mask in zip(held, wanted, strict=True)])

        self._search(walks).add_done_callback(answer)
        return TransferHandle(completion)

    def load(self, task: Task[Any], group: int, keys: list[bytes], into: Blocks) -> Steps[Rows]:
        shared, now = self._shared(group, keys), time.time()
        wanted, rows, labels = list[Wanted](), list[int](), list[tuple[int, float, bool]]()
        for row, run, places in self._finders[group].locate(shared):
            for extent in run.extents:
                if extent.expires > now and (
                    own := range(max(places.start, extent.first), min(places.stop, extent.end))
                ):
                    wanted.append(Wanted(len(rows), run.name, own, run.keys[own.start : own.stop], extent.objects))
                    rows += range(row + own.start - places.start, row + own.stop - places.start)
                    labels += [(extent.objects[0].tenant, extent.expires, False)] * len(own)
        if not rows:
            return ()
        into = into.take(rows)
        into.report(np.array(labels, LABEL))

        def start() -> TransferHandle[Any]:
            handle = self._reader.start(wanted, into, task.options)
            self._watch(completion_of(handle), completion_of(handle).on_cancel)
            return handle

        try:
            yield from task.run(start)
        except IntegrityError as error:
            return at(rows, np.flatnonzero(~np.isin(into.ids, error.blocks)).tolist())
        return rows

    def room(self, group: int, keys: list[bytes], count: int, tenant: int) -> int:
        """A request that outgrows the store keeps its beginning."""
        if self.context.options.naming().private or not self._write_breaker.usable:
            return 0
        budget = self._limits.after_collection() * self._limits.share(tenant)
        return min(count, int(budget // self._shapes[group].slot_bytes))

    def store(
        self, task: Task[Any], group: int, keys: list[bytes], rows: Rows, source: Source, labels: Labels
    ) -> Steps[Rows]:
        if not self._shards[group].writes:
            return rows
        keys, finder, shapes, owner = keys[: rows[-1] + 1], self._finders[group], self._shapes[group], self._owner()
        walks = [(_, _, walk)] = self._walks(group, keys, True)
        yield from task.run(partial(self._search, walks, whole=not task.options.offload))
        held = lasting_rows(walk, labels["expires"].item(rows[-1]))
        placements: list[NewObject] = []
        if lacking := [row for row in rows if row not in held]:
            runs, placements = place(walk, lacking, shapes.most)
            finder.remember(runs)
        self._upkeep.use(finder, walk.keys[walk.lead :], int(labels["keep"].sum()), written=rows[-1] not in held)
        pulls = yield from self._writer.write(task, shapes, placements, source, labels, owner)
        yield from task.wait(pulls)
        done = [(each, pull.wait()) for each, pull in zip(placements, pulls, strict=False) if pull.done()]
        uploads = {upload: each for each, upload in done if upload is not None}
        sending = self._all(list(uploads))
        yield from task.wait([sending], _UPLOAD_SECONDS if task.options.offload else None)
        if sending.done():
            sending.wait()
        held.update(row for upload, each in uploads.items() if not upload.done() or upload.wait() for row in each.rows)
        if written := held.intersection(lacking):
            self.stats.record("store", len(written) * self.context.groups.block_bytes[group], task.options.began)
        return [row for row in rows if row in held]

    def touch(self, group: int, keys: list[bytes], labels: Labels | None = None) -> None:
        if keys and self._shards[group].writes and self.gauges()[0] and not self.context.options.naming().private:
            keep = 0 if labels is None else int(labels["keep"].sum())
            self._upkeep.use(self._finders[group], self._shared(group, keys), keep)

    def unkeep(self) -> None:
        model = short_hash(self._owner().model)
        self._upkeep.soon(partial(purge, self._client, lambda name: name.model == model, only_unkeep=True))
        self._upkeep.soon(self._upkeep.recount)

    def purge(self, selector: Selector) -> None:
        """A tenant goes from every model, and a clear takes this model under any weights.

        Only this deletes. After a weight update other replicas may still have the old weights, so `drop` does nothing.
        """
        model = short_hash(self._owner().model)

        def chosen(name: ObjectName) -> bool:
            if selector.tenant is None:
                return name.model == model
            return bool(selector.matches(np.array(name.tenant, np.uint64)))

        if not selector.local:
            self._all(list(self._writer.uploads)).wait()
            deletion = self._upkeep.worker.call(purge, self._client, chosen)
            self._all([deletion]).wait()
            blocks = deletion.wait()
            with self.context.lock:
                self.stats.counts["forgotten_blocks"] += blocks * (selector.tenant is not None)
            self._upkeep.soon(self._upkeep.collect)

    def flush(self) -> TransferHandle[None]:
        """A store that fails has cost some blocks, and the log has said so. That is no reason to raise."""
        completion: Completion[None] = Completion()

        def settle(_: object) -> None:
            try:
                self._all([self._upkeep.settled()]).add_done_callback(lambda _: completion.end())
            except ClosedError:
                completion.end()

        self._all(list(self._writer.uploads)).add_done_callback(settle)
        return TransferHandle(completion)

    def close(self) -> None:
        deadline = time.monotonic() + (0 if self._client.stalled else RELEASE_SECONDS)
        for pool in (self._walkers, self._listers, self._reader.workers, self._writer.workers, self._upkeep.worker):
            pool.close(deadline)

    def _owner(self) -> Owner:
        return Owner(self.context.options.model, str(self.context.options.naming().own.weights))

    def _shared(self, group: int, keys: list[bytes]) -> list[bytes]:
        return self.context.options.naming().shared(keys, self._shards[group].name)

    def _walks(self, group: int, keys: list[bytes], one_request: bool) -> list[GroupWalk]:
        stretches = list(
            islice(
                self.context.requests.stretches(keys, self.context.groups.rules[group].stride),
                1 if one_request else None,
            )
        )
        return [
            GroupWalk(
                group,
                row,
                Walk(self._shared(group, keys[row : None if one_request else end]), self._shared(group, before)),
            )
            for row, end, before in stretches
        ]

    def _search(self, walks: list[GroupWalk], *, whole: bool = False) -> TransferHandle[None]:
        """Walk in each group. Unless they must be `whole`, the walks end after a moment with what they have found."""
        if self._client.stalled:
            return _failed(self._no_answer())
        try:
            calls = [self._walkers.call(self._finders[group].walk, walk) for group, _, walk in walks]
        except ClosedError as error:
            return _failed(error)

        def end(error: BaseException | None = None) -> None:
            for _, _, walk in walks:
                walk.stopped = True
            completion.end(error=error or next(filter(None, (completion_of(call).error for call in calls)), None))
            for call in calls:
                call.cancel()

        def give_up() -> None:
            for group, _, walk in walks:
                self._finders[group].remember([run for _, run in walk.runs.copy()])
            end(None if any(walk.runs for _, _, walk in walks) else self._no_answer())

        completion: Completion[None] = Completion(on_cancel=end)
        self._all(calls).add_done_callback(lambda all_: end(completion_of(all_).error))
        if not whole:
            self._later(LOOKUP_SECONDS, give_up, completion)
        return TransferHandle(completion)

    def _all(self, handles: Sequence[TransferHandle[Any]]) -> TransferHandle[None]:
        """It ends when these have ended in any way, or with StorageError once the store hangs."""
        if not (left := set(handles)):
            return finished(None)
        completion: Completion[None] = Completion()

        def ended(handle: TransferHandle[Any]) -> None:
            left.discard(handle)
            if not left:
                completion.end()

        for handle in handles:
            handle.add_done_callback(ended)
        self._watch(completion, lambda: completion.end())
        return TransferHandle(completion)

    def _watch(self, completion: Completion[Any], stop: Callable[[], object] | None) -> None:
        """End some work with StorageError, and `stop` it, as soon as the store hangs or the manager is closed."""
        if completion.ended:
            return
        if self._client.stalled or not self._later(_WATCH_SECONDS, partial(self._watch, completion, stop), completion):
            completion.end(error=self._no_answer(), released=False)
            if stop is not None:
                stop()

    def _later(self, seconds: float, callback: Callable[[], object], unless: Completion[Any]) -> bool:
        with contextlib.suppress(ClosedError, MemoryError):
            self.context.timer.call_later(seconds, callback, unless=unless)
            return True
        return False

    def _no_answer(self) -> StorageError:
        return StorageError(f"the shared store {self._client.url!r} does not answer in time")

    def _wrote(self, name: ObjectName, nbytes: int) -> None:
        self._upkeep.wrote(name, nbytes)
        with self.context.lock:
            self._write_breaker.succeed()

    def _write_failed(self, why: object) -> None:
        with self.context.lock:
            self.stats.counts["failures"] += 1
            if (pause := self._write_breaker.fail()) is not None:
                _log.warning("the shared tier takes no stores for %g s: %s", pause, why)
                if isinstance(why, DiskFullError):
                    self._upkeep.soon(self._upkeep.collect)


def _failed(error: BaseException) -> TransferHandle[None]:
    completion: Completion[None] = Completion()
    completion.end(error=error)
    return TransferHandle(completion)
