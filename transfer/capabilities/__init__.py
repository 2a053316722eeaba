"""What this machine has, and which of it can run.

`read.py` and `trials.py` gather facts into a `Machine`; `rules.py` turns a `Machine` into `Capabilities`, purely.
"""

from __future__ import annotations

from collections.abc import Iterable

from blockmgr.runtime.entry import entry_point
from blockmgr.transfer.capabilities.read import read_machine
from blockmgr.transfer.capabilities.record import Capabilities, Device, DeviceClass, Limits, Row, Status
from blockmgr.transfer.capabilities.rules import judge, parse_mask
from blockmgr.transfer.capabilities.trials import run_trials

__all__ = ["Capabilities", "Device", "DeviceClass", "Limits", "Row", "Status", "probe"]


@entry_point(pure=True)
def probe(mask: str | Iterable[str] | None = None, *, trials: bool = True) -> Capabilities:
    """Tell what is present from what can run.

    `mask` names device classes to leave unused. None takes it from BLOCKMGR_DEVICE_MASK; any other value, even an
    empty one, wins over that. With `trials`, a child process moves real bytes through everything that looks runnable,
    which takes seconds. Without, the probe only reads: it imports neither torch nor NIXL, and makes no CUDA context.
    """
    masked, machine = parse_mask(mask), read_machine(ask_driver=trials)
    found = judge(machine, masked)
    if not trials:
        return found
    rows = (*found.devices, *found.backends, *found.rdma)
    return judge(run_trials(machine, [row.name for row in rows if row.runnable]), masked)
