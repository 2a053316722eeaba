import contextlib
import itertools

import pytest

from blockmgr import Publisher, Receiver, TransferEngine
from tests.nodes import ADAPTER

_SECONDS = 600 if ADAPTER else 30  # The adapter may be in an emulated machine.


@pytest.fixture(scope="package")
def engines():
    """Starting UCX takes a good part of a second, so the tests share two engines."""
    with TransferEngine() as trainer, TransferEngine() as server:
        yield trainer, server


class Job:
    """Makes publishers and receivers of one model in this process, and closes them."""

    def __init__(self, url, engines, stack):
        self.url, self._engines, self._stack = url, engines, stack

    def publisher(self, **options):
        return self._open(
            Publisher(self.url, **{"model": "m", "engine": self._engines[0], "timeout": _SECONDS, **options})
        )

    def receiver(self, tensors=None, **options):
        options = {"model": "m", "engine": self._engines[1], "timeout": _SECONDS, **options}
        return self._open(Receiver(self.url, tensors=tensors, **options))

    def _open(self, end):
        self._stack.callback(end.__exit__, Exception, None, None)  # As after an error, so that it waits for nobody.
        return end


@pytest.fixture
def new_job(tmp_path, engines):
    numbers = itertools.count()

    @contextlib.contextmanager
    def make():
        with contextlib.ExitStack() as stack:
            yield Job((tmp_path / f"job{next(numbers)}").as_uri(), engines, stack)

    return make


@pytest.fixture
def job(new_job):
    with new_job() as job:
        yield job
