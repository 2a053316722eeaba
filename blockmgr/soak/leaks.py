"""Whether memory, threads and descriptors stay flat."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

_MIB = 1 << 20
_WARM_UP_SECONDS = 60.0
_MOST_SAMPLES = 4096

# What each may always grow by, and what more while pools fill, threads start and peers connect.
_ALLOWANCES = {
    "memory": (8 * _MIB, 96 * _MIB),
    "/dev/shm": (8 * _MIB, 96 * _MIB),
    "threads": (2, 16),
    "descriptors": (6, 48),
}


class Trend(NamedTuple):
    """The medians of the second and the last quarter of the run. The first quarter is its warm-up."""

    process: str
    resource: str
    early: int
    late: int
    allowed: int

    @property
    def flat(self) -> bool:
        return self.late - self.early <= self.allowed

    def show(self, amount: int) -> str:
        return f"{amount / _MIB:.1f} MiB" if self.resource in ("memory", "/dev/shm") else str(amount)


def measure(pid: int) -> dict[str, int]:
    """Memory is what is resident and has no file behind it, shared pages included. Empty if the process has ended."""
    try:
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        memory = sum(int(status[field].split()[0]) for field in ("RssAnon", "RssShmem", "VmSwap")) << 10
        return {"memory": memory, "threads": int(status["Threads"]), "descriptors": len(os.listdir(f"/proc/{pid}/fd"))}
    except (OSError, KeyError):
        return {}


class UsageHistory:
    def __init__(self) -> None:
        self._samples: dict[tuple[str, str], list[tuple[float, int]]] = {}
        self.interval = 0.25

    def add(self, at: float, process: str, amounts: dict[str, int]) -> None:
        for resource, amount in amounts.items():
            self._samples.setdefault((process, resource), []).append((at, amount))
        if any(len(samples) > _MOST_SAMPLES for samples in self._samples.values()):
            self.interval *= 2
            for samples in self._samples.values():
                del samples[1::2]

    def trends(self) -> Iterator[Trend]:
        for (process, resource), samples in self._samples.items():
            amounts, seconds = [amount for _, amount in samples], samples[-1][0] - samples[0][0]
            if quarter := len(amounts) // 4:
                always, warming = _ALLOWANCES[resource]
                allowed = always + int(warming * _WARM_UP_SECONDS / max(seconds, _WARM_UP_SECONDS))
                early, late = median_low(amounts[quarter : 2 * quarter]), median_low(amounts[-quarter:])
                yield Trend(process, resource, early, late, allowed)
