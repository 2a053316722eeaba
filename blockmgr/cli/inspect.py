"""`blockmgr inspect`: what a cache directory or a shared store holds."""

from __future__ import annotations

import argparse
import json
import os
from typing import TYPE_CHECKING, Any

from blockmgr.cli.stores import show_store, store_rows
from blockmgr.cli.terminal import console, table
from blockmgr.paths import local_path
from blockmgr.sizes import format_size

if TYPE_CHECKING:
    from blockmgr.cache.tiers.disk.survey import Holding
    from blockmgr.cache.tiers.shared.client import StoreClient


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", help="a BlockManager's disk_dir, one rank's directory in it, or its shared store")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def targets(args: argparse.Namespace) -> tuple[StoreClient | None, list[str]]:
    """The store and the ranks' directories that the command names. One directory can hold both."""
    from blockmgr.cache.tiers.disk.survey import cache_directories
    from blockmgr.cache.tiers.shared.client import ROOT
    from blockmgr.cache.tiers.shared.url import parse_url

    if args.directory.strip().lower().startswith("s3:"):
        return parse_url(args.directory), []
    if "://" in args.directory:
        args.directory = local_path(args.directory, "the directory")
    store = parse_url(os.path.abspath(args.directory)) if os.path.isdir(os.path.join(args.directory, ROOT)) else None
    return store, cache_directories(args.directory, required=store is None)


def run(args: argparse.Namespace) -> int:
    from blockmgr.cache.tiers.disk.survey import survey

    store, directories = targets(args)
    shares = store_rows(store) if store else []
    rows = [describe(holding) for directory in directories for holding in survey(directory)]
    if args.json:
        print(json.dumps(shares + rows, indent=2))
        return 0
    if store:
        show_store(store, shares)
    if directories:
        _show(args, rows)
    return 0


def _show(args: argparse.Namespace, rows: list[dict[str, Any]]) -> None:
    shown = table(args.directory, "directory", "model", "rank", "group", "block", "held", "files", "sets of weights")
    for row in rows:
        shown.add_row(
            os.path.basename(row["directory"]),
            "?" if row["model"] is None else repr(row["model"])[1:-1],
            f"{row['rank']} of {row['world_size']}" if row["model"] else "?",
            str(row["group"]),
            f"{row['block_tokens'] or '?'} tokens, {row['dtype']}, {format_size(row['block_bytes'])}"
            + ", packed" * row["packed"],
            f"{row['blocks']:,} of {row['capacity']:,}",
            format_size(row["file_bytes"]),
            str(row["weight_versions"]),
        )
    console().print(shown)
    print_problems(rows)


def print_problems(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        for problem in row["problems"]:
            print(f"{row['directory']}, group {row['group']}: {problem}")


def describe(holding: Holding) -> dict[str, Any]:
    owner, shape = holding.owner or {}, holding.shape
    config = shape.config if shape else None
    return {
        "directory": holding.directory,
        "group": holding.group,
        **{name: owner.get(name) for name in ("model", "rank", "world_size", "block_tokens", "window")},
        "dtype": str(owner.get("values") or config.dtype).removeprefix("torch.") if config else "?",
        "packed": bool(shape and shape.packed_bytes),
        "block_bytes": config.block_bytes if config else 0,
        "blocks": len(holding.entries.slots),
        "capacity": config.num_blocks if config else 0,
        "file_bytes": holding.file_bytes,
        "weight_versions": len(holding.blocks_by_tag()),
        "problems": list(holding.problems),
    }
