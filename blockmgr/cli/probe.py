"""`blockmgr probe`: what is present, and which of it can run."""

from __future__ import annotations

import argparse
import json

from rich.console import Console
from rich.table import Table
from rich.text import Text

from blockmgr import env
from blockmgr.cli.terminal import console, table
from blockmgr.transfer.capabilities import Capabilities, Device, DeviceClass, Limits, Row, Status, probe

_COLOURS = {Status.RUNNABLE: "green", Status.FAILED: "red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    parser.add_argument(
        "--mask",
        metavar="CLASSES",
        help=f"device classes to leave unused, from {', '.join(DeviceClass)}; wins over {env.DEVICE_MASK.name}",
    )
    parser.add_argument("--no-trials", action="store_true", help="only read; move no bytes through any device")


def run(args: argparse.Namespace) -> int:
    capabilities = probe(args.mask, trials=not args.no_trials)
    if args.json:
        print(json.dumps(capabilities.to_dict(), indent=2))
    else:
        show(capabilities, console())
    return 0


def show(capabilities: Capabilities, output: Console) -> None:
    output.print(_hardware(capabilities.devices))
    output.print(_verdicts((*capabilities.devices, *capabilities.backends, *capabilities.rdma)))
    output.print(_limits(capabilities.limits))


def _hardware(devices: tuple[Device, ...]) -> Table:
    extra = ["adapter"] if any(device.adapter for device in devices) else []
    rows = table("Present", "device", "class", "model", "pool", "own memory", "weight formats", "runs", *extra)
    for device in devices:
        size = device.memory_bytes
        rows.add_row(
            device.name,
            str(device.device_class),
            device.model,
            device.pool,
            "unknown" if size is None else f"{size / (1 << 30):.1f} GiB" if size else "none",
            ", ".join(device.formats),
            "exported graphs only" if device.exported_graphs_only else "any code",
            *(device.adapter or "" for _ in extra),
        )
    return rows


def _limits(limits: Limits) -> Table:
    rows = table("Limits", "cores", "memory", "locked memory (ulimit -l)", "open files (ulimit -n)")
    memory = limits.memory_bytes, limits.locked_bytes
    sizes = ("no limit" if size is None else f"{size >> 20:,} MiB" for size in memory)
    rows.add_row(str(limits.cores), *sizes, str(limits.open_files))
    return rows


def _verdicts(verdicts: tuple[Row, ...]) -> Table:
    rows = table("Runnable", "name", "status", "known by", "driver and route, or why not and what to do")
    for row in verdicts:
        status = Text(str(row.status).replace("_", " "), _COLOURS.get(row.status, "yellow"))
        detail = f"{row.driver}: {row.route}" if row.runnable else f"{row.why}; {row.fix}"
        rows.add_row(row.name, status, "trying" if row.tried else "reading", detail)
    return rows
