"""Find a version and get hold of it: from the trainer, from another receiver, or from a checkpoint."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from blockmgr.errors import ConfigError, PeerError, TransferTimeoutError
from blockmgr.transfer.engine import TransferEngine
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.checkpoint import Checkpoint
from blockmgr.weights.destination import Feed
from blockmgr.weights.discovery import Board, Head, Version
from blockmgr.weights.installer import Installer, Values
from blockmgr.weights.landing import Landing
from blockmgr.weights.live import LiveWeights
from blockmgr.weights.planner import RefitPlan, plan_everything, plan_refit
from blockmgr.weights.relay import Relay
from blockmgr.weights.staging import Staging
from blockmgr.weights.table import HOST
from blockmgr.weights.trainer import Clock, Superseded, Trainer, Visit

Origin = Literal["trainer", "delta", "receiver", "memory", "checkpoint"]

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


@dataclass
class Fetched:
    """A version that is ready to install from `feed`. In place, that still is the trainer or the checkpoint."""

    key: str
    version: Version
    plan: RefitPlan
    installer: Installer
    feed: Feed
    computed: Iterator[Values]
    origin: Origin
    verified: bool
    nbytes: int
    transfer_seconds: float

    def release(self) -> None:
        if isinstance(self.feed, Visit):
            self.feed.close()


@dataclass
class _Route:
    """What is worked out once for each run of the trainer."""

    run: str
    partial: bool
    plan: RefitPlan
    trainer: Trainer
    installer: Installer | None = None
    landing: Landing | None = None
    relay: Relay | None = None


class Fetcher:
    def __init__(
        self, board: Board, engine: TransferEngine, live: LiveWeights | None, staging: Staging, reader: str, hold: float
    ) -> None:
        """In place, a version stays borrowed for up to `hold` seconds between prepare and commit."""
        self._board, self._engine, self._live = board, engine, live
        self._staging, self._reader, self._hold = staging, reader, hold
        self._route: _Route | None = None
        self._gpus()

    def from_trainer(self, unlike: str | None, version: Version | None, partial: bool, clock: Clock) -> Fetched:
        """The newest publication, once that is not `unlike` and is any `version` that was asked for."""
        board, lost, trouble = self._board, None, ""

        def fresh() -> Head | None:
            head = board.head()
            if head is None or head.key in (unlike, lost):
                return None
            return head if version is None or str(head.version) == str(version) else None

        retry = False
        while True:
            patience = min(clock.left(), _RETRY_SECONDS) if retry else clock.left()
            head = board.registry.wait_until(fresh, prefix=board.head_name, timeout=patience)
            if head is not None:
                try:
                    return self._take(head, partial, clock)
                except Superseded:
                    retry, trouble = False, f"; the trainer moved on from version {head.version!r} before it was read"
                except PeerError as error:  # A restarted trainer may yet take the dead one's place.
                    retry, trouble = True, f"; version {head.version!r} is out of reach, since {error}"
                lost = head.key
            elif retry:
                lost = None
            if clock.left() <= 0:
                wanted = "no newer version" if version is None else f"no version {version!r}"
                raise TransferTimeoutError(
                    f"{wanted} of {board.model!r} came from {board.registry.url} in {clock.timeout:g} s{trouble}"
                )

    def from_checkpoint(self, url: str | os.PathLike[str], version: Version | None, partial: bool) -> Fetched:
        checkpoint = Checkpoint(url)
        plan, start = self._plan(checkpoint.catalog, partial), time.perf_counter()
        feed: Feed = checkpoint
        if self._staging != "in_place":
            feed = landing = Landing(plan, *self._gpus())
            landing.fill(checkpoint.key, checkpoint)
        installer, took = Installer(plan, self._live), time.perf_counter() - start
        name = checkpoint.path.as_uri() if version is None else version
        computed = self._compute(installer, feed)
        return Fetched(checkpoint.key, name, plan, installer, feed, computed, "checkpoint", False, _total(plan), took)

    def rebind(self) -> None:
        """The live tensors have moved. A landing on a GPU may have been remapped with them."""
        if self._route is not None:
            self._route.installer = None
            if self._staging == "device":
                self.close()

    def close(self) -> None:
        route, self._route = self._route, None
        if route is not None and route.relay is not None:
            route.relay.close()

    def _take(self, head: Head, partial: bool, clock: Clock) -> Fetched:
        route = self._route_to(head, partial)
        plan, published = route.plan, head.shard_digests
        if published is not None:
            plan.check_ties(published)
        installer = route.installer = route.installer or Installer(plan, self._live)
        feed: Feed
        if route.landing is None or route.relay is None:
            feed = Visit(route.trainer, head, None, clock, self._hold)
            outcome: tuple[Origin, int, float] = ("trainer", _total(plan), 0.0)
        elif route.landing.holds == head.key:
            feed, outcome = route.landing, ("memory", 0, 0.0)
        else:
            try:
                feed, outcome = route.landing, self._land(route.trainer, route.landing, route.relay, head, clock)
            finally:
                route.relay.offer()
        computed, (origin, nbytes, took) = self._compute(installer, feed), outcome
        return Fetched(
            head.key, head.version, plan, installer, feed, computed, origin, published is not None, nbytes, took
        )

    def _land(
        self, trainer: Trainer, landing: Landing, relay: Relay, head: Head, clock: Clock
    ) -> tuple[Origin, int, float]:
        parent, start = relay.queue(head), time.perf_counter()
        # A delta costs the trainer less than a parent would save it.
        has_base = head.deltas and landing.holds == f"{head.run}.{head.serial - 1}"
        if parent is not None and not has_base and relay.fetch(parent, head, clock):
            return "receiver", _total(landing.plan), time.perf_counter() - start
        visit = Visit(trainer, head, landing.holds, clock)
        try:
            start = time.perf_counter()
            patched = landing.patch(head.key, visit)
            took = time.perf_counter() - start
            log.debug(
                "read and verified %(nbytes)d bytes in %(seconds).4f s", {"nbytes": visit.nbytes, "seconds": took}
            )
            visit.finish()
        except BaseException:
            landing.holds = None
            visit.close()
            raise
        return "delta" if patched else "trainer", visit.nbytes, took

    def _route_to(self, head: Head, partial: bool) -> _Route:
        if self._route is None or (self._route.run, self._route.partial) != (head.run, partial):
            catalog, agents = self._board.catalog(head.run, head.slots)
            plan, peers = self._plan(catalog, partial), self._engine.peers
            self.close()
            staged = self._staging != "in_place"
            route = _Route(head.run, partial, plan, Trainer(peers, agents, plan, self._reader, keeps_base=staged))
            if staged:
                route.landing = Landing(plan, *self._gpus())
                route.relay = Relay(self._board, peers, route.landing, self._reader)
            self._route = route
        return self._route

    def _plan(self, catalog: Catalog, partial: bool) -> RefitPlan:
        live = self._live
        return (
            plan_everything(catalog)
            if live is None
            else plan_refit(catalog, live.entries, live.recipes, live.ties, partial)
        )

    def _compute(self, installer: Installer, feed: Feed) -> Iterator[Values]:
        """Hooks run now where there is room for their results, so that one that fails leaves the weights whole."""
        if self._live is None:
            return iter(())
        return installer.compute(feed) if self._staging == "in_place" else iter(list(installer.compute(feed)))

    def _gpus(self) -> tuple[int, int]:
        """The landing's device, and the GPU that will read it."""
        gpus = set() if self._live is None else set(self._live.devices.tolist()) - {HOST}
        if self._staging == "device" and len(gpus) > 1:
            raise ConfigError(f'staging="device" needs the tensors on one GPU, not {len(gpus)}; use staging="host"')
        gpu = min(gpus, default=HOST)
        return gpu if self._staging == "device" else HOST, gpu


def _total(plan: RefitPlan) -> int:
    return int(plan.sizes.sum())
