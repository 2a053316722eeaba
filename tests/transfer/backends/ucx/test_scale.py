"""Many peers, and limits on what they can cost."""

import contextlib
import dataclasses
import time

import numpy as np
import psutil
import pytest
import torch

from blockmgr.errors import ConfigError, FormatError, TransferTimeoutError
from blockmgr.transfer.backends.ucx import Peer, protocol, service_of
from blockmgr.transfer.backends.ucx.blob import decode_offer
from blockmgr.transfer.backends.ucx.client import windows as client_windows
from blockmgr.transfer.backends.ucx.client.blocks import RemoteStorage
from blockmgr.transfer.backends.ucx.transport import window
from blockmgr.transfer.plan import BOX
from blockmgr.transfer.testing import checksum
from tests.processes import Child
from tests.transfer.backends.ucx.workers import BLOCKS, CONFIG, Worker, blocks_of, peer_of

LONG = 60


@contextlib.contextmanager
def many_connections(reader, blob, count):
    """One export, attached over connections of their own, as by so many engines. Real ones take 0.4 s each to start."""
    service, offer, layout = service_of(reader.peers), decode_offer(blob), reader.attach(blob)
    peers = [Peer(service._context, offer.owner) for _ in range(count)]
    try:
        yield [type(layout)(offer.geometry, RemoteStorage(peer, offer)) for peer in peers]
    finally:
        for peer in peers:
            service.remove(peer)


@pytest.fixture
def distinct(monkeypatch):
    """Each connection passes for another engine's, or the owner would take it for a reconnection."""
    monkeypatch.setattr("itertools.takewhile", lambda *_: ())


def test_a_connection_that_moves_no_bytes_costs_a_socket(owner, reader):
    process, blob = psutil.Process(), owner.export(blocks_of())
    before = process.memory_info().vms, process.num_threads(), process.num_fds()
    with many_connections(reader, blob, 200) as remotes:
        assert all(remote._storage.peer.call(protocol.AskProgress(), timeout=LONG).wait() for remote in remotes)
        vms, threads, fds = np.subtract((process.memory_info().vms, process.num_threads(), process.num_fds()), before)
    assert vms < 200 << 20 and threads <= 1 and fds <= 2 * 201


def test_many_peers_take_turns_at_a_few_windows(owner, reader, distinct, monkeypatch):
    def counted(self, *args, make=window.StagingWindow.__init__):
        made.append(self)
        make(self, *args)

    made, theirs, ours = [], blocks_of(seed=1), blocks_of()
    monkeypatch.setattr(window, "MAX_WINDOWS", 2)
    monkeypatch.setattr(window.StagingWindow, "__init__", counted)
    monkeypatch.setattr(client_windows, "_TURN_SECONDS", 0)
    with many_connections(reader, owner.export(theirs), 16) as remotes:
        reads = [reader.copy(remote, [at], ours, [at]) for at, remote in enumerate(remotes)]
        assert all(read.wait().verified for read in reads)
        pushes = [reader.copy(ours, [at], remote, [16 + at]) for at, remote in enumerate(remotes)]
        assert all(push.wait().verified for push in pushes)
    assert checksum(theirs, BLOCKS[16:]) == checksum(theirs, BLOCKS[:16]) and len(made) <= 2 * 2


def test_an_owner_takes_its_window_back_from_an_idle_client_and_from_a_frozen_one(
    transport, owner, reader, monkeypatch
):
    monkeypatch.setattr(window, "MAX_WINDOWS", 1)
    lease = owner.peers.lease(theirs := blocks_of(seed=2), BLOCKS, seconds=600)
    remote, ours = reader.attach(owner.export(theirs)), blocks_of()
    with Child(Worker, env={"UCX_TLS": transport}) as other:
        other.attach(lease.blob)
        other.copy()
        assert reader.copy(remote, BLOCKS, ours, BLOCKS).wait().verified
        other.copy()
        assert not lease.ended.done()
        other.freeze()
        monkeypatch.setattr(protocol, "STALL_SECONDS", 1)
        assert reader.copy(remote, BLOCKS, ours, BLOCKS).wait().verified
        assert lease.ended.wait(LONG) == "holder lost" and checksum(ours) == checksum(theirs)


def test_a_client_that_once_kept_its_window_is_not_later_taken_for_frozen(owner, reader, monkeypatch):
    monkeypatch.setattr(protocol, "STALL_SECONDS", 0.1)
    lease, service = owner.peers.lease(blocks_of(), [0], seconds=600), service_of(owner.peers)
    peer_of(reader, owner).call(protocol.HoldLease(lease._lease.id), timeout=LONG).wait()
    (client,) = [client for client in service._server.clients if client.name == reader.peers.name]
    for _ in range(2):
        service.loop.soon(client._recall, 0)  # No such window, so none is closed.
        time.sleep(2 * protocol.STALL_SECONDS)
        for _ in range(2):  # By then the owner has the answer.
            peer_of(reader, owner).call(protocol.ReleaseLease(0), timeout=LONG).wait()
    assert not lease.ended.done()


def test_a_window_that_a_frozen_owner_may_still_write_gives_up_its_place(transport, owner, reader, monkeypatch):
    monkeypatch.setattr(window, "MAX_WINDOWS", 1)
    ours, theirs = blocks_of(), blocks_of(seed=2)
    with Child(Worker, env={"UCX_TLS": transport}) as holder:
        frozen = reader.attach(holder.export())
        reader.copy(frozen, [0], ours, [0]).wait()
        holder.freeze()
        with pytest.raises(TransferTimeoutError):
            reader.copy(frozen, BLOCKS, ours, BLOCKS, timeout=0.2).wait()
        reader.copy(reader.attach(owner.export(theirs)), BLOCKS, ours, BLOCKS).wait()
        holder.thaw()
        reader.copy(frozen, [0], again := blocks_of(), [0]).wait()
        assert checksum(ours) == checksum(theirs) and checksum(again, [0]) == holder.checksums("kv")[:1]


def test_a_piece_is_limited_before_it_costs_time(owner, reader):
    lease = service_of(owner.peers).share(blocks_of(dataclasses.replace(CONFIG, num_blocks=1)))
    tensors = service_of(owner.peers).share_tensors([source := torch.zeros(64)])
    repeated = np.zeros(1, BOX)
    repeated["src"], repeated["run"], repeated["axes"]["count"] = source.data_ptr(), 64, 1 << 20
    for export, selection, error in (
        (lease, protocol.BlockSelection(bytes(8 * protocol.MAX_BLOCKS + 8), (0, 4), (0, 8), None), FormatError),
        (lease, protocol.BlockSelection(bytes(8 * protocol.MAX_BLOCKS), (0, 4), (0, 8), None), ConfigError),
        (tensors, repeated.tobytes(), ConfigError),
    ):
        with pytest.raises(error, match="over the limit"):
            peer_of(reader, owner).call(protocol.DigestBatch(export.id, selection), timeout=LONG).wait()
