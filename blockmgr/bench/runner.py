"""Find the suites, and run the chosen ones."""

from __future__ import annotations

import gc
import importlib
import logging
import os
import pkgutil
import platform
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from blockmgr.bench import suites
from blockmgr.bench.harness import Bench
from blockmgr.bench.results import Report
from blockmgr.bench.shapes import SHAPES, Shape
from blockmgr.errors import BlockmgrError, ConfigError, StorageError, UnavailableError

_FIRST = ("host", "disk", "latency", "background")

logger = logging.getLogger(__name__)


def suite_names() -> list[str]:
    found = {module.name for module in pkgutil.iter_modules(suites.__path__) if not module.name.startswith("_")}
    return [name for name in _FIRST if name in found] + sorted(found - set(_FIRST))


def run_suites(
    names: Sequence[str],
    *,
    directory: Path,
    repeats: int,
    quick: bool = False,
    shapes: tuple[Shape, ...] = SHAPES,
    progress: Callable[[str, str, float], None] = lambda suite, case, fraction: None,
) -> Report:
    """Run each suite in a directory of its own under `directory`. One that fails does not cost the others' results."""
    if unknown := [name for name in names if name not in suite_names()]:
        raise ConfigError(f"{unknown[0]!r} is not a suite; choose from {', '.join(suite_names())}")
    if repeats < 1:
        raise ConfigError(f"repeats is {repeats}; it must be at least 1")
    try:
        scratch = tempfile.TemporaryDirectory(prefix="blockmgr-bench-", dir=directory)
    except OSError as error:
        raise StorageError(f"cannot write in {directory} ({error.strerror}); name another with --dir") from error
    with scratch:
        report = Report(describe_machine(directory), quick)
        for name in names:
            progress(name, "setting up", 0.0)
            with tempfile.TemporaryDirectory(dir=scratch.name) as own:
                _run(Bench(name, report, Path(own).resolve(), repeats, shapes, partial(progress, name)))
            gc.collect()
    return report


def _run(bench: Bench) -> None:
    try:
        importlib.import_module(f"{suites.__name__}.{bench.suite}").run(bench)
    except UnavailableError as error:
        bench.report.skipped[bench.suite] = str(error)
    except Exception as error:
        if not isinstance(error, BlockmgrError):
            logger.exception("the %s suite failed", bench.suite)
        bench.report.failed[bench.suite] = f"{type(error).__name__}: {error}"


def describe_machine(directory: Path) -> dict[str, Any]:
    import torch

    from blockmgr.transfer.capabilities.read import read_machine

    machine = read_machine(ask_driver=True)
    mounts = [m for m in psutil.disk_partitions(all=True) if directory.resolve().is_relative_to(m.mountpoint)]
    # Of several mounts on one point, the last is the one in use.
    mount = max(reversed(mounts), key=lambda m: len(m.mountpoint), default=None)
    return {
        "cpu": machine.cpu_model,
        "simd": torch.backends.cpu.get_cpu_capability(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round((machine.memory_bytes or 0) / (1 << 30)),
        "gpus": [card.model for card in machine.accelerators if card.cuda_index is not None],
        "file_system": mount.fstype if mount else "unknown",
        "linux": platform.release(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
