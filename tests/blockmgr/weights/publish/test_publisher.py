import threading

import pytest
import torch

from blockmgr import (
    ClosedError,
    ConfigError,
    IntegrityError,
    Publisher,
    Receiver,
    RefitError,
    TransferTimeoutError,
)
from blockmgr.weights import LocalShard, Rendezvous, discover
from tests.oracle import digest_of
from tests.redis_server import redis_server  # noqa: F401
from tests.weights import assert_same, blank, parts, weights

STAGINGS = ["in_place", "device", "host"]


def addresses(publication):
    return {entry.name: entry.shards[0].addr for entry in publication.table.tensors}


def test_the_two_ends_need_only_a_registry(redis_server):  # noqa: F811
    model, served = (torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)) for _ in range(2))
    model(torch.randn(8, 4))
    with Publisher(redis_server.url, model="org/policy") as publisher:
        publisher.publish(model.state_dict(), version=7)
        with Receiver(redis_server.url, model="org/policy", tensors=served.state_dict()) as receiver:
            assert receiver.update(timeout=60).version == 7
    assert_same(served.state_dict(), model.state_dict())
    with pytest.raises(ClosedError):
        publisher.publish(model.state_dict(), version=8)
    with pytest.raises(ClosedError):
        receiver.update()


@pytest.mark.parametrize("staging", STAGINGS)
def test_a_warm_publish_renews_only_the_version_and_digests(job, staging):
    tensors, publisher = weights(), job.publisher(staging=staging)
    tensors["head"] = tensors["embed"].detach()
    assert publisher.bind(tensors) == "publisher:global-rank:0"
    first = publisher.publish(tensors, version=1)
    tensors["embed"] += 1
    second = publisher.publish(tensors, version="two")

    assert second.ready.wait(30)
    assert second.manifest is first.manifest
    nbytes = sum(tensor.nbytes for tensor in weights().values())
    assert (first.manifest.tensor_count, first.manifest.nbytes, first.manifest.transport) == (8, nbytes, "NIXL")
    assert Rendezvous.decode(first.manifest.rendezvous.encode()) == first.manifest.rendezvous
    assert addresses(first) == addresses(second)
    assert addresses(first)["head"] == addresses(first)["embed"]
    assert (addresses(first)["proj"] == tensors["proj"].data_ptr()) == (staging == "in_place")
    assert first.table.compare(tensors)["embed"] == "differs"
    assert discover(job.url, model="m") == second.table
    for entry in second.table.tensors:
        assert entry.shards[0].digest.hex() == digest_of(tensors[entry.name])


@pytest.mark.parametrize("staging", ["device", "host"])
def test_a_copy_is_cast_and_lets_training_go_on(job, staging):
    publisher = job.publisher(staging=staging, dtype=torch.bfloat16)
    live = {name: t.bfloat16() if t.is_floating_point() else t for name, t in blank(weights()).items()}
    receiver = job.receiver(live)
    for seed in (1, 2):
        tensors = weights(seed)
        tensors["proj"] = tensors["proj"].T.contiguous().T
        tensors["embed"].requires_grad_()
        publication = publisher.publish(tensors, version=seed)
        for tensor in tensors.values():
            tensor.detach().zero_()
        assert receiver.update().nbytes == publication.manifest.nbytes
        assert_same(live, {name: tensor.to(live[name].dtype) for name, tensor in weights(seed).items()})


def test_the_digest_switch_is_read_at_each_use(job, monkeypatch):
    live = parts(blank(weights()), 1, 0, 2)
    publisher, receiver = job.publisher(), job.receiver(live)
    for version, switch in enumerate(["", "0", "1"]):
        monkeypatch.setenv("BLOCKMGR_WEIGHT_DIGESTS", switch)
        publication, on = publisher.publish(weights(version), version=version), switch != "0"
        assert (b"digest" in publication.table.encode()) == on
        assert discover(job.url, model="m").compare(weights(version))["embed"] == ("agrees" if on else "unverified")
        assert receiver.update().verified == receiver.verify() == on
        assert_same(live, parts(weights(version), 1, 0, 2))


@pytest.mark.parametrize("wrong", [[torch.ones(1)], torch.ones(1), None, {"w": 3}, {0: torch.ones(1)}])
def test_anything_but_a_state_dict_is_a_type_error(job, wrong):
    publisher = job.publisher()
    for call in (publisher.bind, lambda value: publisher.publish(value, version=1)):
        with pytest.raises(TypeError, match="state dict"):
            call(wrong)


@pytest.mark.parametrize(
    ("options", "change", "complaint"),
    [
        ({}, lambda t: t.pop("norm"), "tensor set changed: 'norm' is missing.*make a new one"),
        ({}, lambda t: t.update(bias=torch.ones(1)), "tensor set changed: 'bias' is new"),
        ({}, lambda t: t.update(proj=t["proj"][1:]), "shard geometry of 'proj' changed.*make a new one"),
        ({}, lambda t: t.update(head=t["head"].clone()), "'head' changed: it is no longer tied"),
        ({"staging": "in_place"}, lambda t: t.update(norm=t["norm"].clone()), "storage of 'norm' moved.*staging="),
        ({"staging": "in_place"}, lambda t: t.update(mask=t["mask"].T.contiguous().T), "'mask' is not contiguous"),
    ],
)
def test_a_changed_state_dict_is_refused_and_the_last_version_stays(job, options, change, complaint):
    tensors, publisher = weights(), job.publisher(**options)
    tensors["head"] = tensors["embed"]
    publisher.publish(tensors, version=1)
    changed = dict(tensors)
    change(changed)
    with pytest.raises(RefitError, match=complaint):
        publisher.publish(changed, version=2)
    assert job.receiver(blank(weights())).update().version == 1


def test_a_changed_staging_mode_is_refused(job):
    publisher = job.publisher()
    publisher.publish(weights(), version=1)
    publisher.staging = "host"
    with pytest.raises(RefitError, match=r"staging mode changed from 'device' to 'host' after 'embed'.*set it back"):
        publisher.publish(weights(), version=2)


@pytest.mark.parametrize(
    ("options", "tensor", "complaint"),
    [
        ({"staging": "in_place", "dtype": torch.bfloat16}, torch.ones(2), "'w' needs a cast.*staging="),
        ({"staging": "in_place"}, torch.ones(2, 3).T, "'w' is not contiguous.*staging="),
        ({}, LocalShard(torch.ones(2), (0,), (4,)), "'w' is a shard, but there is no distributed process group"),
        ({}, LocalShard(torch.ones(2), (0, 0), (4,)), "rank mismatch"),
        ({}, torch.ones(2, device="meta"), "'w' has no CPU or CUDA memory"),
        ({}, torch.ones(2).to_sparse(), "'w' is not a plain dense tensor"),
    ],
)
def test_what_cannot_be_published_is_named(job, options, tensor, complaint):
    with pytest.raises(RefitError, match=complaint):
        job.publisher(**options).bind({"w": tensor})


@pytest.mark.parametrize(
    "options", [{"staging": "pinned"}, {"payload": "xor"}, {"dtype": torch.int8}, {"model": ""}, {"timeout": -1}]
)
def test_a_bad_option_is_named(job, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        job.publisher(**options)


@pytest.mark.parametrize("version", [None, 1.5, True, "", 1 << 70])
def test_a_bad_version_is_refused(job, version):
    with pytest.raises(ConfigError, match="version"):
        job.publisher().publish(weights(), version=version)


def test_the_trainer_can_wait_until_readers_are_done(job):
    publisher, early, late = job.publisher(staging="in_place"), job.receiver(weights(1)), job.receiver(weights(1))
    publisher.publish(weights(), version=1)
    early.update()
    with pytest.raises(TransferTimeoutError, match=r"receiver:global-rank:0 on .* did not fetch"):
        publisher.wait_for_readers(timeout=0)
    late.prepare()
    early.close()
    assert publisher.wait_for_readers() == 2
    with pytest.raises(TransferTimeoutError, match="only 2 of 3"):
        publisher.wait_for_readers(at_least=3, timeout=0)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("known", [False, True])
def test_weights_changed_under_a_reader_are_caught(job, ranks, known):
    """Whether the reader takes whole shards or parts, and whether or not the publisher already has its boxes."""
    tensors, live = weights(), parts(weights(1), 1, 0, ranks)
    publisher, receiver = job.publisher(staging="in_place"), job.receiver(live)
    if known:
        publisher.publish(tensors, version=0)
        receiver.prepare()
    assert publisher.publish(tensors, version=1).ready.wait(30)
    tensors["proj"][3, 2] += 1
    with pytest.raises(IntegrityError, match=r"'proj' .*changed after it was published in place"):
        receiver.update()
    assert_same(live, parts(weights(1), 1, 0, ranks))
    assert receiver.usable
    publisher.publish(tensors, version=2)
    receiver.update()
    assert_same(live, parts(tensors, 1, 0, ranks))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_late_joiner_waits_for_the_next_version_of_a_trainer_that_has_moved_on(job, ranks):
    tensors, publisher = weights(), job.publisher(staging="in_place")
    publisher.publish(tensors, version=1)
    publisher.wait_for_readers()
    tensors["embed"] += 1
    receiver = job.receiver(parts(weights(1), 1, 0, ranks))
    with pytest.raises(TransferTimeoutError, match="moved on from version 1"):
        receiver.update(timeout=0)
    publisher.publish(tensors, version=2)
    assert receiver.update().version == 2


def test_the_next_publish_waits_for_a_reader_in_the_middle_of_a_version(job):
    live = blank(weights())
    publisher, receiver = job.publisher(), job.receiver(live, staging="in_place")
    publisher.publish(weights(1), version=1)
    receiver.prepare()
    following = threading.Thread(target=publisher.publish, args=(weights(2),), kwargs={"version": 2})
    following.start()
    following.join(0.2)
    assert following.is_alive()
    receiver.commit()
    following.join()
    assert_same(live, weights(1))


@pytest.mark.parametrize("digests", ["1", "0"])
def test_a_reader_that_outstays_the_timeout_never_takes_mixed_weights(job, monkeypatch, digests):
    monkeypatch.setenv("BLOCKMGR_WEIGHT_DIGESTS", digests)
    live = blank(weights())
    publisher, receiver = job.publisher(timeout=0.1), job.receiver(live, staging="in_place")
    publisher.publish(weights(1), version=1)
    receiver.prepare()
    publisher.publish(weights(2), version=2)
    with pytest.raises(RefitError, match="moved on from version 1;"):
        receiver.commit()
    assert receiver.usable
    assert_same(live, blank(weights()))
    receiver.prepare()
    monkeypatch.setattr("blockmgr.weights.receive.client.ShardClient.check", lambda _: None)  # As if just after it.
    publisher.publish(weights(3), version=3)
    with pytest.raises(RefitError, match="moved on from version 2 during"):
        receiver.commit()
    assert not receiver.usable
    assert receiver.update().version == 3
    assert receiver.usable
    assert_same(live, weights(3))


def test_a_view_of_freed_storage_is_refused_on_both_sides(job):
    """As FSDP leaves a flat parameter's views. Their addresses are small, but not null."""
    view = torch.ones(100)[10:]
    view.untyped_storage().resize_(0)
    for call in (job.publisher().bind, job.receiver):
        with pytest.raises(RefitError, match="'w' has no CPU or CUDA memory"):
            call({"w": view})


@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, lambda tensor: tensor.untyped_storage().resize_(0)])
@pytest.mark.parametrize("waited", [False, True])
def test_storage_that_leaves_after_it_was_published_in_place_is_not_read(job, move, waited):
    tensors, live = {"w": torch.ones(3000, 3000)}, {"w": LocalShard(torch.zeros(3000, 2), (0, 0), (3000, 3000))}
    publisher = job.publisher(staging="in_place")
    assert publisher.publish(tensors, version=1).ready.is_set()
    if waited:
        publisher.wait_for_readers()
    move(tensors["w"])
    error, complaint = (TransferTimeoutError, "moved on") if waited else (IntegrityError, "'w' .*moved or freed")
    with pytest.raises(error, match=complaint):
        job.receiver(live).update(timeout=0)
    assert not live["w"].tensor.any()
    with pytest.raises(RefitError, match="'w'"):
        publisher.publish(tensors, version=2)


def test_a_reader_that_never_returns_leaves_the_trainers_storage_as_it_was(job):
    tensors = {"w": torch.ones(4)}
    job.publisher(staging="in_place").publish(tensors, version=1)
    job.receiver(blank(tensors), staging="in_place").prepare()
    assert tensors["w"].untyped_storage().resizable()
