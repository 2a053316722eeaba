"""`blockmgr verify`: read every block of a cache directory or a shared store, and check it against its seals."""

from __future__ import annotations

import argparse
import json
from typing import Any

from blockmgr.cli import inspect
from blockmgr.cli.stores import show_store
from blockmgr.cli.terminal import console, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inspect.add_arguments(parser)
    parser.add_argument("--repair", action="store_true", help="drop the corrupt blocks")
    parser.epilog = "The exit status is 1 if damage was found. Engines may be using a store, but not a directory."


def run(args: argparse.Namespace) -> int:
    from blockmgr.cache.tiers.disk.survey import cache_directories, scrub
    from blockmgr.transfer.engine import TransferEngine

    if store := inspect.shared_store(args):
        return show_store(store, as_json=args.json, verify=True, repair=args.repair)
    with TransferEngine() as engine:
        rows: list[dict[str, Any]] = [
            inspect.describe(holding) | {"corrupt": corrupt}
            for directory in cache_directories(args.directory)
            for holding, corrupt in scrub(directory, engine, repair=args.repair)
        ]
    corrupt = sum(row["corrupt"] for row in rows)
    damaged = bool(corrupt or any(row["problems"] for row in rows))
    if args.json:
        print(json.dumps(rows, indent=2))
        return int(damaged)
    shown = table(args.directory, "directory", "group", "blocks", "corrupt")
    for row in rows:
        shown.add_row(row["directory"], str(row["group"]), f"{row['blocks']:,}", f"{row['corrupt']:,}")
    out = console()
    out.print(shown)
    inspect.print_problems(rows)
    if not damaged:
        out.print(f"All {sum(row['blocks'] for row in rows):,} blocks are sound.")
    elif args.repair:
        out.print(f"Dropped {corrupt:,} corrupt blocks. A damaged header is mended when an engine opens the directory.")
    else:
        out.print("Damage was found. No damaged block is ever served; --repair drops them now.")
    return int(damaged)
