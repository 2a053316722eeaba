"""The block manager: the cache's public face."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from blockmgr.cache.chain import TierChain
from blockmgr.cache.deletions import DeletionLog
from blockmgr.cache.description import DescribedVersion, Description, describe
from blockmgr.cache.events import CacheEvent, EventQueue
from blockmgr.cache.eviction import BlockIndex
from blockmgr.cache.groups import Groups, LayerGroup
from blockmgr.cache.keys import Field, Keys, Media, Tokens, forgettable, tenant_of
from blockmgr.cache.labels import NO_TENANT, RecentTenants, Terms, checked_keep, checked_share, checked_ttl, expiry
from blockmgr.cache.locations import CacheRequest, Locations
from blockmgr.cache.metrics import Scraper, Snapshot, flatten
from blockmgr.cache.naming import AnyKeys, Naming, Version, checked_pin, listed_keys
from blockmgr.cache.ranks import check_still_alone, shard_of
from blockmgr.cache.simulation.recorder import TraceRecorder
from blockmgr.cache.tasks import TaskOptions
from blockmgr.cache.tiers.base import Epoch, Selector, Tier, TierContext, TierOptions
from blockmgr.cache.tiers.disk.tier import DiskTier
from blockmgr.cache.tiers.host import HostTier
from blockmgr.cache.tiers.peer.tier import PeerTier
from blockmgr.cache.tiers.shared.tier import SharedTier
from blockmgr.cache.tiers.shared.url import checked_store
from blockmgr.errors import BlockmgrError, ClosedError, ConfigError, StorageError, TransferTimeoutError
from blockmgr.layouts import device
from blockmgr.layouts.file import StrPath
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.paths import local_path
from blockmgr.runtime.entry import entry_point
from blockmgr.runtime.handle import TransferHandle, finished, seconds, withdraw
from blockmgr.runtime.signals import locked, shielded
from blockmgr.sizes import parse_size
from blockmgr.transfer.engine import TransferEngine, resources_of

if TYPE_CHECKING:
    from prometheus_client.registry import Collector
    from torch.distributed import ProcessGroup

T = TypeVar("T")

_log = logging.getLogger(__name__)

TIERS: list[type[Tier]] = [HostTier, DiskTier, PeerTier, SharedTier]
"""Every kind of tier, the fastest first."""


class BlockManager:
    """A prefix cache below an engine's blocks `kv`: host memory, then disk, then peers, then a shared store.

    It owns the tiers and their threads. Any thread may use it.

    `model` goes into every key and marks the directory. `weight_version` names the weights that the engine starts with;
    without one, blocks are private to this manager. `rank` and `world_size` default to those of the process group.
    `host_bytes` and `disk_bytes` (with `disk_dir`) are hard budgets per `rank`, in bytes or as text such as "8GiB";
    a tier without one is left out. With a `registry` URL, equal managers load from each other. `eviction` is "adaptive"
    or "lru". Stores are dropped while those in flight hold `queue_bytes` of the engine's blocks. `events` keeps what
    `events()` returns. `engine` is a transfer engine to share; it is not closed here.

    `shared` is the URL of a store that outlives this manager and that any number of them use at once: file:///path or
    s3://bucket/prefix. `shared_bytes` is the budget of all of them together.

    `ttl` is how many seconds a block lives, unless its store says otherwise. No salt's blocks take more than
    `tenant_share` of a tier, and kept blocks no more than `keep_share`. Rank 0 appends each match to the file `trace`.
    """

    @entry_point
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
        shared: StrPath | None = None,
        shared_bytes: int | str = 0,
        rank: int | None = None,
        world_size: int | None = None,
        eviction: str = "adaptive",
        queue_bytes: int | str = 2 << 30,
        ttl: float | None = None,
        tenant_share: float = 1.0,
        keep_share: float = 0.25,
        events: bool = False,
        trace: StrPath | None = None,
        engine: TransferEngine | None = None,
    ) -> None:
        groups = Groups(kv)
        host_bytes, disk_bytes = parse_size(host_bytes, "host_bytes"), parse_size(disk_bytes, "disk_bytes")
        queue_bytes = parse_size(queue_bytes, "queue_bytes")
        shared_bytes = checked_store(shared, shared_bytes)
        shares = disk_dir is not None or registry is not None or shared is not None
        guessed = shares and world_size is None
        rank, world_size = shard_of(rank, world_size, shares=shares)
        self._assumed_alone = guessed and world_size == 1
        _check_options(disk_dir, disk_bytes, queue_bytes, engine)
        disk_dir = None if disk_dir is None else local_path(disk_dir, "disk_dir")
        BlockIndex(0, eviction)  # It checks the name, before any file is made.
        space = groups.key_space(model, rank, world_size)
        self._naming, self._version = Naming(space).with_weights(weight_version), weight_version
        self._setup = model, (rank, world_size), groups.describe()
        self.groups: tuple[LayerGroup, ...] = groups.members
        """The layer groups, in the order given. A plain layout is one group."""
        self.block_tokens: int = groups.block_tokens
        """How many tokens a key stands for."""
        self._labels = {"model": model, "rank": str(rank)}
        self._closed = False
        self._in_use = weight_version is not None  # Whether a request may have begun under the present weights.
        self._updated = self._warned_of_hashes = False
        self._tenants, self._deletions = RecentTenants(), DeletionLog()
        self._left_out: list[str] = []  # The options of tiers that an engine asked for, and had to start without.
        self._closing = threading.RLock()
        options = TierOptions(
            model=model,
            rank=rank,
            world_size=world_size,
            identity=space.identity,
            naming=lambda: self._naming,
            describe=self._describe,
            eviction=eviction,
            host_bytes=host_bytes,
            disk_dir=disk_dir,
            disk_bytes=disk_bytes,
            registry=registry,
            shared=shared,
            shared_bytes=shared_bytes,
            delete=self._delete,
            ttl=checked_ttl(ttl),
            tenant_share=checked_share(tenant_share, "tenant_share"),
            keep_share=checked_share(keep_share, "keep_share"),
            settings=weight_version.settings if isinstance(weight_version, DescribedVersion) else None,
        )
        with contextlib.ExitStack() as parts:
            self._recorder = None
            if trace is not None and rank == 0:
                self._recorder = parts.enter_context(contextlib.closing(TraceRecorder(trace)))
            if engine is None:
                engine = TransferEngine()
                parts.callback(engine.close, cancel=True)
            engine.warmup(*groups.layouts)
            self._context = TierContext(groups, options, engine, EventQueue() if events else None)
            self._chain = TierChain(self._context, queue_bytes)
            parts.callback(self._chain.close)
            for kind in TIERS:
                if (tier := kind.open(self._context)) is not None:
                    self._chain.tiers.append(tier)
            self._parts = parts.pop_all()
        _log.info("rank %d starts with these tiers: %s", rank, "; ".join(map(str, self._chain.tiers)) or "none")
        if weight_version is None:
            _log.log(
                logging.WARNING if shares else logging.INFO,
                "blocks are private to this manager, since its weights have no name; to share them with peers and the "
                "next start, pass weight_version=, such as blockmgr.fingerprint(model)",
            )

    @entry_point(pure=True)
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
        return self._owned(self._naming.keys(tokens, salt, lora, media, known), tenant_of(salt))

    @entry_point(pure=True)
    def bind(self, hashes: AnyKeys, *, salt: Field = None, lora: Field = None) -> list[bytes]:
        """Keys for an engine's own hashes, each of which must cover its block's whole prefix, or for a client's."""
        listed = listed_keys(hashes)
        tenant = tenant_of(salt) if self._naming.are_hashes(listed) else self._tenants.of(listed)
        return self._owned(self._naming.bind(listed, salt, lora), tenant)

    def is_current(self, keys: AnyKeys) -> bool:
        """Whether the keys were made under the present weights. Others match nothing and are not stored."""
        return self._naming.resolve(keys)[1]

    @entry_point
    def match(self, keys: AnyKeys, *, pin: str | None = None) -> int:
        """How many leading keys can be loaded. Under the name `pin`, they are kept until `load` or `unpin` names it."""
        return _answer(self._match(keys, pin))

    @entry_point
    def match_ranks(self, keys: AnyKeys, group: ProcessGroup | None = None, *, pin: str | None = None) -> int:
        """The longest hit that all ranks of a torch.distributed group have. All of them must call it."""
        from blockmgr.registry import exchange

        bound = self.bind(keys := listed_keys(keys))
        hit = self.match(keys, pin=pin)
        # With a window, a rank may lack a hit that is shorter than its own, so this can take several rounds.
        while len(hits := set(map(int, exchange(b"%d" % hit, group)))) > 1:
            hit = _answer(self._match(bound[: min(hits)], pin, counted=False))
        return hit

    @entry_point
    def hit_tiers(self, pin: str) -> list[tuple[str, int]]:
        """Where the hit that is pinned under this name lies: runs of keys in order, each as a tier and a count."""
        return self._chain.sources(checked_pin(pin))

    @entry_point
    def unpin(self, pin: str) -> None:
        """Let go of what `match` pinned under this name, if anything."""
        self._chain.unpin(checked_pin(pin))

    @entry_point
    def contains(self, keys: AnyKeys) -> list[bool]:
        """For each key alone, whether its blocks are held."""
        request = self._request(listed_keys(keys))
        found = np.ones(request.length, np.bool_)
        held = _answer(self._chain.look_up(request, lambda where: where.held, prefix=False))
        for mask, (stride, _) in zip(held, self._context.groups.rules, strict=True):
            found[stride - 1 :: stride] &= mask
        return list(map(bool, found))

    @entry_point(undo=withdraw)
    def store(
        self,
        keys: AnyKeys,
        block_ids: Any,
        *,
        ttl: float | None = None,
        keep: bool | int = False,
        tenant: Field = None,
        stream: Any = None,
        _local: bool = False,  # For keys that no other manager will have.
    ) -> TransferHandle[int]:
        """Offload blocks in the background. The result is how many leading keys were accepted.

        `block_ids` is one list, or one for each layer group; None stands for a block that is not offered. On a GPU the
        copy starts after the work queued on `stream` (the current one). The blocks are free once it is `released`.

        The blocks expire after `ttl` seconds, unless another store gives them longer. With `keep`, they are not
        evicted: all, or so many leading ones. `tenant` is their salt, for hashes that an engine has salted itself.
        """
        ttl, keep = checked_ttl(self._context.options.ttl if ttl is None else ttl), checked_keep(keep)
        request = self._request(keys := listed_keys(keys))
        terms = Terms(request.terms.tenant if tenant is None else tenant_of(tenant), expiry(ttl), keep)
        ids = self._context.groups.offers(block_ids, request.length, "source")
        if self._updated and keys and self._naming.are_hashes(keys):
            if not self._warned_of_hashes:
                _log.warning(
                    "after a weight update, blocks are not stored under an engine's own hashes, since their request "
                    "may be from before it; pass what bind(hashes) returned when the request began"
                )
            self._warned_of_hashes = True
            return finished(0)
        if ttl == 0:
            return finished(0)
        return self._chain.store(request._replace(terms=terms), ids, self._stream(stream), _local)

    @entry_point(undo=withdraw)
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
        request = self._request(listed_keys(keys))
        ids = self._context.groups.offers(block_ids, request.length, "destination")
        options = TaskOptions(self._limit(request, timeout), self._stream(stream), by_layer)
        return self._chain.load(request, ids, None if pin is None else checked_pin(pin), options)

    @entry_point(undo=withdraw)
    def prefetch(self, keys: AnyKeys, *, timeout: float | None = None) -> TransferHandle[int]:
        """Bring a hit from a lower tier into the host tier. The result is how many leading keys are there."""
        request = self._request(listed_keys(keys))
        return self._chain.prefetch(request, self._limit(request, timeout))

    @entry_point
    def flush(self, timeout: float | None = None) -> None:
        """Wait for the stores so far, and make what is held survive a crash. Raises if the disk cannot do that."""
        self._check_open()
        limit = None if timeout is None else seconds(timeout)
        flush = self._chain.flush()
        with contextlib.suppress(TransferTimeoutError):
            return flush.wait(limit)
        if not flush.done():
            raise TransferTimeoutError(f"the flush did not end in {limit:g} s; the stores go on, so try again")
        return flush.wait()

    @entry_point
    def set_weight_version(
        self, version: int | str, *, partial: bool = False, replaces: int | str | None = None
    ) -> None:
        """From now on, nothing computed with other weights matches or is stored. Their blocks are dropped.

        Equal versions must mean equal weights, across restarts and peers too: prefer a revision or digest to a count.
        With `partial`, `version` names only the weights that changed, and the new name builds on the present one.
        If it overwrites all that the last partial update wrote, pass that one's version as `replaces`: the name then
        does not depend on how many versions of an adapter this engine has seen.
        """
        self._check_open()
        with self._chain.lock:
            if (naming := self._naming.with_weights(version, partial=partial, replaces=replaces)) is not self._naming:
                self._updated = self._in_use
                self._naming, self._version, self._in_use = naming, version, True
                self._chain.drop(Selector(keep_tag=naming.own.tag))

    @entry_point
    def clear(self, *, local: bool = False) -> None:
        """Delete every block that is held here or on its way, and erase its bytes from the files. Keys stay valid.

        This model's blocks in idle directories and in the shared store go too, unless `local`. Peers keep theirs.
        """
        self._delete(Selector(local=bool(local)))

    @entry_point
    def forget(self, *, salt: Field) -> None:
        """Delete one tenant's blocks from every tier, the peers' too, and erase their bytes from the files.

        Blocks whose tenant is not known go with them. If a tier cannot be reached, this does the rest and raises.
        """
        self._delete(Selector(tenant=forgettable(salt)))

    @entry_point
    def unkeep(self) -> None:
        """Let the blocks that were stored with `keep` be evicted again."""
        self._check_open()
        self._chain.unkeep()

    def stats(self) -> dict[str, float]:
        """The counters and gauges, by name."""
        return flatten(*self._snapshot())

    def collector(self) -> Collector:
        """The same figures for `prometheus_client.REGISTRY.register`."""
        return Scraper(self._snapshot, self._labels)

    @entry_point
    def events(self) -> list[CacheEvent]:
        """What the local tiers stored and removed since the last call. The first has the blocks found on disk."""
        if (events := self._context.events) is None:
            raise ConfigError("events are not being kept; make the BlockManager with events=True")
        with self._chain.lock:
            for tier in self._chain.tiers:
                tier.gauges()  # It lets blocks expire.
            taken, naming = events.take(), self._naming
        return [event._respelled(naming.restamped) for event in taken] if naming.own.returns else list(taken)

    @entry_point
    def serve(self, address: StrPath) -> str:
        """Answer a `CacheClient` at the path of a Unix socket, or at "tcp://host:port". Returns the address in use."""
        from blockmgr.cache.scheduler.server import CacheServer, ServedCache

        self._check_open()
        served = ServedCache(
            lookup=lambda packed, pin, counted: self._match(self._naming.unpacked(packed), pin, counted),
            sources=self._chain.sources,
            unpin=self.unpin,
            pinned=self._chain.pins.keys,
            space=lambda: self._naming.common,
            note_tenant=self._tenants.note,
            bind=self.bind,
            deletions=self._deletions.entries,
            delete=self._delete,
            unkeep=self.unkeep,
            stats=self.stats,
        )
        server = CacheServer(served, address)
        self._parts.callback(server.close)
        return server.address

    @entry_point
    def check_integrity(self) -> None:
        """Raise AssertionError if the bookkeeping contradicts itself. For an engine's tests: it visits every slot."""
        with self._chain.lock:
            for tier in self._chain.tiers:
                tier.check_integrity()
            self._chain.work.check_integrity()

    @entry_point(closes=True)
    def close(self) -> None:
        """Flush, end the loads in flight and stop every thread. A disk that cannot be flushed is logged."""
        with locked(self._closing):
            try:
                if not self._closed:
                    self._closed = True
                    self._chain.flush().wait()
            except BlockmgrError as error:
                _log.warning("closed without flushing: %s", error)
            finally:
                with shielded():
                    self._parts.close()

    def __enter__(self) -> BlockManager:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _describe(self) -> Description:
        with self._chain.lock:
            weights, version = None if self._naming.private else str(self._naming.own.weights), self._version
        return describe(*self._setup, weights, version)

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("the BlockManager is closed; make a new one")
        resources_of(self._context.engine).check_open()

    def _delete(self, selector: Selector) -> None:
        self._check_open()
        if selector.tenant is not None or not selector.local:  # A local clear is the engine's own doing.
            self._deletions.add(selector.tenant)
        self._chain.delete(selector)
        if missed := [name for name in self._left_out if _reaches(selector, name)]:
            raise StorageError(
                f"this rank started without its {' and '.join(missed)}, where such blocks may remain; "
                "mend what its log names, restart it and try again"
            )

    @entry_point
    def _discard(self, keys: list[bytes], first: int) -> None:
        self._chain.discard(self._request(keys), first)

    def _owned(self, keys: Keys, tenant: int) -> Keys:
        keys.tenant = tenant
        if keys:
            self._tenants.note(keys[0], tenant)
            self._context.requests.note(self._naming.restamped(keys))
        return keys

    def _request(self, keys: list[Any]) -> CacheRequest:
        self._check_open()
        if self._assumed_alone:
            check_still_alone()
        self._in_use = True
        epoch = self._context.epoch  # Read first, so that an update during this call voids the request.
        own, current = self._naming.resolve(keys)
        tenant = NO_TENANT if self._naming.are_hashes(keys) else self._tenants.of(keys)
        epoch, terms = epoch if current else Epoch(over=True), Terms(tenant, expiry(self._context.options.ttl))
        return CacheRequest(self._context.groups.keys_by_group(own), len(own), epoch, terms)

    def _match(self, keys: AnyKeys, pin: str | None, counted: bool = True) -> TransferHandle[int]:
        def read(found: Locations) -> int:
            hit = found.hit()
            if name is not None:
                self._chain.pin(name, found, hit)
            if counted:
                self._context.counts["queried_blocks"] += request.length
                self._context.counts["matched_blocks"] += hit
            return hit

        request, name = self._request(keys := listed_keys(keys)), None if pin is None else checked_pin(pin)
        if self._recorder is not None and counted and name not in self._chain.pins:
            self._recorder.record(keys)
        return self._chain.look_up(request, read)

    def _limit(self, request: CacheRequest, timeout: float | None) -> float:
        nbytes = self._context.groups.nbytes(request.keys)
        return self._chain.work.patience(nbytes) if timeout is None else seconds(timeout)

    def _stream(self, stream: Any) -> Any:
        """A copy may start on another thread, where "the current stream" is another one."""
        index = self.groups[0].layout.device
        return None if index is None else device.current_stream(index) if stream is None else stream

    @entry_point
    def _snapshot(self) -> Snapshot:
        with self._chain.lock:
            for tier in self._chain.tiers:
                serving, used, capacity = tier.gauges()
                available = int(serving and tier.breaker.usable)
                tier.stats.counts.update(used_bytes=used, capacity_bytes=capacity, available=available)
            tiers = {tier.name: deepcopy(tier.stats) for tier in self._chain.tiers}
            return self._context.counts | {"queued_bytes": self._chain.work.queued_bytes}, tiers


class Internals(NamedTuple):
    """What our own integrations need of a manager. `pin` is a match that neither waits nor counts."""

    deletions: DeletionLog
    pin: Callable[[list[bytes], str], TransferHandle[int]]
    disk_directory: str | None
    keep_share: float
    peers: PeerTier | None
    left_out: list[str]
    discard: Callable[[list[bytes], int], None]


def internals_of(manager: BlockManager) -> Internals:
    disk = next((tier.path for tier in manager._chain.tiers if isinstance(tier, DiskTier)), None)
    peers = next((tier for tier in manager._chain.tiers if isinstance(tier, PeerTier)), None)
    pin = partial(manager._match, counted=False)
    share = manager._context.options.keep_share
    return Internals(manager._deletions, pin, disk, share, peers, manager._left_out, manager._discard)


def _reaches(selector: Selector, option: str) -> bool:
    """Whether a deletion is meant for the tier that an option gives."""
    forgets, spreads = selector.tenant is not None, not selector.local
    return {"disk_dir": forgets or spreads, "registry": forgets and spreads, "shared": spreads}.get(option, False)


def _answer(lookup: TransferHandle[T]) -> T:
    try:
        return lookup.wait()
    finally:
        lookup.cancel()  # After Ctrl-C, it must not pin its hit later.


def _check_options(disk_dir: object, disk_bytes: int, queue: int, engine: object) -> None:
    if (disk_dir is None) != (not disk_bytes):
        raise ConfigError(f"disk_dir is {disk_dir!r} and disk_bytes is {disk_bytes}; give both, or neither")
    if not queue:
        raise ConfigError("queue_bytes is 0, which would drop every store; raise it")
    if engine is not None and not isinstance(engine, TransferEngine):
        raise ConfigError(f"engine is {engine!r:.80}; pass a TransferEngine, or leave it out")
