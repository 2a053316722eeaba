import math
import signal
import threading
import time

import pytest

from blockmgr import Registry
from blockmgr.runtime.wakeup import Wakeup


def test_rings_are_kept_and_count_as_one():
    bell = Wakeup()
    assert not bell.wait(-1)
    bell.ring(), bell.ring()
    assert (bell.wait(0), bell.wait(0)) == (True, False)
    threading.Timer(0.01, bell.ring).start()
    assert bell.wait(math.inf)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("waiter", ["bell", "registry"])
def test_a_wait_that_is_held_up_past_its_deadline_still_ends(tmp_path, waiter):
    before = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(0.3))
    timer = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    try:
        with Registry(tmp_path) as registry:
            timer.start()
            assert not (Wakeup().wait(0.2) if waiter == "bell" else registry.wait("nothing", timeout=0.2))
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, before)
