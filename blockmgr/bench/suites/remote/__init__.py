"""Scattered blocks between two processes, on one machine and over TCP, beside raw NIXL and gloo."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

from torch import Tensor

from blockmgr.bench import namespaces
from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.real_kv import kv_values
from blockmgr.bench.results import Role, Target
from blockmgr.bench.shapes import LLAMA_8B, Shape
from blockmgr.bench.suites.remote import rank
from blockmgr.errors import UnavailableError
from blockmgr.transfer.capabilities import probe

PAYLOAD = 256 << 20

_GLOO = "gloo, with packing"
_PER_PIECE = "raw NIXL, a descriptor a piece"
_SECONDS = 300


class _Pair:
    """The blocks go from the sender's process to the receiver's."""

    def __init__(self, sender: ProcessPoolExecutor, receiver: ProcessPoolExecutor) -> None:
        self._processes = sender, receiver
        self.sender, self.receiver = (partial(self._on, process) for process in self._processes)

    @staticmethod
    def _on(process: ProcessPoolExecutor, method: str, *args: object) -> Any:
        return process.submit(rank.call, method, *args).result(_SECONDS)

    def both(self, method: str, *args: object) -> list[Any]:
        calls = [process.submit(rank.call, method, *args) for process in self._processes]
        return [call.result(_SECONDS) for call in calls]


@contextlib.contextmanager
def _pair(bench: Bench, places: tuple[str | None, str | None], *, tcp: bool) -> Iterator[_Pair]:
    context, store = multiprocessing.get_context("spawn"), bench.directory / f"gloo-{tcp}"
    with ProcessPoolExecutor(1, context) as sender, ProcessPoolExecutor(1, context) as receiver:
        starts = [
            process.submit(rank.start, index, place, tcp, store)
            for index, (process, place) in enumerate(zip((sender, receiver), places, strict=True))
        ]
        for start in starts:
            start.result(_SECONDS)
        pair = _Pair(sender, receiver)
        yield pair
        pair.both("close")


def run(bench: Bench) -> None:
    if why := probe(trials=False).why_not("UCX"):
        raise UnavailableError(why)
    values = kv_values(bench)
    with _pair(bench, (None, None), tcp=False) as pair:
        for shape in bench.shapes:
            _compare(bench, pair, shape, "one machine", values, tcp=False)
    with contextlib.ExitStack() as stack:
        places: tuple[str | None, str | None]
        try:
            places, where = stack.enter_context(namespaces.joined_namespaces()), "TCP between namespaces"
        except UnavailableError as error:
            bench.skip("TCP between namespaces", f"{error}; TCP on loopback is measured in its place")
            places, where = (None, None), "TCP on loopback"
        pair = stack.enter_context(_pair(bench, places, tcp=True))
        for shape in bench.shapes:
            _compare(bench, pair, shape, where, values, tcp=True)
        _compare(bench, pair, bench.shapes[0], f"{where}, random bits", None, tcp=True)


def _compare(bench: Bench, pair: _Pair, shape: Shape, where: str, values: Tensor | None, *, tcp: bool) -> None:
    count = shape.blocks_in(bench.size(PAYLOAD))
    pair.both("meet", pair.both("prepare", shape, count, values))

    def contender(name: str, role: Role, run: Callable[[], object], lands_in: str) -> Contender:
        return Contender(name, role, run, check=partial(pair.receiver, lands_in), self_timed=True)

    contenders = [
        contender("blockmgr, verified read", "ours", partial(pair.receiver, "read"), "check_kv"),
        contender("blockmgr, verified push", "ours", partial(pair.sender, "push"), "check_kv"),
        contender("raw NIXL, one buffer, WRITE", "limit", partial(pair.sender, "raw", "buffer"), "check_host"),
        contender("raw NIXL, one buffer, READ", "limit", partial(pair.receiver, "raw", "buffer"), "check_host"),
        contender(_GLOO, "peer", lambda: pair.both("gloo")[1], "check_kv"),
    ]
    if not tcp:
        contenders.append(contender(_PER_PIECE, "peer", partial(pair.receiver, "raw", "pieces"), "check_kv"))
    case, target = f"{where}, {shape.name}", None if values is None else Target(1.0 if tcp else 0.95, "limit")
    measured = bench.compare(case, contenders, nbytes=count * shape.block_bytes, target=target).measurements
    rivals = {} if tcp else {_GLOO: 1.5} if shape is LLAMA_8B else {_GLOO: 1.5, _PER_PIECE: 2}
    for name, bound in rivals.items():
        rows = [row for row in measured if row.role == "ours" or row.name == name]
        bench.record(f"{case}, against {name}", rows, unit="GB/s", higher_is_better=True, target=Target(bound))
