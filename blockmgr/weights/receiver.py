"""The inference worker's end of a refit."""

from __future__ import annotations

import hashlib
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch.distributed as dist

from blockmgr.errors import ClosedError, ConfigError, IntegrityError, RefitError, RegistryError, TransferTimeoutError
from blockmgr.transfer.engine import TransferEngine
from blockmgr.transfer.handle import seconds
from blockmgr.weights.binding import StateDict, mesh_ranks
from blockmgr.weights.discovery import Board, Head, Version, checked_version
from blockmgr.weights.fetcher import Fetched, Fetcher, Origin
from blockmgr.weights.installer import Loader
from blockmgr.weights.live import LiveWeights, NameMapping
from blockmgr.weights.presence import Presence
from blockmgr.weights.quorum import Quorum, find_members
from blockmgr.weights.staging import Staging, checked_staging
from blockmgr.weights.trainer import Clock, Superseded, Visit

log = logging.getLogger(__name__)


class Cache(Protocol):
    def set_weight_version(self, version: str, /) -> object: ...


@dataclass(frozen=True)
class Update:
    """`identity` names these weights: it is the same in every engine that has them, and differs between runs.

    `nbytes` came from `origin` in `transfer_seconds`. They are `verified` if compared with the publisher's digests.
    """

    version: Version
    identity: str
    verified: bool
    origin: Origin
    nbytes: int
    transfer_seconds: float


class Receiver:
    """Keeps an engine's weights up to date. Every rank of the engine makes one, and makes the same calls on it.

    It writes `tensors` in place, finding each under its own name or as `mapping` says; or it gives `loader` every
    published tensor, whole. A version first lands in "host" or "device" `staging`; "in_place" needs no such memory, but
    reads during `commit`, and a failure there leaves the model not `usable`. `group` is the engine's process group: by
    default the ranks of the tensors' device mesh, or else this process alone. `cache` is told each new identity.
    `engine` is a TransferEngine to use in place of one of its own.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        model: str,
        tensors: StateDict | None = None,
        mapping: NameMapping | None = None,
        loader: Loader | None = None,
        staging: Staging = "host",
        group: dist.ProcessGroup | None = None,
        cache: Cache | None = None,
        engine: TransferEngine | None = None,
        timeout: float = 60.0,
    ) -> None:
        if (tensors is None) == (loader is None) or not (loader is None or (callable(loader) and mapping is None)):
            raise ConfigError("pass tensors=, with or without a mapping=, or else a function as loader=")
        if cache is not None and not callable(getattr(cache, "set_weight_version", None)):
            raise ConfigError(f"cache is a {type(cache).__name__}; pass a BlockManager")
        self._live = None if tensors is None else LiveWeights(tensors, mapping)
        self._loader, self._cache, self._timeout = loader, cache, seconds(timeout)
        self._in_place = checked_staging(staging) == "in_place"
        self._installed: Update | None = None
        self._seen: str | None = None  # The key of the last publication that was installed.
        self._prepared: tuple[Fetched, Update] | None = None
        self._broken: set[str] = set()
        self._verified = False
        self._lock, self._pid, self._closed = threading.RLock(), os.getpid(), False
        self._writing = threading.RLock()  # Apart from `_lock`, so that `verify` does not wait for a `prepare`.
        with ExitStack() as stack:
            self._board = Board(url, model)
            stack.enter_context(self._board.registry)
            engine = engine or stack.enter_context(TransferEngine())
            members = find_members(f"receive {model}", group, mesh_ranks(tensors))
            self._quorum = Quorum(self._board.registry, f"{self._board.prefix}votes/", members, "receiver")
            self._presence = Presence(self._board, self._quorum.slot)
            self._fetcher = Fetcher(self._board, engine, self._live, staging, self._presence.id, self._timeout)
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
        """`prepare`, then `commit`."""
        with self._use():
            self.prepare(timeout, version=version, partial=partial)
            return self.commit()

    def load(
        self, checkpoint: str | os.PathLike[str], *, version: Version | None = None, partial: bool = False
    ) -> Update:
        """Install a safetensors checkpoint, given by `file://` or a path, and call it `version`."""
        with self._use():
            self.prepare(checkpoint=checkpoint, version=version, partial=partial)
            return self.commit()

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
        """
        clock = Clock(self._timeout if timeout is None else seconds(timeout))
        wanted = None if version is None else checked_version(version)
        with self._use():
            self._drop_prepared()
            self._presence.tell(wants=None if checkpoint is not None else "" if wanted is None else str(wanted))
            fetched: list[Fetched] = []
            try:
                key = self._fetch_together(fetched, wanted, bool(partial), checkpoint, clock)
            except BaseException:
                for each in fetched:
                    each.release()
                self._presence.tell()
                raise
            mine = fetched[0]
            self._presence.tell(has=None if self._in_place or checkpoint is not None else key)
            identity = _identity(mine.version, key, self._installed if partial else None)
            update = Update(mine.version, identity, mine.verified, mine.origin, mine.nbytes, mine.transfer_seconds)
            self._prepared = (mine, update)
            return update

    def commit(self) -> Update:
        """Install what every rank has prepared. Call it between the engine's steps."""
        with self._use(), self._writing:
            self._quorum.agree("commit", self._check_prepared, self._same_weights, lambda: self._timeout)
            assert self._prepared is not None
            (fetched, update), self._prepared = self._prepared, None
            names = (
                fetched.plan.names if self._live is None else {self._live.ties.get(n, n) for n in fetched.plan.names}
            )
            self._broken |= names
            start = time.perf_counter()
            try:
                self._quorum.agree("commit, after writing,", lambda: self._install(fetched), len, lambda: self._timeout)
            finally:
                fetched.release()
            if self._in_place:
                update = replace(update, transfer_seconds=time.perf_counter() - start)
            whole = self._live is None or len(names) + len(self._live.ties) == len(self._live.entries)
            self._verified = update.verified and (whole or self._verified or self._installed is None)
            self._installed = update
            if self._cache is not None:
                self._cache.set_weight_version(update.identity)
            self._broken -= names
            if fetched.origin != "checkpoint":
                self._seen = fetched.key
                self._presence.tell(has=fetched.key)
            return update

    def verify(self) -> bool:
        """Digest the live weights again, and raise IntegrityError if any differs from what was installed.

        Returns whether what was installed had itself been verified against a publisher's digests.
        """
        with self._use(self._writing):
            if self._live is None or self._installed is None:
                why = "no version has been installed" if self._live else "a loader keeps its tensors to itself"
                raise RefitError(f"there is nothing to verify: {why}")
            self._broken.update(self._live.damaged())
            if self._broken:
                names = sorted(self._broken)
                listed = ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
                raise IntegrityError(
                    f"live weights differ from version {self.version!r}: {listed}; update() restores them"
                )
            return self._verified

    def rebind(self, tensors: StateDict) -> None:
        """Follow tensors that the engine has moved, as after sleep and wake.

        If they lost their values on the way, the model is not `usable`, and `update` takes the current version again.
        """
        with self._use(), self._writing:
            if self._live is None:
                raise RefitError("this Receiver has a loader, and so no tensors to rebind")
            self._live.rebind(tensors)
            self._drop_prepared()
            self._fetcher.rebind()
            self._broken.update(self._live.damaged())

    def close(self) -> None:
        """A `prepare` that is waiting on another thread ends with ClosedError."""
        if self._pid != os.getpid() or self._closed:
            return
        self._closed = True
        try:
            self._presence.leave()
            self._quorum.leave(f"{self._quorum.slot} has closed its Receiver; restart all ranks of the engine", 0)
        except RegistryError as error:
            log.warning("the Receiver closes without telling its peers: %s", error)
        self._board.registry.close()
        with self._lock, self._resources:
            self._drop_prepared()
            self._fetcher.close()

    def __enter__(self) -> Receiver:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _use(self, lock: threading.RLock | None = None) -> Iterator[None]:
        if self._pid != os.getpid():
            raise ClosedError("this Receiver belongs to the process that this one was forked from; make another")
        with lock or self._lock:
            if self._closed:
                raise ClosedError("this Receiver is closed")
            yield

    def _fetch_together(
        self,
        fetched: list[Fetched],
        version: Version | None,
        partial: bool,
        checkpoint: str | os.PathLike[str] | None,
        clock: Clock,
    ) -> str:
        """Leave this rank's share in `fetched`, and return the key that all ranks agree on."""

        def plan(votes: list[Any]) -> bool:
            self._quorum.same([vote[0] for vote in votes], "the version, partial= and whether to load a checkpoint")
            return any(vote[1] for vote in votes)

        def fetch() -> str:
            while fetched:
                fetched.pop().release()
            if checkpoint is not None:
                fetched.append(self._fetcher.from_checkpoint(checkpoint, version, partial))
                return str(fetched[0].version)
            fetched.append(self._fetcher.from_trainer(None if again else self._seen, version, partial, clock))
            return fetched[0].key

        def judge(keys: list[str]) -> str | None:
            if checkpoint is not None:
                self._quorum.same(keys, "the checkpoint")
                return fetched[0].key
            if len(set(keys)) == 1:
                return keys[0]
            if clock.left() <= 0:
                raise TransferTimeoutError("the trainer published faster than all ranks could fetch one version")
            return None

        # If one rank has lost its weights, all take the current version again.
        wish = [[version, partial, checkpoint is not None], bool(self._broken) or version is not None]
        again = self._quorum.agree("prepare", lambda: wish, plan, clock.allowance)
        key: str | None = None
        while key is None:
            key = self._quorum.agree("prepare, after fetching,", fetch, judge, lambda: clock.allowance() + Clock.FLOOR)
        return key

    def _check_prepared(self) -> str:
        if self._prepared is None:
            raise RefitError("nothing is prepared; call prepare() before commit(), or update() for both")
        if self._live is not None:
            self._live.check_unmoved()
        return self._prepared[1].identity

    def _same_weights(self, identities: list[str]) -> None:
        self._quorum.same(identities, "the version")

    def _install(self, fetched: Fetched) -> None:
        feed = fetched.feed
        try:
            if isinstance(feed, Visit):
                feed.clock = Clock(self._timeout)
            if self._loader is None:
                fetched.installer.install(feed, fetched.computed)
            else:
                fetched.installer.hand_over(feed, self._loader)
            if isinstance(feed, Visit):
                feed.finish()
        except Superseded as error:
            raise RefitError(
                f"the trainer moved on from version {fetched.version!r} during the commit; update again"
            ) from error

    def _drop_prepared(self) -> None:
        if self._prepared is not None:
            self._prepared[0].release()
            self._prepared = None


def _identity(version: Version, key: str, under: Update | None) -> str:
    """A partial update also names what lies `under` it. Those of one run replace each other, and lie on one base."""
    base = ""
    if under is not None:
        earlier, plus, tag = under.identity.rpartition("@")[2].partition("+")
        same_run = earlier.partition(".")[0] == key.partition(".")[0]
        base = plus + tag if same_run else f"+{hashlib.sha256(under.identity.encode()).hexdigest()[:16]}"
    return f"{version}@{key}{base}"
