import pytest

from blockmgr import TransferEngine
from tests.gpus import gpu, standin  # noqa: F401


@pytest.fixture
def engine(gpu, monkeypatch):  # noqa: F811
    # The layers of these tests are so thin that they would all go in one launch.
    monkeypatch.setattr("blockmgr.transfer.backends.cuda.backend._LAYER_GROUP_BYTES", 1)
    with TransferEngine(staging_bytes=32 << 20) as engine:
        yield engine
