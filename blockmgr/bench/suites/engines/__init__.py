"""Time to first token in real vLLM servers: blockmgr against recomputing, vLLM's own cache and other connectors."""

from __future__ import annotations

import importlib.util
import itertools
from contextlib import ExitStack

from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.results import Role, Target
from blockmgr.bench.suites.engines.fleet import PROMPT_TOKENS, ServerFleet, prompt
from blockmgr.bench.suites.engines.server import VllmServer, blockmgr_flags
from blockmgr.errors import UnavailableError

_SLOW_REPEATS = 5


def run(bench: Bench) -> None:
    if importlib.util.find_spec("vllm") is None:
        raise UnavailableError("vLLM is not installed; in a checkout, use scripts/setup-engines --all")
    if bench.quick:
        raise UnavailableError("it starts vLLM servers, which takes minutes; leave out --quick")
    with ExitStack() as stack:
        bench.progress("starting vLLM", 0)
        fleet = ServerFleet(bench.directory, stack)
        plain = fleet.plain
        own = Contender("vLLM's own prefix cache", "limit", lambda: fleet.ask(plain))
        disk = {"disk_bytes": "2GiB", "disk_dir": bench.directory / "blockmgr"}

        with fleet.round():
            ours = fleet.connector("blockmgr, verified", "ours", blockmgr_flags(host_bytes="1GiB"))
            contenders = [ours, own, fleet.nixl(), fleet.lmcache(disk=False)]
            bench.compare("first token, from host memory", contenders, target=Target(1.2, "limit"))
        with fleet.round():
            ours = fleet.connector("blockmgr, verified", "ours", blockmgr_flags(host_bytes=0, **disk))
            contenders = [ours, own, fleet.example(), fleet.lmcache(disk=True)]
            bench.compare("first token, from disk", contenders, target=Target(1))

        both = fleet.start(blockmgr_flags(host_bytes="1GiB", **disk))
        both.wait_ready()
        for length, new in ((PROMPT_TOKENS, 1), (256, 32)):
            bench.compare(
                f"nothing hits, {length:,} tokens in and {new} out",
                [_miss("blockmgr", "ours", both, length, new), _miss("no connector", "limit", plain, length, new)],
                target=Target(1.03, "limit"),
                repeats=min(bench.repeats, _SLOW_REPEATS) if length == PROMPT_TOKENS else None,
            )


def _miss(name: str, role: Role, server: VllmServer, length: int, new: int) -> Contender:
    prompts = (prompt(length, seed) for seed in itertools.count(length))
    return Contender(name, role, lambda: server.complete(next(prompts), new))
