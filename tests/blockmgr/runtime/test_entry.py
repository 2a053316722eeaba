"""These need neither torch nor NIXL: `pytest --noconftest` runs them on any Python."""

import errno
import faulthandler
import os
import signal
import threading
import time

import pytest

from blockmgr import CapacityError, ClosedError
from blockmgr.runtime import signals
from blockmgr.runtime.entry import entry_point
from blockmgr.runtime.signals import check_signals, interruptible, locked, shielded
from blockmgr.runtime.wakeup import Wakeup


def entered(work, undo=None):
    return entry_point(undo=undo)(lambda *args: work(*args))


@pytest.fixture
def exits_on_sigterm():
    def leave(*_):
        raise SystemExit

    before = signal.signal(signal.SIGTERM, leave)
    yield leave
    signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_waits_for_the_outermost_work_whose_result_is_then_undone(exits_on_sigterm, number, error):
    undone = []

    def work():
        entered(signal.raise_signal)(number)
        return "whole"

    with pytest.raises(error):
        entered(work, undone.append)()
    assert undone == ["whole"] and entered(lambda: 7, undone.append)() == 7 and len(undone) == 1
    assert signal.getsignal(signal.SIGTERM) is exits_on_sigterm
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_signal_ends_work_that_hangs(monkeypatch):
    steps = []

    def work():
        for patience in (60, 60, 0, 0):
            monkeypatch.setattr(signals, "_PATIENCE_SECONDS", patience)
            signal.raise_signal(signal.SIGINT)
            steps.append(patience)

    with pytest.raises(KeyboardInterrupt):
        entered(work)()
    assert steps == [60, 60]


def test_a_handler_that_was_installed_from_c_stays(exits_on_sigterm, tmp_path):
    with open(tmp_path / "dump", "w") as dump:
        faulthandler.register(signal.SIGTERM, dump, all_threads=False, chain=True)
        try:
            entered(int)()
            with pytest.raises(SystemExit):
                entered(signal.raise_signal)(signal.SIGTERM)
        finally:
            faulthandler.unregister(signal.SIGTERM)
    assert "test_entry.py" in (tmp_path / "dump").read_text()


def test_a_handler_that_raises_does_not_keep_another_signal_waiting():
    heard = []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append("term"))
    try:
        with pytest.raises(KeyboardInterrupt):
            entered(lambda: [signal.raise_signal(number) for number in (signal.SIGTERM, signal.SIGINT)])()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard == ["term"]


def test_a_child_that_another_thread_forks_meanwhile_can_be_interrupted():
    statuses = []

    def fork():
        if not (child := os.fork()):
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                os._exit(0)
            finally:
                os._exit(1)
        statuses.append(os.waitpid(child, 0)[1])

    thread = threading.Thread(target=fork)
    entered(lambda: (thread.start(), thread.join()))()
    assert statuses == [0]


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("how", ["wakeup", "call", "lock", "loop"])
def test_ctrl_c_ends_a_wait_inside_an_entry_point(how, early):
    taken, end = threading.Lock(), time.monotonic() + 60
    taken.acquire()

    def work():
        if early:
            signal.raise_signal(signal.SIGINT)
        else:
            threading.Timer(0.02, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        if how == "wakeup":
            Wakeup().wait(60)
        elif how == "call":
            interruptible(time.sleep, 60)
        elif how == "lock":
            locked(taken).__enter__()
        while time.monotonic() < end:
            time.sleep(0.001), check_signals()

    with pytest.raises(KeyboardInterrupt):
        entered(entered(work))()
    assert time.monotonic() < end and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_clean_up_after_an_interrupted_wait_is_not_cut_short_by_a_second_signal():
    steps = []

    def work():
        try:
            interruptible(signal.raise_signal, signal.SIGINT)
            steps.append("not reached")
        finally:
            signal.raise_signal(signal.SIGINT)
            with shielded():
                Wakeup().wait(0.001)
            steps.append("cleaned up")

    with pytest.raises(KeyboardInterrupt):
        entered(work)()
    assert steps == ["cleaned up"]


def test_an_entry_point_that_is_called_during_a_wait_leaves_the_outer_one_protected():
    steps = []

    def work():
        interruptible(entered(int))
        signal.raise_signal(signal.SIGINT)
        steps.append("whole")

    with pytest.raises(KeyboardInterrupt):
        entered(work)()
    assert steps == ["whole"]


def test_a_storm_of_signals_leaves_no_lock_held():
    """Without the decorator, this fails on Python 3.14."""
    lock, armed, caught = threading.Lock(), [], 0

    def handler(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    @entry_point
    def work():
        for _ in range(200):
            with lock:
                pass
        with lock:
            Wakeup().wait(0)

    before = signal.signal(signal.SIGALRM, handler)
    timer = signal.setitimer(signal.ITIMER_REAL, 0.0001, 0.0001)
    try:
        while caught < 2000 and not lock.locked():
            try:
                armed.append(True)
                work()
                armed.clear()
            except KeyboardInterrupt:
                caught += 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, before)
    assert not lock.locked()


class Thing:
    @entry_point
    def __init__(self, log, then=int):
        self.log = log
        then()

    @entry_point
    def use(self):
        self.log.append("used")

    @entry_point(closes=True)
    def close(self):
        self.log.append("closed")


def test_an_object_that_ctrl_c_keeps_from_its_caller_is_closed():
    with pytest.raises(KeyboardInterrupt):
        Thing(log := [], lambda: signal.raise_signal(signal.SIGINT))
    assert log == ["closed"]


def test_a_forked_child_cannot_use_or_close_its_parents_object():
    thing = Thing(log := [])
    if not (child := os.fork()):
        try:
            with pytest.raises(ClosedError, match=r"Thing belongs .* forked"):
                thing.use()
            thing.close(), Thing(log).use()
            os._exit(log != ["used"])
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("error", "seen"),
    [(MemoryError(), CapacityError), (OSError(errno.EMFILE, ""), CapacityError), (OSError(errno.EIO, ""), OSError)],
)
def test_only_a_shortage_becomes_a_capacity_error(error, seen):
    @entry_point
    def work():
        raise error

    with pytest.raises(seen):
        work()
