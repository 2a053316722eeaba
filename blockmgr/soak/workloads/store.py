"""Short-lived replicas, in one parallel split or another, that have nothing but the shared store."""

from __future__ import annotations

from random import Random

import numpy as np

from blockmgr import BlockManager, StorageError, TransferEngine, TransferTimeoutError
from blockmgr.soak import oracle
from blockmgr.soak.oracle import OracleBlocks, Words
from blockmgr.soak.worker import Worker
from blockmgr.soak.workloads.memory import ORDERS, wrap

STORE_BYTES = "12MiB"

_LAYERS, _PAGE, _HEADS, _DIM = 2, 4, 2, 64
_LONGEST, _SHARED = 80, 5  # Blocks of a prompt, and of the beginning that all have in common.
_REQUESTS = 4


class Replicas:
    def __init__(self, worker: Worker, engine: TransferEngine) -> None:
        self._worker, self._engine = worker, engine

    def session(self, rng: Random) -> None:
        worker, ranks = self._worker, rng.choice((1, 2))
        rank, heads = rng.randrange(ranks), _HEADS // ranks
        blocks = OracleBlocks(_LONGEST, (_LAYERS, 2, _PAGE, heads, _DIM), rng.choice(ORDERS))
        with BlockManager(
            wrap(blocks, first_head=rank * heads, total_heads=_HEADS),
            model="soak replicas",
            weight_version=1,
            shared=worker.stage.store,
            shared_bytes=STORE_BYTES,
            rank=rank,
            world_size=ranks,
            engine=self._engine,
        ) as cache:
            for _ in range(_REQUESTS):
                worker.rest(0)
                self._request(cache, blocks, slice(rank * heads, (rank + 1) * heads), rng)
            if rng.random() < 0.05:
                with worker.tolerating(StorageError, TransferTimeoutError):
                    cache.forget(salt="packs")
            worker.count("hits in the store", int(cache.stats()["shared_hit_blocks"]))
            worker.count("store damage noticed", int(cache.stats()["shared_corrupt_blocks"]))

    def _request(self, cache: BlockManager, blocks: OracleBlocks, heads: slice, rng: Random) -> None:
        salt, branch, length = rng.choice(("packs", "does not pack")), rng.randrange(2), rng.randint(1, _LONGEST)
        keys = cache.keys(np.repeat([0] * _SHARED + [branch] * _LONGEST, _PAGE)[: length * _PAGE], salt=salt)
        ids, contents = rng.sample(range(_LONGEST), length), list(self._contents(salt, branch)[:length, ..., heads, :])
        blocks.scrub(ids, rng)
        loaded = cache.load(keys, ids, timeout=rng.choice((0.002, 5, 5, 5)))
        loaded.wait_released()
        blocks.arrived(ids[: loaded.wait()], contents[: loaded.wait()], "a load from the store")
        blocks.write(ids, contents)
        cache.store(keys, ids, ttl=rng.choice((None, 2, 30))).wait_released()
        blocks.untouched(range(_LONGEST), "the store")

    def _contents(self, salt: str, branch: int) -> Words:
        shape = _LAYERS, 2, _PAGE, _HEADS, _DIM
        parts = (((_SHARED, *shape), "start"), ((_LONGEST, *shape), branch))
        words = np.concatenate([oracle.noise(size, self._worker.stage.seed, salt, name) for size, name in parts])
        return words & 0x03FF | 0x3C00 if salt == "packs" else words
