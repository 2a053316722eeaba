"""Processes that die or freeze, and the path over TCP."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

from blockmgr import ClosedError, Publisher, Receiver, RefitError, TransferTimeoutError
from blockmgr.weights.receive.client import ShardClient
from tests.nodes import ADAPTER
from tests.processes import Child
from tests.weights import assert_same, blank, outcomes, parts, together, weights


def large(seed):
    return {**weights(seed), "large": torch.randn(1500, 1000, generator=torch.Generator().manual_seed(seed))}


class Trainer:
    def __init__(self, url, store=None, rank=0, **options):
        self.place = (rank, 2) if store else (0, 1)
        group = store and dist.ProcessGroup(dist.FileStore(str(store), 2), *self.place)
        self.publisher = Publisher(url, model="m", group=group, **options)

    def publish(self, version, timeout=None):
        self.publisher._timeout = timeout or self.publisher._timeout
        self.publisher.publish(parts(large(version), 0, *self.place), version=version)

    def close(self):
        self.publisher.close()


class Server:
    def __init__(self, url, **options):
        self.live = parts(blank(large(0)), 1, 0, 2)
        self.receiver = Receiver(url, model="m", tensors=self.live, **options)

    def prepare(self):
        self.receiver.prepare()

    def update(self):
        update = self.receiver.update()
        assert_same(self.live, parts(large(update.version), 1, 0, 2))
        return update

    def stall_while_fetching(self):
        """As the root of the tree, with its place taken."""
        reached = threading.Event()
        ShardClient.acquire = lambda *_: (reached.set(), time.sleep(1000))
        threading.Thread(target=self.receiver.prepare, daemon=True).start()
        assert reached.wait(60)

    def maps(self):
        return any(reply.ticket for reply in self.receiver._fetcher._subscription.client._replies.values())

    def close(self):
        self.receiver.close()


def test_a_dead_or_frozen_rank_is_named_and_a_restarted_trainer_is_followed(job, tmp_path):
    live = blank(large(0))
    receiver = job.receiver(live)
    with (
        Child(Trainer, job.url, tmp_path / "store", 0) as first,
        Child(Trainer, job.url, tmp_path / "store", 1) as second,
    ):

        def publish(version):
            for call in [rank.start("publish", version) for rank in (first, second)]:
                call.result()

        publish(1)
        receiver.update()
        publish(2)
        for fault in (second.freeze, second.kill):
            fault()
            with pytest.raises(TransferTimeoutError, match="publisher:global-rank:1"):
                receiver.update(timeout=0.1)
            assert_same(live, large(1))
            assert (receiver.version, receiver.usable) == (1, True)
        with pytest.raises(TransferTimeoutError, match="waiting for publisher:global-rank:1:"):
            first.publish(3, timeout=0.2)
        first.kill()
    job.publisher().publish(large(0), version=0)
    assert receiver.update().version == 0
    assert_same(live, large(0))


def test_a_dead_receiver_holds_up_neither_its_twin_nor_the_trainer(job):
    publisher, live = job.publisher(timeout=0.4), parts(blank(large(0)), 1, 0, 2)
    publisher.publish(large(1), version=1)
    with Child(Server, job.url) as twin, Child(Server, job.url, staging="in_place") as borrower:
        for call in [server.start("prepare") for server in (twin, borrower)]:
            call.result()
        twin.kill()
        borrower.kill()
    receiver = job.receiver(live)
    assert receiver.update().origin == "trainer"
    publisher.publish(large(2), version=2)
    receiver.update()
    assert_same(live, parts(large(2), 1, 0, 2))


def test_closing_a_receiver_ends_its_wait_for_a_frozen_trainer(job):
    receiver = job.receiver(blank(large(0)), timeout=1000)
    with Child(Trainer, job.url) as trainer:
        trainer.publish(1)
        receiver.update()
        trainer.publish(2)
        trainer.freeze()

        def close():
            while all(handle.done() for handle in receiver._fetcher._subscription.client._running):
                time.sleep(0.005)
            receiver.close()

        error, closed = outcomes(lambda _, call: call(), [receiver.update, close])
    assert (type(error), closed) == (ClosedError, None)


def test_full_versions_and_relays_cross_tcp(job):
    tcp = {"UCX_TLS": "tcp"}
    with (
        Child(Trainer, job.url, env=tcp) as trainer,
        Child(Server, job.url, env=tcp) as one,
        Child(Server, job.url, env=tcp) as other,
    ):
        for version in (1, 2):
            trainer.publish(version)
            updates = [server.update() for server in (one, other)]
            assert [(u.version, u.origin) for u in updates] == [(version, "trainer"), (version, "receiver")]
        assert not one.maps()


@pytest.mark.parametrize("env", [{}, {"UCX_TLS": "tcp"}], ids=["one machine", "tcp"])
def test_a_version_lives_for_as_long_as_any_process_has_it(job, env):
    if env and ADAPTER:
        pytest.skip("this process uses the adapter, which does not mix with TCP")
    with (
        Child(Trainer, job.url, env=env) as trainer,
        Child(Server, job.url, env=env) as first,
        Child(Server, job.url, env=env) as second,
    ):
        trainer.publish(1)
        identity = first.update().identity
        trainer.kill()
        assert second.update().origin == "receiver"
        first.kill()
        receiver = job.receiver(live := parts(blank(large(0)), 1, 0, 3), staging="in_place", timeout=1000)
        assert receiver.update().identity == identity
        assert_same(live, parts(large(1), 1, 0, 3))
        second.kill()
    with pytest.raises(RefitError, match="version 1 of 'm' is gone"):
        receiver.update(version=1)


@pytest.mark.sweep
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_the_tree_closes_up_when_its_root_stops_in_the_middle_of_a_fetch(job, fault):
    job.publisher().publish(large(1), version=1)
    lives = [parts(blank(large(0)), 1, 0, 2) for _ in range(4)]
    receivers = [job.receiver(live, timeout=1000) for live in lives]
    with Child(Server, job.url) as root:
        root.stall_while_fetching()
        getattr(root, fault)()
        origins = [update.origin for update in together(lambda _, receiver: receiver.update(), receivers)]
        root.kill()
    assert sorted(origins) == ["receiver"] * 3 + ["trainer"]
    for live in lives:
        assert_same(live, parts(large(1), 1, 0, 2))
