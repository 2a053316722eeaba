import pytest

from blockmgr import TransferEngine
from tests.gpus import gpu, standin  # noqa: F401


@pytest.fixture
def engine(gpu):  # noqa: F811
    with TransferEngine(staging_bytes=32 << 20) as engine:
        yield engine
