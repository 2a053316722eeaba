"""The program's switch interval is short only while marked work runs."""

import os
import sys
import threading

import pytest

from blockmgr.runtime.gil import short_switch_interval
from blockmgr.runtime.threads import start_thread


@pytest.fixture(params=[0.005, 0.000291, 1e-5])
def usual(request):
    before = sys.getswitchinterval()
    sys.setswitchinterval(request.param)
    yield sys.getswitchinterval()
    sys.setswitchinterval(before)


def test_it_is_never_longer_inside_and_comes_back_after_an_error(usual):
    assert short_switch_interval(sys.getswitchinterval)() <= min(usual, 0.0002)
    with pytest.raises(ZeroDivisionError):
        short_switch_interval(lambda: 1 / 0)()
    assert sys.getswitchinterval() == usual


def test_an_interval_that_the_program_sets_meanwhile_is_kept(usual):
    short_switch_interval(sys.setswitchinterval)(0.25)
    assert sys.getswitchinterval() == 0.25


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_comes_back_with_the_last_thread_and_in_a_forked_child(usual):
    inside, leave = threading.Event(), threading.Event()
    thread = start_thread("test", short_switch_interval(lambda: (inside.set(), leave.wait(60))))
    assert inside.wait(60)
    short_switch_interval(int)()
    assert sys.getswitchinterval() <= 0.0002
    if not (child := os.fork()):
        os._exit(sys.getswitchinterval() != usual)
    leave.set(), thread.join()
    assert (sys.getswitchinterval(), os.waitpid(child, 0)[1]) == (usual, 0)
