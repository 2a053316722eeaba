"""What happens between a program's last line and the end of its process."""

import subprocess
import sys
import textwrap
from types import SimpleNamespace

from blockmgr.runtime import exits

_START = """
import atexit, threading, time
import blockmgr
atexit.register(lambda: print("a handler copied", copy().nbytes, flush=True))

import torch
from blockmgr import BlockmgrError, LayoutConfig, PhysicalLayout, TransferEngine
from blockmgr.runtime import exits

shape = PhysicalLayout.builder(LayoutConfig(2, 1, 1, 1, 64, torch.uint8)).fully_contiguous()
blocks, engine = shape.allocate_system().build(), TransferEngine()
copy = lambda: engine.copy(blocks, [0], blocks, [1]).wait()
start = lambda work: threading.Thread(target=work, daemon=True).start()
"""


def exit_after(program):
    command = [sys.executable, "-c", _START + textwrap.dedent(program)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_exit_waits_for_a_daemon_that_it_woke_and_not_for_one_that_sleeps():
    program = """
        exits._GRACE_SECONDS = exits._LONGEST_SECONDS = 1000
        torch.set_num_threads(1)

        def work():
            try:
                while True:
                    copy()
            except BlockmgrError:
                for _ in range(200):  # Python would end the thread inside torch, and the process would abort.
                    torch.ones(1 << 20).sum()
                print("the daemon ended", flush=True)

        start(work), start(threading.Event().wait)
    """
    assert exit_after(program) == ["a handler copied 64", "the daemon ended"]


def test_daemons_that_never_rest_do_not_hold_up_the_exit():
    program = """
        exits._LONGEST_SECONDS = 1

        def spin():
            while True:
                pass

        def retry():
            while True:
                try:
                    copy()
                except BlockmgrError:
                    pass

        start(spin), start(retry)
    """
    assert exit_after(program) == ["a handler copied 64"]


def test_a_collection_during_the_look_at_other_threads_does_not_hang():
    program = """
        import gc

        def look(depth):
            return look(depth - 1) if depth else exits._is_inside(threading.current_thread())

        gc.freeze()
        for allocations in range(1, 30):
            gc.collect()
            garbage = [threading.local()]  # Freeing it takes the lock on the interpreter's list of threads.
            garbage.append(garbage)
            del garbage
            gc.set_threshold(allocations)
            look(30)
            gc.set_threshold(1000)
        assert gc.isenabled()
    """
    assert exit_after(program) == ["a handler copied 64"]


def test_a_thread_that_ends_may_have_woken_one_that_was_seen_asleep(monkeypatch):
    asleep, running, gone = ["asleep"], None, []
    looks = {1: [asleep, asleep, running, gone], 2: [running, gone]}
    threads = [SimpleNamespace(daemon=True, native_id=each, ident=None) for each in looks]
    monkeypatch.setattr(exits, "threading", SimpleNamespace(enumerate=lambda: threads, current_thread=object))
    monkeypatch.setattr(exits, "_sleep_of", lambda each: looks[each].pop(0) if looks[each] else gone)
    monkeypatch.setattr(exits, "_GRACE_SECONDS", 1000)
    monkeypatch.setattr(exits, "_LONGEST_SECONDS", 1000)
    exits._wait_for_rest()
    assert looks == {1: [], 2: []}
