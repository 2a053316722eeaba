"""The managers' figures in vLLM's log and at its /metrics, which another process serves."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from blockmgr.cache.metrics import CACHE_COUNTERS, CACHE_GAUGES, TIER_COUNTERS, TIER_GAUGES
from blockmgr.integrations.vllm.startup import our_configs

_TIERS = {"host": "host_bytes", "disk": "disk_dir", "peers": "registry", "shared": "shared"}  # And their options.
_LEVELS = CACHE_GAUGES | TIER_GAUGES
_TOTALS = {
    **CACHE_COUNTERS,
    **TIER_COUNTERS,
    "loads": "Loads from the tier.",
    "load_seconds": "Time spent in loads from the tier.",
    "stores": "Writes to the tier.",
    "store_seconds": "Time spent in writes to the tier.",
}


def _split(name: str) -> tuple[str, str]:
    tier, _, figure = name.partition("_")
    return (tier, figure) if tier in _TIERS else ("all", name)


@dataclass
class ConnectorStats(KVConnectorStats):
    """How each figure changed. Changes add up over ranks and over time alike, which vLLM does not tell apart."""

    data: dict[str, Any]

    @classmethod
    def between(cls, before: Mapping[str, float], after: Mapping[str, float]) -> ConnectorStats:
        return cls({name: value - before.get(name, 0) for name, value in after.items() if value != before.get(name)})

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: ConnectorStats) -> ConnectorStats:
        total = Counter(self.data)
        total.update(other.data)
        return ConnectorStats(dict(total))

    def reduce(self) -> dict[str, float]:
        return {name: round(value, 4) for name, value in self.data.items() if value and _split(name)[1] in _TOTALS}

    def is_empty(self) -> bool:
        return not self.data


class ConnectorPromMetrics(KVConnectorPromMetrics):
    """Owns the Prometheus series. The API server's event loop calls it."""

    def __init__(self, vllm_config: Any, types: Any, labels: list[str], engines: dict[int, list[object]]) -> None:
        super().__init__(vllm_config, types, labels, engines)
        labels = [*labels, "tier"]
        self._metrics = {
            name: self._counter_cls(f"vllm:blockmgr_{name}", meaning, labels) for name, meaning in _TOTALS.items()
        } | {
            name: self._gauge_cls(f"vllm:blockmgr_{name}", meaning, labels, multiprocess_mode="sum")
            for name, meaning in _LEVELS.items()
        }
        # A rate or an alert needs its series before the first change.
        for transfer in our_configs(vllm_config.kv_transfer_config):
            given = {"host_bytes": True} | transfer.kv_connector_extra_config
            tiers = [tier for tier, option in _TIERS.items() if given.get(option)]
            for (name, metric), engine in itertools.product(self._metrics.items(), engines.values()):
                for tier in ["all"] if name in CACHE_COUNTERS | CACHE_GAUGES else tiers:
                    metric.labels(*engine, tier)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, change in transfer_stats_data.items():
            tier, figure = _split(name)
            if figure in self._metrics:
                self._metrics[figure].labels(*self.per_engine_labelvalues[engine_idx], tier).inc(change)
