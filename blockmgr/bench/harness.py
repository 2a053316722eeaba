"""What a suite is handed: sizes, a directory, and a fair way to time contenders against each other."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from blockmgr.bench.results import Comparison, Measurement, Report, Role, Target
from blockmgr.bench.shapes import SHAPES, Shape
from blockmgr.errors import UnavailableError

QUICK_BYTES = 4 << 20
_SETTLE_SECONDS = 0.02  # torch's threads spin for a while after their work, which would slow whoever is next.
_PER_SECOND = {"s": 1.0, "ms": 1e3, "µs": 1e6}


@dataclass(frozen=True)
class Contender:
    """One way to do the job. Only `run` is timed.

    `before` precedes every run. `check` follows the untimed warm-up run, and raises if the job was not really done.
    With `self_timed`, `run` returns its own seconds. Raising `UnavailableError` skips the contender, by name.
    """

    name: str
    role: Role
    run: Callable[[], object]
    before: Callable[[], object] | None = None
    check: Callable[[], object] | None = None
    self_timed: bool = False

    def seconds(self) -> float:
        if self.before is not None:
            self.before()
        collecting = gc.isenabled()
        gc.disable()
        try:
            start = time.perf_counter()
            result = self.run()
            elapsed = time.perf_counter() - start
        finally:
            if collecting:
                gc.enable()
        if not self.self_timed:
            return elapsed
        assert isinstance(result, float), f"{self.name} is self-timed, and must return its seconds"
        return result


@dataclass(frozen=True)
class Bench:
    """One suite's view of the run. `directory` is empty, on the file system under test, and removed afterwards."""

    suite: str
    report: Report
    directory: Path
    repeats: int
    shapes: tuple[Shape, ...] = SHAPES
    progress: Callable[[str, float], None] = lambda case, fraction: None

    @property
    def quick(self) -> bool:
        """A run that shows that everything works, at sizes too small to measure anything."""
        return self.report.quick

    def size(self, nbytes: int) -> int:
        return min(nbytes, QUICK_BYTES) if self.quick else nbytes

    def compare(
        self,
        case: str,
        contenders: Sequence[Contender],
        *,
        nbytes: int | None = None,
        unit: str = "ms",
        target: Target | None = None,
        repeats: int | None = None,
    ) -> Comparison:
        """Time the contenders in turns, so that drift hits all alike. With `nbytes` the unit is GB/s."""
        rounds = self.repeats if self.quick or repeats is None else repeats
        times: dict[str, list[float]] = {contender.name: [] for contender in contenders}
        skipped: dict[str, str] = {}
        for round_ in range(rounds + 1):
            # Rotating the order spreads over everybody the cost of going first.
            first = round_ % len(contenders)
            for contender in (*contenders[first:], *contenders[:first]):
                if contender.name in skipped:
                    continue
                self.progress(case, round_ / (rounds + 1))
                time.sleep(0 if self.quick else _SETTLE_SECONDS)
                try:
                    seconds = contender.seconds()
                except UnavailableError as error:
                    skipped[contender.name] = str(error)
                    continue
                if round_:
                    times[contender.name].append(seconds)
                elif contender.check is not None:
                    contender.check()
        measurements = [
            Measurement(
                c.name,
                c.role,
                tuple(t * _PER_SECOND[unit] if nbytes is None else nbytes / t / 1e9 for t in times[c.name]),
                skipped.get(c.name),
            )
            for c in contenders
        ]
        rate = nbytes is not None
        return self.record(case, measurements, unit="GB/s" if rate else unit, higher_is_better=rate, target=target)

    def record(
        self,
        case: str,
        measurements: Iterable[Measurement],
        *,
        unit: str,
        higher_is_better: bool = False,
        target: Target | None = None,
    ) -> Comparison:
        """Add figures that the suite measured in its own way. A quick run judges no target."""
        judged = None if self.quick else target
        comparison = Comparison(self.suite, case, unit, higher_is_better, tuple(measurements), judged)
        self.report.comparisons.append(comparison)
        self.progress(case, 1.0)
        return comparison

    def skip(self, part: str, why: str) -> None:
        self.report.skipped[f"{self.suite}: {part}"] = why
