"""`blockmgr verify`: read every block of a cache directory or a shared store, and check it against its seals."""

from __future__ import annotations

import argparse
import json
from typing import Any

from blockmgr.cli import inspect
from blockmgr.cli.stores import show_store, store_rows
from blockmgr.cli.terminal import console, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inspect.add_arguments(parser)
    parser.add_argument("--repair", action="store_true", help="drop the corrupt blocks")
    parser.epilog = "The exit status is 1 if damage was found. Engines may be using a store, but not a directory."


def run(args: argparse.Namespace) -> int:
    from blockmgr.cache.tiers.disk.survey import scrub
    from blockmgr.transfer.engine import TransferEngine

    store, directories = inspect.targets(args)
    with TransferEngine() as engine:
        rows: list[dict[str, Any]] = [
            inspect.describe(holding) | {"corrupt": corrupt}
            for directory in directories
            for holding, corrupt in scrub(directory, engine, repair=args.repair)
        ]
    shares = store_rows(store, verify=True, repair=args.repair) if store else []
    if args.json:
        print(json.dumps(shares + rows, indent=2))
    else:
        if store:
            show_store(store, shares, verify=True, repair=args.repair)
        if directories:
            _show(args, rows)
    return int(_damaged(shares + rows))


def _damaged(rows: list[dict[str, Any]]) -> bool:
    return any(row["corrupt"] or row["problems"] for row in rows)


def _show(args: argparse.Namespace, rows: list[dict[str, Any]]) -> None:
    corrupt = sum(row["corrupt"] for row in rows)
    shown = table(args.directory, "directory", "group", "blocks", "corrupt")
    for row in rows:
        shown.add_row(row["directory"], str(row["group"]), f"{row['blocks']:,}", f"{row['corrupt']:,}")
    out = console()
    out.print(shown)
    inspect.print_problems(rows)
    if not _damaged(rows):
        out.print(f"All {sum(row['blocks'] for row in rows):,} blocks are sound.")
    elif args.repair:
        out.print(f"Dropped {corrupt:,} corrupt blocks. A damaged header is mended when an engine opens the directory.")
    else:
        out.print("Damage was found. No damaged block is ever served; --repair drops them now.")
