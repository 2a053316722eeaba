"""A decoder's first token after a hand-off from a prefiller, against vLLM's NIXL connector."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from blockmgr.bench.harness import Bench, Contender
from blockmgr.bench.results import Role
from blockmgr.bench.suites.engines import check_vllm
from blockmgr.bench.suites.engines.fleet import PROMPT_TOKENS, ServerFleet, prompt
from blockmgr.bench.suites.engines.server import FOR_PREFILL, VllmServer, blockmgr_flags
from blockmgr.bench.suites.engines.trials import Trial

_NIXL = "vLLM's NIXL connector"


def run(bench: Bench) -> None:
    check_vllm(bench)
    with ExitStack() as stack:
        bench.progress("starting vLLM", 0)
        _compare(bench, ServerFleet(bench.directory, stack))


def _compare(bench: Bench, fleet: ServerFleet) -> None:
    """The NIXL connector's servers are suspended while ours run, since they keep a core busy while they wait."""
    options = {"host_bytes": "512MiB", "registry": bench.directory / "registry"}
    ours = [fleet.start(blockmgr_flags(role, **options)) for role in ("kv_producer", "kv_consumer")]
    theirs = fleet.nixl()
    for server in (*ours, *theirs):
        server.wait_ready()

    def contender(name: str, role: Role, pair: Sequence[VllmServer], tokens: list[int]) -> Contender:
        """Only the decoder's request is timed. The prefiller has answered before, from its own prefix cache."""
        (prefiller, decoder), replies, hits = pair, dict[str, Any](), "external_prefix_cache_hits_total"

        def prefill() -> None:
            for server in theirs:
                server.suspend(pair is ours)
            decoder.reset()
            replies["hits"] = decoder.metric(hits)
            replies["prefill"] = prefiller.complete(tokens, 1, kv_transfer_params=FOR_PREFILL)

        def decode() -> None:
            replies["decode"] = decoder.complete(tokens, 1, kv_transfer_params=replies["prefill"]["kv_transfer_params"])

        def check() -> None:
            loaded = decoder.metric(hits) - replies["hits"]
            first, second = (replies[each]["choices"][0]["token_ids"] for each in ("prefill", "decode"))
            if loaded < len(tokens) - 1 or first != second or decoder.metric("blockmgr_failures_total"):
                raise AssertionError(f"{name} loaded {loaded:.0f} of {len(tokens)} tokens, or gave another answer")

        return Contender(name, role, decode, prefill, check)

    for length in (PROMPT_TOKENS, 100):
        tokens = prompt(length, length)
        trial = Trial(bench, f"first token after a hand-off of {length:,} tokens", 1.1)
        trial.settle(
            contender("blockmgr, verified", "ours", ours, tokens),
            contender(f"{_NIXL} again (control)", "other", theirs, tokens),
            contender(_NIXL, "limit", theirs, tokens),
        )
        trial.record()
