"""The inference worker's end of a refit."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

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
from blockmgr.weights.checkpoint import Checkpoint
from blockmgr.weights.discovery import Board, Head, Presence, Version, checked_version
from blockmgr.weights.fetcher import Fetched, Fetcher, Origin
from blockmgr.weights.installer import Loader
from blockmgr.weights.live import LiveWeights, NameMapping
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
    """Names these weights. It is the same in every engine that has them, and differs between runs."""
    verified: bool
    """Whether every byte was compared with the publisher's digests. A checkpoint has none."""
    origin: Origin
    """Where the bytes came from; "memory" if they had landed already."""
    nbytes: int
    """The bytes that this rank read."""
    transfer_seconds: float
    """How long they took to read and verify."""


class Receiver:
    """Keeps an engine's weights up to date. Every rank of the engine makes one, and makes the same calls on it.

    It writes `tensors` in place, finding each under its own name or as `mapping` says; or it calls `loader` with an
    iterable of (name, whole CPU tensor), which the loader may go through more than once.

    A version first lands in "host" or "device" `staging`; "in_place" needs no such memory, but reads during `commit`,
    and a failure there leaves the model not `usable`. `group` is the engine's process group: by default the ranks of
    the tensors' device mesh, or else this process alone. `cache` is a BlockManager, which is told each new identity.
    `timeout` bounds each wait for another process. `engine` is a TransferEngine to use in place of one of its own.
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
        cache: BlockManager | None = None,
        engine: TransferEngine | None = None,
        timeout: float = 60.0,
    ) -> None:
        if (tensors is None) == (loader is None) or not (loader is None or (callable(loader) and mapping is None)):
            raise ConfigError("pass tensors=, with or without a mapping=, or else a function as loader=")
        if cache is not None and not callable(getattr(cache, "set_weight_version", None)):
            raise ConfigError(f"cache is a {type(cache).__name__}; pass a BlockManager")
        self._live = None if tensors is None else LiveWeights(tensors, mapping)
        target = self._live or loader
        assert target is not None
        self._cache, self._timeout = cache, seconds(timeout)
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
            self._engine = engine = engine or stack.enter_context(TransferEngine())
            members = find_members(f"receive {model}", group, mesh_ranks(tensors))
            self._quorum = Quorum(self._board, members, "receiver")
            self._presence = Presence(self._board, self._quorum.slot)
            self._fetcher = Fetcher(self._board, engine, target, staging, self._presence.id, self._timeout)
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
        return self._update(timeout, version=version, partial=partial)

    def load(
        self, checkpoint: str | os.PathLike[str], *, version: Version | None = None, partial: bool = False
    ) -> Update:
        """Install a safetensors checkpoint, given by `file://` or a path, and call it `version`."""
        return self._update(checkpoint=checkpoint, version=version, partial=partial)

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
        clock = Clock(self._timeout if timeout is None else seconds(timeout))
        wanted = None if version is None else checked_version(version)
        with self._guard():
            try:
                self._drop_prepared()
                if checkpoint is None:
                    self._presence.tell(wants="" if wanted is None else str(wanted))
                    mine = self._fetch(wanted, bool(partial), clock)
                else:
                    mine = self._read(checkpoint, wanted, bool(partial), clock)
                self._presence.tell(has=None if self._in_place or checkpoint is not None else mine.key)
            except BaseException as error:
                self._fetcher.release()
                if isinstance(error, TransferCancelledError) and self._closed:
                    self._guard()
                self._presence.tell()
                raise
            identity = _identity(mine.version, mine.key, self._installed if partial else None)
            update = Update(mine.version, identity, mine.verified, mine.origin, mine.nbytes, mine.seconds)
            self._prepared = (mine, update)
            return update

    def commit(self) -> Update:
        """Install what every rank has prepared. Call it between the engine's steps."""
        with self._guard(), self._writing:
            same = functools.partial(self._quorum.same, what="the version")
            self._quorum.agree("commit", self._check_prepared, same, lambda: self._timeout)
            assert self._prepared is not None
            (fetched, update), live, start = self._prepared, self._live, time.perf_counter()
            names = {live.ties.get(name, name) for name in fetched.names} if live else fetched.names
            try:
                self._broken |= names
                self._quorum.agree("commit, after writing,", fetched.install, len, lambda: self._timeout)
            finally:
                self._drop_prepared()
            if self._in_place:
                update = replace(update, transfer_seconds=time.perf_counter() - start)
            whole = live is None or len(names) + len(live.ties) == len(live.entries)
            self._verified = update.verified and (whole or self._verified or self._installed is None)
            self._installed = update
            if self._cache is not None:
                self._cache.set_weight_version(update.identity)
            self._broken -= names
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
        with self._guard(), self._writing:
            if self._live is None:
                raise RefitError("this Receiver has a loader, and so no tensors to rebind")
            self._live.rebind(tensors)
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

    def _update(self, timeout: float | None = None, **options: Any) -> Update:
        with self._guard():
            try:
                self.prepare(timeout, **options)
                return self.commit()
            except BaseException:
                self._drop_prepared()  # Nobody will commit it, and in place the trainer would wait for that.
                raise

    def _free(self) -> None:
        with self._lock, self._resources:
            self._prepared = None
            self._fetcher.close()

    def _begin(self, version: Version | None, partial: bool, loads: bool, clock: Clock) -> bool:
        """Agree on what to prepare. Returns whether any rank has lost its weights."""

        def judge(votes: list[Any]) -> bool:
            self._quorum.same([vote[0] for vote in votes], "the version, partial= and whether to load a checkpoint")
            return any(vote[1] for vote in votes)

        wish = [[version, partial, loads], bool(self._broken)]
        return bool(self._quorum.agree("prepare", lambda: wish, judge, clock.allowance))

    def _fetch(self, version: Version | None, partial: bool, clock: Clock) -> Fetched:
        """This rank's share of a publication that all ranks have fetched."""
        again = self._begin(version, partial, False, clock) or version is not None
        mine: list[Fetched] = []

        def fetch() -> str:
            mine.clear()
            mine.append(self._fetcher.from_trainer(None if again else self._seen, version, partial, clock))
            return mine[0].key

        def judge(keys: list[str]) -> bool:
            if len(set(keys)) > 1 and clock.left() <= 0:
                raise TransferTimeoutError("the trainer published faster than all ranks could fetch one version")
            return len(set(keys)) == 1

        while not self._quorum.agree("prepare, after fetching,", fetch, judge, lambda: clock.allowance() + Clock.FLOOR):
            pass
        return mine[0]

    def _read(self, url: str | os.PathLike[str], version: Version | None, partial: bool, clock: Clock) -> Fetched:
        """This rank's share of a checkpoint, under a key that covers the files of all ranks."""
        self._begin(version, partial, True, clock)
        mine: list[tuple[Checkpoint, Fetched]] = []

        def read() -> list[str]:
            checkpoint = Checkpoint(url)
            name = checkpoint.path.as_uri() if version is None else version
            mine.append((checkpoint, self._fetcher.from_checkpoint(checkpoint, name, partial)))
            return [str(name), checkpoint.key]

        def judge(votes: list[list[str]]) -> list[str]:
            self._quorum.same([name for name, _ in votes], "the checkpoint")
            return sorted({key for _, key in votes})

        keys = self._quorum.agree("prepare, after reading,", read, judge, lambda: clock.allowance() + Clock.FLOOR)
        checkpoint, fetched = mine[0]
        if len(keys) == 1:
            return fetched
        # Different files may be each machine's copy of one checkpoint, so their contents decide.
        same = functools.partial(self._quorum.same, what="the contents of the checkpoint")
        self._quorum.agree("prepare, after comparing,", checkpoint.sample, same, lambda: self._timeout)
        return fetched._replace(key=_short_hash(" ".join(keys)))

    def _check_prepared(self) -> str:
        if self._prepared is None:
            raise RefitError("nothing is prepared; call prepare() before commit(), or update() for both")
        if self._live is not None:
            self._live.check_unmoved()
        return self._prepared[1].identity

    def _drop_prepared(self) -> None:
        self._prepared = None
        self._fetcher.release()


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _identity(version: Version, key: str, under: Update | None) -> str:
    """A partial update also names what lies `under` it. Those of one run replace each other, and lie on one base."""
    base = ""
    if under is not None:
        earlier, plus, tag = under.identity.rpartition("@")[2].partition("+")
        same_run = earlier.partition(".")[0] == key.partition(".")[0]
        base = plus + tag if same_run else f"+{_short_hash(under.identity)}"
    return f"{version}@{key}{base}"
