"""GPUs for tests: the machine's own where torch has one, and otherwise the stand-in."""

from types import SimpleNamespace

import pytest
import torch

from blockmgr import driver
from blockmgr.transfer.testing.standin import StandIn


class RealGpus:
    """What tests use of `StandIn`, on hardware."""

    def count(self):
        return torch.cuda.device_count()

    def tensor(self, values, device=0):
        copy = values.contiguous().to(f"cuda:{device}")
        torch.cuda.default_stream(device).synchronize()
        return copy

    def neighbours(self, values, device=0):
        on, size = driver.active().gpu(device), values[0].nbytes
        starts = {int(on.call("cuMemAlloc", size)) for _ in range(4 * len(values))}
        runs = ([start + n * size for n in range(len(values))] for start in starts)
        if (run := next(filter(starts.issuperset, runs), None)) is None:
            pytest.skip("the driver placed no allocations side by side")
        described = ({"shape": (size,), "typestr": "|u1", "data": (start, False), "version": 2} for start in run)
        raw = [torch.as_tensor(SimpleNamespace(__cuda_array_interface__=one)) for one in described]
        rows = [one.view(values.dtype).view(row.shape).copy_(row) for one, row in zip(raw, values, strict=True)]
        torch.cuda.default_stream(device).synchronize()
        return rows

    def stream(self, device=0):
        # A test fills its blocks on the default stream before it turns to another.
        torch.cuda.default_stream(device).synchronize()
        return torch.cuda.Stream(device)

    def enqueue(self, stream, work):
        with torch.cuda.stream(stream):
            work()


def gpus_of_a_child():
    return RealGpus() if torch.cuda.is_available() else StandIn().__enter__()


@pytest.fixture
def standin():
    """For tests that count driver calls or inject faults."""
    with StandIn() as gpus:
        yield gpus


@pytest.fixture
def gpu(request):
    return RealGpus() if torch.cuda.is_available() else request.getfixturevalue("standin")
