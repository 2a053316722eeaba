import time
from contextlib import ExitStack

import pytest

from blockmgr.registry import Registry


@pytest.fixture
def connect():
    """Opens registries, and closes them after the test."""
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(Registry(url))


@pytest.fixture
def eventually():
    def wait(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.005)

    return wait
