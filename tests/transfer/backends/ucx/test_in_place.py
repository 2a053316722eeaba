"""Reads in place as over RDMA, with the real UCX moving the stand-in's GPU memory within this machine."""

import dataclasses
import gc
import threading
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockmgr import BlockManager, LayoutConfig, PhysicalLayout, Publisher, Receiver
from blockmgr.errors import BlockIdError, PeerError
from blockmgr.runtime.rpc import Connection
from blockmgr.transfer.backends.ucx import protocol, service_of
from blockmgr.transfer.backends.ucx.client.blocks import BlockReader
from blockmgr.transfer.backends.ucx.client.connection import ClientConnection
from blockmgr.transfer.backends.ucx.server.memory import SharedBlocks
from blockmgr.transfer.backends.ucx.transport import registration
from blockmgr.transfer.backends.ucx.transport.registration import (
    BlockRuns,
    DescriptorLists,
    RegisteredMemory,
    Registrations,
)
from blockmgr.transfer.plan import Runs
from blockmgr.transfer.testing import Seeded, fill
from blockmgr.transfer.testing.standin import StandIn
from blockmgr.transfer.testing.strategies import LayoutSpec
from tests.oracle import contents
from tests.transfer.backends.ucx.conftest import as_over_rdma, started
from tests.transfer.backends.ucx.test_faults import eventually
from tests.transfer.backends.ucx.test_tensors import noise
from tests.transfer.backends.ucx.workers import CONFIG, blocks_of, peer_of, read_of

SMALL = LayoutConfig(4, 3, 2, 16, 256, torch.uint8)
ORDER = "block outer page head dim"
LONG = 60


@pytest.fixture(scope="module")
def standin():
    with StandIn() as gpus:
        yield gpus


@pytest.fixture(scope="module")
def engines(standin):
    measured = mock.patch.object(ClientConnection, "_measure", mock.AsyncMock(return_value=4096))
    with as_over_rdma(), started("all") as owner, started("all") as reader, measured:
        yield owner, reader


@pytest.fixture
def registered(monkeypatch):
    """The first address of each registration, and the thread that made it."""

    def add(self, starts, *args, add=Registrations.add):
        made.append((int(min(starts)), threading.current_thread().name))
        return add(self, starts, *args)

    made = []
    monkeypatch.setattr(Registrations, "add", add)
    return made


@pytest.fixture
def go_on():
    event = threading.Event()
    yield event
    event.set()


def on_gpu(seed=None, order=ORDER):
    layout = LayoutSpec(SMALL, order, "device").build()
    if seed is not None:
        fill(layout, Seeded(seed))
    return layout


def in_place(handle):
    return "read in place" in handle.wait(LONG).route.why


places = st.integers(0, 12)


@given(
    st.lists(st.tuples(places, places, st.integers(1, 6), places, places), min_size=1, max_size=4),
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=4),
    st.tuples(*[st.sets(st.integers(0, 50), max_size=6).map(sorted)] * 2),
)
def test_descriptors_name_each_byte_once_and_cross_no_cut(table, pairs, cuts):
    src, dst, sizes, *steps = np.array(table).T
    ends = [RegisteredMemory(7 + end, None, b"", np.array(cuts[end], np.int64).tobytes()) for end in range(2)]
    lists = DescriptorLists().of(BlockRuns(Runs(src, dst, sizes), *steps, *np.array(pairs).T), *ends)
    rows = [[list(each[at]) for at in range(each.descCount())] for each in lists]
    wanted = [(a + i * p + n, b + j * q + n) for a, b, size, p, q in table for i, j in pairs for n in range(size)]
    assert [(one[0] + n, other[0] + n) for one, other in zip(*rows, strict=True) for n in range(one[1])] == wanted
    for end in range(2):
        assert [row[1:] for row in rows[end]] == [[row[1], 7 + end] for row in rows[0]]
        assert not any(start < cut < start + size for start, size, _ in rows[end] for cut in cuts[end])


def test_gpu_allocations_that_touch_are_registered_and_read_apart(standin, engines):
    owner, reader = engines
    values = torch.randint(256, (3, 4, 2, 16, 1, 256), dtype=torch.uint8)
    theirs, ours = (standin.neighbours(each) for each in (values, torch.zeros_like(values)))
    src, dst = (PhysicalLayout.builder(SMALL).layer_separate(ORDER).wrap(layers).build() for layers in (theirs, ours))
    assert in_place(reader.copy(reader.attach(owner.export(src)), range(4), dst, range(4)))
    assert torch.equal(torch.stack(ours), values)


def test_gpu_memory_may_be_registered_twice_and_again_at_the_same_address(standin, engines):
    owner, reader = engines
    whole, peer, service = standin.tensor(noise(4, 1 << 16)), peer_of(reader, owner), service_of(owner.peers)
    for _ in range(2):
        exports = [service.share_tensors([view]) for view in (whole, whole[1])]
        for export, view in zip(exports, (whole[2], whole[1]), strict=True):
            target = torch.zeros_like(view)
            peer.read(export.id, read_of((view, target))).wait(LONG)
            assert torch.equal(target, view)
        for export in exports:
            export.revoke()
        gc.collect()


def test_large_host_memory_is_pinned_in_regions(engines, monkeypatch):
    owner, reader = engines
    monkeypatch.setattr(registration, "HOST_REGION_BYTES", 1_000_000)
    src, dst = blocks_of(seed=1), blocks_of()
    assert in_place(reader.copy(reader.attach(owner.export(src)), range(32), dst, range(32)))
    assert torch.equal(contents(dst), contents(src))
    held = service_of(reader.peers)._context.transport.registrations._held
    assert len(held[dst].wait().cuts) == 8 * 8


def test_after_warmup_a_read_registers_nothing(engines, registered):
    owner, reader = engines
    src, dst = on_gpu(1), on_gpu()
    owner.warmup(src)
    reader.warmup(dst)
    assert len(registered) == 2
    assert in_place(reader.copy(reader.attach(owner.export(src)), [0], dst, [1]))
    assert [thread for _, thread in registered] == ["blockmgr-peer-memory"] * 2
    service_of(owner.peers).unregister(src)
    assert in_place(reader.copy(reader.attach(owner.export(src)), [2], dst, [3])) and len(registered) == 3


def test_a_cache_with_peers_registers_its_blocks_as_it_starts(engines, registered, tmp_path):
    kv = blocks_of()
    with BlockManager(kv, model="m", weight_version="1", host_bytes="1MiB", registry=tmp_path, engine=engines[0]):
        assert len(registered) == 2 and registered[0][0] == kv.view(0).data_ptr()


def test_a_slow_registration_holds_up_no_other_peer(engines, go_on, monkeypatch):
    owner, reader = engines
    known, dst = reader.attach(owner.export(blocks_of(seed=1))), blocks_of()
    reader.copy(known, [0], dst, [0]).wait()
    monkeypatch.setattr(Registrations, "add", lambda *args, add=Registrations.add: go_on.wait() and add(*args))
    waiting = reader.copy(reader.attach(owner.export(blocks_of(seed=2))), [0], blocks_of(), [0])
    assert in_place(reader.copy(known, [1], dst, [1])) and not waiting.done()
    go_on.set()
    assert in_place(waiting)


def test_a_large_read_takes_two_round_trips_and_few_requests(engines, monkeypatch):
    owner, reader = engines
    config = dataclasses.replace(CONFIG, num_blocks=512)
    src, dst, ids = blocks_of(seed=1), blocks_of(config, order="layer outer block page head dim"), [*range(32)] * 16
    expect = list(owner.copy(src, range(32), blocks_of(), range(32)).wait().digests) * 16
    remote, calls = reader.attach(owner.export(src)), Counter()
    reader.copy(remote, [0], dst, [0]).wait()

    def call(self, message, *args, call=Connection.call):
        calls[type(message).__name__] += 1
        return call(self, message, *args)

    monkeypatch.setattr(Connection, "call", call)
    with mock.patch.object(DescriptorLists, "of", autospec=True, side_effect=DescriptorLists.of) as posted:
        assert in_place(reader.copy(remote, ids, dst, range(512), expect=expect))
    assert calls == {"Expose": 1, "ConfirmRead": 1} and posted.call_count == 4


@pytest.mark.parametrize("by_layer", [False, True])
def test_what_was_read_under_a_lease_that_ended_is_no_result(engines, monkeypatch, by_layer):
    owner, reader = engines
    src, dst = blocks_of(seed=1), blocks_of()
    expect = owner.copy(src, [3], blocks_of(), [3]).wait().digests
    remote = reader.attach((lease := owner.peers.lease(src, [3], seconds=LONG)).blob)
    with pytest.raises(BlockIdError, match="not among those"):
        reader.copy(remote, [4], dst, [0]).wait()
    assert not contents(dst).view(torch.int16).any()
    monkeypatch.setattr(BlockReader, "digest", lambda *args, digest=BlockReader.digest: lease.revoke() or digest(*args))
    with pytest.raises(PeerError, match="lease has ended"):
        reader.copy(remote, [3], dst, [0], expect=expect, by_layer=by_layer).wait_layer(0)


def test_a_read_does_not_overwrite_gpu_blocks_that_the_stream_still_reads(standin, engines, go_on):
    owner, reader = engines
    src, kv, stream, seen = on_gpu(1), on_gpu(), standin.stream(), []
    remote = reader.attach(owner.export(src))
    assert in_place(reader.copy(remote, [1], kv, [1]))
    standin.enqueue(stream, lambda: (go_on.wait(0.3), seen.append(contents(kv)[0])))
    reader.copy(remote, [0], kv, [0], stream=stream).wait()
    assert not seen[0].any() and torch.equal(contents(kv)[:2], contents(src)[:2])


@pytest.mark.parametrize("order", [ORDER, "block outer dim head page"], ids=["in-place", "packed"])
def test_an_owner_whose_stream_is_busy_serves_blocks(standin, engines, go_on, order):
    owner, reader = engines
    src, dst = on_gpu(1, order), blocks_of(SMALL)
    standin.enqueue(None, go_on.wait)
    assert in_place(reader.copy(reader.attach(owner.export(src)), range(4), dst, range(4))) == (order == ORDER)
    assert torch.equal(contents(dst), contents(src))


def test_slices_follow_the_readers_stream_once(standin, engines, go_on):
    owner, reader = engines
    source, seen = noise(300, 40), []
    target, export = (
        standin.tensor(torch.zeros(300, 20, dtype=torch.int16)),
        service_of(owner.peers).share_tensors([source]),
    )
    standin.enqueue(None, lambda: (go_on.wait(0.3), seen.append(bool(target.any()))))
    read = peer_of(reader, owner).read(export.id, read_of((source[:, :20], target)), device=0)
    standin.enqueue(None, go_on.wait)
    read.wait(LONG)
    assert seen == [False] and torch.equal(target, source[:, :20])


def test_a_trainer_whose_stream_is_busy_serves_a_version(standin, engines, registered, go_on, tmp_path):
    values = {"long": torch.randn(64, 4096), "cast": torch.randn(64, 64)}
    live = {"long": torch.zeros(64, 4096), "cast": torch.zeros(64, 64, dtype=torch.bfloat16)}
    live = {name: standin.tensor(tensor, 1) for name, tensor in live.items()}
    with Publisher(tmp_path, model="m", engine=engines[0]) as publisher:
        publisher.bind(state := {name: standin.tensor(tensor) for name, tensor in values.items()})
        assert len(registered) == 1
        publisher.publish(state, version=1)
        standin.enqueue(None, go_on.wait)
        with Receiver(tmp_path, model="m", tensors=live, engine=engines[1], staging="device") as receiver:
            assert receiver.update(timeout=LONG).verified
        go_on.set()
    assert all(torch.equal(live[name], values[name].to(live[name].dtype)) for name in values)
    assert max(Counter(address for address, _ in registered).values()) == 1


def test_the_owner_keeps_its_memory_until_the_last_batch_of_a_cancelled_read_has_landed(engines, monkeypatch, go_on):
    def digest(self, piece, digest=BlockReader.digest):
        if piece.chunk.rows.start:
            landing.set()
            go_on.wait()
        return digest(self, piece)

    (owner, reader), landing = engines, threading.Event()
    monkeypatch.setattr(BlockReader, "batching", lambda *_: (SMALL.block_bytes, 2))
    monkeypatch.setattr(BlockReader, "digest", digest)
    monkeypatch.setattr(SharedBlocks, "digest", lambda *_: go_on.wait() and b"")  # The first batch waits for this.
    remote = reader.attach(owner.export(blocks_of(SMALL, seed=1)))
    sent = mock.create_autospec(Connection.send, side_effect=Connection.send)
    monkeypatch.setattr(Connection, "send", sent)

    def dropped():
        return any(isinstance(call.args[1], protocol.DropTicket) for call in sent.call_args_list)

    handle = reader.copy(remote, [0, 1], blocks_of(SMALL), [0, 1])
    assert landing.wait(LONG)
    handle.cancel()
    eventually(lambda: not remote._storage.peer._connection.transfers)
    assert not dropped() and not handle.released()
    go_on.set()
    eventually(dropped)
