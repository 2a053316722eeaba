"""`blockmgr bench`: blockmgr beside its baselines and the hardware's limit."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from blockmgr.bench.results import Comparison, Measurement, Report, figure_text
from blockmgr.bench.runner import run_suites, suite_names
from blockmgr.bench.shapes import SHAPES
from blockmgr.cli.terminal import check_plot_path, console, table

_REPEATS = 7
_REDRAW_SECONDS = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(suite_names())}; default: all")
    parser.add_argument("--json", action="store_true", help="print JSON, with every sample, in place of the table")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the results (.png, .svg or .pdf)")
    parser.add_argument(
        "--dir", type=Path, default=Path(), help="a directory on the disk to measure; default: the current one"
    )
    parser.add_argument(
        "--shape", action="append", choices=[shape.name for shape in SHAPES], help="only this shape; may be repeated"
    )
    parser.add_argument("--repeats", type=int, metavar="N", help=f"timed runs of each contender; default: {_REPEATS}")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: shows that it all runs, but not its speed")


def run(args: argparse.Namespace) -> int:
    check_plot_path(args.plot)
    names = list(dict.fromkeys(args.suites)) or suite_names()
    with _progress_bar(names) as progress, _stdout_to_stderr():
        report = run_suites(
            names,
            directory=args.dir,
            repeats=args.repeats if args.repeats is not None else 1 if args.quick else _REPEATS,
            quick=args.quick,
            shapes=tuple(shape for shape in SHAPES if not args.shape or shape.name in args.shape),
            progress=progress,
        )
    if args.json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        show(report, console())
    if args.plot is not None:
        from blockmgr.bench.plot import save_plot

        save_plot(report, args.plot)
    return 1 if report.failed else 0


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """UCX and the baselines' child processes log to stdout, which must hold nothing but the report."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def _progress_bar(names: list[str]) -> Iterator[Callable[[str, str, float], None]]:
    output = console(stderr=True)
    columns = (BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    # Drawn only between timings: a drawing thread would take CPU from whoever is being timed.
    with Progress(*columns, console=output, auto_refresh=False, transient=True, disable=not output.is_terminal) as bar:
        task = bar.add_task("starting", total=1.0)
        drawn = 0.0

        def advance(suite: str, case: str, fraction: float) -> None:
            nonlocal drawn
            if not fraction or time.monotonic() - drawn > _REDRAW_SECONDS:
                description = f"suite {names.index(suite) + 1} of {len(names)}, {suite}: {case}"
                bar.update(task, completed=min(fraction, 0.99), description=description, refresh=True)
                drawn = time.monotonic()

        yield advance


def show(report: Report, output: Console) -> None:
    output.print(
        "{cpu} ({simd}), {cores} cores, {memory_gib} GiB, {file_system}, {gpu}; "
        "Linux {linux}, Python {python}, torch {torch}\n".format(
            **report.machine, gpu=", ".join(report.machine["gpus"]) or "no GPU"
        )
    )
    for suite, group in groupby(report.comparisons, lambda comparison: comparison.suite):
        rows = table(suite, "", "median", "range", "÷ best baseline", "÷ limit", "target")
        for column in rows.columns[1:5]:
            column.justify = "right"
        for comparison in group:
            rows.add_row(Text(comparison.case, "bold"))
            for measurement in comparison.measurements:
                rows.add_row(*_cells(comparison, measurement))
        output.print(rows)
    skipped = {
        f"{c.suite}: {m.name}": m.skipped for c in report.comparisons for m in c.measurements if m.skipped is not None
    }
    for name, why in (skipped | report.skipped).items():
        output.print(f"Skipped {name}: {why}", soft_wrap=True)
    for name, why in report.failed.items():
        output.print(f"FAILED {name}: {why}", style="red", soft_wrap=True)
    verdicts = [c.meets_target(m) for c in report.comparisons for m in c.measurements]
    if report.quick:
        output.print("A quick run is too small to measure speed, so no target is judged.")
    elif judged := len(verdicts) - verdicts.count(None):
        output.print(f"{verdicts.count(True)} of {judged} targets met.")


def _cells(comparison: Comparison, measurement: Measurement) -> list[str | Text]:
    name = f"  {measurement.name}" + (" (limit)" if measurement.role == "limit" else "")
    if measurement.median is None:
        return [name, "skipped"]
    samples = measurement.samples
    spread = f"{figure_text(min(samples))}–{figure_text(max(samples))}" if len(samples) > 1 else ""
    cells: list[str | Text] = [name, f"{figure_text(measurement.median)} {comparison.unit}", spread]
    if measurement.role == "ours":
        ratios = (comparison.ratio(measurement, of) for of in ("peer", "limit"))
        cells += ["" if ratio is None else f"{ratio:.2f}×" for ratio in ratios]
        if comparison.target is not None:
            met = comparison.meets_target(measurement)
            word, colour = {True: ("met", "green"), False: ("MISSED", "red"), None: ("not judged", "yellow")}[met]
            cells.append(Text.assemble(f"{comparison.target_text()}: ", (word, colour)))
    return cells
