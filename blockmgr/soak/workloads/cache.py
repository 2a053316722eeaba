"""An engine with a prefix cache: threads that serve requests, and one that flushes and changes the weights."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import NamedTuple

import torch

from blockmgr import BlockManager, CacheClient, PeerError, StorageError, TransferError, TransferHandle
from blockmgr import TransferCancelledError as Cancelled
from blockmgr import TransferTimeoutError as Late
from blockmgr.cache.tiers.host import HostTier
from blockmgr.soak import oracle
from blockmgr.soak.oracle import OracleBlocks, Words, require
from blockmgr.soak.worker import Worker
from blockmgr.soak.workloads.hybrid import Hybrid
from blockmgr.soak.workloads.memory import ORDERS, small_engine, wrap
from blockmgr.soak.workloads.store import STORE_BYTES, Replicas

_LAYERS, _PAGE = 4, 16
_SHAPE = (_LAYERS, 2, _PAGE, 4, 64)
_THREADS, _BLOCKS_A_THREAD = 3, 40
_LONGEST, _SHARED = 28, 6  # Blocks of a prompt, and of the beginning that its family has in common.
_FAMILIES, _BRANCHES = 6, 3
_VERSION_SECONDS = 8  # At least. New weights empty every tier, so a busy machine needs longer to reach the disk.
_REMEMBERED = 12
_HOST_FLIPS = 24

_HITS = {
    "host_hit_blocks": "hits in host memory",
    "disk_hit_blocks": "hits on disk",
    "peers_hit_blocks": "hits at peers",
}
_SYMPTOMS = {"host_corrupt_blocks": "host flip", "disk_corrupt_blocks": "disk flip"}


class Prompt(NamedTuple):
    """Its blocks' contents follow from the weights, the salt and the tokens up to each, as a model's do."""

    tokens: list[int]
    salt: str
    version: int
    keys: Sequence[bytes]

    def contents(self, seed: int, count: int) -> list[Words]:
        pages = self.tokens[::_PAGE]
        return [oracle.noise(_SHAPE, seed, self.version, self.salt, pages[: at + 1]) for at in range(count)]


class CacheUser:
    def __init__(self, worker: Worker) -> None:
        stage, role = worker.stage, worker.role
        caches = [other.name for other in stage.cast if other.workload == role.workload]
        self._worker, self._seed = worker, stage.seed
        self._blocks = OracleBlocks(_THREADS * _BLOCKS_A_THREAD, _SHAPE, ORDERS[caches.index(role.name) % len(ORDERS)])
        self._leader = caches[0]
        self._version, self._naming = stage.board[self._leader, "version"], threading.Lock()
        self._version_ends, self._unhit = time.monotonic() + _VERSION_SECONDS, set(_HITS)
        self._stored: deque[tuple[list[int], str]] = deque(maxlen=_REMEMBERED)
        engine, storing = small_engine(worker), "store damage" in role.suffers
        self._cache = worker.resources.enter_context(
            BlockManager(
                wrap(self._blocks),
                model="soak",
                weight_version=self._version,
                host_bytes="1MiB" if worker.life % 2 else "5MiB",  # Even a short life overflows the smaller.
                disk_dir=stage.home(role),
                disk_bytes="14MiB",
                registry=stage.registry,
                shared=stage.store if storing else None,
                shared_bytes=STORE_BYTES if storing else 0,
                eviction="lru" if worker.life % 3 == 2 else "adaptive",
                queue_bytes="3MiB",
                events=True,
                engine=engine,
            )
        )
        self._address = self._cache.serve("tcp://127.0.0.1:0")
        self._clients = [  # One gives up during a freeze, and the other is answered even on a busy machine.
            worker.resources.enter_context(CacheClient([self._address], timeout=seconds)) for seconds in (0.5, 10)
        ]
        self._counted: dict[str, float] = {}
        lanes = [range(at * _BLOCKS_A_THREAD, (at + 1) * _BLOCKS_A_THREAD) for at in range(_THREADS)]
        self.steps: list[Callable[[Random], object]] = [partial(self._serve, lane) for lane in lanes]
        self.steps += [self._manage, Hybrid(worker, engine).session]
        self.steps += [Replicas(worker, engine).session] * storing
        worker.on_flip = self._flip

    def _flip(self, rng: Random) -> None:
        # No call gives the host tier away, and a fault needs none.
        for tier in self._cache._chain.tiers:
            for pool in tier.pools if isinstance(tier, HostTier) else ():
                for _ in range(_HOST_FLIPS):
                    oracle.flip(pool.layout.view(rng.randrange(_LAYERS)).view(torch.int16).numpy(), rng)

    def _serve(self, lane: range, rng: Random) -> None:
        act = rng.choices((self._store, self._load, self._schedule, self._prefetch), (4, 6, 2, 1))[0]
        prompt = self._prompt(rng, self._clients[-1] if act == self._schedule else self._cache, act == self._store)
        act(prompt, rng.sample(lane, len(prompt.keys)), rng)
        self._blocks.untouched(lane, act.__name__.lstrip("_"))

    def _prompt(self, rng: Random, namer: BlockManager | CacheClient, storing: bool = False) -> Prompt:
        family, branch = rng.randrange(_FAMILIES), rng.randrange(_BRANCHES)
        if rng.random() < 0.1:
            branch = rng.randrange(1 << 20)
        pages = [family if at < _SHARED else branch for at in range(rng.randint(1, _LONGEST))]
        tokens, salt = [token for token in pages for _ in range(_PAGE)], "private" if rng.random() < 0.1 else ""
        with self._naming:
            if storing:
                self._stored.append((tokens, salt))
            elif self._stored and rng.random() < 0.5:  # A user returns, maybe after the host tier has turned over.
                tokens, salt = rng.choice(self._stored)
            return Prompt(tokens, salt, self._version, namer.keys(tokens, salt=salt))

    def _store(self, prompt: Prompt, ids: list[int], rng: Random) -> None:
        self._blocks.write(ids, prompt.contents(self._seed, len(ids)))
        self._worker.count("blocks stored", self._finish(self._cache.store(prompt.keys, ids), rng))
        self._blocks.arrived(ids, prompt.contents(self._seed, len(ids)), "a store's source")
        self._blocks.scrub(ids, rng)  # A store that still read them would now cache wrong bytes.

    def _schedule(self, prompt: Prompt, ids: list[int], rng: Random) -> None:
        pin, client = f"request-{rng.getrandbits(64)}", rng.choice(self._clients)
        hit = client.match(prompt.keys, pin=pin)
        if not hit or rng.random() < 0.2:
            client.unpin(pin)
        else:
            loaded = self._load(prompt._replace(keys=list(prompt.keys[:hit])), ids[:hit], rng, pin)
            self._worker.count("loads pinned by a client", bool(loaded))

    def _load(self, prompt: Prompt, ids: list[int], rng: Random, pin: str | None = None) -> int:
        by_layer, timeout = rng.random() < 0.4, rng.choice((0.001, 0.01, 1, 5, 5, None))
        if pin is None and rng.random() < 0.5:
            pin = f"request-{rng.getrandbits(64)}"
            hit = self._cache.match(prompt.keys, pin=pin) or len(ids)
            prompt, ids = prompt._replace(keys=prompt.keys[:hit]), ids[:hit]
        contents, stale = prompt.contents(self._seed, len(ids)), prompt.version < self._version
        self._blocks.scrub(ids, rng)
        handle = self._cache.load(prompt.keys, ids, pin=pin, by_layer=by_layer, timeout=timeout)
        if by_layer:
            self._watch_layers(handle, ids, contents, rng.randint(1, _LAYERS))
        loaded = self._finish(handle, rng)
        require(not (stale and loaded), f"{loaded} blocks of the weights before were loaded")
        self._blocks.arrived(ids[:loaded], contents[:loaded], "a load")
        self._blocks.scrub(ids[loaded:], rng)
        self._worker.count("blocks loaded", loaded)
        return loaded

    def _watch_layers(self, handle: TransferHandle[int], ids: list[int], contents: list[Words], layers: int) -> None:
        with self._worker.tolerating(TransferError):
            for layer in range(layers):
                handle.wait_layer(layer)
                for block, words in zip(ids, contents, strict=True):
                    oracle.compare(self._blocks.live[block, layer], words[layer], f"layer {layer} after wait_layer")
                self._worker.count("layers loaded one by one")

    def _prefetch(self, prompt: Prompt, ids: list[int], rng: Random) -> None:
        handle = self._cache.prefetch(prompt.keys, timeout=rng.choice((0.005, 5)))
        self._load(prompt, ids, rng)
        self._worker.count("blocks prefetched", self._finish(handle, rng))

    def _finish(self, handle: TransferHandle[int], rng: Random) -> int:
        """A fault only makes the result smaller, so no error is tolerated here."""
        cancelled = False
        if rng.random() < 0.15:
            time.sleep(rng.choice((0, 0.001, 0.004)))
            cancelled = handle.cancel()
            self._worker.count("cancels", cancelled)
        handle.wait_released()
        try:
            return handle.wait()
        except Cancelled:
            require(cancelled, "a handle ended as cancelled, though nobody cancelled it")
            return 0

    def _manage(self, rng: Random) -> None:
        time.sleep(0.1)
        self._change_weights()
        chance = rng.random()
        # After a freeze, a store seems not to have answered.
        failing = bool({"full disk", "store damage"}.intersection(self._worker.role.suffers))
        with self._worker.tolerating(Late, *[StorageError] * failing):
            if chance < 0.25:
                self._cache.flush(timeout=rng.choice((0.001, 10, 10)))
                self._worker.count("flushes")
            elif chance < 0.255:
                self._cache.clear()
        if chance > 0.8:
            with self._worker.tolerating(PeerError), CacheClient([self._address], connect_timeout=5) as visitor:
                visitor.match(self._prompt(rng, visitor).keys, pin=f"forgotten-{rng.getrandbits(64)}")
        if 0.3 < chance < 0.4:
            self._cache.check_integrity()
        self._cache.events()
        self._read_stats()

    def _change_weights(self) -> None:
        """The first cache moves on once each of its tiers has had a hit. The others follow, and so go on sharing."""
        board = self._worker.stage.board
        if self._worker.role.name == self._leader and not self._unhit and time.monotonic() > self._version_ends:
            board[self._leader, "version"] += 1
            self._version_ends, self._unhit = time.monotonic() + _VERSION_SECONDS, set(_HITS)
        if (version := board[self._leader, "version"]) != self._version:
            with self._naming:
                self._cache.set_weight_version(version)
                self._version = version
                self._stored.clear()
            self._worker.count("weight versions")

    def _read_stats(self) -> None:
        role, stats = self._worker.role, self._cache.stats()
        rise = {name: int(stats[name] - self._counted.get(name, 0)) for name in (*_HITS, *_SYMPTOMS, "disk_failures")}
        self._counted = stats
        self._unhit -= {name for name in _HITS if rise[name]}
        for name, activity in _HITS.items():
            self._worker.count(activity, rise[name])
        # A freeze or a busy machine can also make a disk seem stuck.
        self._worker.count("full disk noticed", rise["disk_failures"] * self._worker.stage.board[role.name, "full"])
        for name, fault in _SYMPTOMS.items():
            if fault in role.suffers:
                self._worker.count(f"{fault} noticed", rise[name])
            else:  # A digest that catches the product's own mistake must not hide it.
                require(not rise[name], f"{name} rose by {rise[name]} with no fault to explain it")
