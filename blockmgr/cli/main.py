"""Dispatch to a subcommand: a module of this package with `add_arguments(parser)` and `run(args) -> int`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

from blockmgr.errors import BlockmgrError

COMMANDS = {
    "probe": "show the devices and backends of this machine, and which of them can run",
    "bench": "measure blockmgr beside its baselines and the hardware's limit",
    "soak": "run the cache, peers and refits under faults, and check every byte",
    "inspect": "show what a cache directory or a shared store holds",
    "verify": "check every block of a cache directory or a shared store",
    "control": "delete a tenant's blocks, or all, from running servers",
    "simulate": "replay a request trace and show the hit rate against capacity",
}


def _version() -> str:
    try:
        return version("blockmgr")
    except PackageNotFoundError:
        return "(not installed)"


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="blockmgr", description="Verified movement of KV blocks and model weights.")
    parser.add_argument("--version", action="version", version=f"blockmgr {_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        # Only the chosen command is imported, so that --help does not wait for torch.
        if words[:1] == [name]:
            module = importlib.import_module(f"blockmgr.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(words)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(list(sys.argv[1:] if argv is None else argv))
    try:
        status = int(args.run(args))
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader left, as `head` does. Python flushes once more at exit, and must find somewhere to write.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except BlockmgrError as error:
        print(f"blockmgr: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
