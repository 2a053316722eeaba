"""What the system and its container allow this process."""

from __future__ import annotations

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

PROCESS, CGROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")

_CAP_IPC_LOCK = 1 << 14


def cores() -> int:
    """Threads beyond a cgroup's quota use it up early, and all of the process then stands still."""
    counts = [len(os.sched_getaffinity(0))]
    for group in _cgroups("cpu"):
        texts = (_read(group / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        with contextlib.suppress(ValueError):  # Not mounted here, or "max".
            quota, period = map(int, " ".join(texts).split())
            counts += [math.ceil(quota / period)] * (quota > 0)
    return min(counts)


def memory_bytes() -> int:
    """The machine's, or the lowest limit of a cgroup."""
    texts = (_read(group / name) for group in _cgroups("memory") for name in ("memory.max", "memory.limit_in_bytes"))
    whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([whole, *(int(text) for text in texts if text.isdecimal())])


def locked_bytes() -> int | None:
    """How much an RDMA adapter may pin, or None if there is no limit."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    # The capability counts only outside a user namespace.
    is_exempt = int(_status("CapEff"), 16) & _CAP_IPC_LOCK and _read(PROCESS / "uid_map").endswith(" 4294967295")
    return None if limit == resource.RLIM_INFINITY or is_exempt else limit


def pinned_bytes() -> int:
    """What counts against `locked_bytes` now."""
    return int(_status("VmPin")) << 10


def _status(name: str) -> str:
    lines = map(str.split, _read(PROCESS / "status").splitlines())
    return next((words[1] for words in lines if words[0] == f"{name}:"), "0")


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, in version 1 or 2."""
    for line in _read(PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            yield from (CGROUPS / controllers / level for level in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
