"""How fast a reader's own Python could go over RDMA. The wire and the kernels are stubs, so NO BYTES MOVE."""

from __future__ import annotations

import contextlib
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import Any
from unittest import mock

import numpy as np
import torch

from blockmgr.bench.busy_engine import python_step
from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.results import Role, Target
from blockmgr.bench.shapes import Shape
from blockmgr.errors import IntegrityError, UnavailableError
from blockmgr.layouts import PhysicalLayout
from blockmgr.layouts.geometry import Ints
from blockmgr.transfer.backends.nixl import bindings
from blockmgr.transfer.backends.ucx import service_of
from blockmgr.transfer.backends.ucx.client.connection import ClientConnection
from blockmgr.transfer.backends.ucx.transport.network import Network
from blockmgr.transfer.capabilities import probe
from blockmgr.transfer.digests import BlockDigests
from blockmgr.transfer.engine import TransferEngine
from blockmgr.transfer.kernels.host import ONE_PAIR, HostKernel
from blockmgr.transfer.plan import Parts, Plan
from blockmgr.transfer.region import Region

COPY_BYTES, COPIES = 1 << 30, 8

_CASE = "a ceiling, not a transfer speed"
_SECONDS = 300


class _NoWire:
    """An agent whose requests end as soon as they are asked about. Each call gives up the GIL, as NIXL's do."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raw, name)

    def createXferReq(self, *_: object) -> int:
        time.sleep(0)
        return 1

    def postXferReq(self, *_: object) -> Any:
        time.sleep(0)
        return bindings().NIXL_IN_PROG

    def getXferStatus(self, _: int) -> Any:
        time.sleep(0)
        return bindings().NIXL_SUCCESS

    def releaseXferReq(self, _: int) -> None:
        pass


def _no_kernel(_: HostKernel, plan: Plan, src_ids: Ints = ONE_PAIR, *__: object, **___: object) -> Parts:
    time.sleep(0)
    return np.frombuffer(bytearray(16 * plan.num_parts * len(src_ids)), np.uint64)


@contextlib.contextmanager
def _stubbed_engine() -> Iterator[TransferEngine]:
    with mock.patch.object(Network, "choose", lambda *_: Network(("lo",), "127.0.0.1", rdma=True)):
        engine = TransferEngine(require=["UCX"])
    agent = service_of(engine.peers)._context.transport._agent
    agent.raw = _NoWire(agent.raw)
    with mock.patch.object(HostKernel, "run", _no_kernel), engine:
        yield engine


def _untouched_kv(shape: Shape, blocks: int) -> PhysicalLayout:
    config = shape.config(blocks)
    size = config.outer_dim, blocks, config.page_size, shape.heads, shape.head_dim
    layers = [torch.empty(size, dtype=config.dtype) for _ in range(shape.layers)]
    return PhysicalLayout.builder(config).layer_separate("outer block page head dim").wrap(layers).build()


_owners_life = contextlib.ExitStack()


@cache
def _owner() -> TransferEngine:
    return _owners_life.enter_context(_stubbed_engine())


def _export(shape: Shape, blocks: int) -> bytes:
    return _owner().export(_untouched_kv(shape, blocks))


def run(bench: Bench) -> None:
    if why := probe(trials=False).why_not("UCX"):
        raise UnavailableError(why)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as owner, _stubbed_engine() as engine:
        for shape in bench.shapes:
            count = shape.blocks_in(bench.size(COPY_BYTES))
            remote = engine.attach(owner.submit(_export, shape, 2 * count).result(_SECONDS))
            _compare(bench, engine, shape, remote, count)


def _compare(bench: Bench, engine: TransferEngine, shape: Shape, remote: PhysicalLayout, count: int) -> None:
    kv, random = _untouched_kv(shape, 2 * count), np.random.default_rng(0)
    sources, targets = (random.permutation(2 * count)[:count].tolist() for _ in range(2))
    known = BlockDigests(np.full((count, shape.layers, shape.heads, 2), 0, np.uint64), Region.of(kv.config))

    def read(copies: int, expect: BlockDigests | None, way: str) -> None:
        for handle in [engine.copy(remote, sources, kv, targets, expect=expect) for _ in range(copies)]:
            if not (result := handle.wait()).verified or way not in result.route.why:
                raise IntegrityError(f"a copy that was timed as verified and {way} was {result}")

    def contender(
        clock: Callable[[], float], name: str, role: Role, copies: int, expect: BlockDigests | None, way: str
    ) -> Contender:
        def timed() -> float:
            packing = mock.patch.object(ClientConnection, "can_read", lambda *_, **__: False)
            with packing if way == "packed" else contextlib.nullcontext():
                start = clock()
                read(copies, expect, way)
                return (clock() - start) / copies

        return Contender(name, role, timed, self_timed=True)

    ways: list[tuple[str, Role, int, BlockDigests | None, str]] = [
        (f"{COPIES} copies at once, with expect=", "ours", COPIES, known, "read in place"),
        (f"{COPIES} copies at once, with the owner's digests", "ours", COPIES, None, "read in place"),
        ("one copy alone, with expect=", "other", 1, known, "read in place"),
        ("one copy alone, through the window", "other", 1, known, "packed"),
    ]
    compare = partial(bench.compare, nbytes=count * shape.block_bytes)
    by_cpu, by_wall = ([contender(clock, *way) for way in ways] for clock in (time.process_time, time.perf_counter))
    compare(f"{_CASE}: {shape.name}, for each CPU second", by_cpu, target=Target(100, None))
    with _busy_thread():
        compare(f"{_CASE}: {shape.name}, beside a busy Python thread", by_wall, target=Target(50, None))


@contextlib.contextmanager
def _busy_thread() -> Iterator[None]:
    def spin() -> None:
        while not done.is_set():
            python_step()

    done = threading.Event()
    (thread := threading.Thread(target=spin)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
