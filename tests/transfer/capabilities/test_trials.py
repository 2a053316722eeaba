"""A trial that hangs or crashes costs its own row and no other."""

import sys
from dataclasses import replace

import pytest

from blockmgr.transfer.capabilities import trials
from blockmgr.transfer.capabilities.machine import Machine

CHILD = """
import json, os, signal, sys
print("a banner", end="")
print("ready", flush=True)
for name in sys.argv[1:]:
    if name == "hangs":
        signal.pause()
    if name == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    uuid = {"cuda:0": "GPU-fast", "cuda:1": "GPU-slow"}.get(name)
    print(json.dumps({"failure": None, "uuid": uuid}), flush=True)
"""


@pytest.fixture(autouse=True)
def child(monkeypatch):
    monkeypatch.setattr(trials, "COMMAND", (sys.executable, "-S", "-c", CHILD))


def test_a_crash_is_a_finding_and_the_rest_are_still_tried():
    outcomes = trials.run_trials(Machine(), ["cpu", "crashes", "POSIX"]).trials
    assert outcomes == {"cpu": None, "crashes": "its trial crashed (signal 9)", "POSIX": None}


def test_a_hang_ends_at_its_deadline(monkeypatch):
    monkeypatch.setattr(trials, "TRIAL_TIMEOUT", 0.1)
    assert trials.run_trials(Machine(), ["hangs"]).trials == {"hangs": "its trial did not end within 0.1 s"}


def test_a_child_that_cannot_start_fails_every_row(monkeypatch):
    monkeypatch.setattr(trials, "COMMAND", (sys.executable, "-S", "-c", "raise SystemExit(3)"))
    outcomes = trials.run_trials(Machine(), ["cpu", "UCX"]).trials
    assert outcomes == dict.fromkeys(["cpu", "UCX"], "its trial crashed (exit status 3)")


def test_cudas_own_order_corrects_the_one_that_was_read():
    machine = Machine.with_cuda(2)
    slow, fast = machine.accelerators
    machine = replace(machine, accelerators=(replace(slow, uuid="GPU-slow"), replace(fast, uuid="GPU-fast")))
    tried = trials.run_trials(machine, ["cuda:0", "cuda:1"])
    assert {card.uuid: card.cuda_index for card in tried.accelerators} == {"GPU-fast": 0, "GPU-slow": 1}
