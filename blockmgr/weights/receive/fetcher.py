"""Find a version and get hold of it: from the trainer, from another receiver, or from a checkpoint."""

from __future__ import annotations

import fnmatch
import functools
import logging
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from blockmgr.errors import (
    ConfigError,
    IntegrityError,
    PeerError,
    RefitError,
    TransferCancelledError,
    TransferTimeoutError,
)
from blockmgr.transfer.backends.ucx import PeerService, service_of
from blockmgr.transfer.engine import TransferEngine, resources_of
from blockmgr.transfer.plan import Parts
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.discovery import Head, Holder, ModelDirectory, Version, read_catalog
from blockmgr.weights.passes import SliceSource
from blockmgr.weights.receive.buffer import ReceiveBuffer
from blockmgr.weights.receive.checkpoint import Checkpoint
from blockmgr.weights.receive.client import Deadline, ShardClient, Superseded
from blockmgr.weights.receive.holders import HolderClient, describe, inflate
from blockmgr.weights.receive.installer import Installer, Loader, PlanningLoader
from blockmgr.weights.receive.live import LiveWeights
from blockmgr.weights.receive.planner import RefitPlan, plan_everything, plan_refit
from blockmgr.weights.receive.relay import Relay
from blockmgr.weights.search import VersionOffer, gone, named, newest
from blockmgr.weights.state import Staging
from blockmgr.weights.table import HOST

Origin = Literal["trainer", "delta", "receiver", "memory", "checkpoint"]

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class Fetched(NamedTuple):
    """A version whose `install` carries out `plan`. In place, that is also what reads it.

    `computed` names the results of its hooks. `check` raises if `install` would find its source gone.
    """

    key: str
    version: Version
    verified: bool
    plan: RefitPlan
    install: Callable[[], None]
    computed: str
    origin: Origin
    nbytes: int
    seconds: float
    check: Callable[[], None] | None = None


class _Subscription(NamedTuple):
    """What is worked out once for each run of the trainer. In place there is no buffer, and so no relay."""

    purpose: tuple[str, bool, int]  # The run, partial= and the live tensors' layout.
    plan: RefitPlan
    client: ShardClient
    installer: Installer
    buffer: ReceiveBuffer | None
    relay: Relay | None
    streamer: ShardClient | None  # Reads `plan.streamed`.

    @property
    def clients(self) -> list[ShardClient]:
        return [self.client] if self.streamer is None else [self.client, self.streamer]


class Fetcher:
    """Owns the plan, client, buffer and relay for the trainer's present run.

    The Receiver's caller calls it, and any thread may `interrupt`.
    """

    def __init__(
        self,
        directory: ModelDirectory,
        engine: TransferEngine,
        target: LiveWeights | Loader | PlanningLoader,
        skip: Sequence[str],
        staging: Staging,
        reader: str,
        launch: str,
        timeout: float,
    ) -> None:
        """`reader` names this rank, and `launch` its engine.

        In place, a version stays leased for up to `timeout` seconds between prepare and commit.
        """
        self._directory, self._engine, self._target, self._skip = directory, engine, target, skip
        self._staging, self._reader, self._timeout = staging, reader, timeout
        self._launch, self._past = launch, None if directory.head() else directory.history()
        self._staged = staging != "in_place"
        self._subscription: _Subscription | None = None
        self.abandoned = threading.Event()
        """Set from another thread to end the wait for a version."""
        self._gpus()

    def fetch(self, unlike: str | None, version: Version | None, partial: bool, deadline: Deadline) -> Fetched:
        """`version`, or else the newest publication once that is later than `unlike`."""
        directory, lost, trouble, failures = self._directory, set[object](), "", 0

        def look() -> VersionOffer | None:
            if self.abandoned.is_set():
                raise TransferCancelledError("the fetch was abandoned for another")
            return newest(directory, unlike, lost) if version is None else named(directory, version, lost, self._past)

        while True:
            self.release()
            patience = min(deadline.left(), _RETRY_SECONDS) if lost else deadline.left()
            if (offer := directory.registry.wait_until(look, prefix=directory.head_name, timeout=patience)) is not None:
                try:
                    return self._take(offer, partial, deadline)
                except Superseded:
                    trouble = f"the trainer moved on from version {offer.version!r} before it was read"
                except PeerError as error:  # A receiver may have it, or a restarted trainer take the dead one's place.
                    trouble = f"version {offer.version!r} is out of reach, since {error}"
                lost.add(offer.source)
                if deadline.left() > -Deadline.FLOOR and look() is not None:
                    continue
                failures += 1
                if version is not None and failures > 1 and directory.history() is not None:
                    raise gone(directory, version, trouble)
            else:
                lost.clear()
            if deadline.left() <= 0:
                wanted = "no newer version" if version is None else f"no version {version!r}"
                where = f"{directory.model!r} came from {directory.registry.url}"
                offered = "nothing is published under that name"
                if (offer := newest(directory)) is not None:
                    offered = f"the newest is {offer.version!r}"
                raise TransferTimeoutError(f"{wanted} of {where} in {deadline.timeout:g} s; {trouble or offered}")

    def from_checkpoint(self, checkpoint: Checkpoint, version: Version, partial: bool) -> tuple[Fetched, Parts]:
        """Also returns the digest of each piece."""
        plan, start = self._plan(checkpoint.catalog, partial), time.perf_counter()
        plan.check_ties(checkpoint.total)
        source: SliceSource = checkpoint
        if self._staged:
            source = buffer = ReceiveBuffer(plan, *self._gpus())
            buffer.fill(checkpoint.key, checkpoint)
            digests = buffer.digests
        else:
            digests = checkpoint.expected = checkpoint.digest(plan.moves)
        took = time.perf_counter() - start
        ready = Installer(plan, self._target).ready(source, eager=self._staged)
        return Fetched(checkpoint.key, version, False, plan, *ready, "checkpoint", plan.nbytes, took), digests

    def skipped(self, catalog: Catalog) -> set[str]:
        """The published tensors that `skip` names."""
        names = catalog.index.keys() & self._skip
        return names.union(*(fnmatch.filter(catalog.names, each) for each in self._skip if each not in names))

    def release(self) -> None:
        """End the leases on whatever version is being read."""
        for client in self._subscription.clients if self._subscription else ():
            client.release()

    def interrupt(self) -> None:
        """From another thread: stop waiting for the trainer."""
        if (subscription := self._subscription) is not None:
            for client in subscription.clients:
                client.interrupt()

    def rebind(self) -> None:
        """The live tensors have moved. A buffer on a GPU may have been remapped with them."""
        if self._staging == "device":
            self.close()

    def close(self) -> None:
        self.release()
        subscription, self._subscription = self._subscription, None
        if subscription is not None and subscription.relay is not None:
            subscription.relay.close()

    def _take(self, offer: VersionOffer, partial: bool, deadline: Deadline) -> Fetched:
        head, subscription = self._subscribe(offer, partial)
        (_, plan, client, installer, buffer, relay, streamer), published = subscription, head.shard_digests
        if streamer is not None and offer.head is None:
            name = min(plan.streamed.names) if plan.streamed else ""
            raise PeerError(f"its trainer no longer offers it, and receivers do not keep {name!r}")
        digest_of = None if published is None else functools.partial(plan.catalog.total, digests=published)
        plan.check_ties(digest_of)

        def ready(source: SliceSource) -> tuple[Callable[[], None], str]:
            if streamer is not None:
                streamer.acquire(head, None, deadline)
            result = installer.ready(source, eager=self._staged, streamed=streamer, digest_of=digest_of)
            if streamer is not None:
                streamer.finish()
            return result

        how: tuple[Origin, int, float] = ("memory", 0, 0.0)
        check = None
        if buffer is not None and relay is not None:
            if buffer.holds != head.key:
                try:
                    how = self._land(client, buffer, relay, head, offer, deadline)
                finally:
                    relay.offer()
            install, computed = ready(buffer)
        else:
            source: ShardClient | HolderClient = client
            if offer.head is None:
                source = HolderClient(self._peers, plan, head, offer.engines(), None, deadline)
            else:
                client.acquire(head, None, deadline, self._timeout)
            install, computed = ready(source)
            install = functools.partial(self._read_in_place, source, head, install)
            check = functools.partial(self._check_source, source, head)
            how = "trainer" if source is client else "receiver", plan.nbytes, 0.0
        if streamer is not None:
            how = how[0], how[1] + streamer.nbytes, how[2]
        return Fetched(head.key, head.version, published is not None, plan, install, computed, *how, check)

    def _land(
        self,
        client: ShardClient,
        buffer: ReceiveBuffer,
        relay: Relay,
        head: Head,
        offer: VersionOffer,
        deadline: Deadline,
    ) -> tuple[Origin, int, float]:
        """Fill the buffer from a parent in the tree, in half of the time that is left, or else from the offer."""

        def fill(source: ShardClient | HolderClient) -> tuple[Origin, int, float]:
            start, buffer.holds = time.perf_counter(), None
            deltas = buffer.patch(source, source.deltas(), source.expected)
            took, nbytes = time.perf_counter() - start, source.nbytes
            log.debug("read and verified %(nbytes)d bytes in %(seconds).4f s", {"nbytes": nbytes, "seconds": took})
            if source is client:
                client.finish()
            buffer.holds = head.key
            relay.hold(head, deltas)
            return "delta" if deltas else "trainer" if source is client else "receiver", nbytes, took

        def from_holders(engines: list[list[Holder]], limit: Deadline) -> tuple[Origin, int, float]:
            try:
                return fill(HolderClient(self._peers, buffer.plan, head, engines, buffer.holds, limit))
            except (IntegrityError, TransferTimeoutError) as error:
                raise PeerError(f"a receiver that had it failed: {error}") from error

        # A delta from the trainer is less to send than the whole version from a parent that had no base.
        wants_delta = offer.head is not None and head.deltas and buffer.holds == f"{head.run}.{head.serial - 1}"
        patience = Deadline(deadline.allowance() / 2)
        for parent in relay.parents(head, buffer.holds, patience, any_base=not wants_delta):
            try:
                return from_holders([[parent]], patience)
            except PeerError as error:
                log.info("another receiver could not serve version %r: %s", head.version, error)
        if offer.head is None:
            return from_holders(offer.engines(), deadline)
        client.acquire(head, buffer.holds, deadline)
        return fill(client)

    def _check_source(self, source: ShardClient | HolderClient, head: Head) -> None:
        source.deadline = Deadline(self._timeout)
        try:
            source.check()
        except Superseded as error:
            raise RefitError(f"the trainer moved on from version {head.version!r}; update again") from error

    def _read_in_place(self, source: ShardClient | HolderClient, head: Head, install: Callable[[], None]) -> None:
        source.deadline = Deadline(self._timeout)
        try:
            install()
            if isinstance(source, ShardClient):
                source.finish()
        except Superseded as error:
            raise RefitError(
                f"the trainer moved on from version {head.version!r} during the commit; update again"
            ) from error

    def _subscribe(self, offer: VersionOffer, partial: bool) -> tuple[Head, _Subscription]:
        purpose = offer.run, partial, self._target.layout if isinstance(self._target, LiveWeights) else 0
        known, peers = self._subscription, self._peers
        if known is not None and known.purpose == purpose:
            held = known.relay and known.relay.head(offer.key)
            return offer.head or held or describe(peers, offer.holders)[0], known
        if (head := offer.head) is None:
            head, tables = describe(peers, offer.holders)
            catalog, agents = read_catalog(map(inflate, tables), head.slots)
        else:
            catalog, agents = read_catalog(blobs := self._directory.tables(head.run, head.slots), head.slots)
            tables = [zlib.compress(blob, 1) for blob in blobs if self._staged]
        plan = self._plan(catalog, partial)
        self.close()
        threads = resources_of(self._engine).host.threads
        client = ShardClient(peers, agents, plan, self._reader, keeps_base=self._staged, threads=threads)
        installer = Installer(plan, self._target)
        buffer = ReceiveBuffer(plan, *self._gpus()) if self._staged else None
        streamer = None
        if plan.streamed is not None:
            streamer = ShardClient(peers, agents, plan.streamed, self._reader, keeps_base=False, threads=threads)
        relay = None if buffer is None else Relay(self._directory, peers, buffer, tables, self._reader, self._launch)
        self._subscription = _Subscription(purpose, plan, client, installer, buffer, relay, streamer)
        return head, self._subscription

    @property
    def _peers(self) -> PeerService:
        return service_of(self._engine.peers)

    def _plan(self, catalog: Catalog, partial: bool) -> RefitPlan:
        if isinstance(live := self._target, LiveWeights):
            return plan_refit(catalog, live, partial)
        if isinstance(self._target, PlanningLoader):
            return self._target.plan(catalog, self.skipped(catalog), partial)
        return plan_everything(catalog, self.skipped(catalog))

    def _gpus(self) -> tuple[int, int]:
        """The buffer's device, and the GPU that will read it."""
        gpus = set(self._target.devices.tolist()) - {HOST} if isinstance(self._target, LiveWeights) else set()
        if self._staging == "device" and len(gpus) > 1:
            raise ConfigError(f'staging="device" needs the tensors on one GPU, not {len(gpus)}; use staging="host"')
        gpu = self._target.gpu if isinstance(self._target, PlanningLoader) else min(gpus, default=HOST)
        return gpu if self._staging == "device" else HOST, gpu
