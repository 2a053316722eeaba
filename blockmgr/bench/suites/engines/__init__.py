"""Time to first token in real vLLM servers: blockmgr against vLLM's own cache and other connectors."""

from __future__ import annotations

import importlib.util
import itertools
import os
from contextlib import ExitStack
from functools import partial

from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.results import Role
from blockmgr.bench.suites.engines.fleet import ServerFleet, prompt
from blockmgr.bench.suites.engines.server import VllmServer, blockmgr_flags
from blockmgr.bench.suites.engines.trials import Trial
from blockmgr.errors import UnavailableError

_CONTROL = "a second plain server (control)"


def check_vllm(bench: Bench) -> None:
    if importlib.util.find_spec("vllm") is None:
        raise UnavailableError("vLLM is not installed; in a checkout, use scripts/setup-engines --all")
    if bench.quick:
        raise UnavailableError("it starts vLLM servers, which takes minutes; leave out --quick")


def run(bench: Bench) -> None:
    check_vllm(bench)
    host = Trial(bench, "first token, from host memory", 1.1)
    disk = Trial(bench, "first token, from disk", 1.2)
    misses = {
        (length, new): Trial(bench, f"CPU time when nothing hits, {length} tokens in and {new} out", 1.03)
        for length, new in ((120, 16), (513, 1))
    }
    with ExitStack() as stack:
        bench.progress("starting vLLM", 0)
        fleet = ServerFleet(bench.directory, stack)
        with fleet.round():
            options = {"disk_bytes": "1GiB", "disk_dir": bench.directory / "blockmgr"}
            plain, control = fleet.start([]), fleet.start([])
            both, disk_only = (fleet.start(blockmgr_flags(host_bytes=size, **options)) for size in ("512MiB", 0))
            for server in (plain, control, both, disk_only):
                server.wait_ready()
            fleet.expect(plain)
            limits = (
                Contender(_CONTROL, "other", partial(fleet.ask, control), control.wait_idle),
                Contender("vLLM's own prefix cache", "limit", partial(fleet.ask, plain), plain.wait_idle),
            )
            host.settle(fleet.contender("blockmgr, verified", "ours", lambda: both), *limits)
            disk.settle(fleet.contender("blockmgr, verified", "ours", lambda: disk_only), *limits)
        with fleet.round():
            _settle_misses(bench, fleet, misses)
        # Each runs alone, since some of them keep a core busy while they wait.
        baselines = [(host, fleet.lmcache(disk=False))]
        for trial, baseline in [*baselines, (disk, fleet.example()), (disk, fleet.lmcache(disk=True))]:
            with fleet.round():
                trial.add_baseline(baseline)
    for trial in (host, disk, *misses.values()):
        trial.record()


def _settle_misses(bench: Bench, fleet: ServerFleet, misses: dict[tuple[int, int], Trial]) -> None:
    """The servers share one core and work at once, so a change in that core's speed hits all alike.

    In turns, two equal servers differ by a tenth. With one thread each, none counts time spent spinning for another.
    """
    ours = blockmgr_flags(host_bytes="512MiB", disk_bytes="1GiB", disk_dir=bench.directory / "misses")
    servers = both, control, plain = [fleet.start(flags, {"OMP_NUM_THREADS": "1"}) for flags in (ours, [], [])]
    for server in servers:
        server.wait_ready()
        server.confine(min(os.sched_getaffinity(0)))
    for size, trial in misses.items():
        trial.settle(
            _miss("blockmgr, host and disk", "ours", both, *size),
            _miss(_CONTROL, "other", control, *size),
            _miss("no connector", "limit", plain, *size),
            together=True,
        )


def _miss(name: str, role: Role, server: VllmServer, length: int, new: int) -> Contender:
    """All threads of all the server's processes count, until its stores have ended too."""
    prompts = (prompt(length, seed) for seed in itertools.count(1000 * length))

    def cpu_seconds() -> float:
        before = server.cpu_seconds()
        server.complete(next(prompts), new)
        return server.wait_idle() - before

    return Contender(name, role, cpu_seconds, self_timed=True)
