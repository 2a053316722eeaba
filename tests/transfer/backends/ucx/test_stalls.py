"""A transfer with a peer that has stopped making progress is given up on. One with a slow or busy peer is not."""

import asyncio
import dataclasses
import threading
import time
from unittest import mock

import psutil
import pytest
import torch

from blockmgr.errors import PeerError, TransferTimeoutError
from blockmgr.transfer.backends.ucx import packing, protocol, service_of
from blockmgr.transfer.backends.ucx.client.connection import ClientConnection
from blockmgr.transfer.backends.ucx.server import server
from blockmgr.transfer.backends.ucx.server.memory import SharedTensors
from blockmgr.transfer.backends.ucx.transport.window import WindowPair
from blockmgr.transfer.testing import checksum, guard_blocks
from tests.processes import Child
from tests.transfer.backends.ucx.test_faults import eventually
from tests.transfer.backends.ucx.workers import BLOCKS, CONFIG, Worker, blocks_of, peer_of, read_of

LONG = 60
STALL = 0.8
MANY = dataclasses.replace(CONFIG, num_blocks=512)  # 128 MiB, which takes several pieces on any route.


one_transport = pytest.mark.parametrize("transport", ["all"], indirect=True)  # The watch is the same over any.


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(protocol, "STALL_SECONDS", STALL)


@pytest.mark.parametrize("verify", [True, False], ids=["packed", "in-place-if-it-can"])
def test_a_peer_that_freezes_in_mid_read_is_given_up_on_and_the_blocks_are_free(transport, reader, verify, monkeypatch):
    monkeypatch.setattr(ClientConnection, "_measure", mock.AsyncMock(return_value=0))
    ours = blocks_of(MANY)
    with Child(Worker, env={"UCX_TLS": transport}) as holder:
        remote = reader.attach(holder.export())
        holder.freeze_after(1)
        read = reader.copy(remote, BLOCKS * 16, ours, range(512), timeout=600, verify=verify)
        with pytest.raises(TransferTimeoutError, match="no progress") as caught:
            read.wait(LONG)
        read.wait_released(LONG)
        assert isinstance(caught.value, PeerError) and psutil.Process(holder.pid).status() == psutil.STATUS_STOPPED
        with guard_blocks(ours, range(0, 512, 16)):
            holder.thaw()
            monkeypatch.setattr(protocol, "STALL_SECONDS", LONG)
            reader.copy(remote, BLOCKS, again := blocks_of(), BLOCKS, verify=verify).wait()
        assert checksum(again) == holder.checksums("kv")


@one_transport
def test_a_peer_that_was_frozen_from_the_start_is_given_up_on(reader):
    with Child(Worker) as holder:
        blob = holder.export()
        holder.freeze()
        for ends in ((reader.attach(blob), blocks_of()), (blocks_of(), reader.attach(blob))):
            copy = reader.copy(ends[0], [0], ends[1], [0], timeout=600)
            with pytest.raises(TransferTimeoutError, match="no progress"):
                copy.wait(LONG)
            copy.wait_released(LONG)


@one_transport
def test_a_peer_that_is_slow_goes_on(owner, reader, monkeypatch):
    def slow_pack(*args, pack=packing.pack):
        time.sleep(2 * STALL)
        return pack(*args)

    monkeypatch.setattr(packing, "pack", slow_pack)
    assert reader.copy(reader.attach(owner.export(blocks_of())), [0], blocks_of(), [0]).wait().verified


@one_transport
def test_a_piece_that_is_long_on_a_slow_wire_goes_on(owner, reader, monkeypatch):
    async def slow_write(*args, write=WindowPair.write):
        claim = await write(*args)
        await asyncio.sleep(2 * STALL)
        return claim

    monkeypatch.setattr(server, "STUCK_SECONDS", 0.1)
    monkeypatch.setattr(WindowPair, "write", slow_write)
    assert reader.copy(reader.attach(owner.export(blocks_of())), [0], blocks_of(), [0]).wait().verified


@one_transport
def test_a_peer_that_is_busy_with_others_goes_on(owner, reader, monkeypatch):
    def slow_pack(*args, pack=packing.pack):
        with one_at_a_time:
            time.sleep(0.05)
        return pack(*args)

    one_at_a_time = threading.Lock()
    monkeypatch.setattr(server, "STUCK_SECONDS", STALL)
    monkeypatch.setattr(packing, "pack", slow_pack)
    blob, ours = owner.export(blocks_of()), blocks_of()
    others = [owner.copy(owner.attach(blob), [0], ours, [0]) for _ in range(50)]
    eventually(others[0].done)
    assert reader.copy(reader.attach(blob), [0], ours, [1]).wait().verified
    assert all(other.wait().verified for other in others)


@one_transport
def test_a_peer_whose_workers_hang_is_given_up_on_unless_the_read_is_patient(owner, reader, monkeypatch):
    def hung_pack(*args, pack=SharedTensors.pack):
        go_on.wait(LONG)
        return pack(*args)

    go_on, source, targets = threading.Event(), torch.ones(4, 4), torch.zeros(2, 4, 4)
    monkeypatch.setattr(server, "STUCK_SECONDS", 0.1)
    monkeypatch.setattr(SharedTensors, "pack", hung_pack)
    export, peer = service_of(owner.peers).share_tensors([source]), peer_of(reader, owner)
    patient, other = (peer.read(export.id, read_of((source, targets[at])), patient=not at) for at in (0, 1))
    with pytest.raises(TransferTimeoutError, match="no progress"):
        other.wait(LONG)
    other.wait_released(LONG)
    go_on.set()
    patient.wait()
    assert targets.sum(dim=(1, 2)).tolist() == [16, 0]
