"""A model with three layer groups, whose cache is opened, used and closed again and again."""

from __future__ import annotations

from random import Random

from blockmgr import BlockManager, LayerGroup, RegistryError, StorageError, TransferEngine
from blockmgr.soak import oracle
from blockmgr.soak.oracle import OracleBlocks, Words, require
from blockmgr.soak.worker import Worker
from blockmgr.soak.workloads.memory import ORDERS, wrap

_PAGE, _LONGEST, _PROMPTS, _REQUESTS = 16, 12, 12, 6
_WINDOW_BLOCKS = 3
# Full attention, a sliding window, and a state of a size that aligns with nothing.
_SHAPES = ((2, 2, _PAGE, 2, 32), (3, 2, _PAGE, 1, 64), (2, 1, 1, 1, 1531))


class Hybrid:
    def __init__(self, worker: Worker, engine: TransferEngine) -> None:
        self._worker, self._engine = worker, engine
        self._pools = [OracleBlocks(2 * _LONGEST, shape, order) for shape, order in zip(_SHAPES, ORDERS, strict=True)]
        full, window, state = map(wrap, self._pools)
        self._groups = [
            LayerGroup(full),
            LayerGroup(window, window=_WINDOW_BLOCKS * _PAGE),
            LayerGroup(state, state=True, block_tokens=_PAGE),
        ]

    def session(self, rng: Random) -> None:
        stage = self._worker.stage
        with (
            self._worker.tolerating(RegistryError, StorageError),
            BlockManager(
                self._groups,
                model="hybrid",
                weight_version="fixed",
                host_bytes=rng.choice((0, "500kB")),
                disk_dir=stage.directory / f"{self._worker.role.name}-hybrid",
                disk_bytes=rng.choice(("1.5MB", "2MB")),
                registry=stage.registry,
                engine=self._engine,
            ) as cache,
        ):
            for _ in range(_REQUESTS):
                self._request(cache, rng)
                self._worker.pause(rng)
            if "disk flip" not in self._worker.role.suffers:  # No other fault reaches this cache's bytes.
                stats = cache.stats()
                corrupt = stats.get("host_corrupt_blocks", 0) + stats["disk_corrupt_blocks"]
                require(not corrupt, f"{corrupt} blocks of layer groups were corrupt, with no fault to explain it")
        self._worker.count("caches reopened")

    def _request(self, cache: BlockManager, rng: Random) -> None:
        prompt, length = rng.randrange(_PROMPTS), rng.randint(1, _LONGEST)
        keys = cache.keys([prompt] * (length * _PAGE))
        tables = [rng.sample(range(2 * _LONGEST), length) for _ in self._pools]
        contents = [self._contents(prompt, group, length) for group in range(len(_SHAPES))]
        load = cache.load(keys, tables, timeout=5)
        load.wait_released()
        hit = load.wait()
        self._worker.count("hybrid hits", bool(hit))
        starts = (0, max(hit - _WINDOW_BLOCKS, 0), max(hit - 1, 0))
        for pool, ids, words, start in zip(self._pools, tables, contents, starts, strict=True):
            pool.arrived(ids[start:hit], words[start:hit], "a load of layer groups")
            pool.write(ids, words)
        cache.store(keys, tables).wait_released()
        for pool, ids in zip(self._pools, tables, strict=True):
            pool.untouched(range(2 * _LONGEST), "a request of layer groups")
            pool.scrub(ids, rng)

    def _contents(self, prompt: int, group: int, length: int) -> list[Words]:
        return [oracle.noise(_SHAPES[group], self._worker.stage.seed, prompt, group, at) for at in range(length)]
