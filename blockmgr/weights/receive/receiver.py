"""The inference worker's end of a refit."""

from __future__ import annotations

import functools
import logging
import os
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.nn import Module

from blockmgr.cache.manager import BlockManager
from blockmgr.cache.ranks import place_in_job
from blockmgr.errors import (
    ClosedError,
    ConfigError,
    IntegrityError,
    RefitError,
    RegistryError,
    TransferCancelledError,
    TransferTimeoutError,
)
from blockmgr.runtime.entry import entry_point
from blockmgr.runtime.handle import seconds
from blockmgr.runtime.signals import locked
from blockmgr.transfer.engine import TransferEngine, resources_of
from blockmgr.weights.agreement import RankAgreement
from blockmgr.weights.discovery import ModelDirectory, Presence, Version, checked_version
from blockmgr.weights.receive.client import Deadline
from blockmgr.weights.receive.coverage import short_hash
from blockmgr.weights.receive.fetcher import Fetched, Fetcher, Origin
from blockmgr.weights.receive.identity import Identity, IdentityTracker, loader_name
from blockmgr.weights.receive.installer import Loader, PlanningLoader
from blockmgr.weights.receive.live import LiveWeights, NameMapping
from blockmgr.weights.receive.loading import load_together
from blockmgr.weights.receive.modules import state_of
from blockmgr.weights.receive.planner import RefitPlan
from blockmgr.weights.receive.review import Review, review
from blockmgr.weights.search import VersionOffer, newest
from blockmgr.weights.state import Staging, StateDict, checked_staging, mesh_ranks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Update:
    """A version that was prepared or installed."""

    version: Version
    """As published. Versions belong to a run, so a trainer that resumes at an earlier step is followed."""
    identity: str
    """Names these weights: by what was published or loaded, what was skipped, the mapping, casts and hooks' results."""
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


class _Prepared(NamedTuple):
    fetched: Fetched
    update: Update
    identity: Identity
    layout: int  # Of the live tensors, when it was planned.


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
    place of one of its own. A trainer expects a receiver to `follow` it; otherwise it waits for it only during a fetch.

    It owns the staging buffer, and works on the thread that calls it. `prepare` may run beside the engine's own.
    """

    @entry_point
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
        follow: bool = True,
    ) -> None:
        loads = (callable(loader) or isinstance(loader, PlanningLoader)) and mapping is None
        if (tensors is None) == (loader is None) or not (loader is None or loads):
            raise ConfigError("pass tensors=, with or without a mapping=, or else a function as loader=")
        if cache is not None and not callable(getattr(cache, "set_weight_version", None)):
            raise ConfigError(f"cache is a {type(cache).__name__}; pass a BlockManager")
        patterns = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise ConfigError(f'skip is {skip!r:.80}; pass published names or patterns, such as ["value_head.*"]')
        self._live = None if tensors is None else LiveWeights(tensors, mapping)
        target = self._live or loader
        assert target is not None
        self._maker = loader_name(target) if callable(target) else target
        self._timeout = seconds(timeout)
        self._in_place = checked_staging(staging) == "in_place"
        self._installed: Update | None = None
        self._seen: str | None = None  # The key of the last publication that was installed.
        self._prepared: _Prepared | None = None
        self._review: Review | None = None  # Of the plan for the trainer's present run.
        ranks = None if tensors is None else mesh_ranks(state_of(tensors))
        # Tensors that look like a whole model are shown to be one by a full update, which leaves nothing untaken.
        self._looks_whole = self._live is not None and not (self._live.has_shards or patterns)
        self._may_be_a_rank = group is None and ranks is None and (self._looks_whole or not dist.is_initialized())
        if self._may_be_a_rank and dist.is_initialized():
            ranks = [dist.get_rank()]
        self._broken: set[str] = set()
        self._verified = False
        self._lock, self._closed = threading.RLock(), False
        self._writing = threading.RLock()  # Apart from `_lock`, so that `verify` does not wait for a `prepare`.
        with ExitStack() as stack:
            self._directory = ModelDirectory(url, model)
            stack.enter_context(self._directory.registry)
            self._engine = engine = engine or stack.enter_context(TransferEngine())
            self._agreement = RankAgreement(self._directory, "receiver", group, ranks, lambda: self._timeout)
            self._identities = IdentityTracker(self._agreement, cache)
            self._presence = Presence(self._directory, self._agreement.slot, passive=not follow)
            self._fetcher = Fetcher(
                self._directory,
                engine,
                target,
                patterns,
                staging,
                self._presence.id,
                self._agreement.name,
                self._timeout,
            )
            self._resources = stack.pop_all()

    @property
    def version(self) -> Version | None:
        """The last version that was installed."""
        return None if self._installed is None else self._installed.version

    @property
    def usable(self) -> bool:
        """False while some weights are half written or found damaged. Do not serve until an update has succeeded."""
        return not self._broken

    @entry_point
    def poll(self, timeout: float = 0.0) -> Version | None:
        """The version that `update` would take, if there is one within `timeout` seconds. Other ranks take no part."""

        def newer() -> VersionOffer | None:
            return newest(self._directory, None if self._broken else self._seen)

        offer = newer()
        if offer is None and seconds(timeout):
            offer = self._directory.registry.wait_until(
                newer, prefix=self._directory.head_name, timeout=seconds(timeout)
            )
        return None if offer is None else offer.version

    @entry_point
    def update(self, timeout: float | None = None, *, version: Version | None = None, partial: bool = False) -> Update:
        """`prepare`, then `commit`: install all of a newer version, or none of it."""
        return self._update(timeout, version, partial, None)

    @entry_point
    def load(
        self, checkpoint: str | os.PathLike[str], *, version: Version | None = None, partial: bool = False
    ) -> Update:
        """Install a safetensors checkpoint, given by `file://` or a path, and call it `version`."""
        return self._update(None, version, partial, checkpoint)

    @entry_point
    def prepare(
        self,
        timeout: float | None = None,
        *,
        version: Version | None = None,
        partial: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> Update:
        """Wait for a newer version, or for `version`, and fetch it without touching the live weights.

        It returns when every rank has the same one. A `version` that nobody has any more is a RefitError at once.
        With `partial`, tensors that were not published keep their values. With `checkpoint`, it reads that as `load`
        does, and calls it `version`.
        """
        return self._prepare(timeout, version, bool(partial), checkpoint, follow=False)

    @entry_point
    def commit(self) -> Update:
        """Install what every rank has prepared. Call it between the engine's steps."""
        with locked(self._lock), locked(self._writing):
            self._check_open()
            same = functools.partial(self._agreement.same, what="the version")
            self._agreement.agree("commit", self._check_prepared, same)
            assert self._prepared is not None
            (fetched, update, identity, _), start = self._prepared, time.perf_counter()
            try:
                self._broken.update(update.written)
                self._agreement.agree("commit, after writing,", fetched.install, len)
            except Exception:
                with suppress(RegistryError):
                    self._presence.tell()
                raise
            finally:
                self._drop_prepared()
            if self._in_place:
                update = replace(update, transfer_seconds=time.perf_counter() - start)
            self._verified = update.verified and (not update.left or self._verified or self._installed is None)
            self._may_be_a_rank &= not (self._looks_whole and identity.base is None)
            self._installed = update
            self._identities.install(identity)
            self._broken.difference_update(update.written)
            if fetched.origin != "checkpoint":
                self._presence.tell(has=fetched.key)
                self._seen = fetched.key
            log.info("installed version %r, with %d bytes from: %s", update.version, update.nbytes, update.origin)
            return update

    @entry_point
    def verify(self) -> bool:
        """Digest the live weights again, and raise IntegrityError if any differs from what was installed.

        Returns whether what was installed had itself been verified against a publisher's digests.
        """
        with locked(self._writing):
            self._check_open()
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

    @entry_point
    def rebind(self, tensors: StateDict | Module) -> None:
        """Follow tensors that the engine has moved, as after sleep and wake.

        If they lost their values on the way, the model is not `usable`, and `update` takes the current version again.
        """
        with locked(self._lock), locked(self._writing):
            self._check_open()
            if self._live is None:
                raise RefitError("this Receiver has a loader, and so no tensors to rebind")
            self._live.rebind(tensors)
            self._identities.forget()
            self._drop_prepared()
            self._fetcher.rebind()
            self._broken.update(self._live.damaged())

    @entry_point(closes=True)
    def close(self) -> None:
        """Stop following the trainer. A `prepare` that is waiting on another thread ends with ClosedError."""
        if self._closed:
            return
        with ExitStack() as stack:  # Last in, first out, and all of it even after Ctrl-C.
            stack.callback(self._free)
            stack.callback(self._fetcher.interrupt)
            stack.callback(self._directory.registry.close)
            self._closed = True
            try:
                self._presence.leave()
                self._agreement.leave(
                    f"{self._agreement.slot} has closed its Receiver; restart all ranks of the engine", 0
                )
            except RegistryError as error:
                log.warning("the Receiver closes without telling its peers: %s", error)

    def __enter__(self) -> Receiver:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("this Receiver is closed")
        resources_of(self._engine).check_open()

    def _update(
        self, timeout: float | None, version: Version | None, partial: bool, checkpoint: str | os.PathLike[str] | None
    ) -> Update:
        with locked(self._lock):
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
        deadline = Deadline(self._timeout if timeout is None else seconds(timeout))
        wanted = None if version is None else checked_version(version)
        with locked(self._lock):
            self._check_open()
            try:
                self._drop_prepared()
                if checkpoint is None:
                    self._presence.tell(wants="" if wanted is None else str(wanted))
                is_damaged = self._begin([wanted, partial, checkpoint is not None], follow, deadline)
                layout = self._live.layout if self._live else 0
                if checkpoint is None:
                    mine, reviewed = self._fetch(is_damaged, wanted, partial, deadline)
                else:
                    mine, unused = load_together(
                        checkpoint, wanted, partial, self._live, self._fetcher, self._agreement
                    )
                    reviewed = self._check_plan(mine.plan, unused)
                identity = self._identify(mine, reviewed, partial)
                if checkpoint is None and self._in_place:  # It has yet to read.
                    self._presence.tell(wants=str(mine.version))
                else:
                    self._presence.tell(has=mine.key if checkpoint is None else None)
            except BaseException as error:
                self._fetcher.release()
                if isinstance(error, TransferCancelledError) and self._closed:
                    self._check_open()
                self._presence.tell()
                raise
            how = mine.verified, mine.origin, mine.nbytes, mine.seconds
            update = Update(mine.version, identity.whole, *how, reviewed.written, reviewed.left, reviewed.skipped)
            self._prepared = _Prepared(mine, update, identity, layout)
            return update

    def _abandon_with(self, abandoned: threading.Event) -> None:
        """Later fetches fail on all ranks once this is set and `_interrupt` called. What is held stays on offer."""
        self._fetcher.abandoned = abandoned

    def _interrupt(self) -> None:
        self._fetcher.interrupt()

    def _free(self) -> None:
        with self._lock, self._resources:
            self._prepared = self._review = None
            self._fetcher.close()

    def _follow(self) -> bool:
        """Whether the module has other tensors than before. If those hold other values, it is not usable."""
        if (live := self._live) is None:
            return False
        with locked(self._writing):
            layout = live.layout
            if not live.follow():
                return False
            self._broken = {name for name in (*self._broken, *live.damaged()) if name in live.entries}
            self._verified &= live.layout == layout
            self._identities.forget()
            return True

    def _begin(self, wish: list[Any], follow: bool, deadline: Deadline) -> bool:
        """Agree on what to prepare. Returns whether any rank has lost its weights."""

        def vote() -> list[Any]:
            if self._may_be_a_rank and place_in_job()[1] > 1:
                self._check_alone(partial=wish[1], loads=wish[2])
            if follow:
                self._follow()
            return [wish, bool(self._broken)]

        def judge(votes: list[Any]) -> bool:
            self._agreement.same([vote[0] for vote in votes], "the version, partial= and whether to load a checkpoint")
            return any(vote[1] for vote in votes)

        return bool(self._agreement.agree("prepare", vote, judge, deadline.allowance))

    def _check_alone(self, *, partial: bool, loads: bool) -> None:
        if not self._looks_whole:
            raise ConfigError("this Receiver was made before the process group; make it afterwards, or pass group=")
        # A checkpoint may be one rank's own file. Without a group, this may be a lone server that a rank has started.
        if (partial or loads) and dist.is_initialized():
            raise ConfigError(
                f"a {'checkpoint' if loads else 'partial update'} cannot show that this rank holds a whole model; pass "
                "the engine's ranks as group=, or dist.new_group([rank], use_local_synchronization=True) if it is alone"
            )

    def _fetch(self, again: bool, version: Version | None, partial: bool, deadline: Deadline) -> tuple[Fetched, Review]:
        """This rank's share of a publication that all ranks have fetched."""
        unlike = None if again or version is not None else self._seen
        mine: list[Fetched] = []

        def fetch() -> tuple[str, bool]:
            mine.clear()
            mine.append(self._fetcher.fetch(unlike, version, partial, deadline))
            return mine[0].key, self._review is None or self._review.plan is not mine[0].plan

        def judge(votes: list[Any]) -> tuple[bool, bool]:
            keys, are_new = zip(*votes, strict=True)
            if len(set(keys)) > 1 and deadline.left() <= 0:
                raise TransferTimeoutError("the trainer published faster than all ranks could fetch one version")
            return len(set(keys)) == 1, any(are_new)

        agreed = False
        while not agreed:
            agreed, is_new = self._agreement.agree(
                "prepare, after fetching,", fetch, judge, lambda: deadline.allowance() + Deadline.FLOOR
            )
        if is_new or self._review is None:  # One rank's new plan may leave out what the others relied on it to take.
            self._review = None
            self._review = self._check_plan(mine[0].plan, ())
        return mine[0], self._review

    def _check_plan(self, plan: RefitPlan, unused: Collection[str]) -> Review:
        return review(plan, self._maker, self._fetcher.skipped(plan.catalog), unused, self._agreement)

    def _identify(self, fetched: Fetched, reviewed: Review, partial: bool) -> Identity:
        def describe_base() -> str:
            if self._live is None:  # What a loader started with is unknown, so no other engine may have its name.
                return self._agreement.name
            with locked(self._writing):
                return self._live.fingerprint(reviewed.left)

        label = "checkpoint" if fetched.origin == "checkpoint" else fetched.version
        run, own = fetched.key.partition(".")[0], f"{label}@{fetched.key}{reviewed.variant}"
        if reviewed.has_hooks:  # Neither a function's name nor its code says what it computes.
            own += "~" + self._agreement.agree("prepare, after the hooks,", lambda: fetched.computed, short_hash)
        if reviewed.is_partial or (partial and self._live is None):
            return self._identities.partial(run, own, describe_base)
        return Identity(run, own, own)

    def _check_prepared(self) -> str:
        if (prepared := self._prepared) is None:
            raise RefitError("nothing is prepared; call prepare() before commit(), or update() for both")
        if self._live is not None:
            if (self._follow() and prepared.identity.base is not None) or self._live.layout != prepared.layout:
                self._drop_prepared()
                raise RefitError("the module's tensors changed after this version was planned; prepare it again")
            self._live.check_unmoved()
        if prepared.fetched.check is not None:  # No rank has written yet, so a failure here leaves the weights whole.
            try:
                prepared.fetched.check()
            except Exception:
                self._drop_prepared()
                with suppress(RegistryError):
                    self._presence.tell()
                raise
        return prepared.update.identity

    def _drop_prepared(self) -> None:
        self._prepared = None
        self._fetcher.release()
