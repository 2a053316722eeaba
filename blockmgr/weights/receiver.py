"""The inference worker's end of a refit."""

from __future__ import annotations

import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist
from torch.nn import Module

from blockmgr.errors import (
    ClosedError,
    ConfigError,
    IntegrityError,
    RefitError,
    RegistryError,
    TransferCancelledError,
    TransferTimeoutError,
)
from blockmgr.runtime.handle import seconds
from blockmgr.transfer.engine import TransferEngine, resources_of
from blockmgr.weights.binding import StateDict, mesh_ranks
from blockmgr.weights.coverage import check_taken, short_hash
from blockmgr.weights.discovery import Board, Head, Presence, Version, checked_version
from blockmgr.weights.fetcher import Fetched, Fetcher, Origin
from blockmgr.weights.installer import Loader
from blockmgr.weights.live import LiveWeights, NameMapping
from blockmgr.weights.loading import load_together
from blockmgr.weights.modules import state_of
from blockmgr.weights.planner import RefitPlan
from blockmgr.weights.quorum import Quorum, find_members
from blockmgr.weights.staging import Staging, checked_staging
from blockmgr.weights.trainer import Clock

if TYPE_CHECKING:
    from blockmgr.cache import BlockManager

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Update:
    """A version that was prepared or installed."""

    version: Version
    """As published. Versions belong to a run, so a trainer that resumes at an earlier step is followed."""
    identity: str
    """Names these weights. Engines that take them alike get the same name, and other weights never do."""
    verified: bool
    """Whether every byte was compared with the publisher's digests. A checkpoint has none."""
    origin: Origin
    """Where the bytes came from; "memory" if they had landed already."""
    nbytes: int
    """The bytes that this rank read."""
    transfer_seconds: float
    """How long they took to read and verify."""
    written: tuple[str, ...] = ()
    """The tensors of this rank that it sets, or that a loader is given."""
    left: tuple[str, ...] = ()
    """The tensors of this rank that keep their values, in a partial update."""
    skipped: tuple[str, ...] = ()
    """The published tensors that this rank takes nothing of."""


class _Outcome(NamedTuple):
    """What a plan does to the engine. `variant` tells engines apart that make different weights of one version."""

    plan: RefitPlan
    variant: str
    is_partial: bool
    written: tuple[str, ...]
    left: tuple[str, ...]
    skipped: tuple[str, ...]


class _Overlay(NamedTuple):
    """The last update, if it was partial. The next of the same run replaces it, and so lies on the same base."""

    run: str
    name: str
    base: str


class _Prepared(NamedTuple):
    """`name` is that of the new tensors alone. A partial update lies on what this rank calls `base`."""

    fetched: Fetched
    update: Update
    name: str
    base: str | None
    layout: int


class Receiver:
    """Keeps an engine's weights up to date. Every rank of the engine makes one, and makes the same calls on it.

    It writes `tensors` in place, finding each under its own name or as `mapping` says. `tensors` is a module, whose
    tensors are looked up again at each commit, or a state dict. Otherwise it calls `loader` with an iterable of (name,
    whole CPU tensor), which the loader may go through more than once. The ranks must take all that was published
    between them, except for the tensors that the names or glob patterns in `skip` match.

    A version first lands in "host" or "device" `staging`; "in_place" needs no such memory, but reads during `commit`,
    and a failure there leaves the model not `usable`. `group` is the engine's process group: by default the ranks of
    the tensors' device mesh, or else all ranks, unless this one holds a whole model. `cache` is a BlockManager, which
    is told each new identity. `timeout` bounds each wait for another process. `engine` is a TransferEngine to use in
    place of one of its own.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        model: str,
        tensors: StateDict | Module | None = None,
        mapping: NameMapping | None = None,
        loader: Loader | None = None,
        skip: Iterable[str] = (),
        staging: Staging = "host",
        group: dist.ProcessGroup | None = None,
        cache: BlockManager | None = None,
        engine: TransferEngine | None = None,
        timeout: float = 60.0,
    ) -> None:
        if (tensors is None) == (loader is None) or not (loader is None or (callable(loader) and mapping is None)):
            raise ConfigError("pass tensors=, with or without a mapping=, or else a function as loader=")
        if cache is not None and not callable(getattr(cache, "set_weight_version", None)):
            raise ConfigError(f"cache is a {type(cache).__name__}; pass a BlockManager")
        patterns = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise ConfigError(f'skip is {skip!r:.80}; pass published names or patterns, such as ["value_head.*"]')
        self._live = None if tensors is None else LiveWeights(tensors, mapping)
        target = self._live or loader
        assert target is not None
        self._cache, self._timeout = cache, seconds(timeout)
        self._in_place = checked_staging(staging) == "in_place"
        self._installed: Update | None = None
        self._seen: str | None = None  # The key of the last publication that was installed.
        self._prepared: _Prepared | None = None
        self._outcome: _Outcome | None = None
        self._under: _Overlay | None = None
        self._identity: str | None = None  # Of the live weights, while they are known to be as installed.
        ranks = None if tensors is None else mesh_ranks(state_of(tensors))
        # Tensors that look like a whole model are shown to be one by a full update, which leaves nothing untaken.
        self._looks_whole = self._live is not None and not (self._live.has_shards or patterns)
        self._may_be_a_rank = group is None and ranks is None and (self._looks_whole or not dist.is_initialized())
        if self._may_be_a_rank and dist.is_initialized():
            ranks = [dist.get_rank()]
        self._broken: set[str] = set()
        self._verified = False
        self._lock, self._pid, self._closed = threading.RLock(), os.getpid(), False
        self._writing = threading.RLock()  # Apart from `_lock`, so that `verify` does not wait for a `prepare`.
        with ExitStack() as stack:
            self._board = Board(url, model)
            stack.enter_context(self._board.registry)
            self._engine = engine = engine or stack.enter_context(TransferEngine())
            self._quorum = Quorum(self._board, find_members(f"receive {model}", group, ranks), "receiver")
            self._presence = Presence(self._board, self._quorum.slot)
            self._fetcher = Fetcher(self._board, engine, target, patterns, staging, self._presence.id, self._timeout)
            self._resources = stack.pop_all()

    @property
    def version(self) -> Version | None:
        """The last version that was installed."""
        return None if self._installed is None else self._installed.version

    @property
    def usable(self) -> bool:
        """False while some weights are half written or found damaged. Do not serve until an update has succeeded."""
        return not self._broken

    def poll(self, timeout: float = 0.0) -> Version | None:
        """The version that `update` would take, if there is one within `timeout` seconds. Other ranks take no part."""

        def newer() -> Head | None:
            head = self._board.head()
            return head if head is not None and (head.key != self._seen or self._broken) else None

        head = newer()
        if head is None and seconds(timeout):
            head = self._board.registry.wait_until(newer, prefix=self._board.head_name, timeout=seconds(timeout))
        return None if head is None else head.version

    def update(self, timeout: float | None = None, *, version: Version | None = None, partial: bool = False) -> Update:
        """`prepare`, then `commit`: install all of a newer version, or none of it."""
        return self._update(timeout, version, partial, None)

    def load(
        self, checkpoint: str | os.PathLike[str], *, version: Version | None = None, partial: bool = False
    ) -> Update:
        """Install a safetensors checkpoint, given by `file://` or a path, and call it `version`."""
        return self._update(None, version, partial, checkpoint)

    def prepare(
        self,
        timeout: float | None = None,
        *,
        version: Version | None = None,
        partial: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> Update:
        """Wait for a newer version, or for `version`, and fetch it without touching the live weights.

        It returns when every rank has the same one. With `partial`, tensors that were not published keep their values.
        With `checkpoint`, it reads that as `load` does, and calls it `version`.
        """
        return self._prepare(timeout, version, bool(partial), checkpoint, follow=False)

    def commit(self) -> Update:
        """Install what every rank has prepared. Call it between the engine's steps."""
        with self._guard(), self._writing:
            self._agree("commit", self._check_prepared, functools.partial(self._quorum.same, what="the version"))
            assert self._prepared is not None
            (fetched, update, name, base, _), start = self._prepared, time.perf_counter()
            try:
                self._broken.update(update.written)
                self._agree("commit, after writing,", fetched.install, len)
            finally:
                self._drop_prepared()
            if self._in_place:
                update = replace(update, transfer_seconds=time.perf_counter() - start)
            self._verified = update.verified and (not update.left or self._verified or self._installed is None)
            self._installed, self._identity = update, update.identity
            replaced = self._under.name if self._under and self._under.run == _run_of(fetched.key) else None
            self._may_be_a_rank &= not (self._looks_whole and base is None)
            self._under = None if base is None else _Overlay(_run_of(fetched.key), name, base)
            if self._cache is not None and base is None:
                self._cache.set_weight_version(name)
            elif self._cache is not None:
                self._cache.set_weight_version(name, partial=True, replaces=replaced)
            self._broken.difference_update(update.written)
            if fetched.origin != "checkpoint":
                self._presence.tell(has=fetched.key)
                self._seen = fetched.key
            return update

    def verify(self) -> bool:
        """Digest the live weights again, and raise IntegrityError if any differs from what was installed.

        Returns whether what was installed had itself been verified against a publisher's digests.
        """
        self._guard()
        with self._writing:
            if self._live is None or self._installed is None:
                why = "no version has been installed" if self._live else "a loader keeps its tensors to itself"
                raise RefitError(f"there is nothing to verify: {why}")
            self._follow()
            self._broken.update(self._live.damaged())
            if self._broken:
                names = sorted(self._broken)
                listed = ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
                raise IntegrityError(
                    f"live weights differ from version {self.version!r}: {listed}; update() restores them"
                )
            return self._verified

    def rebind(self, tensors: StateDict | Module) -> None:
        """Follow tensors that the engine has moved, as after sleep and wake.

        If they lost their values on the way, the model is not `usable`, and `update` takes the current version again.
        """
        with self._guard(), self._writing:
            if self._live is None:
                raise RefitError("this Receiver has a loader, and so no tensors to rebind")
            self._live.rebind(tensors)
            self._identity = self._under = None
            self._drop_prepared()
            self._fetcher.rebind()
            self._broken.update(self._live.damaged())

    def close(self) -> None:
        """Stop following the trainer. A `prepare` that is waiting on another thread ends with ClosedError."""
        if self._pid != os.getpid() or self._closed:
            return
        with ExitStack() as stack:  # Last in, first out, and all of it even after Ctrl-C.
            stack.callback(self._free)
            stack.callback(self._fetcher.interrupt)
            stack.callback(self._board.registry.close)
            self._closed = True
            try:
                self._presence.leave()
                self._quorum.leave(f"{self._quorum.slot} has closed its Receiver; restart all ranks of the engine", 0)
            except RegistryError as error:
                log.warning("the Receiver closes without telling its peers: %s", error)

    def __enter__(self) -> Receiver:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _guard(self) -> threading.RLock:
        """The lock itself: Ctrl-C inside a context manager of ours could leave it held."""
        if self._pid != os.getpid():
            raise ClosedError("this Receiver belongs to the process that this one was forked from; make another")
        if self._closed:
            raise ClosedError("this Receiver is closed")
        resources_of(self._engine).check_open()
        return self._lock

    def _agree(self, step: str, work: Callable[[], Any], judge: Callable[[list[Any]], Any]) -> Any:
        return self._quorum.agree(step, work, judge, lambda: self._timeout)

    def _update(
        self, timeout: float | None, version: Version | None, partial: bool, checkpoint: str | os.PathLike[str] | None
    ) -> Update:
        with self._guard():
            try:
                self._prepare(timeout, version, bool(partial), checkpoint, follow=True)
                return self.commit()
            except BaseException:
                self._drop_prepared()  # Nobody will commit it, and in place the trainer would wait for that.
                raise

    def _prepare(
        self,
        timeout: float | None,
        version: Version | None,
        partial: bool,
        checkpoint: str | os.PathLike[str] | None,
        *,
        follow: bool,
    ) -> Update:
        """Only `follow` looks at a module, which another thread may be running during a bare `prepare`."""
        clock = Clock(self._timeout if timeout is None else seconds(timeout))
        wanted = None if version is None else checked_version(version)
        with self._guard():
            try:
                self._drop_prepared()
                if checkpoint is None:
                    self._presence.tell(wants="" if wanted is None else str(wanted))
                is_damaged = self._begin([wanted, partial, checkpoint is not None], follow, clock)
                layout = self._live.layout if self._live else 0
                if checkpoint is None:
                    mine, is_new = self._fetch(is_damaged, wanted, partial, clock)
                    outcome = self._review(mine.plan, ()) if is_new or self._outcome is None else self._outcome
                    self._outcome, label = outcome, mine.version
                else:
                    mine, unused = load_together(
                        checkpoint, wanted, partial, self._live, self._fetcher, self._quorum, clock
                    )
                    outcome, label = self._review(mine.plan, unused), "checkpoint"
                is_partial = outcome.is_partial or (partial and self._live is None)
                base, suffix = self._base(mine.key, outcome) if is_partial else (None, "")
                self._presence.tell(has=None if self._in_place or checkpoint is not None else mine.key)
            except BaseException as error:
                self._fetcher.release()
                if isinstance(error, TransferCancelledError) and self._closed:
                    self._guard()
                self._presence.tell()
                raise
            name = f"{label}@{mine.key}{outcome.variant}"
            how = mine.verified, mine.origin, mine.nbytes, mine.seconds
            update = Update(mine.version, name + suffix, *how, outcome.written, outcome.left, outcome.skipped)
            self._prepared = _Prepared(mine, update, name, base, layout)
            return update

    def _free(self) -> None:
        with self._lock, self._resources:
            self._prepared = None
            self._fetcher.close()

    def _follow(self) -> bool:
        """Whether the module has other tensors than before. If those hold other values, it is not usable."""
        if (live := self._live) is None:
            return False
        with self._writing:
            layout = live.layout
            if not live.follow():
                return False
            self._broken = {name for name in (*self._broken, *live.damaged()) if name in live.entries}
            self._verified &= live.layout == layout
            self._identity = self._under = None
            return True

    def _begin(self, wish: list[Any], follow: bool, clock: Clock) -> bool:
        """Agree on what to prepare. Returns whether any rank has lost its weights."""

        def vote() -> list[Any]:
            if self._may_be_a_rank and dist.is_initialized() and dist.get_world_size() > 1:
                self._check_alone(partial=wish[1])
            if follow:
                self._follow()
            return [wish, bool(self._broken)]

        def judge(votes: list[Any]) -> bool:
            self._quorum.same([vote[0] for vote in votes], "the version, partial= and whether to load a checkpoint")
            return any(vote[1] for vote in votes)

        return bool(self._quorum.agree("prepare", vote, judge, clock.allowance))

    def _check_alone(self, *, partial: bool) -> None:
        if not self._looks_whole:
            raise ConfigError("this Receiver was made before the process group; make it afterwards, or pass group=")
        if partial:
            raise ConfigError(
                "a partial update cannot show that this rank holds a whole model; pass the engine's ranks as group="
            )

    def _fetch(self, again: bool, version: Version | None, partial: bool, clock: Clock) -> tuple[Fetched, bool]:
        """This rank's share of a publication that all ranks have fetched, and whether any has a new plan for it."""
        unlike = None if again or version is not None else self._seen
        mine: list[Fetched] = []

        def fetch() -> tuple[str, bool]:
            mine.clear()
            mine.append(self._fetcher.from_trainer(unlike, version, partial, clock))
            return mine[0].key, self._outcome is None or self._outcome.plan is not mine[0].plan

        def judge(votes: list[Any]) -> tuple[bool, bool]:
            keys, are_new = zip(*votes, strict=True)
            if len(set(keys)) > 1 and clock.left() <= 0:
                raise TransferTimeoutError("the trainer published faster than all ranks could fetch one version")
            return len(set(keys)) == 1, any(are_new)

        while True:
            step, patience = "prepare, after fetching,", lambda: clock.allowance() + Clock.FLOOR
            agreed, is_new = self._quorum.agree(step, fetch, judge, patience)
            if agreed:
                return mine[0], is_new

    def _review(self, plan: RefitPlan, unused: Iterable[str]) -> _Outcome:
        """Refuse a plan that, with those of the other ranks, leaves something published untaken."""
        live, self._outcome = self._live, None
        skip, unused = self._fetcher.skipped(plan.catalog) & plan.untaken.keys(), set(unused)
        written, left, making = tuple(sorted(plan.names)), tuple[str, ...](), set[str]()
        if live is not None:
            memories = {live.ties.get(name, name) for name in plan.names}
            written = tuple(name for name in live.entries if live.ties.get(name, name) in memories)
            left = tuple(name for name in live.entries if live.ties.get(name, name) not in memories)
            making = plan.conversions(live)
        untaken = {name: slices for name, slices in plan.untaken.items() if name not in skip and name not in unused}

        def judge(votes: list[Any]) -> tuple[str, bool]:
            ranks, variants, writes, leaves = zip(*votes, strict=True)
            if not any(writes):
                raise RefitError(
                    f"the partial update sets no tensor: it has names like {plan.catalog.names[0]!r}"
                    + (f", and this receiver names like {left[0]!r}; pass mapping= to rename them" if left else "")
                )
            check_taken(plan.catalog, ranks)
            marks = sorted(set().union(*variants))
            return f"~{short_hash(marks)}" if marks else "", any(leaves)

        vote = [untaken, sorted(skip | making), bool(written), bool(left)]
        variant, is_partial = self._agree("prepare, after planning,", lambda: vote, judge)
        skipped = tuple(name for name, slices in plan.untaken.items() if not slices)
        return _Outcome(plan, variant, is_partial, written, left, skipped)

    def _base(self, key: str, outcome: _Outcome) -> tuple[str, str]:
        """This rank's name and the engine's for what a partial update lies on. Those of one run lie on one base."""
        mine = self._identity

        def describe() -> str:
            nonlocal mine
            if self._under is not None and self._under.run == _run_of(key):
                mine = self._under.base
            elif mine is None and self._live is None:
                mine = self._quorum.members.name  # What a loader started with is unknown, so no other engine has this.
            elif mine is None and self._live is not None:
                with self._writing:
                    dtypes = [self._live.entries[name].tensor.dtype for name in outcome.left]
                    mine = short_hash((outcome.left, dtypes, self._live.digests(outcome.left).tobytes()))
            return str(mine)

        engines = self._agree(
            "prepare, after naming the base,", describe, lambda names: short_hash([*dict.fromkeys(names)])
        )
        return str(mine), f"+{engines}"

    def _check_prepared(self) -> str:
        if (prepared := self._prepared) is None:
            raise RefitError("nothing is prepared; call prepare() before commit(), or update() for both")
        if self._live is not None:
            if (self._follow() and prepared.base is not None) or self._live.layout != prepared.layout:
                self._drop_prepared()
                raise RefitError("the module's tensors changed after this version was planned; prepare it again")
            self._live.check_unmoved()
        return prepared.update.identity

    def _drop_prepared(self) -> None:
        self._prepared = None
        self._fetcher.release()


def _run_of(key: str) -> str:
    return key.partition(".")[0]
