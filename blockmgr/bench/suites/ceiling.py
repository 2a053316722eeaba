"""How fast a reader's own Python could go over RDMA. The wire and the kernels are stubs, so NO BYTES MOVE."""

from __future__ import annotations

import contextlib
import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import Any
from unittest import mock

import numpy as np
import torch

from blockmgr.bench.busy_engine import beside, python_step
from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.results import Role, Target
from blockmgr.bench.shapes import Shape
from blockmgr.errors import IntegrityError, UnavailableError
from blockmgr.layouts import PhysicalLayout
from blockmgr.layouts.geometry import Ints
from blockmgr.runtime.handle import TransferHandle
from blockmgr.transfer.backends.nixl import bindings
from blockmgr.transfer.backends.ucx import service_of
from blockmgr.transfer.backends.ucx.client.connection import ClientConnection
from blockmgr.transfer.backends.ucx.transport.network import Network
from blockmgr.transfer.capabilities import probe
from blockmgr.transfer.digests import BlockDigests
from blockmgr.transfer.engine import TransferEngine
from blockmgr.transfer.job import TransferResult
from blockmgr.transfer.kernels.host import ONE_PAIR, HostKernel
from blockmgr.transfer.plan import Parts, Plan
from blockmgr.transfer.region import Region

COPY_BYTES, COPIES, IN_FLIGHT = 1 << 30, 24, 8

_CASE = "a ceiling, not a transfer speed"
_SECONDS = 300

_Timer = Callable[[Callable[[], None]], float]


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
    adapter: dict[str, Any] = {
        "choose": lambda *_: Network(("lo",), "127.0.0.1", rdma=True),
        "check_locked_memory": lambda *_: None,
    }
    with mock.patch.multiple(Network, **adapter, variables=lambda _: {"UCX_NET_DEVICES": "lo"}):
        engine = TransferEngine(require=["UCX"])
    vars(service_of(engine.peers)._context.locality).update(is_this_machine=lambda _: False)
    agent = service_of(engine.peers)._context.transport._agent
    agent.raw = _NoWire(agent.raw)
    no_limit = mock.patch("blockmgr.runtime.limits.locked_bytes", lambda: None)
    with mock.patch.object(HostKernel, "run", _no_kernel), no_limit, engine:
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
        def end(handle: TransferHandle[TransferResult]) -> None:
            if not (result := handle.wait()).verified or way not in result.route.why:
                raise IntegrityError(f"a copy that was timed as verified and {way} was {result}")

        handles = deque[TransferHandle[TransferResult]]()
        with mock.patch.object(ClientConnection, "way_in_place", lambda *_, **__: None if way == "packed" else "RDMA"):
            for _ in range(copies):
                if len(handles) == IN_FLIGHT:
                    end(handles.popleft())
                handles.append(engine.copy(remote, sources, kv, targets, expect=expect))
            while handles:
                end(handles.popleft())

    def contender(
        timer: _Timer, name: str, role: Role, copies: int, expect: BlockDigests | None, way: str
    ) -> Contender:
        return Contender(name, role, lambda: timer(partial(read, copies, expect, way)) / copies, self_timed=True)

    many = 2 if bench.quick else COPIES
    ways: list[tuple[str, Role, int, BlockDigests | None, str]] = [
        (f"{IN_FLIGHT} copies in flight, with expect=", "ours", many, known, "read in place"),
        (f"{IN_FLIGHT} copies in flight, with the owner's digests", "ours", many, None, "read in place"),
        ("one copy alone, with expect=", "other", 1, known, "read in place"),
        ("one copy alone, through the window", "other", 1, known, "packed"),
    ]
    timers: list[tuple[str, _Timer, int]] = [
        ("for each CPU second", _cpu_seconds, 100),
        ("beside a busy Python thread", partial(beside, python_step), 50),
    ]
    for case, timer, bound in timers:
        contenders = [contender(timer, *way) for way in ways]
        nbytes = count * shape.block_bytes
        bench.compare(f"{_CASE}: {shape.name}, {case}", contenders, nbytes=nbytes, target=Target(bound, None))


def _cpu_seconds(work: Callable[[], None]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start
