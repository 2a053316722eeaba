"""What was measured, and the ratios and verdicts that follow from it."""

from __future__ import annotations

import math
import statistics
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

JSON_VERSION = 1

# "ours" is judged against the target. "other" is shown for context and enters no ratio.
Role = Literal["ours", "peer", "limit", "other"]


@dataclass(frozen=True)
class Measurement:
    name: str
    role: Role
    samples: tuple[float, ...] = ()
    skipped: str | None = None

    @property
    def median(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None


@dataclass(frozen=True)
class Target:
    """A bound on ours ÷ `of`: a floor where higher is better, a ceiling where lower is.

    `of` is "peer" for the best baseline, "limit", or one contender's name. With None the bound is on the value itself.
    """

    bound: float
    of: str | None = "peer"


@dataclass(frozen=True)
class Comparison:
    suite: str
    case: str
    unit: str
    higher_is_better: bool
    measurements: tuple[Measurement, ...]
    target: Target | None = None

    def ratio(self, measurement: Measurement, of: str) -> float | None:
        """Its median ÷ the best median among those with that role or name."""
        medians = [m.median for m in self.measurements if of in (m.role, m.name) and m.median]
        if not medians or measurement.median is None:
            return None
        return measurement.median / (max(medians) if self.higher_is_better else min(medians))

    def meets_target(self, measurement: Measurement) -> bool | None:
        """None where there is nothing to judge: no target, not ours, or the reference did not run."""
        if self.target is None or measurement.role != "ours":
            return None
        value = measurement.median if self.target.of is None else self.ratio(measurement, self.target.of)
        if value is None:
            return None
        return value >= self.target.bound if self.higher_is_better else value <= self.target.bound

    def target_text(self) -> str:
        if self.target is None:
            return ""
        bound = f"{'≥' if self.higher_is_better else '≤'} {self.target.bound:g}"
        if self.target.of is None:
            return f"{bound} {self.unit}"
        return f"{bound}× {'best baseline' if self.target.of == 'peer' else self.target.of}"

    def to_dict(self) -> dict[str, Any]:
        derived = [
            asdict(m)
            | {
                "median": m.median,
                "ratio_to_best_peer": self.ratio(m, "peer"),
                "ratio_to_limit": self.ratio(m, "limit"),
                "meets_target": self.meets_target(m),
            }
            for m in self.measurements
        ]
        return asdict(self) | {"measurements": derived}


@dataclass
class Report:
    """`skipped` and `failed` map a suite's name, or "suite: part", to the reason."""

    machine: dict[str, Any]
    quick: bool
    comparisons: list[Comparison] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {"version": JSON_VERSION} | asdict(self) | {"comparisons": [c.to_dict() for c in self.comparisons]}


def figure_text(value: float) -> str:
    """Three significant digits, without an exponent."""
    if value == 0 or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.{min(4, 2 - math.floor(math.log10(abs(value))))}f}"
