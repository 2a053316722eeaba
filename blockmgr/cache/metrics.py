"""What the cache counts, and the same for Prometheus."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from prometheus_client.core import Metric

BUCKET_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)

CACHE_COUNTERS = {
    "queried_blocks": "Keys passed to match.",
    "matched_blocks": "Keys that match found.",
    "dropped_blocks": "Blocks that were not stored because the queue or the tiers had no room.",
    "merged_blocks": "Blocks that were not copied because an equal store was in flight.",
    "cold_starts": "Tiers that started empty or not at all, for a reason that the log gives.",
}
CACHE_GAUGES = {
    "queued_bytes": "Bytes of the engine's blocks that stores are holding.",
    "registry_away": "1 while the registry cannot be used, so that no new peers are found.",
}
TIER_COUNTERS = {
    "hit_blocks": "Blocks loaded from the tier into the engine.",
    "loaded_bytes": "Bytes loaded or prefetched from the tier.",
    "stored_blocks": "Blocks written to the tier.",
    "stored_bytes": "Bytes written to the tier.",
    "evicted_blocks": "Blocks given up to make room.",
    "corrupt_blocks": "Blocks that differed from their digests and were dropped.",
    "failures": "Transfers that failed or were stuck.",
}
TIER_GAUGES = {
    "used_bytes": "Bytes of the blocks that the tier holds.",
    "capacity_bytes": "Bytes of the blocks that the tier can hold.",
    "available": "0 while the tier is skipped after a failure, else 1.",
}


@dataclass
class Latency:
    """A histogram of seconds, which its `TierStats` owns."""

    buckets: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_SECONDS) + 1))
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.buckets[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.seconds += seconds


@dataclass
class TierStats:
    """Owns one tier's figures. It is updated and read under the cache's lock."""

    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(TIER_COUNTERS, 0))
    latencies: dict[str, Latency] = field(default_factory=lambda: {"load": Latency(), "store": Latency()})

    def record(self, kind: str, nbytes: int, began: float) -> None:
        """A "load" or a "store" has ended."""
        self.counts["loaded_bytes" if kind == "load" else "stored_bytes"] += nbytes
        self.latencies[kind].add(time.monotonic() - began)

    def read(self, usable: bool, serving: bool, used_bytes: int, capacity_bytes: int) -> TierStats:
        """A copy, with the gauges among its counts."""
        gauges = {"used_bytes": used_bytes, "capacity_bytes": capacity_bytes, "available": int(usable and serving)}
        return TierStats(self.counts | gauges, deepcopy(self.latencies))


class Snapshot(NamedTuple):
    """A copy of all figures at one moment."""

    cache: Mapping[str, int]
    tiers: dict[str, TierStats]

    def flat(self) -> dict[str, float]:
        figures: dict[str, float] = dict(self.cache)
        for tier, tally in self.tiers.items():
            figures |= {f"{tier}_{name}": count for name, count in tally.counts.items()}
            for name, latency in tally.latencies.items():
                figures |= {f"{tier}_{name}s": sum(latency.buckets), f"{tier}_{name}_seconds": latency.seconds}
        return figures


class Scraper:
    """A Prometheus collector that owns nothing: the scraping thread reads the figures, which cost nothing between."""

    def __init__(self, snapshot: Callable[[], Snapshot], labels: Mapping[str, str]) -> None:
        self._snapshot = snapshot
        self._labels = labels

    def describe(self) -> list[Metric]:
        """No names are claimed, so that several managers can join one registry."""
        return []

    def collect(self) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        now, names, values = self._snapshot(), list(self._labels), list(self._labels.values())
        for family, of_cache, of_tiers in (
            (CounterMetricFamily, CACHE_COUNTERS, TIER_COUNTERS),
            (GaugeMetricFamily, CACHE_GAUGES, TIER_GAUGES),
        ):
            for name, meaning in of_cache.items():
                metric = family(f"blockmgr_{name}", meaning, labels=names)
                metric.add_metric(values, now.cache[name])
                yield metric
            for name, meaning in of_tiers.items():
                metric = family(f"blockmgr_tier_{name}", meaning, labels=[*names, "tier"])
                for tier, tally in now.tiers.items():
                    metric.add_metric([*values, tier], tally.counts[name])
                yield metric
        edges = [*map(str, BUCKET_SECONDS), "+Inf"]
        for name in ("load", "store"):
            meaning = f"The time of one {name}, with its wait in the queue."
            histogram = HistogramMetricFamily(f"blockmgr_tier_{name}_seconds", meaning, labels=[*names, "tier"])
            for tier, tally in now.tiers.items():
                latency = tally.latencies[name]
                buckets = list(zip(edges, accumulate(latency.buckets), strict=True))
                histogram.add_metric([*values, tier], buckets, latency.seconds)
            yield histogram
