"""Draw a report: one small bar chart for each comparison."""

from __future__ import annotations

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from blockmgr.bench.results import Comparison, Report, figure_text
from blockmgr.errors import StorageError

_COLUMNS = 3
_COLOURS = {"ours": "#0072B2", "peer": "#999999", "limit": "#E69F00", "other": "#D0D0D0"}


def save_plot(report: Report, path: Path) -> None:
    comparisons = [c for c in report.comparisons if any(m.samples for m in c.measurements)]
    columns = max(1, min(_COLUMNS, len(comparisons)))
    rows = max(1, math.ceil(len(comparisons) / columns))
    figure = Figure(figsize=(6 * columns, 0.6 + 2.4 * rows), layout="constrained")
    machine = report.machine
    quick = " (a quick run, too small to measure speed)" if report.quick else ""
    figure.suptitle(f"blockmgr on {machine['cpu']}, {machine['cores']} cores: medians and ranges{quick}")
    for n, comparison in enumerate(comparisons):
        _draw(figure.add_subplot(rows, columns, n + 1), comparison)
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise StorageError(f"cannot write the plot to {path}: {error.strerror}") from error


def _draw(axes: Axes, comparison: Comparison) -> None:
    measured = [(m, m.median) for m in comparison.measurements if m.median is not None]
    for row, (measurement, median) in enumerate(measured):
        low, high = min(measurement.samples), max(measurement.samples)
        # One stall among hundreds of samples would flatten every bar.
        high = min(high, 2 * median)
        axes.barh(row, median, color=_COLOURS[measurement.role])
        axes.plot([low, high], [row, row], color="black", linewidth=0.8)
        axes.annotate(figure_text(median), (high, row), xytext=(4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(measured)), [m.name + (" (limit)" if m.role == "limit" else "") for m, _ in measured])
    axes.invert_yaxis()
    axes.margins(x=0.18)
    axes.set_xlim(left=0)
    axes.set_title(f"{comparison.suite}: {comparison.case}", fontsize=10, loc="right")
    axes.set_xlabel(f"{comparison.unit}, {'higher' if comparison.higher_is_better else 'lower'} is better")
    axes.spines[["top", "right"]].set_visible(False)
