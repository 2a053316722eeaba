"""The block manager: the cache's public face."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from blockmgr.cache.budgets import disk_shelves, host_shelves
from blockmgr.cache.description import Description, describe
from blockmgr.cache.events import CacheEvent, EventQueue
from blockmgr.cache.eviction import BlockIndex
from blockmgr.cache.groups import Groups, LayerGroup, Mask
from blockmgr.cache.keys import Field, KeySpace, Media, Tokens
from blockmgr.cache.ledger import Ledger, Request
from blockmgr.cache.metrics import Scraper, Snapshot
from blockmgr.cache.mover import Mover
from blockmgr.cache.naming import UNNAMED_BY_0_1, AnyKeys, Naming, Version, checked_pin
from blockmgr.cache.offload import Offloading
from blockmgr.cache.onboard import Onboarding
from blockmgr.cache.ranks import check_still_alone, shard_of
from blockmgr.cache.scribe import Scribe
from blockmgr.cache.tier import PEERS, Shelf
from blockmgr.cache.tiers.disk.directory import CacheDirectory, owner_fields
from blockmgr.cache.tiers.disk.setups import Setup
from blockmgr.errors import BlockmgrError, ClosedError, ConfigError
from blockmgr.layouts import device
from blockmgr.layouts.file import StrPath
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.paths import local_path
from blockmgr.runtime.forks import check_process
from blockmgr.runtime.handle import TransferHandle, finished, seconds
from blockmgr.runtime.signals import uninterrupted
from blockmgr.sizes import parse_size
from blockmgr.transfer.engine import TransferEngine, resources_of

if TYPE_CHECKING:
    from prometheus_client.registry import Collector
    from torch.distributed import ProcessGroup

    from blockmgr.cache.tiers.peer.tier import PeerTier

_log = logging.getLogger(__name__)


class BlockManager:
    """A prefix cache below an engine's blocks `kv`: host memory, then disk, then peers. Any thread may use it.

    `model` goes into every key and marks the directory. `weight_version` names the weights that the engine starts with;
    without one, blocks are private to this manager. `rank` and `world_size` default to those of the process group.
    `host_bytes` and `disk_bytes` (with `disk_dir`) are hard budgets per `rank`, in bytes or as text such as "8GiB";
    a tier without one is left out. With a `registry` URL, equal managers load from each other. `eviction` is "adaptive"
    or "lru". Stores are dropped while those in flight hold `queue_bytes` of the engine's blocks. `events` keeps what
    `events()` returns. `engine` is a transfer engine to share; it is not closed here.
    """

    def __init__(
        self,
        kv: PhysicalLayout | Sequence[PhysicalLayout | LayerGroup],
        *,
        model: str,
        weight_version: Version = None,
        host_bytes: int | str = 0,
        disk_dir: StrPath | None = None,
        disk_bytes: int | str = 0,
        registry: StrPath | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        eviction: str = "adaptive",
        queue_bytes: int | str = 2 << 30,
        events: bool = False,
        engine: TransferEngine | None = None,
    ) -> None:
        groups = Groups(kv)
        host_bytes, disk_bytes = parse_size(host_bytes, "host_bytes"), parse_size(disk_bytes, "disk_bytes")
        queue_bytes = parse_size(queue_bytes, "queue_bytes")
        guessed = world_size is None and (disk_dir is not None or registry is not None)
        rank, world_size = shard_of(rank, world_size)
        self._assumed_alone = guessed and world_size == 1
        _check_options(disk_dir, disk_bytes, queue_bytes, engine)
        disk_dir = None if disk_dir is None else local_path(disk_dir, "disk_dir")
        BlockIndex(0, eviction)  # It checks the name, before any file is made.
        geometry = [sorted(group.items()) for group in groups.describe()]
        space = KeySpace(
            model=model,
            dtype=str(groups.layouts[0].config.dtype),
            page_size=groups.block_tokens,
            geometry=geometry,
            shard=(rank, world_size),
        )
        self._naming, self._version = Naming(space).with_weights(weight_version), weight_version
        self._setup = model, (rank, world_size), groups.describe()
        self.groups: tuple[LayerGroup, ...] = groups.members
        """The layer groups, in the order given. A plain layout is one group."""
        self.block_tokens: int = groups.block_tokens
        """How many tokens a key stands for."""
        self._labels = {"model": model, "rank": str(rank)}
        self._pid, self._closed = os.getpid(), False
        self._peers: PeerTier | None = None
        self._closing = threading.RLock()
        queue = EventQueue() if events else None
        with contextlib.ExitStack() as parts:
            tiers: list[list[Shelf]] = [host_shelves(groups, host_bytes, eviction, queue)] if host_bytes else []
            directory: CacheDirectory | None = None
            if disk_dir is not None:
                owners = owner_fields(model, rank, world_size, groups.describe())
                setup = Setup(rank, owners, self._naming.own.tag, self._naming.with_weights(UNNAMED_BY_0_1).own.tag)
                directory, shelves, cold = disk_shelves(groups, disk_dir, setup, disk_bytes, eviction, queue)
                if cold is not None:
                    _log.warning("the disk tier starts cold in %r, because %s", directory.path, cold)
                parts.callback(directory.close)
                tiers.append(shelves)
            if engine is None:
                engine = TransferEngine()
                parts.callback(engine.close, cancel=True)
            self._engine = engine
            engine.warmup(*groups.layouts, *(shelf.layout for shelves in tiers for shelf in shelves))
            self._ledger = Ledger(groups, [[tier[group] for tier in tiers] for group in range(len(geometry))], queue)
            self._scribe = Scribe(self._ledger, directory)
            self._mover = Mover(self._ledger, engine, self._scribe)
            parts.callback(self._mover.close)
            if registry is not None:
                from blockmgr.cache.tiers.peer.tier import PeerTier

                self._peers = PeerTier(
                    self._ledger,
                    self._scribe,
                    engine,
                    registry,
                    space.identity,
                    self._describe,
                    lambda: self._naming.private,
                )
                parts.callback(self._peers.close)
            self._offloading = Offloading(self._mover, self._scribe, queue_bytes)
            self._onboarding = Onboarding(self._mover, self._peers)
            self._parts = parts.pop_all()
        if self._naming.private:
            _log.log(
                logging.INFO if disk_dir is None and registry is None else logging.WARNING,
                "blocks are private to this manager, since its weights have no name; to share them with peers and the "
                "next start, pass weight_version=, such as blockmgr.fingerprint(model)",
            )

    def keys(
        self,
        tokens: Tokens,
        *,
        salt: Field = None,
        lora: Field = None,
        media: Media = None,
        known: Sequence[bytes] = (),
    ) -> list[bytes]:
        """One key for each full block. Make them when the request starts: they go stale at a weight update.

        `media` lists (token offset, content hash) pairs. `known` is what an earlier call gave for the same request.
        """
        return self._naming.keys(tokens, salt, lora, media, known)

    def bind(self, hashes: AnyKeys, *, salt: Field = None, lora: Field = None) -> list[bytes]:
        """Keys for an engine's own hashes, each of which must cover its block's whole prefix, or for a client's."""
        return self._naming.bind(hashes, salt, lora)

    def is_current(self, keys: AnyKeys) -> bool:
        """Whether the keys were made under the present weights. Others match nothing and are not stored."""
        return self._naming.resolve(keys)[1]

    def match(self, keys: AnyKeys, *, pin: str | None = None) -> int:
        """How many leading keys can be loaded. Under the name `pin`, they are kept until `load` or `unpin` names it."""
        return self._match(keys, pin, count=True)

    def match_ranks(self, keys: AnyKeys, group: ProcessGroup | None = None, *, pin: str | None = None) -> int:
        """The longest hit that all ranks of a torch.distributed group have. All of them must call it."""
        from blockmgr.registry import exchange

        bound = self.bind(keys)
        hit = self.match(bound, pin=pin)
        # With a window, a rank may lack a hit that is shorter than its own, so this can take several rounds.
        while len(hits := set(map(int, exchange(b"%d" % hit, group)))) > 1:
            hit = self._match(bound[: min(hits)], pin, count=False)
        return hit

    @uninterrupted
    def unpin(self, pin: str) -> None:
        """Let go of what `match` pinned under this name, if anything."""
        self._check_process()
        with self._ledger.lock:
            self._ledger.unpin(checked_pin(pin))

    def contains(self, keys: AnyKeys) -> list[bool]:
        """For each key alone, whether its blocks are held."""
        request, count = self._request(keys)
        found = np.ones(count, np.bool_)
        held = self._held(request, self._at_peers(request))
        for mask, (stride, _) in zip(held, self._ledger.groups.rules, strict=True):
            found[stride - 1 :: stride] &= mask
        return list(map(bool, found))

    def store(self, keys: AnyKeys, block_ids: Any, *, stream: Any = None) -> TransferHandle[int]:
        """Offload blocks in the background. The result is how many leading keys were accepted.

        `block_ids` is one list, or one for each layer group; None stands for a block that is not offered. On a GPU the
        copy starts after the work queued on `stream` (the current one). The blocks are free once it is `released`.
        """
        request, count = self._request(keys)
        ids = self._ledger.groups.offers(block_ids, count, "source")
        return self._offloading.store(request, ids, count, self._stream(stream))

    def load(
        self,
        keys: AnyKeys,
        block_ids: Any,
        *,
        pin: str | None = None,
        by_layer: bool = False,
        timeout: float | None = None,
        stream: Any = None,
    ) -> TransferHandle[int]:
        """Onboard a hit. The result is how many leading keys arrived and verified; the other blocks are undefined.

        A block that is corrupt, gone or later than `timeout` is a miss. `by_layer` finishes earlier layers first, for
        `wait_layer`, which raises if the load falls short. `pin` names what `match` pinned, which is let go.
        """
        request, count = self._request(keys)
        ids = self._ledger.groups.offers(block_ids, count, "destination")
        limit, pin = self._limit(request, timeout), None if pin is None else checked_pin(pin)
        return self._onboarding.load(request, ids, pin, self._stream(stream), by_layer, limit)

    def prefetch(self, keys: AnyKeys, *, timeout: float | None = None) -> TransferHandle[int]:
        """Bring a hit from disk or peers into the host tier. The result is how many leading keys are there."""
        request, _ = self._request(keys)
        return self._onboarding.prefetch(request, self._limit(request, timeout))

    def flush(self, timeout: float | None = None) -> None:
        """Wait for the stores so far, and make what is held survive a crash. Raises if the disk cannot do that."""
        self._check_open()
        self._offloading.flush(None if timeout is None else seconds(timeout))

    @uninterrupted
    def set_weight_version(self, version: int | str, *, partial: bool = False) -> None:
        """From now on, nothing computed with other weights matches or is stored. Their blocks are dropped.

        Equal versions must mean equal weights, across restarts and peers too: prefer a revision or digest to a count.
        With `partial`, `version` names only the weights that changed, and the new name builds on the present one.
        """
        self._check_open()
        with self._ledger.lock:
            if (naming := self._naming.with_weights(version, partial=partial)) is not self._naming:
                self._naming, self._version = naming, version
                self._ledger.clear(keep_tag=naming.own.tag)
        self._scribe.write_soon()

    def clear(self) -> None:
        """Drop every block that is held here or on its way, for good. Keys stay valid."""
        self._check_open()
        self._drop_all()
        self._scribe.sync().wait(self._mover.patience())

    def stats(self) -> dict[str, float]:
        """The counters and gauges, by name."""
        return self._snapshot().flat()

    def collector(self) -> Collector:
        """The same figures for `prometheus_client.REGISTRY.register`."""
        return Scraper(self._snapshot, self._labels)

    @uninterrupted
    def events(self) -> list[CacheEvent]:
        """What the local tiers stored and removed since the last call."""
        if self._ledger.events is None:
            raise ConfigError("events are not being kept; make the BlockManager with events=True")
        self._check_process()
        with self._ledger.lock:
            return self._ledger.events.take()

    @uninterrupted
    def serve(self, address: StrPath) -> str:
        """Answer a `CacheClient` at the path of a Unix socket, or at "tcp://host:port". Returns the address in use."""
        from blockmgr.cache.scheduler.server import CacheServer, ServedCache

        self._check_open()
        served = ServedCache(
            lambda keys, pin, counted, patient: finished(self._match(keys, pin, count=counted)),
            self.unpin,
            lambda: self._ledger.pins,
            self.clear,
            lambda: self._naming.common,
        )
        server = CacheServer(served, address)
        self._parts.callback(server.close)
        return server.address

    @uninterrupted
    def check_integrity(self) -> None:
        """Raise AssertionError if the bookkeeping contradicts itself. For an engine's tests: it visits every slot."""
        self._check_process()
        with self._ledger.lock:
            self._ledger.check_integrity()

    def close(self) -> None:
        """Flush, end the loads in flight and stop every thread. A disk that cannot be flushed is logged."""
        if self._pid != os.getpid():
            return
        with self._closing:
            try:
                if not self._closed:
                    self._closed = True
                    self._offloading.flush(None)
            except BlockmgrError as error:
                _log.warning("closed without flushing: %s", error)
            finally:
                self._shut_down()

    def __enter__(self) -> BlockManager:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @uninterrupted
    def _shut_down(self) -> None:
        self._closed = True
        self._parts.close()
        with self._ledger.lock:
            self._ledger.shelves = [[] for _ in self.groups]  # This frees the host tier.
            self._ledger.pins.clear()

    @uninterrupted
    def _drop_all(self) -> None:
        with self._ledger.lock:
            self._ledger.clear()

    def _describe(self) -> Description:
        with self._ledger.lock:
            weights, version = None if self._naming.private else str(self._naming.own.weights), self._version
        return describe(*self._setup, weights, version)

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("the BlockManager is closed; make a new one")
        self._check_process()
        resources_of(self._engine).check_open()

    def _check_process(self) -> None:
        check_process(self._pid, "BlockManager")

    def _request(self, keys: AnyKeys) -> tuple[Request, int]:
        self._check_open()
        if self._assumed_alone:
            check_still_alone()
        epoch = self._ledger.epoch  # Read first, so that an update during this call voids the request.
        own, current = self._naming.resolve(keys)
        return Request(self._ledger.groups.chains(own), epoch if current else -1), len(own)

    def _at_peers(self, request: Request) -> list[Mask] | None:
        return None if self._peers is None else self._peers.find(request)

    @uninterrupted
    def _held(self, request: Request, elsewhere: list[Mask] | None) -> list[Mask]:
        """Which blocks can be had, here or from peers."""
        with self._ledger.lock:
            held = self._ledger.held(request)
        if elsewhere is None or request.epoch != self._ledger.epoch:
            return held
        return [here | there for here, there in zip(held, elsewhere, strict=True)]

    def _match(self, keys: AnyKeys, pin: str | None, *, count: bool) -> int:
        request, length = self._request(keys)
        return self._hit(request, self._at_peers(request), pin, length if count else 0)

    @uninterrupted
    def _hit(self, request: Request, elsewhere: list[Mask] | None, pin: str | None, queried: int) -> int:
        ledger = self._ledger
        with ledger.lock:
            hit = ledger.groups.hit(self._held(request, elsewhere))
            if pin is not None:
                ledger.pin_hit(checked_pin(pin), request, hit)
            ledger.counts["queried_blocks"] += queried
            ledger.counts["matched_blocks"] += hit if queried else 0
        return hit

    def _limit(self, request: Request, timeout: float | None) -> float:
        return self._mover.patience(self._ledger.groups.nbytes(request.chains)) if timeout is None else seconds(timeout)

    def _stream(self, stream: Any) -> Any:
        """A copy may start on another thread, where "the current stream" is another one."""
        index = self.groups[0].layout.device
        return device.current_stream(index) if stream is None and index is not None else stream

    @uninterrupted
    def _snapshot(self) -> Snapshot:
        self._check_process()
        with self._ledger.lock:
            now = self._ledger.snapshot()
            if self._peers is not None:
                now = now._replace(cache={**now.cache, "registry_away": int(self._peers.membership.away)})
                now.tiers[PEERS] = self._peers.tally.read(self._peers.available)
            return now


def _check_options(disk_dir: object, disk_bytes: int, queue: int, engine: object) -> None:
    if (disk_dir is None) != (not disk_bytes):
        raise ConfigError(f"disk_dir is {disk_dir!r} and disk_bytes is {disk_bytes}; give both, or neither")
    if not queue:
        raise ConfigError("queue_bytes is 0, which would drop every store; raise it")
    if engine is not None and not isinstance(engine, TransferEngine):
        raise ConfigError(f"engine is {engine!r:.80}; pass a TransferEngine, or leave it out")
