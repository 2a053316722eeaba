"""Receivers pass versions on to one another, with their trainer or without."""

import threading
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blockmgr import RefitError, TransferTimeoutError
from blockmgr.weights import Source
from blockmgr.weights.publish.server import ShardServer
from tests.weights import assert_same, blank, groups, parts, together, weights


def crash(*publishers):
    for publisher in publishers:
        publisher.__exit__(Exception, None, None)


def engine(job, axis, ranks, **options):
    lives = [parts(blank(weights()), axis, rank, ranks) for rank in range(ranks)]
    return lives, [job.receiver(live, group=group, **options) for live, group in zip(lives, groups(ranks), strict=True)]


def update(receivers, **options):
    return together(lambda _, receiver: receiver.update(**options), receivers)


@pytest.fixture
def lent(monkeypatch):
    """The key of each version that a trainer has lent."""
    keys, lend = [], ShardServer._lend
    monkeypatch.setattr(ShardServer, "_lend", lambda self, call, *_: (keys.append(call.key), lend(self, call, *_))[1])
    return keys


@pytest.mark.parametrize("payload", ["full", "delta"])
def test_the_trainer_sends_a_version_once_to_eight_that_ask_together(job, lent, payload):
    trained = {"w": torch.randn(200, 300)}
    lives = [blank(trained) for _ in range(8)]
    publisher, receivers = job.publisher(payload=payload), [job.receiver(live) for live in lives]
    for version in range(4):
        trained["w"][version] += 1
        publisher.publish(trained, version=version)
        updates = update(receivers)
        assert len(lent) == version + 1
        for live, each in zip(lives, updates, strict=True):
            assert_same(live, trained)
            assert (each.nbytes < 10_000) == (each.origin == "delta") == (payload == "delta" and version > 0)


splits = st.tuples(st.integers(0, 1), st.integers(1, 3))


def test_a_version_outlives_its_trainer_for_receivers_of_any_split(new_job):
    @settings(max_examples=10)
    @given(splits, splits, splits, st.sampled_from(["host", "in_place"]))
    def check(trained, held, wanted, staging):
        with new_job() as job:
            publishers = [job.publisher(group=group) for group in groups(trained[1])]
            together(lambda at, end: end.publish(parts(weights(), trained[0], at, trained[1]), version=5), publishers)
            (first, *_) = update(engine(job, *held)[1])
            crash(*publishers)
            lives, late = engine(job, *wanted, staging=staging)
            assert late[0].poll() == 5
            for rank, each in enumerate(update(late)):
                assert (each.version, each.origin, each.verified, each.identity) == (
                    5,
                    "receiver",
                    True,
                    first.identity,
                )
                assert_same(lives[rank], parts(weights(), wanted[0], rank, wanted[1]))

    check()


def test_a_holder_serves_a_tied_tensor_under_either_name_and_into_any_layout(job):
    embed, live = torch.randn(6, 4), {"head": torch.zeros(4, 6)}
    (publisher := job.publisher()).publish({"embed": embed, "head": embed}, version=1)
    job.receiver({"embed": torch.zeros(6, 4)}).update()
    crash(publisher)
    job.receiver(live, mapping={"head": Source("head").transpose()}, staging="in_place").update()
    assert torch.equal(live["head"], embed.T)


def test_a_delta_outlives_its_trainer(job):
    trained = {"w": torch.randn(200, 300)}
    lives = [blank(trained) for _ in range(4)]
    publisher, (first, second, third, new) = job.publisher(payload="delta"), map(job.receiver, lives)
    publisher.publish(trained, version=1)
    update([first, second, third])
    trained["w"][0] += 1
    publisher.publish(trained, version=2)
    delta = first.update()
    crash(publisher)
    assert (second.update().origin, delta.origin) == ("delta", "delta")
    first.close()
    assert (third.update().nbytes, new.update().nbytes) == (delta.nbytes, trained["w"].nbytes)
    for live in lives:
        assert_same(live, trained)


@pytest.mark.parametrize("ranks", [1, 2])
def test_damage_in_the_only_holder_reaches_nobody(job, ranks):
    (publisher := job.publisher()).publish(weights(), version=1)
    (holder := job.receiver(blank(weights()))).update()
    crash(publisher)
    holder._fetcher._subscription.buffer.memory[5] ^= 1
    live = parts(blank(weights()), 1, 0, ranks)
    with pytest.raises(TransferTimeoutError, match="out of reach"):
        job.receiver(live).update(timeout=0.1)
    assert_same(live, parts(blank(weights()), 1, 0, ranks))


def test_what_no_holder_has_is_named(job):
    (publisher := job.publisher()).publish(weights(), version=1)
    job.receiver(parts(blank(weights()), 0, 0, 2)).update()
    crash(publisher)
    with pytest.raises(RefitError, match=r"is gone.*no receiver has what this rank needs of 'embed'"):
        job.receiver(blank(weights())).update(version=1)


def test_a_held_version_is_served_when_asked_for_and_rolls_nobody_back(job):
    live = blank(weights())
    publisher, held, ahead = job.publisher(), job.receiver(blank(weights())), job.receiver(live, staging="in_place")
    for version, receiver in enumerate((held, ahead)):
        publisher.publish(weights(version), version=version)
        receiver.update()
    other = job.receiver(old := blank(weights()))
    assert (other.update(version=0).origin, held.update(version=0).origin) == ("receiver", "memory")
    assert_same(old, weights(0))
    crash(publisher)
    assert ahead.poll() is None


@pytest.mark.parametrize("asked", ["first", 10, "10", 15])
def test_a_version_that_is_gone_is_refused_at_once(job, asked):
    publisher, receiver = job.publisher(), job.receiver(blank(weights()), timeout=1000)
    for version in ("first", 10, 20):
        publisher.publish(weights(), version=version)
    with pytest.raises(RefitError, match=f"version {asked!r} of 'm' is gone: the trainer is at 20"):
        receiver.update(version=asked)
    crash(publisher)
    with pytest.raises(RefitError, match="version 20 of 'm' is gone: its trainer has left"):
        receiver.update(version=20)


def test_the_labels_of_an_earlier_job_are_waited_for(job):
    (earlier := job.publisher()).publish(weights(0), version=1)
    crash(earlier)
    receiver = job.receiver(live := blank(weights()))
    with pytest.raises(TransferTimeoutError, match="no version 1"):
        receiver.update(version=1, timeout=0)
    (earlier := job.publisher()).publish(weights(1), version=1)
    receiver.update()
    crash(earlier)
    resumed = job.publisher()
    with pytest.raises(TransferTimeoutError, match="no version 1"):
        receiver.update(version=1, timeout=0)
    resumed.publish(weights(2), version=1)
    receiver.update(version=1)
    assert_same(live, weights(2))


@pytest.mark.parametrize("staging", ["host", "in_place"])
def test_a_receiver_that_does_not_follow_holds_the_trainer_up_only_while_it_fetches(job, staging):
    publisher, receiver = job.publisher(timeout=1000), job.receiver(blank(weights()), follow=False, staging=staging)
    publisher.publish(weights(1), version=1)
    receiver.prepare()
    if staging == "in_place":
        with pytest.raises(TransferTimeoutError, match="did not fetch it"):
            publisher.wait_for_readers(timeout=0)
    receiver.commit()
    assert publisher.wait_for_readers() == 1
    start = time.monotonic()
    publisher.publish(weights(2), version=2)
    assert publisher.wait_for_readers() == 0
    publisher.close()
    assert time.monotonic() - start < 100
    assert not any(thread.name == "blockmgr-weights-last" for thread in threading.enumerate())
