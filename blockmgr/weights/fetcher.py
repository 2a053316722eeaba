"""Find a version and get hold of it: from the trainer, from another receiver, or from a checkpoint."""

from __future__ import annotations

import fnmatch
import functools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from blockmgr.errors import ConfigError, PeerError, RefitError, TransferTimeoutError
from blockmgr.transfer.backends.ucx import service_of
from blockmgr.transfer.engine import TransferEngine, resources_of
from blockmgr.transfer.plan import Parts
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.checkpoint import Checkpoint
from blockmgr.weights.discovery import Board, Head, Version
from blockmgr.weights.installer import Installer, Loader
from blockmgr.weights.landing import Landing
from blockmgr.weights.live import LiveWeights
from blockmgr.weights.passes import Feed
from blockmgr.weights.planner import RefitPlan, plan_everything, plan_refit
from blockmgr.weights.relay import Relay
from blockmgr.weights.staging import Staging
from blockmgr.weights.table import HOST
from blockmgr.weights.trainer import Clock, Superseded, Trainer

Origin = Literal["trainer", "delta", "receiver", "memory", "checkpoint"]

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class Fetched(NamedTuple):
    """A version whose `install` carries out `plan`. In place, that is also what reads it."""

    key: str
    version: Version
    verified: bool
    plan: RefitPlan
    install: Callable[[], None]
    origin: Origin
    nbytes: int
    seconds: float


@dataclass
class _Route:
    """What is worked out once for each run of the trainer. In place there is no landing, and so no relay."""

    purpose: tuple[str, bool, int]  # The run, partial= and the live tensors' layout.
    plan: RefitPlan
    trainer: Trainer
    installer: Installer
    landing: Landing | None = None
    relay: Relay | None = None


class Fetcher:
    def __init__(
        self,
        board: Board,
        engine: TransferEngine,
        target: LiveWeights | Loader,
        skip: Sequence[str],
        staging: Staging,
        reader: str,
        timeout: float,
    ) -> None:
        """In place, a version stays borrowed for up to `timeout` seconds between prepare and commit."""
        self._board, self._engine, self._target, self._skip = board, engine, target, skip
        self._staging, self._reader, self._timeout = staging, reader, timeout
        self._staged = staging != "in_place"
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
            self.release()
            patience = min(clock.left(), _RETRY_SECONDS) if retry else clock.left()
            head = board.registry.wait_until(fresh, prefix=board.head_name, timeout=patience)
            if head is not None:
                try:
                    return self._take(self._route_to(head, partial), head, clock)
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

    def from_checkpoint(self, checkpoint: Checkpoint, version: Version, partial: bool) -> tuple[Fetched, Parts]:
        """Also returns the digest of each piece."""
        plan, start = self._plan(checkpoint.catalog, partial), time.perf_counter()
        plan.check_ties(checkpoint.total)
        feed: Feed = checkpoint
        if self._staged:
            feed = landing = Landing(plan, *self._gpus())
            landing.fill(checkpoint.key, checkpoint)
            digests = landing.digests
        else:
            digests = checkpoint.expected = checkpoint.digest(plan.moves)
        took = time.perf_counter() - start
        install = Installer(plan, self._target).ready(feed, eager=self._staged)
        return Fetched(checkpoint.key, version, False, plan, install, "checkpoint", plan.nbytes, took), digests

    def skipped(self, catalog: Catalog) -> set[str]:
        """The published tensors that `skip` names."""
        names = catalog.index.keys() & self._skip
        return names.union(*(fnmatch.filter(catalog.names, each) for each in self._skip if each not in names))

    def release(self) -> None:
        """Give back whatever version is borrowed."""
        if self._route is not None:
            self._route.trainer.give_back()

    def interrupt(self) -> None:
        """From another thread: stop waiting for the trainer."""
        if (route := self._route) is not None:
            route.trainer.interrupt()

    def rebind(self) -> None:
        """The live tensors have moved. A landing on a GPU may have been remapped with them."""
        if self._staging == "device":
            self.close()

    def close(self) -> None:
        self.release()
        route, self._route = self._route, None
        if route is not None and route.relay is not None:
            route.relay.close()

    def _take(self, route: _Route, head: Head, clock: Clock) -> Fetched:
        plan, trainer, landing, published = route.plan, route.trainer, route.landing, head.shard_digests
        plan.check_ties(None if published is None else lambda name: plan.catalog.total(name, published))
        fetched = functools.partial(Fetched, head.key, head.version, published is not None, plan)
        if landing is None or route.relay is None:
            trainer.borrow(head, None, clock, self._timeout)
            install = functools.partial(self._read_in_place, trainer, head, route.installer.ready(trainer, eager=False))
            return fetched(install, "trainer", plan.nbytes, 0.0)
        how: tuple[Origin, int, float] = ("memory", 0, 0.0)
        if landing.holds != head.key:
            try:
                how = self._land(trainer, landing, route.relay, head, clock)
            finally:
                route.relay.offer()
        return fetched(route.installer.ready(landing, eager=True), *how)

    def _land(
        self, trainer: Trainer, landing: Landing, relay: Relay, head: Head, clock: Clock
    ) -> tuple[Origin, int, float]:
        parent, start = relay.queue(head), time.perf_counter()
        # A delta costs the trainer less than a parent would save it.
        has_base = head.deltas and landing.holds == f"{head.run}.{head.serial - 1}"
        if parent is not None and not has_base and relay.fetch(parent, head, clock):
            return "receiver", landing.plan.nbytes, time.perf_counter() - start
        trainer.borrow(head, landing.holds, clock)
        start, landing.holds = time.perf_counter(), None
        patched = landing.patch(trainer)
        took = time.perf_counter() - start
        log.debug("read and verified %(nbytes)d bytes in %(seconds).4f s", {"nbytes": trainer.nbytes, "seconds": took})
        trainer.finish()
        landing.holds = head.key
        return "delta" if patched else "trainer", trainer.nbytes, took

    def _read_in_place(self, trainer: Trainer, head: Head, install: Callable[[], None]) -> None:
        trainer.clock = Clock(self._timeout)
        try:
            install()
            trainer.finish()
        except Superseded as error:
            raise RefitError(
                f"the trainer moved on from version {head.version!r} during the commit; update again"
            ) from error

    def _route_to(self, head: Head, partial: bool) -> _Route:
        purpose = head.run, partial, self._target.layout if isinstance(self._target, LiveWeights) else 0
        if self._route is None or self._route.purpose != purpose:
            catalog, agents = self._board.catalog(head.run, head.slots)
            plan, peers = self._plan(catalog, partial), service_of(self._engine.peers)
            self.close()
            threads = resources_of(self._engine).host.threads
            trainer = Trainer(peers, agents, plan, self._reader, keeps_base=self._staged, threads=threads)
            route = _Route(purpose, plan, trainer, Installer(plan, self._target))
            if self._staged:
                route.landing = Landing(plan, *self._gpus())
                route.relay = Relay(self._board, peers, route.landing, self._reader)
            self._route = route
        return self._route

    def _plan(self, catalog: Catalog, partial: bool) -> RefitPlan:
        if isinstance(live := self._target, LiveWeights):
            return plan_refit(catalog, live, partial)
        return plan_everything(catalog, self.skipped(catalog))

    def _gpus(self) -> tuple[int, int]:
        """The landing's device, and the GPU that will read it."""
        gpus = set(self._target.devices.tolist()) - {HOST} if isinstance(self._target, LiveWeights) else set()
        if self._staging == "device" and len(gpus) > 1:
            raise ConfigError(f'staging="device" needs the tensors on one GPU, not {len(gpus)}; use staging="host"')
        gpu = min(gpus, default=HOST)
        return gpu if self._staging == "device" else HOST, gpu
