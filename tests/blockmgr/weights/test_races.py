"""Steps of a refit that meet in an awkward order."""

import threading

import pytest

from blockmgr import TransferTimeoutError
from blockmgr.runtime.handle import Completion, TransferHandle
from blockmgr.weights.outlet import Outlet
from blockmgr.weights.trainer import settle
from tests.weights import blank, weights


def test_a_request_that_its_own_return_overtook_holds_up_no_later_version(job, monkeypatch):
    lend, held = Outlet._lend, []

    def overtaken(outlet, message, caller):
        outlet._close(message, caller)
        reply = lend(outlet, message, caller)
        held.append(len(outlet._leases))
        return reply

    monkeypatch.setattr(Outlet, "_lend", overtaken)
    monkeypatch.setattr("blockmgr.weights.trainer.Clock.FLOOR", 60)
    job.publisher().publish(weights(), version=1)
    with pytest.raises(TransferTimeoutError, match="moved on"):
        job.receiver(blank(weights())).update(timeout=0)
    assert held == [0]


def test_reads_that_are_given_up_are_awaited_until_they_can_no_longer_write():
    lets_go = threading.Timer(0.1, lambda: read.end())
    read = Completion(on_cancel=lets_go.start)
    settle([TransferHandle(read)])
    assert read.released
