import contextlib
import uuid

import pytest

from blockmgr import TransferEngine
from tests.blockmgr.cache.tiers.shared.rig import Replica
from tests.s3 import s3, s3_server  # noqa: F401


@pytest.fixture(scope="module")
def shared_engine():
    with TransferEngine() as engine:
        yield engine


@pytest.fixture
def replica(shared_engine):
    """Starts replicas, which are closed with the test."""
    with contextlib.ExitStack() as started:
        yield lambda url, **options: started.enter_context(Replica(url, **{"engine": shared_engine, **options}))


@pytest.fixture(params=["file", "s3"])
def url(request, tmp_path):
    return f"file://{tmp_path}" if request.param == "file" else f"{request.getfixturevalue('s3')}/{uuid.uuid4()}"
