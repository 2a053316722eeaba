"""A KV connector and a weight receiver for vLLM. Run with vLLM 0.32 on a CPU."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from blockmgr.integrations.vllm.connector import BlockmgrConnector
    from blockmgr.integrations.vllm.trainer import refit

__all__ = ["BlockmgrConnector", "refit"]

WEIGHT_BACKEND = "blockmgr"


def register() -> None:
    """vLLM calls this in each of its processes, whether blockmgr is used or not, so it only leaves names."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

    KVConnectorFactory.register_connector("BlockmgrConnector", f"{__name__}.connector", "BlockmgrConnector")
    WeightTransferEngineFactory.register_engine(WEIGHT_BACKEND, f"{__name__}.receiver", "WeightReceiver")


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        import importlib

        homes = {"BlockmgrConnector": "connector", "refit": "trainer"}
        if name not in homes:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}; it has {' and '.join(__all__)}")
        return getattr(importlib.import_module(f"{__name__}.{homes[name]}"), name)
