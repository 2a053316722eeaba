"""Steps of a refit that meet in an awkward order."""

import dataclasses
import queue
import threading

import pytest

from blockmgr import TransferTimeoutError
from blockmgr.runtime.handle import Completion, TransferHandle
from blockmgr.weights.publish.server import ShardServer
from blockmgr.weights.receive.client import settle
from tests.weights import blank, weights


def test_a_version_that_is_lent_after_its_reader_gave_up_holds_up_no_later_version(job, monkeypatch):
    lend, gave_up, leases = ShardServer._lend, threading.Event(), queue.Queue()

    def late(server, message, caller):
        gave_up.wait(60)
        reply = lend(server, dataclasses.replace(message, seconds=600), caller)
        leases.put(server._leases[reply.lease][0])
        return reply

    monkeypatch.setattr(ShardServer, "_lend", late)
    monkeypatch.setattr("blockmgr.weights.receive.client.Deadline.FLOOR", 0.2)
    job.publisher().publish(weights(), version=1)
    with pytest.raises(TransferTimeoutError):
        job.receiver(blank(weights())).update(timeout=0)
    gave_up.set()
    assert leases.get(timeout=60).ended.wait(60) == "released"


def test_reads_that_are_given_up_are_awaited_until_they_can_no_longer_write():
    lets_go = threading.Timer(0.1, lambda: read.end())
    read = Completion(on_cancel=lets_go.start)
    settle([TransferHandle(read)])
    assert read.released
