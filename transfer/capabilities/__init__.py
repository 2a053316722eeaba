"""What this machine has, and which of it can run.

`read.py` and `trials.py` gather facts into a `Machine`; `rules.py` turns a `Machine` into `Capabilities`, purely.
"""

from __future__ import annotations

from collections.abc import Iterable

from blockmgr.transfer.capabilities.machine import Accelerator, Machine
from blockmgr.transfer.capabilities.read import read_machine
from blockmgr.transfer.capabilities.record import Capabilities, Device, DeviceClass, Evidence, Row, Status
from blockmgr.transfer.capabilities.rules import judge, parse_mask
from blockmgr.transfer.capabilities.trials import run_trials

__all__ = ["Accelerator", "Capabilities", "Device", "DeviceClass", "Evidence", "Machine", "Row", "Status", "probe"]


def probe(mask: str | Iterable[str] | None = None, machine: Machine | None = None, trials: bool = True) -> Capabilities:
    """Tell what is present from what can run.

    `mask` names device classes to leave unused. None takes it from BLOCKMGR_DEVICE_MASK; any other value, even an
    empty one, wins over that. `machine` describes a machine to judge in place of this one, and nothing is tried on it.
    With `trials`, a child process moves real bytes through everything that looks runnable, which takes seconds.
    Without, the probe only reads: it imports neither torch nor NIXL, and makes no CUDA context.
    """
    masked = parse_mask(mask)
    if machine is None:
        machine = read_machine(ask_driver=trials)
        if trials:
            machine = run_trials(machine, [row.name for row in judge(machine, masked).rows if row.runnable])
    return judge(machine, masked)
