"""A KV connector and a weight receiver for vLLM."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from blockmgr.integrations.vllm.connector import BlockmgrConnector
    from blockmgr.integrations.vllm.sender import BlockmgrTrainerInitInfo
    from blockmgr.integrations.vllm.trainer import refit

__all__ = ["BlockmgrConnector", "BlockmgrTrainerInitInfo", "refit"]

_HOMES = {
    "BlockmgrConnector": "connector",
    "BlockmgrTrainerInitInfo": "sender",
    "WeightReceiver": "receiver",
    "refit": "trainer",
}


def register() -> None:
    """vLLM calls this in each of its processes, whether blockmgr is used or not, so it loads nothing more of ours."""
    # A release that lacks one of these must still run without blockmgr. With it, `check_version` names the range.
    with contextlib.suppress(ImportError):
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        KVConnectorFactory.register_connector("BlockmgrConnector", __name__, "BlockmgrConnector")
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        WeightTransferEngineFactory.register_engine("blockmgr", __name__, "WeightReceiver")
        init_device = WorkerWrapperBase.init_device

        # No hook of a connector's comes before the weights load, which is the time to refuse a wrong option.
        @functools.wraps(init_device)
        def checked_init_device(worker: Any) -> None:
            if "BlockmgrConnector" in repr(worker.vllm_config.kv_transfer_config):
                _module("startup").before_loading(worker.vllm_config, worker.local_rank)
            init_device(worker)
            if worker.vllm_config.load_config.load_format == "blockmgr":
                _module("loader").choose_source(worker.worker)

        WorkerWrapperBase.init_device = checked_init_device
        from vllm.v1.engine.core import EngineCore

        collective_rpc = EngineCore.collective_rpc

        # A weight transfer engine lives in the workers, and cannot reach the scheduler.
        @functools.wraps(collective_rpc)
        def guarded_rpc(core: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None) -> Any:
            if _is_refitted(core) and method in ("init_weight_transfer_engine", "update_weights"):
                return _module("guard").call_workers(core, method, args, kwargs)
            return collective_rpc(core, method, timeout, args, kwargs)

        EngineCore.collective_rpc = guarded_rpc
        initialize_kv_caches = EngineCore._initialize_kv_caches

        # It ends with the warm-up, the last slow step of a start.
        @functools.wraps(initialize_kv_caches)
        def initialize_and_catch_up(core: Any, *args: Any, **kwargs: Any) -> Any:
            result = initialize_kv_caches(core, *args, **kwargs)
            if _is_refitted(core) and (label := core.model_executor.collective_rpc(_module("loader").catch_up)[0]):
                core.set_weight_version(label)
            return result

        EngineCore._initialize_kv_caches = initialize_and_catch_up


def _is_refitted(core: Any) -> bool:
    return getattr(core.vllm_config.weight_transfer_config, "backend", None) == "blockmgr"


def _module(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}; it has {', '.join(__all__)}")
        if name != "refit":  # A trainer needs no vLLM.
            _module("startup").check_version()
        return getattr(_module(_HOMES[name]), name)
