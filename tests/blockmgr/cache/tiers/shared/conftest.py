import contextlib
import tempfile
import uuid

import pytest

from blockmgr import TransferEngine
from tests.blockmgr.cache.tiers.shared.rig import Replica, set_patience
from tests.s3 import proxy, s3, s3_server  # noqa: F401


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy machine, a healthy store must not pass for a slow one."""
    set_patience(60, monkeypatch.setattr)


@pytest.fixture(scope="module")
def shared_engine():
    with TransferEngine() as engine:
        yield engine


@pytest.fixture
def replica(shared_engine):
    """Starts replicas, which are closed with the test."""
    with contextlib.ExitStack() as started:
        yield lambda url, **options: started.enter_context(Replica(url, **{"engine": shared_engine, **options}))


@pytest.fixture
def tmpfs():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
        yield path


@pytest.fixture(params=["file", "tmpfs", "s3"])
def url(request, tmp_path):
    if request.param == "s3":
        return f"{request.getfixturevalue('s3')}/{uuid.uuid4()}"
    return f"file://{tmp_path if request.param == 'file' else request.getfixturevalue('tmpfs')}"
