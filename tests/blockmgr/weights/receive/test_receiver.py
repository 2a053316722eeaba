import threading
import time

import pytest
import torch

from blockmgr import ClosedError, ConfigError, IntegrityError, RefitError, TransferTimeoutError
from blockmgr.weights import Source, delta
from blockmgr.weights.receive import installer
from tests.weights import assert_same, blank, parts, together, weights

both_ways = pytest.mark.parametrize("staging", ["host", "in_place"])


def until_waiting(publisher):
    while not any(reader.wants is not None for reader in publisher._directory.readers()):
        time.sleep(0.005)


@pytest.mark.parametrize("staging", ["host", "device", "in_place"])
def test_only_commit_touches_the_weights_and_never_their_addresses(job, staging):
    with torch.inference_mode():
        live = weights(9)
    before = [tensor.data_ptr() for tensor in live.values()]
    publisher, receiver = job.publisher(), job.receiver(live, staging=staging)
    assert (receiver.poll(), receiver.version) == (None, None)
    for version, old in ((1, 9), (2, 1)):
        publisher.publish(weights(version), version=version)
        assert receiver.poll() == receiver.prepare().version == version
        assert_same(live, weights(old))
        update = receiver.commit()
        assert (update.version, update.verified, receiver.version, receiver.poll()) == (version, True, version, None)
        assert_same(live, weights(version))
    assert [tensor.data_ptr() for tensor in live.values()] == before
    with pytest.raises(RefitError, match="nothing is prepared"):
        receiver.commit()
    with pytest.raises(TransferTimeoutError, match="no newer version of 'm'"):
        receiver.update(timeout=0.01)
    with pytest.raises(TransferTimeoutError, match=r"no version 3 .*the newest is 2"):
        receiver.update(timeout=0, version=3)
    assert receiver.update(version="2").version == 2


def test_a_closing_publisher_serves_a_receiver_that_is_waiting(job):
    live = blank(weights())
    publisher, receiver = job.publisher(), job.receiver(live)

    def train():
        until_waiting(publisher)
        with publisher:
            publisher.publish(weights(), version=1)

    together(lambda _, call: call(), [train, receiver.update])
    assert_same(live, weights())


def test_a_receiver_that_was_busy_when_the_publisher_closed_still_gets_the_last_version(job):
    live = blank(weights())
    receiver = job.receiver(live)
    with job.publisher() as publisher:
        publisher.publish(weights(), version=1)
    (serving,) = [thread for thread in threading.enumerate() if thread.name == "blockmgr-weights-last"]
    receiver.update()
    assert_same(live, weights())
    serving.join(30)
    receiver.close()
    assert job.receiver(live).poll() is None


def test_a_wait_on_another_thread_does_not_block_verify_and_ends_at_close(job):
    publisher, receiver, checks = job.publisher(), job.receiver(weights()), []
    publisher.publish(weights(), version=1)
    receiver.update()
    closer = threading.Thread(
        target=lambda: (until_waiting(publisher), checks.append(receiver.verify()), receiver.close())
    )
    closer.start()
    with pytest.raises(ClosedError):
        receiver.update(timeout=100)
    closer.join()
    assert checks == [True]


def test_a_trainer_that_resumes_at_an_earlier_step_is_followed(job):
    live = blank(weights())
    receiver, identities = job.receiver(live), set()
    for seed, version in enumerate([7, 3, 3]):
        with job.publisher(payload="delta") as publisher:
            publisher.publish(weights(seed), version=version)
            identities.add(receiver.update().identity)
        assert receiver.version == version
        assert_same(live, weights(seed))
    assert len(identities) == 3


def test_an_update_sets_the_identity_of_an_attached_cache(job):
    from blockmgr import BlockManager, LayoutConfig, PhysicalLayout

    config = LayoutConfig(num_blocks=4, num_layers=1, outer_dim=2, page_size=4, inner_dim=8, dtype=torch.float16)
    kv = PhysicalLayout.builder(config).fully_contiguous().allocate_system().build()
    with BlockManager(kv, model="m", host_bytes=1 << 20) as cache:
        publisher, receiver = job.publisher(), job.receiver(blank(weights()), cache=cache)
        for seed in range(2):
            cache.store(cache.keys(range(8)), [0, 1]).wait()
            publisher.publish(weights(seed), version=1)
            receiver.prepare()
            assert cache.match(cache.keys(range(8))) == 2
            receiver.commit()
            assert cache.match(cache.keys(range(8))) == 0


@both_ways
def test_a_partial_update_sets_what_was_published_and_the_rest_can_still_be_checked(job, staging):
    live = blank(weights())
    receiver = job.receiver(live, staging=staging)
    with job.publisher() as publisher:
        publisher.publish(weights(1), version=1)
        receiver.update()
    job.publisher().publish({"proj": weights(2)["proj"]}, version="adapter")
    with pytest.raises(RefitError, match=r"nobody published 'embed'.*partial=True"):
        receiver.update()
    assert_same(live, weights(1))
    receiver.update(partial=True)
    assert_same(live, {**weights(1), "proj": weights(2)["proj"]})
    assert receiver.verify()
    live["embed"][0, 0] += 1
    with pytest.raises(IntegrityError, match="'embed'"):
        receiver.verify()
    receiver.update(partial=True)
    assert not receiver.usable


def test_an_adapters_identity_depends_on_its_base_and_not_on_the_versions_before_it(job):
    eager, late, other = receivers = [job.receiver(blank(weights())) for _ in range(3)]
    for seed, group in enumerate([(eager, late), (other,)]):
        with job.publisher() as publisher:
            publisher.publish(weights(seed), version=1)
            for receiver in group:
                receiver.update()
    publisher = job.publisher()
    for version, group in enumerate([(eager,), receivers]):
        publisher.publish({"proj": weights(version)["proj"]}, version=version)
        identities = [receiver.update(partial=True).identity for receiver in group]
    assert identities[0] == identities[1] != identities[2]


def test_a_trainer_refuses_a_mapping_that_takes_its_tensors_over_and_over(job, monkeypatch):
    monkeypatch.setattr("blockmgr.weights.publish.slice_cache._FREE_BYTES", 0)
    trained = {"w": torch.randn(4, 6)}
    job.publisher().publish(trained, version=1)
    greedy, modest = ({f"copy{at}": torch.zeros(4, 6) for at in range(count)} for count in (17, 16))
    with pytest.raises(RefitError, match=r"1,632 bytes .* over 16 times the 96"):
        job.receiver(greedy, mapping=lambda name: "w").update()
    job.receiver(modest, mapping=lambda name: "w").update()
    assert_same(modest, dict.fromkeys(modest, trained["w"]))


@both_ways
def test_damaged_live_weights_are_found_and_restored(job, staging):
    live = {"a": torch.zeros(16, 50), "b": torch.zeros(7), "c": torch.zeros(3, dtype=torch.int64)}
    mapping = {"a": Source("embed").transpose(), "b": "norm", "c": Source("steps").apply(torch.neg)}
    receiver = job.receiver(live, mapping=mapping.get, skip=["proj", "scale", "mask"], staging=staging)
    job.publisher().publish(weights(), version=1)
    receiver.update()
    for name, tensor in live.items():
        assert receiver.verify()
        tensor.view(-1)[-1] += 1
        with pytest.raises(IntegrityError, match=f"version 1: '{name}';"):
            receiver.verify()
        assert (receiver.usable, receiver.poll()) == (False, 1)
        assert receiver.update().origin == ("memory" if staging == "host" else "trainer")
    assert_same(live, {"a": weights()["embed"].T, "b": weights()["norm"].float(), "c": -weights()["steps"]})


@both_ways
def test_a_failed_update_leaves_the_old_weights_or_says_that_it_did_not(job, staging):
    faults = [ZeroDivisionError()]

    def hook(tensor):
        if faults:
            raise faults.pop()
        return tensor

    live = weights(1)
    receiver = job.receiver(live, mapping={"norm": Source("norm").apply(hook)}, staging=staging)
    job.publisher().publish(weights(2), version=2)
    with pytest.raises(ZeroDivisionError):
        receiver.update()
    assert (receiver.version, receiver.usable) == (None, staging == "host")
    if receiver.usable:
        assert_same(live, weights(1))
    receiver.update()
    assert receiver.usable
    assert_same(live, weights(2))


@pytest.mark.parametrize("staging", ["host", "device", "in_place"])
def test_rebind_follows_an_engine_through_sleep_and_wake(job, staging):
    live = blank(weights())
    publisher, receiver = job.publisher(), job.receiver(live, staging=staging)
    publisher.publish(weights(1), version=1)
    receiver.update()
    receiver.rebind(kept := weights(1))
    assert receiver.usable
    publisher.publish(weights(2), version=2)
    kept["proj"].data = kept["proj"].clone()
    with pytest.raises(RefitError, match=r"storage of 'proj' moved.*rebind"):
        receiver.update()
    assert_same(kept, weights(1))
    receiver.rebind(woken := blank(weights()))
    assert not receiver.usable
    receiver.update()
    assert_same(woken, weights(2))
    assert_same(live, weights(1))
    with pytest.raises(RefitError, match="'norm' changed"):
        receiver.rebind({**woken, "norm": torch.zeros(8)})


@both_ways
def test_a_loader_gets_every_tensor_whole(job, staging, monkeypatch):
    monkeypatch.setattr(installer, "SCRATCH_BYTES", 2000)
    got, lazy = {}, [True]
    receiver = job.receiver(
        loader=lambda tensors: next(iter(tensors)) if lazy else got.update(tensors), staging=staging
    )
    job.publisher().publish(weights(), version=1)
    with pytest.raises(RefitError, match="6 tensors still to take"):
        receiver.update()
    assert not receiver.usable
    lazy.clear()
    assert receiver.update().verified
    assert receiver.usable
    assert_same(got, weights())


@both_ways
def test_a_loader_can_rehearse_and_its_last_pass_must_be_whole(job, staging):
    passes, steps = [], [dict, dict]
    receiver = job.receiver(
        loader=lambda tensors: passes.extend(step(iter(tensors)) for step in steps), staging=staging
    )
    job.publisher().publish(weights(), version=1)
    receiver.update()
    assert len(passes) == 2
    for got in passes:
        assert_same(got, weights())
    steps[1] = next
    with pytest.raises(RefitError, match="6 tensors still to take"):
        receiver.update(version=1)


def test_tensors_that_are_tied_here_must_be_published_equal(job):
    shared = torch.zeros(3)
    publisher, receiver = job.publisher(), job.receiver({"embed": shared, "head": shared})
    publisher.publish({"embed": torch.ones(3), "head": torch.ones(3)}, version=1)
    assert receiver.update().nbytes == 12
    publisher.publish({"embed": torch.rand(3), "head": torch.ones(3)}, version=2)
    with pytest.raises(RefitError, match="'embed' and 'head' were published with different values"):
        receiver.update()


@pytest.mark.parametrize("staging", ["in_place", "device"])
def test_a_delta_goes_only_to_a_receiver_that_has_its_base(job, staging, monkeypatch):
    tensors = {"w": torch.randn(300, 300).bfloat16(), "b": torch.randn(9)}
    live = parts(blank(tensors), 1, 1, 2)
    publisher, receiver = job.publisher(payload="delta", staging=staging), job.receiver(live)
    versions = iter(range(99))

    def step(publications=1, share=0.01):
        for _ in range(publications):
            tensors["w"] += torch.randn(300, 300) * (torch.rand(300, 300) < share)
            assert publisher.publish(tensors, version=next(versions)).ready.wait(30)
        update = receiver.update()
        assert_same(live, parts(tensors, 1, 1, 2))
        assert update.verified
        return update

    full, small = step(), step()
    assert (full.origin, small.origin) == ("trainer", "delta")
    assert small.nbytes < full.nbytes / 20
    assert [step(publications=2).origin, step().origin] == ["trainer", "delta"]
    assert [step(share=1).origin, step(share=0).origin] == ["trainer", "delta"]
    assert [step(publications=12).origin, step().origin] == ["trainer", "delta"]
    with monkeypatch.context() as patch:
        patch.setattr(delta, "apply", lambda data, buffer: None)
        assert step().origin == "trainer"
    assert step().origin == "delta"


def test_receivers_serve_each_other(job):
    lives = [parts(blank(weights()), 1, 0, 2) for _ in range(5)]
    publisher, receivers = job.publisher(), [job.receiver(live) for live in lives]
    for version in range(2):
        publisher.publish(weights(version), version=version)
        first = receivers[version].update()
        others = together(lambda _, receiver: receiver.update(), [r for r in receivers if r.version != version])
        assert [first.origin, *(update.origin for update in others)] == ["trainer"] + ["receiver"] * 4
        assert {(update.identity, update.verified) for update in others} == {(first.identity, True)}
        for live in lives:
            assert_same(live, parts(weights(version), 1, 0, 2))


def test_damage_in_a_receivers_buffer_reaches_no_live_weights_unnoticed(job):
    job.publisher().publish(weights(), version=1)
    lives = [blank(weights()) for _ in range(2)]
    first, second = map(job.receiver, lives)
    first.prepare()
    first._fetcher._subscription.buffer.memory[5] ^= 1
    assert second.update().origin == "trainer"
    with pytest.raises(IntegrityError, match="'embed' was damaged"):
        first.commit()
    assert not first.usable
    first.update()
    for live in lives:
        assert_same(live, weights())


@pytest.mark.parametrize(
    "options", [{}, {"loader": 3}, {"tensors": weights(), "loader": list}, {"loader": list, "cache": object()}]
)
def test_bad_options_are_refused(job, options):
    with pytest.raises(ConfigError):
        job.receiver(**options)


@both_ways
@pytest.mark.parametrize(
    "move", [torch.Tensor.share_memory_, torch.Tensor.t_, lambda tensor: tensor.untyped_storage().resize_(0)]
)
def test_a_tensor_that_moved_after_prepare_is_neither_written_nor_read(job, staging, move):
    live = {"w": torch.zeros(4, 4)}
    publisher, receiver = job.publisher(), job.receiver(live, staging=staging)
    publisher.publish({"w": torch.rand(4, 4)}, version=1)
    receiver.update()
    receiver.prepare(version=1)
    move(live["w"])
    for call in (receiver.commit, receiver.verify):
        with pytest.raises(RefitError, match=r"storage of 'w' moved.*rebind"):
            call()


def test_a_replaced_trainer_that_is_still_open_does_not_roll_the_weights_back(job):
    live = blank(weights())
    stuck, receiver = job.publisher(), job.receiver(live)
    stuck.publish(weights(1), version=1)
    directory = stuck._directory
    with job.publisher() as successor:
        successor.publish(weights(2), version=2)
        receiver.update()
    assert directory.registry.wait_until(
        lambda: directory.registry.get(directory.head_name), prefix=directory.head_name, timeout=30
    )
    assert receiver.poll() is None
    stuck.publish(weights(3), version=3)
    assert receiver.update().version == 3
