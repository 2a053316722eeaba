"""Work that is held back at one step, while the other side goes on."""

import threading

import pytest
import torch

from blockmgr import LayoutConfig
from blockmgr.transfer.backends.ucx import packing, service_of
from blockmgr.transfer.testing import guard_blocks
from tests.gpus import standin  # noqa: F401
from tests.transfer.backends.ucx.test_faults import eventually
from tests.transfer.backends.ucx.workers import blocks_of

CONFIG = LayoutConfig(2, 2, 2, 16, 256, torch.uint8)
LONG = 60


@pytest.fixture
def go_on():
    event = threading.Event()
    yield event
    event.set()


def test_a_push_that_was_still_queued_when_its_sender_left_never_lands(owner, reader, go_on):
    server, inbox = service_of(owner.peers)._server, blocks_of(CONFIG)
    remote = reader.attach(owner.export(inbox))
    reader.copy(blocks_of(CONFIG, seed=1), [0], remote, [0]).wait()
    for _ in range((pool := server.context.workers()).width):
        pool.submit(go_on.wait)
    with guard_blocks(inbox, [0, 1]):
        push = reader.copy(blocks_of(CONFIG, seed=2), [0], remote, [0])
        eventually(lambda: server.placing)
        reader.peers.remove(remote)
        push.wait_released(LONG)
        eventually(lambda: not server.clients)
        go_on.set()
        eventually(lambda: not server.placing)


def test_a_window_that_a_peer_may_still_write_serves_no_other_connection(transport, owner, reader, go_on, monkeypatch):
    windows, begun = service_of(reader.peers)._context.client_windows, threading.Event()

    def slow_pack(*args, pack=packing.pack):
        begun.set()
        go_on.wait()
        return pack(*args)

    monkeypatch.setattr(packing, "pack", slow_pack)
    remote = reader.attach(owner.export(blocks_of(CONFIG, seed=1)))
    reader.copy(remote, [0], blocks_of(CONFIG), [0])
    assert begun.wait(LONG)
    (pair,) = windows._lent
    reader.peers.remove(remote)
    eventually(lambda: pair.window in (*windows._spare, *windows._abandoned))
    # On one machine the peer keeps the pages that it may write, and the window gets new ones.
    assert not pair.window.shared and (pair.window in windows._spare) == (transport != "tcp")
