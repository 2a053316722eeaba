"""The block manager: its cost over the bare engine's copy, and how its bookkeeping grows."""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import shutil
import threading
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.results import Measurement, Target
from blockmgr.bench.shapes import Shape
from blockmgr.cache.manager import BlockManager
from blockmgr.cache.tiers.disk.directory import costs
from blockmgr.layouts import LayoutConfig, PhysicalLayout
from blockmgr.layouts.file import SEAL_BYTES, slot_bytes
from blockmgr.transfer.engine import TransferEngine
from blockmgr.transfer.packing import packed_shape
from blockmgr.transfer.testing import Seeded, checksum, fill

_PAGE = 16
_PROMPT_BLOCKS = 128 * 1024 // _PAGE
_REQUESTS, _REQUEST_BLOCKS = 40, 250
_TINY = LayoutConfig(_PROMPT_BLOCKS, 1, 1, _PAGE, 1, torch.uint8)
_seeds = itertools.count()


def run(bench: Bench) -> None:
    for shape in bench.shapes:
        for tier in ("host", "disk"):
            _copies(bench, shape, tier)
    _long_prompt(bench)
    sizes = (1000, 10_000) if bench.quick else (100_000, 1_000_000)
    _growth(bench, sizes)
    _decoding(bench)
    _disk_hit(bench)
    _flood(bench)
    _updates(bench, sizes[1])
    _index_memory(bench, sizes[0])
    _reopen(bench, sizes[1])


def _budget(config: LayoutConfig, tier: str, blocks: int, directory: Path) -> dict[str, Any]:
    if tier == "host":
        return {"host_bytes": blocks * (config.block_bytes + config.num_layers * config.num_heads * SEAL_BYTES)}
    fixed, each = costs(packed_shape(config))
    return {"disk_dir": directory, "disk_bytes": fixed + blocks * each}


def _fresh_keys(cache: BlockManager, blocks: int) -> list[bytes]:
    return cache.keys(np.arange(blocks * _PAGE), salt=next(_seeds))


def _expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"the cache gave {found!r:.80}, not {wanted!r:.80}")


def _copies(bench: Bench, shape: Shape, tier: str) -> None:
    """Each store is of new keys. Into a full tier, it also evicts as many blocks."""
    count = shape.blocks_in(bench.size(256 << 20))
    config, directory = shape.config(count), bench.directory / "copies"
    kv = PhysicalLayout.builder(config).layer_separate("outer block page head dim").allocate_system().build()
    noise = torch.randn(kv.view(0).shape)
    for layer in config.layers:
        kv.view(layer).copy_(noise)
    memory = PhysicalLayout.builder(config).fully_contiguous()
    bare = (memory.allocate_system() if tier == "host" else memory.allocate_disk(directory / "bare")).build()
    ids, slots, last = np.random.default_rng(0).permutation(count).tolist(), list(range(count)), [count - 1]
    with (
        TransferEngine() as engine,
        BlockManager(kv, model="bench", weight_version=1, **_budget(config, tier, count, directory)) as cache,
    ):
        keys, digests = _fresh_keys(cache, count), engine.copy(kv, ids, bare, slots).wait().digests
        expect, before = digests if tier == "host" else None, checksum(kv, last)
        cache.store(keys, ids).wait()

        def renew() -> None:
            keys[:] = _fresh_keys(cache, count)

        def empty() -> None:
            cache.clear()
            renew()

        def compare(verb: str, ours: Contender, theirs: Callable[[], object]) -> None:
            contenders = [ours, Contender("TransferEngine.copy", "limit", theirs)]
            case, nbytes = f"{verb} {tier}, {shape.name}", count * shape.block_bytes
            bench.compare(
                case, contenders, nbytes=nbytes, target=Target(0.9, "limit"), repeats=15 if tier == "host" else None
            )

        for verb, prepare in (("store to empty", empty), ("store to full", renew)):
            store = Contender(
                "BlockManager.store", "ours", lambda: _expect(cache.store(keys, ids).wait(), count), prepare
            )
            compare(verb, store, lambda: engine.copy(kv, ids, bare, slots).wait())
        fill(kv, Seeded(), last)
        cache.load(keys, ids).wait()
        _expect(checksum(kv, last), before)
        load = Contender("BlockManager.load", "ours", lambda: _expect(cache.load(keys, ids).wait(), count))
        compare("load from", load, lambda: engine.copy(bare, slots, kv, ids, expect=expect).wait())
    bare.close()
    shutil.rmtree(directory, ignore_errors=True)


def _tiny_cache(tier: str, blocks: int, directory: Path, **options: Any) -> BlockManager:
    """Blocks of 16 bytes, so that only the bookkeeping counts."""
    kv = PhysicalLayout.builder(_TINY).fully_contiguous().allocate_system().build()
    return BlockManager(kv, model="bench", weight_version=1, **_budget(_TINY, tier, blocks, directory), **options)


def _fill(cache: BlockManager, blocks: int, step: int = _PROMPT_BLOCKS) -> list[bytes]:
    keys: list[bytes] = []
    for start in range(0, blocks, step):
        keys = _fresh_keys(cache, min(step, blocks - start))
        _expect(cache.store(keys, range(len(keys))).wait(), len(keys))
    return keys


def _long_prompt(bench: Bench) -> None:
    array = np.random.default_rng(0).integers(0, 128_000, _PROMPT_BLOCKS * _PAGE)
    with _tiny_cache("host", _PROMPT_BLOCKS, bench.directory) as cache:
        cache.store(cache.keys(array), range(_PROMPT_BLOCKS)).wait()

        def contender(name: str, tokens: object) -> Contender:
            return Contender(name, "ours", lambda: _expect(cache.match(cache.keys(tokens)), _PROMPT_BLOCKS))

        contenders = [contender("tokens in a list", array.tolist()), contender("tokens in an array", array)]
        bench.compare("keys and match, 128k tokens that all hit", contenders, target=Target(10, None), repeats=25)


def _growth(bench: Bench, sizes: tuple[int, int]) -> None:
    def requests(cache: BlockManager) -> Callable[[], None]:
        def serve() -> None:
            for _ in range(_REQUESTS):
                keys = _fresh_keys(cache, _REQUEST_BLOCKS)
                cache.match(keys)
                cache.store(keys, range(_REQUEST_BLOCKS)).wait()
                _expect(cache.load(keys, range(_REQUEST_BLOCKS)).wait(), _REQUEST_BLOCKS)

        return serve

    with contextlib.ExitStack() as stack:
        small, large = (stack.enter_context(_tiny_cache("host", size, bench.directory)) for size in sizes)
        for cache, size in zip((small, large), sizes, strict=True):
            bench.progress("filling the index", 0.0)
            _fill(cache, size)
        contenders = [
            Contender(f"{sizes[1]:,} blocks", "ours", requests(large)),
            Contender(f"{sizes[0]:,} blocks", "limit", requests(small)),
        ]
        case = f"keys, match, store with eviction and load of {_REQUESTS * _REQUEST_BLOCKS:,} blocks"
        bench.compare(case, contenders, target=Target(1.25, "limit"), repeats=15)


def _figure(bench: Bench, case: str, value: float, unit: str, most: float) -> None:
    bench.record(case, [Measurement("blockmgr", "ours", (value,))], unit=unit, target=Target(most, None))


def _decoding(bench: Bench) -> None:
    """Enough steps that one of them goes through the whole request again."""
    steps, directory = 10 if bench.quick else 600, bench.directory / "decoding"
    host = _budget(_TINY, "host", 2 * _PROMPT_BLOCKS, directory)
    with _tiny_cache("disk", 2 * _PROMPT_BLOCKS, directory, **host) as cache:
        keys, seconds = _fresh_keys(cache, _PROMPT_BLOCKS + steps), 0.0
        cache.store(keys[:_PROMPT_BLOCKS], range(_PROMPT_BLOCKS)).wait()
        cache.flush()
        for held in range(_PROMPT_BLOCKS, len(keys)):
            chain, ids = keys[: held + 1], [*[None] * held, 0]
            began = time.perf_counter()
            _expect(cache.store(chain, ids).wait(), held + 1)
            seconds += time.perf_counter() - began
            time.sleep(0.003)  # The next token, in which the block is written through.
    shutil.rmtree(directory)
    _figure(bench, "store one decoded block at 128k tokens, host and disk", 1000 * seconds / steps, "ms", 1)


def _disk_hit(bench: Bench) -> None:
    blocks, directory = 1000, bench.directory / "hit"
    with _tiny_cache("disk", blocks, directory) as cache:
        keys = _fill(cache, blocks)
    with _tiny_cache("disk", blocks, directory, **_budget(_TINY, "host", blocks, directory)) as cache:
        _expect(cache.load(keys, range(blocks)).wait(), blocks)
        cache.flush()
        stats = cache.stats()
    shutil.rmtree(directory)
    _expect(stats["host_stored_blocks"], blocks)
    _figure(
        bench, "reads of a disk hit that is promoted", stats["disk_loaded_bytes"] / stats["host_used_bytes"], "×", 1
    )


def _flood(bench: Bench) -> None:
    """Chunked prefill of 16 prompts, each step of which is four times what the queue takes."""
    config = LayoutConfig(128, 4, 2, _PAGE, 1024, torch.bfloat16, num_heads=8)
    kv = PhysicalLayout.builder(config).layer_separate().allocate_system().build()
    with BlockManager(kv, model="bench", weight_version=1, host_bytes="600MiB", queue_bytes="16MiB") as cache:
        prompts = [_fresh_keys(cache, 128) for _ in range(16)]
        for held in range(0, 128, 16):
            prompts = prompts[3:] + prompts[:3]
            ids = [*[None] * held, *range(held, held + 16)]
            for handle in [cache.store(keys[: held + 16], ids) for keys in prompts]:
                handle.wait()
        usable = sum(map(cache.match, prompts)) / cache.stats()["host_stored_blocks"]
    _figure(bench, "blocks stored behind a hole in a flood", 100 * (1 - usable), "%", 10)


def _updates(bench: Bench, blocks: int) -> None:
    with _tiny_cache("host", blocks, bench.directory) as cache:
        calls = {"clear": cache.clear, "set_weight_version": lambda: cache.set_weight_version(f"{next(_seeds)}")}
        contenders = [Contender(name, "ours", call, lambda: _fill(cache, blocks)) for name, call in calls.items()]
        bench.compare(f"drop {blocks:,} blocks", contenders, target=Target(50, None), repeats=2)


def _index_memory(bench: Bench, blocks: int) -> None:
    """Everything that Python and NumPy hold for a full tier that has also evicted, less the blocks' digests."""
    tracemalloc.start()
    try:
        with _tiny_cache("host", blocks, bench.directory) as cache:
            _fill(cache, 2 * blocks, min(blocks, _PROMPT_BLOCKS))
            gc.collect()
            used = tracemalloc.get_traced_memory()[0] / blocks - SEAL_BYTES
    finally:
        tracemalloc.stop()
    _figure(bench, f"index memory a block, of {blocks:,}", used, "B", 300)


def _reopen(bench: Bench, blocks: int) -> None:
    directory = bench.directory / "reopen"
    if shutil.disk_usage(bench.directory).free < 2 * blocks * slot_bytes(_TINY):
        bench.skip("reopening", "the disk has too little room")
        return
    bench.progress("filling the disk tier", 0.0)
    with _tiny_cache("disk", blocks, directory) as cache:
        keys = _fill(cache, blocks)
    opened: list[BlockManager] = []

    def close() -> None:
        while opened:
            opened.pop().close()
        for path in directory.rglob("*.index"):
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def check() -> None:
        _expect(opened[0].stats()["disk_used_bytes"], blocks * _TINY.block_bytes)
        _expect(opened[0].load(keys, range(len(keys))).wait(), len(keys))

    reopen = Contender("blockmgr", "ours", lambda: opened.append(_tiny_cache("disk", blocks, directory)), close, check)
    try:
        bench.compare(f"reopen {blocks:,} blocks, cold", [reopen], unit="s", target=Target(2, None), repeats=3)
        if not opened:
            reopen.run()
        _clear_disk(bench, opened[0], blocks)
    finally:
        close()


def _clear_disk(bench: Bench, cache: BlockManager, blocks: int) -> None:
    """A stall includes the wait for the GIL after a millisecond's sleep. The watch lasts until the keys are freed."""
    keys, ids, over = _fresh_keys(cache, 64), range(64), threading.Event()
    calls: dict[str, Callable[[], object]] = {
        "match": lambda: cache.match(keys),
        "store": lambda: cache.store(_fresh_keys(cache, 64), ids).wait(),
        "load": lambda: cache.load(keys, ids).wait(),
    }

    def longest(call: Callable[[], object]) -> float:
        times = [time.perf_counter()]
        while len(times) < 2 or not over.is_set():
            time.sleep(0.001)
            call()
            times.append(time.perf_counter())
        return 1000 * float(np.diff(times).max())

    gc.collect()
    with ThreadPoolExecutor(len(calls)) as pool:
        watches = {name: pool.submit(longest, call) for name, call in calls.items()}
        try:
            began = time.perf_counter()
            cache.clear()
            total = 1000 * (time.perf_counter() - began)
            time.sleep(0 if bench.quick else max(1.5 - total / 1000, 0))
        finally:
            over.set()
    case = f"clear {blocks:,} blocks on disk"
    bench.record(f"{case}, until they are erased", [Measurement("blockmgr", "ours", (total,))], unit="ms")
    stalls = [Measurement(name, "ours", (watch.result(),)) for name, watch in watches.items()]
    bench.record(f"{case}, longest stall of another thread", stalls, unit="ms", target=Target(50, None))
