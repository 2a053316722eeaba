"""What a store gives the replicas that use it, on a file system and in S3."""

import os
import shutil
import stat
import time
import uuid
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockmgr import BlockManager, ConfigError, TransferEngine
from blockmgr.cache.description import DescribedVersion, private_name
from blockmgr.transfer.engine import resources_of
from tests.blockmgr.cache.rig import make_kv, until
from tests.blockmgr.cache.tiers.shared.rig import BLOCK_BYTES, PAGE, Objects, Replica, bytes_in, objects, prompt, tokens
from tests.gpus import gpu, standin  # noqa: F401

GOLDEN = Path(__file__).parent / "golden" / "store-v1"


@pytest.mark.parametrize("tiers", [{}, {"host_bytes": "8MiB"}], ids=str)
def test_a_replica_gets_the_hits_of_those_that_have_gone(url, replica, tiers):
    with replica(url, **tiers) as first:
        assert first.put(prompt(1, 150)) == first.put(prompt(1, 150)) == first.stat("stored_blocks") == 150
    later = replica(url, **tiers)
    assert (later.match(prompt(1, 160)), later.match(prompt(2, 160))) == (150, 0)
    assert later.get(prompt(1, 160)) == later.stat("hit_blocks") == 150
    assert later.get(prompt(1, 160)) == 150 and later.stat("hit_blocks") == (150 if tiers else 300)
    assert later.put(prompt(1, 160)) == 160 and later.stat("stored_blocks") == 10


def test_blocks_reach_the_store_from_a_disk_tier_and_are_prefetched_from_it(tmp_path, replica):
    replica(tmp_path / "store", disk_dir=tmp_path / "disk", disk_bytes="8MiB").put(prompt(1, 70))
    reader = replica(tmp_path / "store", host_bytes="8MiB")
    assert reader.cache.prefetch(reader.cache.keys(prompt(1, 70))).wait() == 70
    assert reader.get(prompt(1, 70)) == reader.cache.stats()["host_hit_blocks"] == 70


@pytest.mark.parametrize("first", [1, 63, 64, 100])
def test_a_caller_that_has_the_first_blocks_asks_only_for_the_rest(tmp_path, replica, first):
    replica(tmp_path).put(prompt(1, 130))
    assert replica(tmp_path).get(prompt(1, 140), first=first) == 130 - first


def test_an_engines_own_hashes_are_stored_and_found_in_batches(tmp_path):
    hashes, options = [b"%d" % at for at in range(100)], {"model": "m", "weight_version": 1, "shared_bytes": "1GiB"}
    with BlockManager(make_kv(), shared=tmp_path, **options) as cache:
        for start in range(0, 100, 20):
            assert cache.store(cache.bind(hashes[start : start + 20]), range(20)).wait() == 20
    with BlockManager(make_kv(), shared=tmp_path, **options) as cache:
        assert [cache.match(cache.bind(hashes[: start + 30])[start:]) for start in (90, 30, 0)] == [10, 30, 30]
        assert cache.match(hashes) == 100


@pytest.mark.parametrize(("packable", "ratio"), [(True, 0.77), (False, 1.025)])
def test_blocks_are_packed_if_they_can_be(tmp_path, replica, packable, ratio):
    replica(tmp_path, packable=packable).put(prompt(1, 128))
    assert bytes_in(tmp_path) == pytest.approx(128 * BLOCK_BYTES * ratio, rel=0.025) and len(objects(tmp_path)) == 2
    assert replica(tmp_path, packable=packable).get(prompt(1, 128)) == 128


@pytest.mark.parametrize(
    ("writers", "packable"), [((1, 1), True), ((2, 2), False), ((2, 2), True), ((8, 1), True)], ids=str
)
def test_a_rank_of_any_split_loads_what_another_split_wrote(tmp_path, replica, writers, packable):
    for rank in range(writers[0] * writers[1]):
        whole = replica(tmp_path, packable=packable)
        assert whole.match(prompt(1, 70)) == (70 if rank == 7 else 0), "a block that lacks a part is no hit"
        replica(tmp_path, tp=writers[0], pp=writers[1], rank=rank, packable=packable).put(prompt(1, 70))
    assert bytes_in(tmp_path) < 1.1 * 70 * BLOCK_BYTES, "ranks with equal heads store them once"
    for tp, pp, rank in [(1, 1, 0), (2, 1, 1), (1, 4, 2), (4, 2, 6), (8, 1, 3)]:
        assert replica(tmp_path, tp=tp, pp=pp, rank=rank, packable=packable).get(prompt(1, 70)) == 70


def test_other_models_weights_and_salts_share_nothing_and_an_update_deletes_nothing(url, replica):
    old, updated = replica(url), replica(url)
    old.put(prompt(1, 3))
    assert old.match(prompt(1, 3), "salt") == replica(url, model="other").match(prompt(1, 3)) == 0
    updated.cache.set_weight_version("v2")
    updated.version = "v2"
    assert (updated.get(prompt(1, 3)), updated.put(prompt(1, 2))) == (0, 2)
    assert (old.get(prompt(1, 3)), replica(url, weight_version="v2").get(prompt(1, 3))) == (3, 2)


def test_weights_without_a_name_leave_nothing(tmp_path, replica):
    unnamed = replica(tmp_path, weight_version=None, host_bytes="1MiB")
    assert unnamed.put(prompt(1, 3)) == 3 and not objects(tmp_path)


BRANCHES = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 13, 51, 64])), min_size=1, max_size=3)


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(0, 1), BRANCHES, st.sampled_from([0, 0, 1, 3, 70])), max_size=6), st.booleans())
def test_the_store_holds_exactly_the_blocks_that_were_offered(tmp_path_factory, shared_engine, stores, window):
    """Prompts branch anywhere, and are stored in pieces and with holes, by two replicas."""
    url, options = tmp_path_factory.mktemp("store"), {"engine": shared_engine, "blocks": 192}
    options["window"] = 2 * PAGE if window else None
    offered, prompts = set(), []
    with Replica(url, **options) as one, Replica(url, **options) as other, Replica(url, **options) as reader:
        for writer, branches, last in stores:
            prompts.append(pages := [choice for choice, length in branches for _ in range(length)])
            first = max(len(pages) - last, 0) if last else 0
            (one, other)[writer].put(tokens(pages), first=first)
            offered.update(tuple(pages[: row + 1]) for row in range(first, len(pages)))
        for pages in prompts:
            held = [tuple(pages[: row + 1]) in offered for row in range(len(pages))]
            assert reader.cache.contains(reader.cache.keys(tokens(pages))) == held
            hit = max(end for end in range(len(held) + 1) if all(held[max(end - 2, 0) * window : end]))
            assert reader.get(tokens(pages), check_last=2 if window else None) == hit
        assert one.stat("stored_blocks") + other.stat("stored_blocks") == len(offered)


@pytest.mark.parametrize("packable", [True, False])
def test_blocks_go_from_one_gpu_to_another(tmp_path, gpu, packable):  # noqa: F811
    with Replica(tmp_path, device=True, blocks=8, packable=packable) as writer:
        assert writer.put(prompt(1, 5)) == 5
    with Replica(tmp_path, device=True, blocks=8, packable=packable, tp=2, rank=1) as reader:
        assert reader.get(prompt(1, 5), by_layer=True) == 5


def test_a_request_far_larger_than_staging_moves_within_it(url, replica):
    with TransferEngine(staging_bytes="256KiB") as engine, replica(url, engine=engine) as small:
        assert small.put(prompt(1, 40)) == small.get(prompt(1, 40)) == 40
        assert resources_of(engine).staging.in_use == 0


def test_a_block_expires_for_everyone_and_its_bytes_go(tmp_path, replica):
    writer = replica(tmp_path)
    writer.put(prompt(1, 3), ttl=1.5), writer.put(prompt(2, 3), ttl=1.5), writer.put(prompt(2, 2), ttl=3600)
    promoting = replica(tmp_path, host_bytes="1MiB")
    began, loaded = time.monotonic(), promoting.get(prompt(1, 3))
    assert loaded == 3 or time.monotonic() - began > 0.5
    time.sleep(1.5)
    assert (promoting.get(prompt(1, 3)), replica(tmp_path).get(prompt(2, 3))) == (0, 2)
    until(lambda: len(objects(tmp_path)) == 1)


def test_a_longer_time_to_live_replaces_the_object(tmp_path, replica):
    writer = replica(tmp_path)
    for ttl, stored in [(1000, 3), (1100, 3), (5000, 6), (None, 9), (10, 9)]:
        writer.put(prompt(1, 3), ttl=ttl)
        assert (writer.stat("stored_blocks"), len(objects(tmp_path))) == (stored, 1)


def test_forget_deletes_a_tenant_under_any_model_weights_and_split_and_no_other(url, replica):
    old, half = replica(url, model="other", weight_version="v0"), replica(url, tp=2, rank=1)
    for each in (old, half):
        each.put(prompt(1, 70), "gone"), each.put(prompt(1, 70), "stays")
    replica(url).cache.forget(salt="gone")
    assert [each.get(prompt(1, 70), salt) for each in (old, half) for salt in ("gone", "stays")] == [0, 70, 0, 70]
    assert len(Objects(url).paths()) == 4


def test_objects_of_an_unknown_tenant_go_with_any_tenant_whatever_their_model(tmp_path, replica):
    other, maker = replica(tmp_path, model="other"), replica(tmp_path, model="other")
    other.cache.store(list(maker.compute(prompt(1, 3), "gone")), range(3)).wait(), other.cache.flush()
    assert objects(tmp_path)
    replica(tmp_path).cache.forget(salt="gone")
    assert not objects(tmp_path)


@pytest.mark.parametrize("packable", [True, False])
def test_an_object_has_nothing_of_what_was_in_staging_before(tmp_path, replica, packable):
    found = []
    for filler in (0, 255):
        with TransferEngine(staging_bytes="1MiB") as engine:
            resources_of(engine).staging.memory.array[:] = filler
            with replica(tmp_path / str(filler), engine=engine, packable=packable) as writer:
                writer.put(prompt(1, 3))
        found.append([path.read_bytes() for path in objects(tmp_path / str(filler))])
    assert found[0] == found[1] != []


def test_clear_deletes_the_bytes_of_its_own_model_only(tmp_path, replica):
    (other := replica(tmp_path, model="other")).put(prompt(1, 3))
    before, clearing = bytes_in(tmp_path), replica(tmp_path)
    replica(tmp_path).put(prompt(1, 70), "salt"), replica(tmp_path, weight_version="v2").put(prompt(1, 3))
    shutil.copy(found := objects(tmp_path)[-1], f"{found}.0123456789abcdef")  # As a killed writer leaves it.
    clearing.cache.clear(local=True)
    assert clearing.match(prompt(1, 70), "salt") == 70
    clearing.cache.clear()
    assert bytes_in(tmp_path) == before and other.get(prompt(1, 3)) == 3


@pytest.mark.parametrize(("mode", "due"), [(None, 0o600), (0o755, 0o600), (0o1777, 0o600), (0o2770, 0o660)])
def test_objects_are_private_unless_the_directory_is_its_groups(tmp_path, replica, mode, due):
    if mode is not None:
        (tmp_path / "store").mkdir(), (tmp_path / "store").chmod(mode)
    replica(tmp_path / "store").put(prompt(1, 1))
    assert stat.S_IMODE(objects(tmp_path)[0].stat().st_mode) == due


@pytest.mark.parametrize("spelling", ["file://{}/a%20b", "{}/a b/", " FILE://localhost{}/a%20b "])
def test_a_directory_has_several_spellings(tmp_path, replica, spelling):
    replica(spelling.format(tmp_path)).put(prompt(1, 1))
    assert objects(tmp_path / "a b")


@pytest.mark.parametrize(
    "bad",
    [
        "",
        "store",
        "file://host/x",
        "gs://b",
        "s3://",
        "s3://key:hunter2@b/x",
        "s3://b/x?secret=hunter2",
        "s3://b/../x",
        7,
    ],
)
def test_a_bad_address_is_refused_and_not_quoted(bad):
    with pytest.raises(ConfigError, match="shared") as error:
        Replica(bad)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(("given", "nbytes"), [(True, 0), (False, "1GiB"), (True, 5000), (True, "much")])
def test_a_store_needs_a_budget_with_room_for_a_block(tmp_path, given, nbytes):
    with pytest.raises(ConfigError, match="shared_bytes"):
        Replica(tmp_path / uuid.uuid4().hex if given else None, shared_bytes=nbytes)
    assert not os.listdir(tmp_path)


def write_golden(directory):
    for rank, packable in enumerate([True, False]):
        with Replica(directory, tp=4, rank=rank, packable=packable) as writer:
            writer.put(prompt(1, 2), "tenant"), writer.put(tokens(10_000, 7), "tenant")


def test_version_1_is_read_and_is_what_is_written(tmp_path, replica):
    shutil.copytree(GOLDEN, tmp_path / "old")
    for rank, packable in enumerate([True, False]):
        reader = replica(tmp_path / "old", tp=4, pp=2, rank=4 + rank, packable=packable)
        assert reader.get(prompt(1, 2), "tenant") == reader.get(tokens(10_000, 7), "tenant") == 2
    write_golden(tmp_path / "new")
    new, old = (
        {path.relative_to(top): path.read_bytes() for path in objects(top)} for top in (tmp_path / "new", GOLDEN)
    )
    assert new == old and len(old) == 4


def test_an_engines_weights_stay_out_of_the_store_for_as_long_as_they_have_no_name(tmp_path, replica):
    def version(weights):
        return DescribedVersion(f"hash of {weights}", {"weights": weights})

    cache = replica(tmp_path, host_bytes="1MiB", weight_version=version(private_name()))
    assert cache.put(prompt(1, 3)) == cache.get(prompt(1, 3)) == 3
    cache.cache.set_weight_version(version("an adapter"), partial=True)
    assert cache.put(prompt(1, 3)) == 3 and not objects(tmp_path)
    cache.cache.set_weight_version(version("named"))
    assert cache.put(prompt(1, 3)) == cache.stat("stored_blocks") == 3
