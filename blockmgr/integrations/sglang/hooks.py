"""What SGLang does not tell a storage backend, found by wrapping the few functions that do it.

Only modules that are imported already are touched. A server has imported them all before it makes its backend.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_context

from blockmgr.integrations.sglang import requests, server

_PASSES_PREFIX = "hicache_storage_pass_prefix_keys"
_writes = 0


def install() -> None:
    # Every update passes through the model runner's updater. With RDMA, only the ends of its session do.
    updater = _imported("model_executor.model_runner_components.weight_updater", "WeightUpdater")
    for name in dir(updater):
        if name.startswith(("update_weights", "load_weights")) or name in ("begin_weight_update", "end_weight_update"):
            _count_calls(updater, name)
    # The check of an update first fills the weights with noise.
    for module in ("utils.weight_checker", "model_executor.weight_checker"):
        _count_calls(_imported(module, "WeightChecker"), "_reset_tensors")
    # Weights whose memory was released come back undefined, unless they were kept on the host.
    _count_calls(
        sys.modules.get("sglang.srt.managers.scheduler_components.weight_updater"),
        "_import_static_state",
        lambda: server.setting("enable_memory_saver") and not server.setting("enable_weights_cpu_backup"),
    )
    # Under MLA, SGLang 0.5 lets only the first rank store, whatever the backend asks for.
    controller = _imported("managers.cache_controller", "HiCacheController")
    if controller is not None and not hasattr(controller, "backup_skip"):
        controller.backup_skip = property(_backup_skip, lambda self, skip: vars(self).update(backup_skip=skip))
    tree = _imported("mem_cache.unified_radix_cache", "UnifiedRadixCache")
    if tree is not None and not hasattr(tree, _PASSES_PREFIX):
        # A request's first key tells where the shared store is to be searched from.
        setattr(
            tree, _PASSES_PREFIX, property(_passes_prefix, lambda self, on: vars(self).update({_PASSES_PREFIX: on}))
        )
    requests.install(_imported)


def weight_updates() -> int:
    """A count that grows whenever the weights may have changed, or were given a new version."""
    log = get_context().overrides_log()  # The settings that were changed while the server ran, and by whom.
    return _writes + sum("weight_version" in fields or source.endswith("update_model_fields") for source, fields in log)


def _count_calls(owner: Any, name: str, changes_weights: Callable[[], object] = lambda: True) -> None:
    if owner is None or hasattr(original := getattr(owner, name), "counted_by_blockmgr"):
        return

    @functools.wraps(original)
    def counted(*args: Any, **kwargs: Any) -> Any:
        global _writes
        _writes += bool(changes_weights())  # First, since an update that fails may have written some of the weights.
        return original(*args, **kwargs)

    vars(counted)["counted_by_blockmgr"] = True
    setattr(owner, name, counted)


def _backup_skip(controller: Any) -> bool:
    every_rank = getattr(controller.storage_backend, "requires_rank_local_backup", False)
    return vars(controller).get("backup_skip", False) and not every_rank


def _passes_prefix(tree: Any) -> bool:
    return bool(vars(tree).get(_PASSES_PREFIX) or requests.claims_of(getattr(tree, "cache_controller", None)))


def _imported(module: str, name: str) -> Any:
    return getattr(sys.modules.get(f"sglang.srt.{module}"), name, None)
