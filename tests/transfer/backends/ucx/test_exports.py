import gc
import queue
import sys
import threading
import weakref

import pytest
import torch

from blockmgr import PhysicalLayout
from blockmgr.errors import (
    BlockIdError,
    CapacityError,
    ClosedError,
    ConfigError,
    LayoutError,
    PeerError,
    TransferTimeoutError,
)
from blockmgr.runtime import rpc
from blockmgr.transfer.backends.ucx import Notice, packing, service_of
from blockmgr.transfer.backends.ucx.client import peer as peer_module
from blockmgr.transfer.testing import checksum, guard_blocks
from tests.interrupting import at_every_step
from tests.transfer.backends.ucx.conftest import started
from tests.transfer.backends.ucx.workers import blocks_of, peer_of, read_of

LONG = 60


class Ask(rpc.Call[bytes | str]):
    payload: bytes = b""


def test_the_owner_is_told_of_each_transfer_with_its_digests(owner, reader):
    theirs, ours, notices = blocks_of(seed=1), blocks_of(), queue.Queue()
    remote = reader.attach(owner.peers.share(theirs, on_transfer=notices.put).blob)
    read = reader.copy(remote, [5, 2], ours, [0, 1]).wait()
    assert notices.get(timeout=LONG) == Notice(reader.peers.name, [5, 2], False, read.digests, None)
    reader.copy(ours, [0, 1], remote, [8, 9]).wait()
    pushed = notices.get(timeout=LONG)
    assert (pushed.blocks, pushed.written) == ([8, 9], True)
    assert owner.copy(theirs, pushed.blocks, blocks_of(), [0, 1], expect=pushed.digests).wait().verified
    reader.copy(remote, [1, 2], ours, [0, 1], expect=read.digests)
    assert notices.get(timeout=LONG).error.startswith("IntegrityError")


def test_a_reader_that_closes_at_once_still_sends_its_notice_and_release(transport, owner):
    notices = queue.Queue()
    lease = owner.peers.lease(blocks_of(), [1], seconds=LONG, on_transfer=notices.put)
    with started(transport) as brief:
        brief.copy(remote := brief.attach(lease.blob), [1], blocks_of(), [0])
        brief.peers.release(remote)
    assert notices.get(timeout=LONG).error is None
    assert lease.ended.wait(LONG) == "released"


def test_a_lease_covers_only_its_blocks_and_only_reading(owner, reader):
    theirs, ours = blocks_of(seed=2), blocks_of()
    remote = reader.attach(owner.peers.lease(theirs, [9, 4], seconds=LONG).blob)
    reader.copy(remote, [4, 9], ours, [0, 1]).wait()
    assert checksum(ours, [0, 1]) == checksum(theirs, [4, 9])
    with pytest.raises(BlockIdError, match="block 5"):
        reader.copy(remote, [4, 5], ours, [0, 1]).wait()
    with pytest.raises(ConfigError, match="read-only"):
        reader.copy(ours, [0], remote, [4]).wait()


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("why", ["released", "expired", "holder lost", "revoked"])
def test_a_lease_that_has_ended_refuses_reads_and_writes(owner, reader, why, verify):
    theirs, ours = blocks_of(seed=3), blocks_of()
    lease = owner.peers.lease(theirs, [0], seconds=0.01 if why == "expired" else LONG, writable=True)
    remote = reader.attach(lease.blob)
    if why == "released":
        reader.peers.release(remote)
    elif why == "holder lost":
        reader.copy(remote, [0], ours, [5]).wait()
        reader.peers.remove(remote)
    elif why == "revoked":
        owner.peers.revoke(theirs)
    assert lease.ended.wait(LONG) == why
    remote = reader.attach(lease.blob)
    with guard_blocks(theirs, [0]):
        for src, dst in ((remote, ours), (ours, remote)):
            with pytest.raises(PeerError, match="revoked, or its lease has ended"):
                reader.copy(src, [0], dst, [0], verify=verify).wait()


def test_a_lease_ends_only_after_a_push_that_is_landing(owner, reader, monkeypatch):
    landing, go_on = threading.Event(), threading.Event()

    def slow_unpack(*args, unpack=packing.unpack):
        landing.set()
        go_on.wait(LONG)
        return unpack(*args)

    monkeypatch.setattr(packing, "unpack", slow_unpack)
    lease = owner.peers.lease(blocks_of(), [0], seconds=LONG, writable=True)
    push = reader.copy(blocks_of(), [0], reader.attach(lease.blob), [0])
    assert landing.wait(LONG)
    lease.revoke()
    push.cancel()
    assert not lease.ended.done() and not push.released()
    go_on.set()
    assert lease.ended.wait(LONG) == "revoked"
    push.wait_released(LONG)


def test_ctrl_c_leaves_no_export_that_nobody_can_end(reader):
    peers, layout, leases = reader.peers, blocks_of(), []
    live = service_of(reader.peers)._server.leases
    for offer in (lambda: peers.share(layout), lambda: peers.lease(layout, [0], seconds=LONG)):
        for _ in at_every_step(offer):
            assert not live
        peers.revoke(layout)
    leases.append(peers.lease(layout, [0], seconds=LONG))
    for _ in at_every_step(lambda: leases[-1].revoke(), least=10):
        assert leases[-1].ended.done() == (not live)
        leases[-1].revoke()
        leases.append(peers.lease(layout, [0], seconds=LONG))


def test_an_export_keeps_its_layout_until_it_is_revoked(owner, reader):
    layout = blocks_of()
    blob, alive = owner.export(layout), weakref.ref(layout)
    assert owner.export(layout) == blob
    del layout
    gc.collect()
    owner.peers.revoke(alive())
    gc.collect()
    assert alive() is None
    with pytest.raises(PeerError):
        reader.copy(reader.attach(blob), [0], blocks_of(), [0]).wait()


def test_a_removed_peers_layouts_fail_until_they_are_attached_again(owner, reader):
    blob, ours = owner.export(blocks_of()), blocks_of()
    remote = reader.attach(blob)
    reader.peers.remove(remote)
    with pytest.raises(PeerError, match="removed"):
        reader.copy(remote, [0], ours, [0]).wait()
    assert reader.copy(reader.attach(blob), [0], ours, [0]).wait().verified


def test_handlers_answer_calls_and_lend_to_their_caller(owner, reader):
    service, leases = service_of(owner.peers), []

    def lend(message, caller):
        leases.append(service.lease(blocks_of(), [1], seconds=LONG, holder=caller))
        leases.extend(service.promise(seconds=LONG, holder=caller) for _ in range(2))
        return message.payload

    service.serve(Ask, lend, "lend")
    peer, payload = peer_of(reader, owner), bytes(range(256)) * 40_000
    assert peer.call(Ask(payload), "lend", timeout=LONG).wait() == payload
    assert [peer.release(leases[2].id, timeout=LONG).wait() for _ in range(2)] == [True, False]
    service_of(reader.peers).remove(peer)
    assert [lease.ended.wait(LONG) for lease in leases] == ["holder lost", "holder lost", "released"]


def test_a_handlers_failure_or_silence_is_a_typed_error(owner, reader):
    def refuse(message, caller):
        raise CapacityError("no room") if message.payload else KeyError("a bug")

    service, peer, lease = service_of(owner.peers), peer_of(reader, owner), owner.peers.lease(blocks_of(), [0])
    service.serve(Ask, refuse, "refuse")
    service.serve(Ask, lambda message, caller: lease.ended, "later")
    service.serve(Ask, lambda message, caller: sys.exit() if message.payload else next(iter(())), "stop")
    for name, payload, error, text in (
        ("refuse", b"1", CapacityError, "no room"),
        ("refuse", b"", PeerError, "KeyError"),
        ("stop", b"1", PeerError, "SystemExit"),
        ("stop", b"", PeerError, "StopIteration"),
        ("unknown", b"", PeerError, "serves nothing"),
        ("refuse", object(), ConfigError, "message"),
    ):
        with pytest.raises(error, match=text):
            peer.call(Ask(payload), name, timeout=LONG).wait()
    late_replies = queue.Queue()
    late = peer.call(Ask(), "later", timeout=0.05, on_late=late_replies.put)
    with pytest.raises(TransferTimeoutError, match="'Ask'"):
        late.wait()
    late.wait_released(LONG)
    answer = peer.call(Ask(), "later", timeout=LONG)
    lease.revoke()
    assert answer.wait() == late_replies.get(timeout=LONG) == "revoked"


def test_closing_an_engine_ends_its_leases_its_calls_and_its_threads(transport, owner):
    silent = owner.peers.lease(blocks_of(), [0], seconds=LONG)
    service_of(owner.peers).serve(Ask, lambda message, caller: silent.ended, "silent")
    before = set(threading.enumerate())
    with started(transport) as engine:
        lease, peers = engine.peers.lease(blocks_of(), [0]), engine.peers
        own = set(threading.enumerate()) - before
        call = peer_of(engine, owner).call(Ask(), "silent", timeout=LONG)
    assert lease.ended.wait(0) == "revoked" and call.done() and call.released()
    assert own and not any(thread.is_alive() for thread in own)
    with pytest.raises(PeerError, match="died or closed"):
        owner.copy(owner.attach(lease.blob), [0], blocks_of(), [0]).wait()
    with pytest.raises(ClosedError):
        peers.share(blocks_of())


def test_memory_that_moved_after_its_export_is_never_touched(owner, reader):
    ours = blocks_of()
    tensors = [torch.zeros(32, 2, 16, 8, 128, dtype=torch.bfloat16) for _ in range(4)]
    theirs = PhysicalLayout.builder(ours.config).layer_separate().wrap(tensors).build()
    remote, shared = reader.attach(owner.export(theirs)), service_of(owner.peers).share_tensors(tensors)
    peer, read = peer_of(reader, owner), read_of((tensors[2], landing := tensors[2].clone()))
    tensors[2].untyped_storage().resize_(0)
    for verify in (True, False):
        for handle in (
            reader.copy(remote, [0], ours, [0], verify=verify),
            reader.copy(ours, [1], remote, [1], verify=verify),
            peer.read(shared.id, read, keep=landing),
        ):
            with pytest.raises(PeerError, match=r"moved.* freed"):
                handle.wait()
    for offer in (owner.export, owner.peers.share, lambda layout: owner.peers.lease(layout, [0])):
        with pytest.raises(LayoutError, match=r"moved.* freed"):
            offer(theirs)
    owner.peers.revoke(theirs)
    shared.revoke()
    assert shared.ended.wait(LONG) == "revoked"


def test_removing_a_peer_at_once_still_sends_its_notice_and_release(owner, reader, monkeypatch):
    monkeypatch.setattr(peer_module, "FAREWELL_SECONDS", LONG)
    theirs, ours, notices = blocks_of(), blocks_of(), queue.Queue()
    for copies in (1, 0, 1, 1):
        lease = owner.peers.lease(theirs, [1], seconds=LONG, on_transfer=notices.put)
        remote = reader.attach(lease.blob)
        if copies:
            reader.copy(remote, [1], ours, [0]).wait()
        reader.peers.release(remote)
        reader.peers.remove(remote)
        assert lease.ended.wait(LONG) == "released"
        assert not copies or notices.get(timeout=LONG).blocks == [1]
