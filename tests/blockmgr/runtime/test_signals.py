import faulthandler
import os
import signal
import threading

import pytest

from blockmgr.runtime import signals
from blockmgr.runtime.signals import uninterrupted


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
        uninterrupted(signal.raise_signal)(number)
        return "whole"

    with pytest.raises(error):
        uninterrupted(work, undone.append)()
    assert undone == ["whole"] and uninterrupted(lambda: 7, undone.append)() == 7 and len(undone) == 1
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
        uninterrupted(work)()
    assert steps == [60, 60]


def test_a_handler_that_was_installed_from_c_stays(exits_on_sigterm, tmp_path):
    with open(tmp_path / "dump", "w") as dump:
        faulthandler.register(signal.SIGTERM, dump, all_threads=False, chain=True)
        try:
            uninterrupted(int)()
            with pytest.raises(SystemExit):
                uninterrupted(signal.raise_signal)(signal.SIGTERM)
        finally:
            faulthandler.unregister(signal.SIGTERM)
    assert "test_signals.py" in (tmp_path / "dump").read_text()


def test_a_handler_that_raises_does_not_keep_another_signal_waiting():
    heard = []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append("term"))
    try:
        with pytest.raises(KeyboardInterrupt):
            uninterrupted(lambda: [signal.raise_signal(number) for number in (signal.SIGTERM, signal.SIGINT)])()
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
    uninterrupted(lambda: (thread.start(), thread.join()))()
    assert statuses == [0]
