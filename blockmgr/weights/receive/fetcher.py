"""Find a version and get hold of it: from the trainer, from another receiver, or from a checkpoint."""

from __future__ import annotations

import fnmatch
import functools
import logging
import time
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from blockmgr.errors import ConfigError, PeerError, RefitError, TransferTimeoutError
from blockmgr.transfer.backends.ucx import service_of
from blockmgr.transfer.engine import TransferEngine, resources_of
from blockmgr.transfer.plan import Parts
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.discovery import Head, ModelDirectory, Version
from blockmgr.weights.passes import SliceSource
from blockmgr.weights.receive.buffer import ReceiveBuffer
from blockmgr.weights.receive.checkpoint import Checkpoint
from blockmgr.weights.receive.client import Deadline, ShardClient, Superseded
from blockmgr.weights.receive.installer import Installer, Loader, PlanningLoader
from blockmgr.weights.receive.live import LiveWeights
from blockmgr.weights.receive.planner import RefitPlan, plan_everything, plan_refit
from blockmgr.weights.receive.relay import Relay
from blockmgr.weights.state import Staging
from blockmgr.weights.table import HOST

Origin = Literal["trainer", "delta", "receiver", "memory", "checkpoint"]

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class Fetched(NamedTuple):
    """A version whose `install` carries out `plan`. In place, that is also what reads it.

    `computed` names the results of its hooks.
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
        timeout: float,
    ) -> None:
        """In place, a version stays leased for up to `timeout` seconds between prepare and commit."""
        self._directory, self._engine, self._target, self._skip = directory, engine, target, skip
        self._staging, self._reader, self._timeout = staging, reader, timeout
        self._staged = staging != "in_place"
        self._subscription: _Subscription | None = None
        self._gpus()

    def from_trainer(self, unlike: str | None, version: Version | None, partial: bool, deadline: Deadline) -> Fetched:
        """The newest publication, once that is not `unlike` and is any `version` that was asked for."""
        directory, lost, trouble = self._directory, None, ""

        def fresh() -> Head | None:
            head = directory.head()
            if head is None or head.key in (unlike, lost):
                return None
            return head if version is None or str(head.version) == str(version) else None

        retry = False
        while True:
            self.release()
            patience = min(deadline.left(), _RETRY_SECONDS) if retry else deadline.left()
            head = directory.registry.wait_until(fresh, prefix=directory.head_name, timeout=patience)
            if head is not None:
                try:
                    return self._take(self._subscribe(head, partial), head, deadline)
                except Superseded:
                    retry, trouble = False, f"; the trainer moved on from version {head.version!r} before it was read"
                except PeerError as error:  # A restarted trainer may yet take the dead one's place.
                    retry, trouble = True, f"; version {head.version!r} is out of reach, since {error}"
                lost = head.key
            elif retry:
                lost = None
            if deadline.left() <= 0:
                wanted = "no newer version" if version is None else f"no version {version!r}"
                where = f"{directory.model!r} came from {directory.registry.url}"
                offered = "nothing is published under that name"
                if (head := directory.head()) is not None:
                    offered = f"the newest is {head.version!r}"
                raise TransferTimeoutError(f"{wanted} of {where} in {deadline.timeout:g} s{trouble or f'; {offered}'}")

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

    def _take(self, subscription: _Subscription, head: Head, deadline: Deadline) -> Fetched:
        (_, plan, client, installer, buffer, relay, streamer), published = subscription, head.shard_digests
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
        if buffer is None or relay is None:
            client.acquire(head, None, deadline, self._timeout)
            install, computed = ready(client)
            install, how = functools.partial(self._read_in_place, client, head, install), ("trainer", plan.nbytes, 0.0)
        else:
            if buffer.holds != head.key:
                try:
                    how = self._land(client, buffer, relay, head, deadline)
                finally:
                    relay.offer()
            install, computed = ready(buffer)
        if streamer is not None:
            how = how[0], how[1] + streamer.nbytes, how[2]
        return Fetched(head.key, head.version, published is not None, plan, install, computed, *how)

    def _land(
        self, client: ShardClient, buffer: ReceiveBuffer, relay: Relay, head: Head, deadline: Deadline
    ) -> tuple[Origin, int, float]:
        parent, start = relay.queue(head), time.perf_counter()
        # A delta costs the trainer less than a parent would save it.
        has_base = head.deltas and buffer.holds == f"{head.run}.{head.serial - 1}"
        if parent is not None and not has_base and relay.fetch(parent, head, deadline):
            return "receiver", buffer.plan.nbytes, time.perf_counter() - start
        client.acquire(head, buffer.holds, deadline)
        start, buffer.holds = time.perf_counter(), None
        patched = buffer.patch(client)
        took = time.perf_counter() - start
        log.debug("read and verified %(nbytes)d bytes in %(seconds).4f s", {"nbytes": client.nbytes, "seconds": took})
        client.finish()
        buffer.holds = head.key
        return "delta" if patched else "trainer", client.nbytes, took

    def _read_in_place(self, client: ShardClient, head: Head, install: Callable[[], None]) -> None:
        client.deadline = Deadline(self._timeout)
        try:
            install()
            client.finish()
        except Superseded as error:
            raise RefitError(
                f"the trainer moved on from version {head.version!r} during the commit; update again"
            ) from error

    def _subscribe(self, head: Head, partial: bool) -> _Subscription:
        purpose = head.run, partial, self._target.layout if isinstance(self._target, LiveWeights) else 0
        if self._subscription is None or self._subscription.purpose != purpose:
            catalog, agents = self._directory.catalog(head.run, head.slots)
            plan, peers = self._plan(catalog, partial), service_of(self._engine.peers)
            self.close()
            threads = resources_of(self._engine).host.threads
            client = ShardClient(peers, agents, plan, self._reader, keeps_base=self._staged, threads=threads)
            installer = Installer(plan, self._target)
            buffer = ReceiveBuffer(plan, *self._gpus()) if self._staged else None
            relay = None if buffer is None else Relay(self._directory, peers, buffer, self._reader)
            streamer = None
            if plan.streamed is not None:
                streamer = ShardClient(peers, agents, plan.streamed, self._reader, keeps_base=False, threads=threads)
            self._subscription = _Subscription(purpose, plan, client, installer, buffer, relay, streamer)
        return self._subscription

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
