import threading
import time
from unittest import mock

import pytest

from blockmgr import CapacityError, ClosedError
from blockmgr.runtime.handle import Completion
from blockmgr.runtime.threads import WorkerPool
from blockmgr.runtime.timers import Timer


def no_threads():
    return mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread"))


def test_a_pool_with_no_thread_refuses_and_one_with_a_thread_makes_do():
    pool, ran, gate = WorkerPool("test", 4), [], threading.Event()
    with no_threads(), pytest.raises(CapacityError, match="blockmgr-test"):
        pool.submit(lambda: ran.append("refused"))
    pool.submit(gate.wait)
    with no_threads():
        pool.submit(lambda: ran.append("queued"))
        skipped, failing = pool.call(ran.append, "cancelled"), pool.call(int, "x")
    skipped.cancel(), gate.set()
    with pytest.raises(ValueError, match="invalid literal"):
        failing.wait(60)
    assert pool.call(int, "7").wait(60) == 7
    pool.close(time.monotonic() + 60)
    assert ran == ["queued"] and skipped.released()
    with pytest.raises(ClosedError):
        pool.submit(int)


def test_a_timer_calls_what_is_due_and_the_rest_as_it_closes():
    timer, ran, due, completion = Timer("test"), [], threading.Event(), Completion()
    with no_threads(), pytest.raises(CapacityError):
        timer.call_later(0, lambda: ran.append("refused"))
    timer.call_later(2000, lambda: ran.append("last"))
    timer.call_later(1000, lambda: ran.append("first"))
    timer.call_later(1000, lambda: ran.append("cancelled"))()
    timer.call_later(1000, lambda: ran.append("released"), unless=completion)
    timer.call_later(0, lambda: 1 / 0)
    timer.call_later(0.01, due.set)
    assert due.wait(60) and not ran
    completion.end()
    timer.close(time.monotonic() + 60)
    assert ran == ["first", "last"]
    with pytest.raises(ClosedError):
        timer.call_later(0, int)
