"""Draw a report: for each route, blockmgr, the best baseline and the limit, side by side."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from blockmgr.bench.results import Comparison, Report, Role, figure_text
from blockmgr.bench.shapes import SHAPES
from blockmgr.errors import StorageError

_ROLES: dict[Role, tuple[str, str]] = {
    "ours": ("blockmgr", "#0072B2"),
    "peer": ("best baseline", "#A6A6A6"),
    "limit": ("limit", "#F0C566"),
}
_COLUMNS = 2
# In inches: a panel, the part of it that is for names, and the room for the legend or the caption.
_WIDTH, _HEIGHT, _NAMES, _MARGIN = 4.6, 0.95, 2.15, 0.32
_NAME_LETTERS, _TITLE_LETTERS = 34, 64
_SHAPE = re.compile("|".join(f", {re.escape(shape.name)}$" for shape in SHAPES))


class Bar(NamedTuple):
    role: Role
    name: str
    values: list[float]  # a median for each block shape

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.values)


class Panel(NamedTuple):
    title: str
    unit: str
    higher_is_better: bool
    bars: list[Bar]


def panels(comparisons: Sequence[Comparison]) -> list[Panel]:
    """One for each route on which blockmgr has something to be compared with. Its block shapes share a panel."""
    routes: dict[str, list[Comparison]] = {}
    for n, comparison in enumerate(comparisons):
        # A suite records some measurements again, to hold them to a second target.
        if not any(
            comparison.case.startswith(f"{earlier.case},") and set(comparison.measurements) <= set(earlier.measurements)
            for earlier in comparisons[:n]
        ):
            routes.setdefault(f"{comparison.suite}: {_SHAPE.sub('', comparison.case)}", []).append(comparison)
    found = [Panel(title, of[0].unit, of[0].higher_is_better, list(_bars(of))) for title, of in routes.items()]
    return [panel for panel in found if len(panel.bars) > 1 and panel.bars[0].role == "ours"]


def _bars(shapes: list[Comparison]) -> Iterator[Bar]:
    best = max if shapes[0].higher_is_better else min
    for role in _ROLES:
        ran = [[(m.median, m.name) for m in shape.measurements if m.role == role and m.median] for shape in shapes]
        if all(ran):
            # blockmgr's first row is its default way, which is drawn even where another of its ways is faster.
            chosen = [rows[0] if role == "ours" else best(rows) for rows in ran]
            yield Bar(role, _one_name([name for _, name in chosen]), [median for median, _ in chosen])


def _one_name(names: list[str]) -> str:
    """The best baseline can differ by shape: "torch, a" and "torch, b" are both "torch"."""
    parts = [name.split(", ") for name in names]
    shared = takewhile(lambda same: len(set(same)) == 1, zip(*parts, strict=False))
    return ", ".join(same[0] for same in shared) or " or ".join(dict.fromkeys(part[0] for part in parts))


def save_plot(report: Report, path: Path, only: str = "") -> None:
    """Draw the routes whose titles match the regular expression `only`."""
    chosen = [panel for panel in panels(report.comparisons) if re.search(only, panel.title)]
    width, height = _WIDTH * _COLUMNS, 2 * _MARGIN + _HEIGHT * math.ceil(len(chosen) / _COLUMNS)
    # The salt fixes an SVG's ids, so that the same figures give the same file.
    with rc_context({"font.size": 8.5, "svg.hashsalt": "blockmgr", "text.parse_math": False}):
        figure = Figure(figsize=(width, height))
        keys = [Patch(color=colour, label=label) for label, colour in _ROLES.values()]
        figure.legend(handles=keys, loc="upper center", ncols=len(keys), frameon=False)
        figure.text(0.5, 0.1 / height, _caption(report, chosen), ha="center", fontsize=7.5, color="#555555")
        for n, panel in enumerate(chosen):
            left, top = n % _COLUMNS * _WIDTH, height - _MARGIN - n // _COLUMNS * _HEIGHT
            figure.text((left + 0.15) / width, (top - 0.2) / height, _cut(panel.title, _TITLE_LETTERS), weight="bold")
            box = ((left + _NAMES) / width, (top - _HEIGHT) / height, (_WIDTH - _NAMES) / width, 0.68 / height)
            _draw(figure.add_axes(box), panel)
        try:
            figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix.lower() == ".svg" else None)
        except OSError as error:
            raise StorageError(f"cannot write the plot to {path}: {error.strerror}") from error


def _caption(report: Report, drawn: list[Panel]) -> str:
    machine = report.machine
    notes = [f"{machine['cpu']}, {machine['cores']} cores, {', '.join(machine['gpus']) or 'no GPU'}."]
    if report.quick:
        notes.append("A quick run is too small to measure speed.")
    if units := sorted({panel.unit for panel in drawn if not panel.higher_is_better}):
        notes.append(f"In {' and '.join(units)}, less is better.")
    if any(len(bar.values) > 1 for panel in drawn for bar in panel.bars):
        notes.append("Lines span the block shapes, and their bars are geometric means.")
    return " ".join(notes if drawn else [*notes, "Nothing that ran has a baseline or a limit."])


def _cut(text: str, letters: int) -> str:
    return text if len(text) <= letters else f"{text[: letters - 1]}…"


def _draw(axes: Axes, panel: Panel) -> None:
    for row, bar in enumerate(panel.bars):
        axes.barh(row, bar.mean, height=0.78, color=_ROLES[bar.role][1])
        axes.plot([min(bar.values), max(bar.values)], [row, row], color="#222222", linewidth=0.7)
        unit, weight = (panel.unit, "bold") if bar.role == "ours" else ("", "normal")
        axes.text(max(bar.values), row, f" {figure_text(bar.mean)} {unit}", va="center_baseline", weight=weight)
    axes.set_yticks(range(len(panel.bars)), [_cut(bar.name, _NAME_LETTERS) for bar in panel.bars])
    axes.set(xticks=[], xlim=(0, 1.45 * max(max(bar.values) for bar in panel.bars)), ylim=(len(_ROLES) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom", "left"]].set_visible(False)
