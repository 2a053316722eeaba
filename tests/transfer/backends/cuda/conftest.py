import pytest

from blockmgr import TransferEngine
from blockmgr.transfer.backends.cuda import launch, scratch, tuning
from tests.gpus import gpu, standin  # noqa: F401


@pytest.fixture
def engine(gpu, monkeypatch):  # noqa: F811
    # The layers of these tests are so thin that they would all go in one launch.
    monkeypatch.setitem(tuning.forced, "layer_group_bytes", 1)
    with TransferEngine(staging_bytes=32 << 20) as engine:
        yield engine


@pytest.fixture
def small_scratch(monkeypatch):
    """Call it with the bytes in a half, to send small copies through scratch."""

    def shrink(half_bytes):
        monkeypatch.setattr(scratch, "_made", {})
        monkeypatch.setattr(scratch, "HALF_BYTES", half_bytes)
        monkeypatch.setitem(tuning.forced, "packed_bytes", 0)
        monkeypatch.setitem(tuning.forced, "piece_bytes", 0)
        monkeypatch.setattr(launch, "_uses_engines", lambda *_: False)

    return shrink
