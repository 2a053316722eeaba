"""A cache among hundreds of peers: what a miss, a load and a store cost their caller."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.results import Target
from blockmgr.cache.manager import BlockManager
from blockmgr.layouts import LayoutConfig, PhysicalLayout

_BLOCKS = 256
_TINY = LayoutConfig(_BLOCKS, 1, 1, 16, 1, torch.uint8)
_TOKENS = np.arange(_BLOCKS * _TINY.page_size)
_hosted: list[BlockManager] = []


def run(bench: Bench) -> None:
    peers, processes = (3, 1) if bench.quick else (200, 4)
    registry, seeds = bench.directory / "registry", itertools.count(peers)
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        hosts = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(processes)]
        for host in hosts:
            stack.callback(host.submit, _close_peers)
        for seed, host in zip(range(peers), itertools.cycle(hosts)):
            bench.progress("starting peers", seed / peers)
            host.submit(_start_peer, registry, seed).result()
        cache = stack.enter_context(_manager(registry))
        keys: list[bytes] = []
        held = itertools.cycle(range(peers))

        def case(name: str, seeds: Iterator[int], call: Callable[[], int], result: int, target: Target | None) -> None:
            def renew() -> None:
                keys[:] = cache.keys(_TOKENS, salt=next(seeds))

            def checked() -> None:
                if (found := call()) != result:
                    raise AssertionError(f"{name} gave {found}, not {result}")

            contenders = [Contender("blockmgr", "ours", checked, renew)]
            bench.compare(f"{name}, {_BLOCKS} keys, {peers} peers", contenders, target=target, repeats=50)

        case("match that misses", seeds, lambda: cache.match(keys), 0, Target(5, None))
        case("load from one peer", held, lambda: cache.load(keys, range(_BLOCKS)).wait(), _BLOCKS, None)
        case("store and announce", seeds, lambda: cache.store(keys, range(_BLOCKS)).wait(), _BLOCKS, None)


def _manager(registry: Path) -> BlockManager:
    kv = PhysicalLayout.builder(_TINY).fully_contiguous().allocate_system().build()
    return BlockManager(kv, model="bench", weight_version=1, host_bytes="256KiB", registry=registry)


def _start_peer(registry: Path, seed: int) -> None:
    """Each has its own transfer engine, and so its own connections. It holds one prompt."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    _hosted.append(cache := _manager(registry))
    cache.store(cache.keys(_TOKENS, salt=seed), range(_BLOCKS)).wait()


def _close_peers() -> None:
    while _hosted:
        _hosted.pop().close()
