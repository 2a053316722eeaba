"""What the cache counts, and the same for Prometheus."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from prometheus_client.core import Metric

BUCKET_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)

CACHE_COUNTERS = {
    "queried_blocks": "Keys passed to match.",
    "matched_blocks": "Keys that match found.",
    "dropped_blocks": "Blocks that were not stored for lack of room, or not passed on to a shared store that lags.",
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
    "expired_blocks": "Blocks whose time to live ran out.",
    "forgotten_blocks": "Blocks that were deleted with their tenant.",
    "corrupt_blocks": "Blocks that differed from their digests and were dropped.",
    "failures": "Transfers that failed or were stuck.",
}
TIER_GAUGES = {
    "used_bytes": "Bytes of the blocks that the tier holds.",
    "capacity_bytes": "Bytes of the blocks that the tier can hold.",
    "kept_bytes": "Bytes of the blocks that are kept from eviction.",
    "available": "0 while the tier is skipped after a failure, else 1.",
}


class TierStats:
    """Owns one tier's figures, with a histogram of loads and one of stores. It is used under the cache's lock."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(TIER_COUNTERS | TIER_GAUGES, 0)
        self.buckets = {kind: [0] * (len(BUCKET_SECONDS) + 1) for kind in ("load", "store")}
        self.seconds = dict.fromkeys(self.buckets, 0.0)

    def record(self, kind: str, nbytes: int, began: float) -> None:
        self.counts["loaded_bytes" if kind == "load" else "stored_bytes"] += nbytes
        self.buckets[kind][bisect_left(BUCKET_SECONDS, seconds := time.monotonic() - began)] += 1
        self.seconds[kind] += seconds


Snapshot: TypeAlias = tuple[dict[str, int], dict[str, TierStats]]  # The cache's figures and each tier's, at one moment.


def flatten(cache: dict[str, int], tiers: dict[str, TierStats]) -> dict[str, float]:
    figures: dict[str, float] = dict(cache)
    for tier, stats in tiers.items():
        figures |= {f"{tier}_{name}": count for name, count in stats.counts.items()}
        for kind, buckets in stats.buckets.items():
            figures |= {f"{tier}_{kind}s": sum(buckets), f"{tier}_{kind}_seconds": stats.seconds[kind]}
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

        (cache, tiers), names, values = self._snapshot(), list(self._labels), list(self._labels.values())
        for family, of_cache, of_tiers in (
            (CounterMetricFamily, CACHE_COUNTERS, TIER_COUNTERS),
            (GaugeMetricFamily, CACHE_GAUGES, TIER_GAUGES),
        ):
            for name, meaning in of_cache.items():
                metric = family(f"blockmgr_{name}", meaning, labels=names)
                metric.add_metric(values, cache[name])
                yield metric
            for name, meaning in of_tiers.items():
                metric = family(f"blockmgr_tier_{name}", meaning, labels=[*names, "tier"])
                for tier, stats in tiers.items():
                    metric.add_metric([*values, tier], stats.counts[name])
                yield metric
        edges = [*map(str, BUCKET_SECONDS), "+Inf"]
        for name in ("load", "store"):
            meaning = f"The time of one {name}, with its wait in the queue."
            histogram = HistogramMetricFamily(f"blockmgr_tier_{name}_seconds", meaning, labels=[*names, "tier"])
            for tier, stats in tiers.items():
                buckets = list(zip(edges, accumulate(stats.buckets[name]), strict=True))
                histogram.add_metric([*values, tier], buckets, stats.seconds[name])
            yield histogram
