"""Real processes are killed, frozen and cut off. Each `Child` also checks that its process exits cleanly."""

import contextlib
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from blockmgr.bench import namespaces
from blockmgr.errors import PeerError, TransferTimeoutError, UnavailableError
from blockmgr.registry import Registry
from blockmgr.transfer.backends.ucx.blob import decode_offer, encode_offer
from blockmgr.transfer.testing import checksum
from tests.nodes import ADAPTER
from tests.processes import Child
from tests.transfer.backends.ucx.workers import BLOCKS, Listener, Worker, blocks_of

both_ways = pytest.mark.parametrize("push", [False, True], ids=["read", "push"])


@pytest.fixture
def spawn(transport):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Child(Worker, env={"UCX_TLS": transport}, **options))


def join(asker, holder, push):
    asker.attach(holder.export("inbox" if push else "kv"))


def works(asker, holder, push):
    """A copy goes through, and leaves the right bytes."""
    receiver, sender = (holder, asker) if push else (asker, holder)
    receiver.paint(0)
    asker.copy(push)
    return receiver.checksums() == sender.checksums("kv")


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@both_ways
def test_an_owner_that_is_killed_fails_the_copies_and_its_successor_is_found_by_name(spawn, push, tmp_path):
    asker, holder, successor = spawn(), spawn(seed=2), spawn(seed=3)
    with Registry(tmp_path / "registry") as registry:
        holder.publish(registry.url, "prefill")
        stale = registry.get("prefill")
        asker.attach(stale)
        asker.keep_copying(push)
        holder.kill()
        assert asker.outcomes() == {"verified", "PeerError"} and asker.released(60)
        with pytest.raises(PeerError, match="died"):
            asker.copy(push)
        successor.publish(registry.url, "prefill")
        asker.attach(registry.wait("prefill", unlike=stale, timeout=60))
    assert works(asker, successor, push=False)


@both_ways
def test_an_owner_survives_askers_that_are_killed_and_gets_its_leases_back(spawn, reader, push):
    holder, askers = spawn(), [spawn(seed=2), spawn(seed=3)]
    bystander, ours = reader.attach(holder.export()), blocks_of()
    for paused, asker in enumerate(askers):
        asker.attach(holder.lease("inbox" if push else "kv", seconds=600, writable=True))
        asker.keep_copying(push)
        meanwhile = reader.copy(bystander, BLOCKS, ours, BLOCKS)
        if paused:  # This is when a READ over TCP would crash it.
            holder.freeze()
        asker.kill()
        holder.thaw()
        assert holder.lease_ended() == "holder lost"
        assert meanwhile.wait().verified and checksum(ours) == holder.checksums("kv")


def test_a_frozen_owner_holds_up_nobody_else_and_its_late_writes_reach_no_block(spawn):
    asker, holder, other = spawn(), spawn(seed=2), spawn(seed=3)
    join(asker, holder, push=False)
    asker.copy()
    holder.freeze()
    asker.begin(timeout=0.5, copies=50)  # More than all staging, and all threads, could hold.
    assert asker.outcomes() == {"TransferTimeoutError"} and asker.released(60)
    join(asker, other, push=False)
    assert works(asker, other, push=False)
    asker.paint(0x5A)
    painted = asker.checksums()
    holder.thaw()
    asker.attach(holder.export("inbox"))
    asker.copy(push=True)  # It queues behind all that the owner had been asked for.
    assert asker.checksums() == painted
    join(asker, holder, push=False)
    assert works(asker, holder, push=False)


def test_a_push_to_a_frozen_owner_is_released_only_when_it_can_no_longer_land(spawn):
    asker, holder = spawn(), spawn(seed=2)
    for give_up in (False, True):
        join(asker, holder, push=True)
        asker.copy(push=True)
        holder.paint(0x5A)
        holder.freeze()
        asker.begin(push=True, timeout=0.5)
        assert asker.outcomes() == {"TransferTimeoutError"}
        if give_up:
            asker.remove()
            assert asker.released(60)
        holder.thaw()
        assert asker.released(60)
        holder.paint(0x33)
        painted = holder.checksums()
        join(asker, holder, push=False)
        assert works(asker, holder, push=False) and holder.checksums() == painted


@both_ways
def test_a_frozen_asker_loses_its_lease_and_cannot_touch_the_blocks_afterwards(spawn, reader, push):
    asker, holder = spawn(seed=2), spawn()
    join(asker, holder, push)
    asker.copy(push)
    asker.attach(holder.lease("inbox", seconds=600, writable=True))
    asker.keep_copying(push)
    asker.freeze()
    assert reader.copy(reader.attach(holder.export()), BLOCKS, blocks_of(), BLOCKS).wait().verified
    assert holder.expire_lease() == "expired"
    holder.paint(0x5A)
    painted = holder.checksums()
    asker.thaw()
    assert asker.outcomes() == {"verified", "PeerError"}
    assert holder.checksums() == painted
    join(asker, holder, push)
    assert works(asker, holder, push)


@both_ways
def test_either_side_exits_cleanly_while_the_other_is_frozen_in_mid_transfer(spawn, push):
    for frozen in (0, 1):
        pair = asker, holder = spawn(), spawn(seed=2)
        join(asker, holder, push)
        asker.keep_copying(push)
        pair[frozen].freeze()
        pair[1 - frozen].stop()
        pair[frozen].thaw()
        if not frozen:
            assert asker.outcomes() == {"verified", "PeerError"}


def test_a_stale_blob_is_refused_by_the_engine_that_now_has_its_port(owner, reader):
    offer = decode_offer(owner.export(blocks_of()))
    stale = encode_offer(offer._replace(owner=offer.owner._replace(name="blockmgr-" + "0" * 32)))
    with pytest.raises(PeerError, match="restarted"):
        reader.copy(reader.attach(stale), [0], blocks_of(), [0]).wait()


def test_a_forked_child_does_not_hide_its_parents_death():
    with Child(Worker) as asker, Child(Worker) as holder:
        asker.attach(holder.lease(seconds=600))
        asker.copy()
        orphan = asker.fork()
        try:
            os.kill(asker.pid, signal.SIGKILL)
            assert holder.lease_ended() == "holder lost"
        finally:
            os.kill(orphan, signal.SIGKILL)
            asker.kill()


def test_forked_children_that_exit_in_mid_transfer_disturb_neither_side(spawn):
    asker, holder = spawn(), spawn(seed=2)
    join(asker, holder, push=False)
    join(holder, asker, push=False)
    asker.copy()
    asker.begin(copies=20)
    assert holder.fork_and_exit() == asker.fork_and_exit() == (0, False)
    assert asker.outcomes() == {"verified"}
    assert works(asker, holder, push=False) and works(holder, asker, push=False)


def test_ucx_leaves_sighup_to_the_program(monkeypatch):
    monkeypatch.delenv("UCX_DEBUG_SIGNO", raising=False)
    with Child(Listener) as program:
        assert program.hears_hangups()


def test_a_cut_link_ends_in_typed_errors_and_the_peers_reconnect():
    def link(state):
        for name, other in zip(names, namespaces.ADDRESSES[::-1], strict=True):
            # Packets vanish, and neither kernel is told, as when a switch between two machines fails.
            cut = ["replace", other, "lladdr", "02:00:00:00:00:01", "nud", "permanent"]
            namespaces.ip("-n", name, "neighbour", *(cut if state == "cut" else ["delete", other]), "dev", "cable")

    with contextlib.ExitStack() as stack:
        try:
            names = stack.enter_context(namespaces.joined_namespaces())
        except UnavailableError as error:
            pytest.skip(str(error))
        options = {
            "net_device": namespaces.DEVICE,
            "unreachable_seconds": 3,
            "stall_seconds": 60,
            "env": {"UCX_TLS": "tcp"},
        }
        asker, holder = (stack.enter_context(Child(Worker, seed, namespace=names[seed], **options)) for seed in (0, 1))
        for push in (False, True):
            asker.attach(holder.lease("inbox", seconds=600, writable=True))
            assert namespaces.ADDRESSES[1] in asker.copy(push)
            asker.keep_copying(push)
            link("cut")
            with pytest.raises((TransferTimeoutError, PeerError)):
                asker.copy(push, timeout=0.2)
            assert asker.outcomes() == {"verified", "PeerError"} and asker.released(60)
            assert holder.lease_ended() == "holder lost"
            for side in (asker, holder):
                side.paint(0x5A)
            painted = asker.checksums()
            link("whole")
            join(asker, holder, not push)
            assert works(asker, holder, not push)
            assert (holder if push else asker).checksums() == painted


@pytest.mark.parametrize(
    ("cycle", "times"), [("cycle", 30 if ADAPTER else 200), ("cycle_busy", 20)], ids=["idle", "mid-transfer"]
)
def test_attach_and_remove_cycles_leak_nothing(spawn, cycle, times):
    asker, holder = spawn(), spawn(seed=2)
    blob = holder.export()
    getattr(asker, cycle)(blob, 10)
    before = [side.usage() for side in (asker, holder)]
    getattr(asker, cycle)(blob, times)
    # Far less than one of each a cycle: a worker may yet start, and a window be on its way back.
    slack = {"fds": 4, "threads": 4, "rss": 16 << 20, "vms": 1 << 30}
    if cycle == "cycle_busy":  # Over TCP each leaves a window's addresses unused for good.
        slack["vms"] = 4 << 30
    for side, first in zip((asker, holder), before, strict=True):
        eventually(lambda side=side, first=first: all(n <= first[k] + slack[k] for k, n in side.usage().items()))


def test_a_removal_right_after_a_copy_gives_up_no_window(spawn):
    asker, holder = spawn(), spawn(seed=2)
    join(asker, holder, push=False)
    asker.remove_while_a_finished_copy_holds_its_slot()
    for side in (asker, holder):
        eventually(lambda side=side: any(side.windows()))
        assert side.windows() == (1, 0)


def test_connected_engines_sleep_while_they_are_idle(spawn):
    asker, holder = spawn(), spawn()
    join(asker, holder, push=False)
    asker.copy()
    processes = [psutil.Process(side.pid) for side in (asker, holder)]

    def switches():
        tasks = [
            f"/proc/{process.pid}/task/{thread.id}/schedstat" for process in processes for thread in process.threads()
        ]
        return sum(int(Path(task).read_text().split()[2]) for task in tasks)

    before, start = switches(), time.monotonic()
    time.sleep(1)
    assert (switches() - before) / (time.monotonic() - start) < 100  # UCX's two threads each wake ten times a second.
