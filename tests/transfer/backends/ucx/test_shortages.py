"""Each thread start, socket and mapping of a peer's life fails in turn."""

import contextlib
import errno
import itertools
import mmap
import os
import resource
import socket
import threading
from unittest import mock

import psutil
import pytest

from blockmgr import TransferEngine
from blockmgr.errors import BlockmgrError
from blockmgr.transfer.backends.ucx.transport import window
from blockmgr.transfer.testing import checksum
from tests.processes import Child
from tests.transfer.backends.ucx.workers import blocks_of

LONG = 60
SHORTAGES = {
    "thread": (threading.Thread, "start", RuntimeError("can't start new thread")),
    "socket": (socket.socket, "__init__", OSError(errno.EMFILE, "Too many open files")),
    "mapping": (mmap, "mmap", OSError(errno.ENOMEM, "Cannot allocate memory")),
    "pages": (window, "replace_pages", OSError(errno.ENOMEM, "Cannot allocate memory")),
}


def there_and_back(engine, theirs, ours):
    """Start the backend, read a block and push it to another. A copy that fails must let go of its blocks."""
    remote = engine.attach(engine.peers.lease(theirs, [0, 1], writable=True, on_transfer=repr).blob)
    try:
        for ends in ((remote, [0], ours, [0]), (ours, [0], remote, [1])):
            copy = engine.copy(*ends, timeout=600)
            copy.wait_released(LONG)
            copy.wait()
    finally:
        engine.peers.remove(remote)


def survives(shortage, require=()):
    """Whether the shortage gave an error. After it, the same engine must work."""
    theirs, ours = blocks_of(seed=1), blocks_of()
    with TransferEngine(require=require) as engine:
        try:
            with shortage:
                there_and_back(engine, theirs, ours)
            refused = False
        except BlockmgrError as error:
            assert "still running" not in str(error)
            refused = True
        there_and_back(engine, theirs, ours)
    assert checksum(theirs, [1]) == checksum(theirs, [0])
    return refused


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.sweep] * (kind != "thread")) for kind in SHORTAGES]
)
@pytest.mark.parametrize("transport", ["all", pytest.param("tcp", marks=pytest.mark.sweep)])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Of a half-made asyncio loop.
def test_each_failure_is_a_typed_error_that_passes(kind, transport, monkeypatch):
    monkeypatch.setenv("UCX_TLS", transport)
    holder, name, error = SHORTAGES[kind]
    real, threads, refusals = getattr(holder, name), threading.active_count(), 0
    for failing in itertools.count():
        calls = itertools.count()

        def flaky(*args, calls=calls, failing=failing, **options):
            if next(calls) == failing:
                raise error
            return real(*args, **options)

        refusals += survives(mock.patch.object(holder, name, flaky))
        assert threading.active_count() <= threads
        if next(calls) <= failing:
            break
    assert refusals or (kind, transport) == ("pages", "tcp")


class Limited:
    """Real limits also reach the descriptors and threads that UCX makes for itself."""

    def __init__(self):
        survives(contextlib.nullcontext())

    def survives(self, limit, spare, require):
        if limit == resource.RLIMIT_NPROC and os.getuid() == 0:
            os.setuid(50000 + os.getpid() % 10000)  # Root has no such limit.
        before = resource.getrlimit(limit)

        @contextlib.contextmanager
        def lowered():
            used = psutil.Process().num_fds() if limit == resource.RLIMIT_NOFILE else psutil.Process().num_threads()
            resource.setrlimit(limit, (used + spare, before[1]))
            try:
                yield
            finally:
                resource.setrlimit(limit, before)

        return survives(lowered(), require)


@pytest.mark.sweep
@pytest.mark.parametrize("transport", ["all", "tcp"])
@pytest.mark.parametrize("limit", [resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC], ids=["descriptors", "threads"])
@pytest.mark.parametrize("require", [(), ["UCX"]], ids=["starting", "started"])
def test_a_process_at_its_limit_neither_crashes_nor_hangs(transport, limit, require):
    with Child(Limited, env={"UCX_TLS": transport}) as child:
        assert child.survives(limit, 0, require)
        assert not all(child.survives(limit, spare, require) for spare in range(1, 100))
