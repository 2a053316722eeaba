"""`blockmgr simulate`: the hit rate that a trace would get at each capacity."""

from __future__ import annotations

import argparse
import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

from blockmgr.cache.simulation.replay import Replay
from blockmgr.cache.simulation.trace import read_trace
from blockmgr.cli.terminal import check_plot_path
from blockmgr.errors import ConfigError, StorageError
from blockmgr.sizes import format_size, parse_size

_BAR_WIDTH = 40


class HitRates(NamedTuple):
    """One line of the report: each policy's hit rate at a capacity in blocks."""

    capacity: int
    lru: float
    adaptive: float
    optimum: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "trace",
        help='JSON lines or an array of {"timestamp": 0, "hash_ids": [0, 1, 2]}, plain or gzip; - is standard input',
    )
    parser.add_argument(
        "--capacity",
        nargs="+",
        action="extend",
        metavar="N",
        help="capacities in blocks (4000 16k), or with --block-bytes as sizes (8GiB); by default a range that fits",
    )
    parser.add_argument("--block-bytes", metavar="SIZE", help="the size of one of the trace's blocks, such as 64MiB")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the curves into a .png, .svg or .pdf file")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table and the bars")


def run(args: argparse.Namespace) -> int:
    block_bytes = None if args.block_bytes is None else parse_size(args.block_bytes, "--block-bytes")
    if block_bytes == 0:
        raise ConfigError("--block-bytes is 0; give the size of one block, such as 64MiB")
    capacities = sorted({blocks for text in args.capacity or () for blocks in _capacities(text, block_bytes)})
    check_plot_path(args.plot)
    requests, times = read_trace(args.trace)
    replay = Replay(requests, times)
    rows = []
    if not args.json:
        print(f"{len(requests):,} requests for {replay.accesses:,} blocks, of which {replay.blocks:,} differ\n")
        print(f"{'blocks':>11}{'size' if block_bytes else '':>12}{'LRU':>9}{'adaptive':>10}{'optimum':>9}")
    for capacity in capacities or _default_capacities(replay.blocks):
        hits = replay.hits(capacity, "lru"), replay.hits(capacity, "adaptive"), replay.optimal_hits(capacity)
        rows.append(row := HitRates(capacity, *(count / replay.accesses for count in hits)))
        if not args.json:
            size = format_size(capacity * block_bytes) if block_bytes else ""
            print(f"{capacity:>11,}{size:>12}{row.lru:>9.2%}{row.adaptive:>10.2%}{row.optimum:>9.2%}", flush=True)
    if args.json:
        totals = {"requests": len(requests), "blocks": replay.accesses, "distinct_blocks": replay.blocks}
        json.dump({"version": 1, **totals, "hit_rates": [row._asdict() for row in rows]}, sys.stdout, indent=2)
        print()
    else:
        print(_bars(rows))
    if args.plot:
        _plot(rows, block_bytes, args.plot)
    return 0


def _capacities(text: str, block_bytes: int | None) -> list[int]:
    if re.search(r",0|^\d{1,3}(,\d{3})+$", text):
        raise ConfigError(f"--capacity is {text!r}; leave out the commas in a number, and put spaces between numbers")
    found = []
    for word in text.strip(", ").split(","):
        value = parse_size(word, "--capacity")
        if not re.fullmatch(r"[\d_.e+]+\s*[km]?", word.strip().lower()):
            if block_bytes is None:
                raise ConfigError(f"--capacity {word} is a size; add --block-bytes, or give a number of blocks")
            value //= block_bytes
        if value < 1:
            raise ConfigError(f"--capacity {word} is less than one block")
        found.append(value)
    return found


def _default_capacities(blocks: int) -> list[int]:
    """Steps of four through 1,000, up to the capacity that holds everything."""
    steps = [int(1000 * 4.0**power) for power in range(-4, 10)]
    return [*[step for step in steps if step < blocks][-5:], blocks]


def _bars(rows: list[HitRates]) -> str:
    top = max(row.optimum for row in rows) or 1.0
    lines = ["\nHit rate against capacity:  = LRU   # gained by adaptive   . left to the optimum\n"]
    for row in rows:
        lru, adaptive, optimum = (round(rate / top * _BAR_WIDTH) for rate in row[1:])
        lines.append(f"{row.capacity:>11,} |" + ("=" * min(lru, adaptive)).ljust(adaptive, "#").ljust(optimum, "."))
    return "\n".join(lines)


def _plot(rows: list[HitRates], block_bytes: int | None, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    capacities = [row.capacity for row in rows]
    axes.plot(capacities, [100 * row.optimum for row in rows], "^:", color="gray", label="offline optimum")
    axes.plot(capacities, [100 * row.adaptive for row in rows], "o-", label="adaptive")
    axes.plot(capacities, [100 * row.lru for row in rows], "s--", label="LRU")
    axes.set(xscale="log", xlabel="capacity in blocks", ylabel="hit rate (%)", ylim=(0, None))
    ticks = capacities[:: len(rows) // 9 + 1]
    axes.set_xticks(ticks, [f"{n:,}" + (f"\n{format_size(n * block_bytes)}" if block_bytes else "") for n in ticks])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise StorageError(f"the plot {path} cannot be written: {error.strerror}") from None
