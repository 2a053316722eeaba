"""Run the trials of `transfer/trial.py` in a child process, so that no hang, crash or log file reaches the caller."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from blockmgr import env
from blockmgr.transfer.capabilities.machine import Machine

# Starting is given longer than a trial: importing torch from a cold network file system is slow, but is no fault.
START_TIMEOUT = 120.0
TRIAL_TIMEOUT = 30.0
COMMAND = (sys.executable, "-m", "blockmgr.transfer.trial")


def run_trials(machine: Machine, names: list[str]) -> Machine:
    """The machine with the outcome of trying each name that blockmgr drives itself."""
    waiting = [name for name in names if not name.startswith(("gpu:", "npu:"))]
    failures: dict[str, str | None] = {}
    numbers: dict[str | None, int] = {}
    while waiting:
        for report in _reports(waiting.copy()):
            name = waiting.pop(0)
            failures[name] = report["failure"]
            if report.get("uuid"):
                numbers[report["uuid"]] = int(name.removeprefix("cuda:"))
    cards = machine.accelerators
    # CUDA puts the fastest GPU first, which reading cannot foresee where a machine mixes models.
    if numbers.keys() == {card.uuid for card in cards if card.cuda_index is not None}:
        cards = tuple(replace(card, cuda_index=numbers.get(card.uuid)) for card in cards)
    return replace(machine, accelerators=cards, trials=failures)


def _reports(names: list[str]) -> Iterator[dict[str, Any]]:
    """One report for each name in turn, up to and including the first that ends the child."""
    ours, theirs = socket.socketpair()  # Unlike a pipe, it can be read by lines with a timeout.
    with ours, theirs, ours.makefile("rb") as lines, tempfile.TemporaryDirectory(prefix="blockmgr-probe-") as directory:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": theirs, "stderr": subprocess.DEVNULL}
        child, started = subprocess.Popen([*COMMAND, *names], cwd=directory, env=_environment(), **streams), False
        try:
            theirs.close()
            ours.settimeout(START_TIMEOUT)
            started = any(line.endswith(b"ready\n") for line in lines)
            ours.settimeout(TRIAL_TIMEOUT)
            for reported, line in enumerate(lines, 1):
                yield json.loads(line)
                if reported == len(names):
                    return
            why = f"crashed ({_exit(child)})"
        except TimeoutError:
            why = f"did not end within {ours.gettimeout():g} s"
        finally:
            child.kill()
            _exit(child)
        yield from [{"failure": f"its trial {why}"}] * (1 if started else len(names))


def _exit(child: subprocess.Popen[bytes]) -> str:
    # A process that is stuck in a driver outlives SIGKILL, so even this wait has a limit.
    with suppress(subprocess.TimeoutExpired):
        code = child.wait(5)
        return f"signal {-code}" if code < 0 else f"exit status {code}"
    return "it closed its output"


def _environment() -> dict[str, str]:
    variables = {key: value for key, value in os.environ.items() if not key.startswith("NIXL_TELEMETRY")}
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    variables[env.DEVICE_MASK.name] = ""  # The parent has applied its own.
    return variables
