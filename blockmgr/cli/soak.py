"""`blockmgr soak`: run the cache, peers and refits under faults, and say whether they held."""

from __future__ import annotations

import argparse
import json
import math
import secrets

from blockmgr.cli.terminal import console, table
from blockmgr.errors import ConfigError
from blockmgr.soak.launch import soak
from blockmgr.soak.report import SoakReport


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=60, help="how long to run at least (default: 60)")
    parser.add_argument("--seed", type=int, help="fixes the operations and faults, not their timing (default: random)")
    parser.add_argument(
        "--dir", help="where its files go, about 50 MB, until it ends (default: the temporary directory)"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.epilog = "The exit status is 1 after a wrong byte, a hang, a leak, a crash, or a run that proved too little."


def run(args: argparse.Namespace) -> int:
    if not 0 < args.seconds < math.inf:
        raise ConfigError(f"--seconds is {args.seconds:g}; give a positive number, such as 60")
    seed = secrets.randbelow(1_000_000) if args.seed is None else args.seed
    progress = console(stderr=True)
    progress.print(f"Soaking for {args.seconds:g} s with seed {seed}.")
    report = soak(args.seconds, seed, args.dir, on_news=lambda news: progress.print(_summary(news)))
    if args.json:
        print(json.dumps(report.encode(), indent=2))
    else:
        _show(report)
    return int(not report.passed)


def _summary(report: SoakReport) -> str:
    def total(*prefixes: str) -> int:
        return sum(count for name, count in report.counts.items() if name.startswith(prefixes))

    blocks, refits = total("blocks loaded", "blocks read", "blocks pushed"), total("refits from")
    faults = sum(fault["injected"] for fault in report.faults.values())
    return f"{report.seconds:.0f} s: {blocks:,} blocks and {refits:,} refits checked, under {faults:,} faults"


def _show(report: SoakReport) -> None:
    work = table("Work", "what", "count")
    for name, count in report.counts.items():
        work.add_row(name, f"{count:,}")
    faults = table("Faults", "kind", "injected", "noticed")
    for kind, fault in report.faults.items():
        label = f"{kind} ({report.full_disk})" if kind == "full disk" else kind
        faults.add_row(label, f"{fault['injected']:,}", f"{fault['noticed']:,}")
    resources = table("Resources", "process", "resource", "second quarter", "last quarter", "growth allowed")
    for trend in report.resources:
        resources.add_row(trend.process, trend.resource, *map(trend.show, (trend.early, trend.late, trend.allowed)))
    out = console()
    out.print(work, faults, resources)
    for failure in report.failures:
        out.print(f"{failure.process}: {failure.what}", style="bold red")
        out.print(failure.detail, soft_wrap=True)
    out.print(f"{'Passed' if report.passed else 'FAILED'} with seed {report.seed} after {_summary(report)}.")
