"""Refit a live vLLM server of two ranks beside reloading a checkpoint, and plan the refit of very large models."""

from __future__ import annotations

import importlib.util

from blockmgr.bench.harness import Bench
from blockmgr.errors import UnavailableError


def run(bench: Bench) -> None:
    if importlib.util.find_spec("vllm") is None:
        raise UnavailableError("vLLM is not installed; in a checkout, use scripts/setup-engines")
    from blockmgr.bench.suites.vllm_refit import live, scale

    live.run(bench)
    scale.run(bench)
