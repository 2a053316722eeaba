"""A warm refit from end to end, its transfer phase, and the pauses on both sides."""

from __future__ import annotations

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.results import Measurement, Role, Target
from blockmgr.bench.suites.refit import rank
from blockmgr.bench.suites.refit.rank import SERVERS, TRAINERS, TimeSpan

_OURS, _GLOO, _CHECKPOINT = "blockmgr, verified", "gather and broadcast over gloo", "distributed checkpoint"
_SECONDS = 300


class _Ranks:
    def __init__(self, processes: list[ProcessPoolExecutor]) -> None:
        self._processes = processes
        self.spans: dict[str, list[list[TimeSpan]]] = {}

    def one(self, index: int, method: str, *args: object) -> Any:
        return self._processes[index].submit(rank.call, method, *args).result(_SECONDS)

    def all(self, method: str, *args: object) -> list[Any]:
        calls = [process.submit(rank.call, method, *args) for process in self._processes]
        return [call.result(_SECONDS) for call in calls]

    def contender(self, name: str, role: Role, method: str, *args: object) -> Contender:
        """Timed from the first rank's start to the last one's end."""

        def run() -> float:
            spans: list[TimeSpan] = [span for span in self.all(method, *args) if span is not None]
            self.spans.setdefault(name, []).append(spans)
            return max(span.end for span in spans) - min(span.start for span in spans)

        return Contender(name, role, run, partial(self.all, "wipe"), partial(self.all, "check"), self_timed=True)


def run(bench: Bench, model: Path) -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([rank.__name__])
    with ExitStack() as stack:
        processes = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in TRAINERS + SERVERS]
        starts = [process.submit(rank.start, at, model, bench.directory) for at, process in enumerate(processes)]
        nbytes = max(start.result(_SECONDS) for start in starts)
        ranks = _Ranks(processes)
        _refit(bench, ranks)
        _transfer(bench, ranks, nbytes)
        ranks.all("close")


def _refit(bench: Bench, ranks: _Ranks) -> None:
    contenders = [
        ranks.contender(_OURS, "ours", "refit", "device"),
        ranks.contender(f"{_OURS}, staged in place", "ours", "refit", "in_place"),
        ranks.contender(_GLOO, "peer", "broadcast"),
        ranks.contender(_CHECKPOINT, "peer", "checkpoint"),
    ]
    rows = bench.compare("warm refit", contenders, target=Target(0.5, _GLOO)).measurements
    rivals = [row for row in rows if row.name != _GLOO]
    bench.record("warm refit, against a checkpoint", rivals, unit="ms", target=Target(0.333, _CHECKPOINT))
    for side, members in (("trainer", TRAINERS), ("server", SERVERS)):
        pauses = [
            Measurement(
                c.name, c.role, tuple(1e3 * max(run[at].pause for at in members) for run in ranks.spans[c.name][1:])
            )
            for c in contenders
        ]
        bench.record(f"the {side}'s pause", pauses, unit="ms")


def _transfer(bench: Bench, ranks: _Ranks, nbytes: int) -> None:
    owner, reader = ranks.one(TRAINERS[0], "expose", nbytes), partial(ranks.one, SERVERS[0])
    reader("expose", nbytes)
    reader("meet", *owner)
    raw = Contender(
        "raw NIXL, one buffer", "limit", partial(reader, "raw"), check=partial(reader, "check_raw"), self_timed=True
    )
    contenders = [
        ranks.contender(_OURS, "ours", "transfer", "device", False),
        ranks.contender(f"{_OURS}, all of prepare", "other", "transfer", "device", True),
        ranks.contender(f"{_OURS}, staged in place", "other", "transfer", "in_place", False),
        ranks.contender(f"{_OURS}, every byte through NIXL", "other", "transfer", None, False),
        raw,
    ]
    rows = bench.compare("transfer phase", contenders, nbytes=nbytes, target=Target(0.95, "limit")).measurements
    unmapped = [replace(row, role="ours") for row in rows[2:4]] + [rows[4]]
    case = "transfer phase, where receivers cannot map the weights"
    bench.record(case, unmapped, unit="GB/s", higher_is_better=True, target=Target(0.8, "limit"))
