import errno
import gc
import json
import os
from pathlib import Path

import pytest

from blockmgr import ConfigError, IntegrityError
from blockmgr.transfer.backends.ucx import Peer
from blockmgr.weights import shared
from tests.weights import assert_same, blank, parts, weights


@pytest.mark.parametrize("staging", ["host", "in_place"])
def test_on_one_machine_a_receiver_maps_the_staged_shards_and_keeps_nothing_of_them(job, monkeypatch, staging):
    live = parts(blank(weights()), 1, 0, 2)
    receiver = job.receiver(live, staging=staging)
    monkeypatch.delattr(Peer, "read")
    with job.publisher() as publisher:
        publisher.publish(weights(), version=1).ready.wait(30)
        name = publisher._server.stage.shared.ticket.file.name
        assert receiver.update().verified
        assert Path("/proc/self/maps").read_text().count(name) == 1
    assert_same(live, parts(weights(), 1, 0, 2))
    gc.collect()
    assert name not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("ranks", [1, 2])
def test_damage_in_a_mapped_shared_buffer_is_caught(job, ranks):
    live = parts(weights(1), 1, 0, ranks)
    publisher, receiver = job.publisher(), job.receiver(live)
    publisher.publish(weights(1), version=1)
    receiver.update()
    assert publisher.publish(weights(2), version=2).ready.wait(30)
    publisher._server.stage.shared.buffer[5] ^= 1
    with pytest.raises(IntegrityError, match=r"'embed' from publisher:global-rank:0 differs .* damaged"):
        receiver.update()
    assert_same(live, parts(weights(1), 1, 0, ranks))


@pytest.mark.parametrize("digests", ["0", "1"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_shared_buffer_that_is_overwritten_while_mapped_is_not_taken_for_the_old_version(
    job, monkeypatch, digests, ranks
):
    monkeypatch.setenv("BLOCKMGR_WEIGHT_DIGESTS", digests)
    live, attach = parts(blank(weights()), 1, 0, ranks), shared.attach
    publisher = job.publisher(timeout=0.02)
    publisher.publish(weights(1), version=1)

    def overtaken(*arguments):
        monkeypatch.setattr(shared, "attach", attach)
        mapped = attach(*arguments)
        assert mapped
        publisher.publish(weights(2), version=2)
        return mapped

    monkeypatch.setattr(shared, "attach", overtaken)
    assert job.receiver(live).update().version == 2
    assert_same(live, parts(weights(2), 1, 0, ranks))


def test_a_table_with_an_address_outside_the_shared_buffer_does_not_crash_the_receiver(job):
    publisher, live = job.publisher(), weights(5)
    document = json.loads(publisher.publish(weights(), version=1).manifest.rendezvous.encode())
    document["tensors"][0]["shards"][0]["addr"] ^= 1 << 40
    directory = publisher._directory
    directory.registry.keep(directory.table_name(directory.head().run, 0), json.dumps(document).encode())
    with pytest.raises(ConfigError, match="outside"):
        job.receiver(live).update()
    assert_same(live, weights(5))


def test_a_ticket_leads_to_its_own_shared_buffer_or_to_nothing():
    first = shared.create(100, -1)
    first.buffer[7] = 9
    ticket, start = first.ticket, first.buffer.data_ptr()
    end = start + first.buffer.nbytes
    array, shift = shared.attach(ticket, start, end)
    assert (array[7], first.buffer.data_ptr() + shift) == (9, array.ctypes.data)
    assert shared.attach(ticket, start - 1, end) is None
    assert shared.attach(ticket, start, end + 1) is None
    assert (
        shared.attach(ticket._replace(file=ticket.file._replace(nbytes=2 * ticket.file.nbytes)), start, end + 1) is None
    )
    second = shared.create(100, -1)
    reused = second.ticket.file.descriptor
    assert shared.attach(ticket._replace(file=ticket.file._replace(descriptor=reused)), start, end) is None
    del first
    assert shared.attach(ticket, start, end) is None
    assert array[7] == 9


def test_a_system_without_shared_memory_still_refits(job, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "no room")

    live = parts(blank(weights()), 1, 0, 2)
    monkeypatch.setattr(os, "posix_fallocate", refuse)
    job.publisher().publish(weights(), version=1)
    job.receiver(live).update()
    assert_same(live, parts(weights(), 1, 0, 2))
