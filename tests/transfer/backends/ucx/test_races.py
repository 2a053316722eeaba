"""Work that is held back at one step, while the other side goes on."""

import threading
from unittest import mock

import pytest
import torch

from blockmgr import LayoutConfig
from blockmgr.transfer.backends.ucx import shuttle
from blockmgr.transfer.backends.ucx.link import Link
from blockmgr.transfer.backends.ucx.node import Node
from blockmgr.transfer.backends.ucx.public import hub_of
from blockmgr.transfer.testing import Seeded, fill, guard_blocks
from blockmgr.transfer.testing.strategies import LayoutSpec
from tests.gpus import standin  # noqa: F401
from tests.oracle import contents
from tests.transfer.backends.ucx.conftest import started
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
    hub, inbox = hub_of(owner), blocks_of(CONFIG)
    remote = reader.attach(owner.export(inbox))
    reader.copy(blocks_of(CONFIG, seed=1), [0], remote, [0]).wait()
    for _ in range((lane := hub._node.lane()).width):
        lane.submit(go_on.wait)
    with guard_blocks(inbox, [0, 1]):
        push = reader.copy(blocks_of(CONFIG, seed=2), [0], remote, [0])
        eventually(lambda: hub._owner.placing)
        reader.peers.remove(remote)
        push.wait_released(LONG)
        eventually(lambda: not hub._owner.callers)
        go_on.set()
        eventually(lambda: not hub._owner.placing)


def test_a_window_that_a_peer_may_still_write_serves_no_other_connection(transport, owner, reader, go_on, monkeypatch):
    node, packing = hub_of(reader)._node, threading.Event()

    def slow_pack(*args, pack=shuttle.pack):
        packing.set()
        go_on.wait()
        return pack(*args)

    monkeypatch.setattr(shuttle, "pack", slow_pack)
    remote = reader.attach(owner.export(blocks_of(CONFIG, seed=1)))
    reader.copy(remote, [0], blocks_of(CONFIG), [0])
    assert packing.wait(LONG)
    eventually(lambda: len(node.connections) == 1)
    (link,) = node.connections
    reader.peers.remove(remote)
    eventually(lambda: link.window in (*node.windows._spare, *node.windows._abandoned))
    # On one machine the peer keeps the pages that it may write, and the window gets new ones.
    assert not link.window.shared and (link.window in node.windows._spare) == (transport != "tcp")


def test_a_read_in_place_does_not_overwrite_gpu_blocks_that_the_stream_still_reads(standin, go_on, monkeypatch):  # noqa: F811
    # As over RDMA. UCX knows the stand-in's memory only as the host's.
    registered = Node.registered
    monkeypatch.setattr(Node, "registered", lambda node, holder, spans, _: registered(node, holder, spans, None))
    monkeypatch.setattr(Link, "can_read", lambda *_, **__: True)
    monkeypatch.setattr(Link, "_measure", mock.AsyncMock(return_value=0))
    src, kv = (LayoutSpec(CONFIG, "block outer page head dim", kind).build() for kind in ("system", "device"))
    fill(src, Seeded(1))
    with started("all") as engine:
        remote, stream, seen = engine.attach(engine.export(src)), standin.stream(), []
        assert "read in place" in engine.copy(remote, [1], kv, [1]).wait().route.why
        standin.enqueue(stream, lambda: (go_on.wait(0.3), seen.append(contents(kv)[0])))
        engine.copy(remote, [0], kv, [0], stream=stream).wait()
    assert not seen[0].any()
    assert torch.equal(contents(kv), contents(src))
