"""GPUs for tests: the machine's own where torch has one, and otherwise the stand-in."""

import pytest
import torch

from blockmgr.transfer.testing.standin import StandIn


class RealGpus:
    """What tests use of `StandIn`, on hardware."""

    def count(self):
        return torch.cuda.device_count()

    def tensor(self, values, device=0):
        copy = values.contiguous().to(f"cuda:{device}")
        torch.cuda.default_stream(device).synchronize()
        return copy

    def stream(self, device=0):
        # A test fills its blocks on the default stream before it turns to another.
        torch.cuda.default_stream(device).synchronize()
        return torch.cuda.Stream(device)

    def enqueue(self, stream, work):
        with torch.cuda.stream(stream):
            work()


@pytest.fixture
def standin():
    """For tests that count driver calls or inject faults."""
    with StandIn() as gpus:
        yield gpus


@pytest.fixture
def gpu(request):
    return RealGpus() if torch.cuda.is_available() else request.getfixturevalue("standin")
