"""Several ranks on each side, as threads."""

import contextlib
import threading
import time
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blockmgr import RefitError, TransferTimeoutError
from blockmgr.weights import LocalShard, Source, discover
from tests.weights import assert_same, blank, common_error, groups, outcomes, parts, together, weights


def trainer(job, size, **options):
    return [job.publisher(group=group, **options) for group in groups(size)]


def publish(publishers, tensors, version, axis=0):
    def call(rank, publisher):
        return publisher.publish(parts(tensors, axis, rank, len(publishers)), version=version)

    return together(call, publishers)


def engine(job, size, **options):
    lives = [parts(weights(99), 1, rank, size) for rank in range(size)]
    return lives, [job.receiver(live, group=group, **options) for live, group in zip(lives, groups(size), strict=True)]


def assert_holds(lives, seed):
    for rank, live in enumerate(lives):
        assert_same(live, parts(weights(seed), 1, rank, len(lives)))


def update(rank, receiver):
    return receiver.update()


@settings(max_examples=16)
@given(
    st.integers(1, 4),
    st.integers(0, 1),
    st.integers(1, 4),
    st.sampled_from(["host", "in_place"]),
    st.sampled_from(["full", "delta"]),
    st.sampled_from([None, "shared.create", "shared.attach"]),
)
def test_any_ranks_refit_any_ranks(new_job, trainers, axis, servers, staging, payload, refused):
    """Also where the system gives the trainer no shared memory, or keeps a receiver from mapping it."""
    refusal = mock.patch(f"blockmgr.weights.{refused}", return_value=None) if refused else contextlib.nullcontext()
    with refusal, new_job() as job:
        publishers, (lives, receivers) = trainer(job, trainers, payload=payload), engine(job, servers, staging=staging)
        for version in range(2):
            publish(publishers, weights(version), version, axis)
            updates = together(update, receivers)
            assert_holds(lives, version)
            assert {(each.identity, each.verified) for each in updates} == {(updates[0].identity, True)}
        assert set(discover(job.url, model="m").compare(weights(1)).values()) == {"agrees"}
        assert all(receiver.verify() for receiver in receivers)


def shard(start, end):
    return LocalShard(torch.ones(end - start, 2), (start, 0), (9, 2))


@pytest.mark.parametrize(
    ("odd", "version", "kind", "complaint"),
    [
        ({"w": shard(6, 9)}, 2, RefitError, "disagree on the version: publisher:global-rank:0 has 1 and"),
        ({"w": shard(6, 9), "b": torch.ones(1)}, 1, RefitError, "tensor set: publisher:global-rank:2 has 'b'"),
        ({"w": torch.ones(3, 2)}, 1, RefitError, "disagree on 'w'"),
        ({"w": shard(7, 9)}, 1, RefitError, "shards of 'w' leave a gap"),
        ({"w": shard(5, 9)}, 1, RefitError, "shards of 'w' overlap"),
        ({"w": shard(5, 8)}, 1, RefitError, "shards of 'w' overlap and leave a gap"),
        ([], 1, TypeError, "publisher:global-rank:2: expected a state dict"),
    ],
)
def test_ranks_that_disagree_get_one_error_and_can_try_again(job, odd, version, kind, complaint):
    publishers, good = trainer(job, 3), [{"w": shard(3 * rank, 3 * rank + 3)} for rank in range(3)]
    receiver = job.receiver({"w": torch.zeros(9, 2)})
    calls = [(good[0], 1), (good[1], 1), (odd, version)]
    error = common_error(lambda rank, end: end.publish(calls[rank][0], version=calls[rank][1]), publishers)
    assert type(error) is kind
    assert complaint in str(error)
    assert receiver.poll() is None
    together(lambda rank, publisher: publisher.publish(good[rank], version=1), publishers)
    assert receiver.update().version == 1


def test_replicas_that_have_drifted_apart_are_refused(job):
    error = common_error(lambda rank, end: end.publish({"w": torch.ones(2) * rank}, version=1), trainer(job, 2))
    assert "different values for the same part of 'w'" in str(error)
    assert job.receiver({"w": torch.ones(2)}).poll() is None


@pytest.mark.parametrize("steps", [(1, 2, 2), (2, 1, 2), (1, 1, 2), (2, 1, 1)])
def test_unequal_step_counts_are_uneven_shards_on_every_rank(job, steps):
    def train(rank, publisher):
        with publisher:
            for step in range(steps[rank]):
                publisher.publish(weights(), version=step)

    for error in (errors := outcomes(train, trainer(job, 3))):
        assert isinstance(error, RefitError)
        assert str(error).startswith("uneven shards")
    assert len(set(map(str, errors))) == 1


def test_equal_step_counts_close_quietly(job):
    publishers = trainer(job, 3)
    publish(publishers, weights(), 1)
    together(lambda _, publisher: publisher.close(), publishers)


@pytest.mark.parametrize("absent", [0, 2])
def test_a_version_is_invisible_until_every_rank_has_published(job, absent):
    publishers, receiver = trainer(job, 3, timeout=0.3), job.receiver(blank(weights()))
    present = [publisher for rank, publisher in enumerate(publishers) if rank != absent]
    error = common_error(lambda _, publisher: publisher.publish(weights(), version=1), present)
    assert isinstance(error, TransferTimeoutError)
    assert f"waiting for publisher:global-rank:{absent}:" in str(error)
    assert receiver.poll() is None
    for publisher in publishers:
        publisher._timeout = 30
    publish(publishers, weights(), 1)
    assert receiver.update().version == 1


def test_no_rank_commits_unless_all_have_prepared(job):
    publishers, (lives, receivers) = trainer(job, 2), engine(job, 3)
    publish(publishers, weights(1), 1)
    error = common_error(lambda _, receiver: receiver.update(timeout=0.1), receivers[:2])
    assert isinstance(error, TransferTimeoutError)
    assert "receiver:global-rank:2" in str(error)
    assert "disagree on the version" in str(common_error(lambda rank, end: end.update(version=rank), receivers))
    assert_holds(lives, 99)
    together(update, receivers)
    assert_holds(lives, 1)
    receivers[1].close()
    assert "receiver:global-rank:1 has closed" in str(common_error(update, receivers[::2]))


@pytest.mark.parametrize("staging", ["host", "in_place"])
def test_a_failure_on_one_rank_fails_the_update_on_all(job, staging):
    faults = [MemoryError("no room")]

    def hook(tensor):
        if faults:
            raise faults.pop()
        return tensor

    lives, mappings = [weights(1), weights(1)], [None, {"norm": Source("norm").apply(hook)}]
    receivers = [
        job.receiver(live, mapping=mapping, group=group, staging=staging)
        for live, mapping, group in zip(lives, mappings, groups(2), strict=True)
    ]
    job.publisher().publish(weights(2), version=2)
    assert "receiver:global-rank:1: the process is out of memory" in str(common_error(update, receivers))
    for live, receiver in zip(lives, receivers, strict=True):
        assert receiver.usable == (staging == "host")
        if receiver.usable:
            assert_same(live, weights(1))
    together(update, receivers)
    assert_same(lives[1], weights(2))


def test_all_ranks_take_a_version_again_when_one_has_lost_it(job):
    lives, receivers = engine(job, 2)
    job.publisher().publish(weights(1), version=1)
    together(update, receivers)
    lives[1] = parts(blank(weights()), 1, 1, 2)
    receivers[1].rebind(lives[1])
    together(update, receivers)
    assert_holds(lives, 1)


def test_ranks_always_hold_one_whole_version_of_a_trainer_that_does_not_wait(job):
    publishers, (lives, receivers), last = trainer(job, 2, payload="delta"), engine(job, 2), 25

    def train(rank):
        for version in range(last + 1):
            publishers[rank].publish(parts(weights(version), 0, rank, 2), version=version)

    def serve(rank):
        seen = []
        while last not in seen:
            seen.append(receivers[rank].update().version)
            assert_same(lives[rank], parts(weights(seen[-1]), 1, rank, 2))
        return seen

    *_, one, other = together(lambda index, work: work(index % 2), [train, train, serve, serve])
    assert one == other == sorted(set(one))


def test_a_rank_that_has_closed_serves_for_as_long_as_another_is_open(job):
    publishers, live = trainer(job, 2), blank(weights())
    publish(publishers, weights(), 1)
    publishers[1]._timeout = 0.1
    publishers[1].close()
    time.sleep(0.3)
    with job.receiver(live) as receiver:
        receiver.update()
    assert_same(live, weights())
    (serving,) = [thread for thread in threading.enumerate() if thread.name == "blockmgr-weights-last"]
    publishers[0].close()
    serving.join(30)
    assert not serving.is_alive()


def test_a_rank_that_closes_first_serves_until_the_others_close(job):
    publishers, live = trainer(job, 2), blank(weights())
    publish(publishers, weights(), 1)
    receiver, agreement = job.receiver(live), publishers[1]._agreement

    def finish(rank, publisher):
        with publisher:
            if rank == 0:
                while agreement._read([1])[0].step != "close":
                    time.sleep(0.005)
                receiver.update(timeout=5)

    together(finish, publishers)
    assert_same(live, weights())
