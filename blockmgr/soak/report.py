"""What a soak found."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from blockmgr.soak.leaks import Trend


class Failure(NamedTuple):
    process: str
    what: str
    detail: str = ""


@dataclass
class SoakReport:
    """`faults` has, for each kind, how often it was injected and how often the product was seen to react."""

    seed: int
    seconds: float = 0.0
    full_disk: str = ""
    counts: dict[str, int] = field(default_factory=dict)
    faults: dict[str, dict[str, int]] = field(default_factory=dict)
    resources: list[Trend] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.failures

    def encode(self) -> dict[str, Any]:
        records = {name: [each._asdict() for each in getattr(self, name)] for name in ("resources", "failures")}
        return {"version": 1, "passed": self.passed} | asdict(self) | records

    @classmethod
    def decode(cls, data: dict[str, Any]) -> SoakReport:
        plain = (data[name] for name in ("seed", "seconds", "full_disk", "counts", "faults"))
        report = cls(*plain)
        report.resources = [Trend(**each) for each in data["resources"]]
        report.failures = [Failure(**each) for each in data["failures"]]
        return report
