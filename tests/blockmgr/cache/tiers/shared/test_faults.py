"""Damaged objects, stores that misbehave, and writers that die. `Replica.get` compares every block that it loads."""

import contextlib
import errno
import itertools
import json
import logging
import os
import random
import socket
import threading
import time
import traceback
import uuid
from types import SimpleNamespace

import pytest

from blockmgr import StorageError, TransferEngine
from blockmgr.cache.tiers.shared.objects import SlotFormat
from blockmgr.cli.main import main
from blockmgr.transfer.backends.cuda.backend import CudaBackend
from blockmgr.transfer.engine import resources_of
from tests.api.output import assert_promised
from tests.blockmgr.cache.rig import until
from tests.blockmgr.cache.tiers.shared.rig import (
    BLOCK_BYTES,
    Objects,
    Replica,
    bytes_in,
    objects,
    prompt,
    set_patience,
)
from tests.gpus import standin  # noqa: F401
from tests.processes import Child


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]


# What becomes of an object, given another of the same size.
DAMAGE = {
    "torn": lambda data, other: data[: len(data) // 2].ljust(len(data), b"\0"),
    "mixed": lambda data, other: data[:8192] + other[8192:],
    "truncated": lambda data, other: data[: len(data) // 2 + 1],
    "empty": lambda data, other: b"",
    "swapped": lambda data, other: other,
    "flipped": lambda data, other: flipped(data, 5000),
}


def test_a_damaged_object_is_a_miss_and_is_written_again(url, replica):
    writer, reader, stored = replica(url), replica(url), Objects(url)
    writer.put(prompt(2, 6))
    other = stored[stored.paths()[0]]
    writer.cache.clear()
    writer.put(prompt(1, 70))
    tail = stored.paths()[0]
    for name, damage in DAMAGE.items():
        corrupt, stored[tail] = reader.stat("corrupt_blocks"), damage(stored[tail], other)
        assert 64 <= reader.get(prompt(1, 70)) < 70 and reader.stat("corrupt_blocks") > corrupt, name
        assert tail not in stored.paths() and reader.stat("failures") == 0, name
        assert writer.put(prompt(1, 70)) == reader.get(prompt(1, 70)) == 70, name


def test_the_objects_of_two_ranks_cannot_be_swapped(tmp_path, replica):
    ranks = [replica(tmp_path, tp=2, rank=rank) for rank in range(2)]
    for rank in ranks:
        rank.put(prompt(1, 3))
    one, other = objects(tmp_path)
    data = one.read_bytes()
    one.write_bytes(other.read_bytes()), other.write_bytes(data)
    assert [rank.get(prompt(1, 3)) for rank in ranks] == [0, 0]


@pytest.mark.parametrize("packable", [True, False])
def test_no_flipped_bit_is_served(tmpfs, replica, packable):
    """A request that ends inside the object makes the reader trust its header too."""
    cache, rng = replica(tmpfs, packable=packable, blocks=2), random.Random(0)
    cache.put(prompt(1, 2))
    [path] = objects(tmpfs)
    data, caught = path.read_bytes(), 0
    for at in [*range(0, 2048, 256), *rng.sample(range(len(data)), 20), *range(16_380, 16_900, 40)]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(flipped(data, at))
        caught += cache.get(prompt(1, 1)) + cache.get(prompt(1, 2)) < 3
    assert caught >= 15 and cache.stat("failures") == 0


def test_an_object_that_vanishes_under_a_load_is_a_miss_and_no_fault(url, replica, monkeypatch):
    replica(url).put(prompt(1, 70))
    reader, stored = replica(url), Objects(url)
    reading = reader.cache._chain.tiers[0]._reader
    start = reading.start
    monkeypatch.setattr(reading, "start", lambda *load: stored.__delitem__(stored.paths()[0]) or start(*load))
    assert (reader.get(prompt(1, 70)), reader.stat("corrupt_blocks"), reader.stat("failures")) == (64, 0, 0)


def command(capsys, *arguments):
    status = main([*arguments, "--json"])
    assert_promised(f"{arguments[0]}-store", rows := json.loads(capsys.readouterr().out))
    return status, rows


def test_inspect_and_verify_take_the_url(url, replica, capsys):
    replica(url).put(prompt(1, 70), "a"), replica(url, weight_version="v2", tp=2, rank=1).put(prompt(1, 2))
    stored = Objects(url)
    status, rows = command(capsys, "inspect", url)
    assert sorted((row["model"], row["heads"], row["blocks"], row["objects"]) for row in rows) == [
        ("org/model", [0, 4], 70, 2),
        ("org/model", [2, 4], 2, 1),
    ]
    assert (status, sum(row["file_bytes"] for row in rows)) == (0, stored.nbytes())
    assert main(["verify", url]) == 0 and "All 72 blocks are sound" in capsys.readouterr().out
    small, tail, _ = stored.paths()
    stored[small], stored[tail] = stored[small][:-4096], flipped(stored[tail], 5000)
    for flags in ([], ["--repair"]):
        status, rows = command(capsys, "verify", url, *flags)
        assert (status, sum(row["corrupt"] for row in rows)) == (1, 8)
    assert command(capsys, "verify", url)[0] == 0 and len(stored.paths()) == 1


@pytest.mark.parametrize("name", ["v1", "it's", 'it\'s "é" \\', 7])
def test_inspect_shows_the_model_and_its_weight_version_as_they_were_given(tmp_path, replica, capsys, name):
    replica(tmp_path, model=str(name), weight_version=name).put(prompt(1, 1))
    (row,) = command(capsys, "inspect", str(tmp_path))[1]
    assert row["model"] == row["weights"] == str(name)


@pytest.mark.parametrize("refusal", [(503, "SlowDown"), (403, "AccessDenied"), (404, "NoSuchBucket"), (500, "Oops")])
def test_a_store_that_refuses_is_a_miss_behind_the_breaker_and_shows_no_credentials(
    s3, proxy, replica, refusal, caplog, capfd, monkeypatch
):
    monkeypatch.setattr("blockmgr.cache.breaker.FIRST_PAUSE_SECONDS", 60)
    caplog.set_level(logging.DEBUG)
    cache = replica(url := f"{s3}/{uuid.uuid4()}")
    cache.put(prompt(1, 3))
    proxy.refuse = lambda method: refusal
    assert cache.get(prompt(1, 3)) == cache.stat("available") == 0 and refusal[1] in caplog.text
    asked = len(proxy.requests)
    assert [cache.match(prompt(1, 3)), cache.put(prompt(2, 3)), len(proxy.requests)] == [0, 0, asked]
    with pytest.raises(StorageError, match=refusal[1]) as error:
        cache.cache.forget(salt="someone")
    assert main(["inspect", url]) != 0
    shown = caplog.text + "".join([*capfd.readouterr(), *traceback.format_exception(error.value)])
    assert not any(os.environ[name] in shown for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
    proxy.refuse, cache.cache._chain.tiers[0].breaker.retry_at = lambda method: None, 0
    assert cache.get(prompt(1, 3)) == 3


def test_a_full_bucket_still_gives_its_hits(s3, proxy, replica):
    cache = replica(f"{s3}/{uuid.uuid4()}")
    cache.put(prompt(1, 3))
    proxy.refuse = lambda method: (507, "XMinioStorageFull") if method == "PUT" else None
    assert (cache.put(prompt(2, 3)), cache.get(prompt(1, 3)), cache.get(prompt(2, 3))) == (0, 3, 0)
    assert cache.stat("failures")


def test_a_full_file_system_keeps_no_part_of_an_object_and_takes_stores_again(tmp_path, replica, monkeypatch):
    def write(fd, data, write=os.write):
        if len(data) < BLOCK_BYTES:
            return write(fd, data)
        write(fd, data[:4096])
        raise OSError(errno.ENOSPC, "No space left on device")

    cache = replica(tmp_path)
    cache.put(prompt(1, 3))
    before = bytes_in(tmp_path)
    with monkeypatch.context() as full:
        full.setattr(os, "write", write)
        assert (cache.put(prompt(2, 3)), cache.get(prompt(1, 3)), bytes_in(tmp_path)) == (0, 3, before)
    until(lambda: cache.put(prompt(2, 3)) == 3)


@pytest.mark.parametrize("absent", ["directory", "server", "bucket"])
def test_a_store_that_is_absent_gives_a_cold_start(s3, tmp_path, replica, monkeypatch, absent):
    (tmp_path / "file").touch()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if absent == "server":
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        url = {"directory": tmp_path / "file" / "store", "server": s3, "bucket": "s3://no-such-bucket"}[absent]
        cache = replica(url, host_bytes="1MiB")
        assert [cache.get(prompt(1, 3)), cache.put(prompt(1, 3)), cache.get(prompt(1, 3))] == [0, 3, 3]
        assert cache.cache.stats()["cold_starts"] == 1 and cache.stat("failures")


@pytest.mark.parametrize("half", ["AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"])
def test_without_whole_credentials_no_client_is_made_to_look_for_some(s3, replica, monkeypatch, caplog, half):
    made = []
    monkeypatch.setattr("obstore.store.S3Store", lambda *args, **options: made.append(args))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv(half, "x")
    assert replica(s3).get(prompt(1, 1)) == 0 and "no credentials" in caplog.text and not made


def test_a_store_that_hangs_holds_up_no_call_and_no_block(s3, proxy, replica, monkeypatch):
    """The proxy does not answer until the end, so each call that returns has given up by itself."""
    url = f"{s3}/{uuid.uuid4()}"
    looking, storing, loading, closing = (replica(url) for _ in range(4))
    for cache in (looking, storing, loading, closing):
        cache.put(prompt(1, 3))
    hang, released = set(), threading.Event()
    proxy.refuse = lambda method: (method in hang and released.wait() and None) or None
    reading = loading.cache._chain.tiers[0]._reader
    start = reading.start
    try:
        hang.add("PUT")
        set_patience(0.2, monkeypatch.setattr)
        storing.cache.store(storing.compute(prompt(2, 3)), range(3)).wait_released()
        storing.cache.flush()
        set_patience(60, monkeypatch.setattr)

        def hang_now(*load):
            hang.add("GET"), set_patience(0.2, monkeypatch.setattr)
            return start(*load)

        monkeypatch.setattr(reading, "start", hang_now)
        load = loading.cache.load(loading.cache.keys(prompt(1, 3)), range(3))
        load.wait_released()
        assert (load.wait(), looking.match(prompt(1, 3))) == (0, 0) and loading.stat("failures")
        closing.match(prompt(1, 3)), closing.close()
        loading.compute(prompt(3, 3))
        before = [view.clone() for view in loading._views()]
    finally:
        hang.clear(), released.set()
    set_patience(60, monkeypatch.setattr)
    until(lambda: looking.get(prompt(1, 3)) == 3 and resources_of(loading.cache._context.engine).staging.in_use == 0)
    assert all(map(lambda a, b: a.equal(b), before, loading._views())), "a late read wrote to the engine's blocks"


def test_a_directory_that_hangs_in_a_read_keeps_no_block(tmp_path, replica, monkeypatch):
    loading, released, copy_out = replica(tmp_path), threading.Event(), SlotFormat.copy_out
    loading.put(prompt(1, 3))
    monkeypatch.setattr(SlotFormat, "copy_out", lambda *read: released.wait() and copy_out(*read))
    reading = loading.cache._chain.tiers[0]._reader
    start = reading.start
    monkeypatch.setattr(reading, "start", lambda *load: set_patience(0.2, monkeypatch.setattr) or start(*load))
    try:
        load = loading.cache.load(loading.cache.keys(prompt(1, 3)), range(3))
        load.wait_released()
        assert load.wait() == 0 and loading.stat("failures")
        loading.compute(prompt(3, 3))
        before = [view.clone() for view in loading._views()]
    finally:
        released.set()
    until(lambda: resources_of(loading.cache._context.engine).staging.in_use == 0)
    assert all(map(lambda a, b: a.equal(b), before, loading._views())), "a late read wrote to the engine's blocks"


def test_a_load_that_waits_for_its_stream_does_not_count_against_the_store(tmp_path, standin, monkeypatch):  # noqa: F811
    with Replica(tmp_path, device=True, blocks=4) as replica:
        replica.put(prompt(1, 3))
        client, waits, wait = replica.cache._chain.tiers[0]._client, [], CudaBackend.wait_for_producer
        timed, thread = client._timed, threading.local()

        @contextlib.contextmanager
        def watched(nbytes=0):
            with timed(nbytes):
                thread.timed = True
                yield
                thread.timed = False

        monkeypatch.setattr(client, "_timed", watched)
        monkeypatch.setattr(CudaBackend, "wait_for_producer", lambda *load: waits.append(thread.timed) or wait(*load))
        assert replica.get(prompt(1, 3)) == 3 and waits == [False]


@pytest.mark.parametrize("cut", [1, 512, 4096, 5000])
def test_a_truncated_object_that_is_read_past_the_page_cache_is_a_miss(tmp_path, replica, cut):
    cache = replica(tmp_path)
    cache.put(prompt(1, 40))
    (path,) = objects(tmp_path)
    os.truncate(path, path.stat().st_size - cut)
    assert cache.get(prompt(1, 40)) == 0 and not cache.stat("failures") and not path.exists()


@pytest.mark.parametrize("step_bytes", [1, 3 * BLOCK_BYTES, 1 << 20])
def test_an_object_is_read_in_steps_of_any_size(tmp_path, replica, monkeypatch, step_bytes):
    cache = replica(tmp_path)
    monkeypatch.setattr(cache.cache._chain.tiers[0]._client, "step_bytes", step_bytes)
    cache.put(prompt(1, 70))
    assert [cache.get(prompt(1, blocks)) for blocks in (70, 11, 1)] == [70, 11, 1]


@contextlib.contextmanager
def held_up(cache, call):
    """The store's `call` is slow, but not late. The event says that one has begun."""
    client, begun, released = cache.cache._chain.tiers[-1]._client, threading.Event(), threading.Event()
    real = getattr(client, call)
    setattr(client, call, lambda *given: (begun.set(), released.wait(), real(*given)))
    try:
        yield begun
    finally:
        released.set()


def test_a_store_that_falls_behind_leaves_the_host_tier_its_room(tmp_path, replica):
    with TransferEngine(staging_bytes="256KiB") as engine, replica(tmp_path, engine=engine, host_bytes="1MiB") as cache:
        with held_up(cache, "put"):
            for seed in range(24):
                keys = cache.compute(prompt(seed, 8))
                assert cache.cache.store(keys, range(8)).wait(20) == 8
                assert cache.cache.stats()["host_stored_blocks"] == 8 * (seed + 1)
        cache.cache.flush()
        assert cache.cache.stats()["dropped_blocks"] == 8 * 24 - cache.stat("stored_blocks") > 0
        assert cache.put(prompt(23, 8)) == replica(tmp_path).get(prompt(23, 8)) == 8


def test_hits_that_outrun_their_marks_queue_no_work_ahead_of_a_deletion(tmp_path, replica):
    (cache := replica(tmp_path, host_bytes="1MiB")).put(prompt(1, 1))
    with held_up(cache, "mark") as begun:
        assert cache.get(prompt(1, 1)) == 1 and begun.wait(60)
        assert sum(cache.get(prompt(1, 1)) for _ in range(20)) == 20
        assert cache.cache._chain.tiers[-1]._upkeep.worker._unfinished <= 2


def test_a_lookup_costs_a_request_for_each_run_and_a_rank_reads_only_its_part(s3, proxy, replica, monkeypatch):
    url = f"{s3}/{uuid.uuid4()}"
    replica(url).put(prompt(1, 128))
    reader, stage = replica(url), replica(url, tp=4, rank=3)
    reader.cache.flush(), stage.cache.flush()
    monkeypatch.setattr("blockmgr.cache.tiers.shared.objects._GAP_BYTES", 0)  # These blocks are smaller than a gap.
    for request, hit, most in [(prompt(2, 1000), 0, 1), (prompt(1, 128), 128, 2), (prompt(1, 100), 100, 3)]:
        proxy.requests.clear()
        assert reader.match(request) == hit and len(proxy.requests) <= most
    proxy.sent = 0
    assert stage.get(prompt(1, 8)) == 8 and proxy.sent < 0.75 * 8 * BLOCK_BYTES


BUDGET = 4 << 20


class Writer:
    """Stores prompts that branch from a few common ones, and loads them, until it is killed."""

    def __init__(self, url, seed):
        set_patience(60)
        self.replica, self.rng = Replica(url, shared_bytes=BUDGET, blocks=24), random.Random(seed)

    def work(self, steps=None):
        for _ in itertools.islice(itertools.count(), steps):
            self.replica.cache.store(keys := self.replica.compute(request(self.rng)), range(len(keys))).wait()
            self.replica.get(request(self.rng))
        return self.replica.stat("corrupt_blocks") + self.replica.stat("failures")


def request(rng):
    return prompt(rng.randrange(3), 4) + prompt(rng.randrange(40), rng.randrange(20))


@pytest.mark.parametrize(
    ("url", "kills"),
    [("file", 8), *(pytest.param(kind, 12, marks=pytest.mark.sweep) for kind in ("file", "tmpfs", "s3"))],
    indirect=["url"],
)
def test_eight_writers_are_killed_while_they_write_and_collect_under_a_reader(url, kills, replica, capsys):
    def start(seed):
        return Child(Writer, url, seed)

    reader, rng, hits = replica(url, shared_bytes=BUDGET), random.Random(0), 0
    writers = [start(seed) for seed in range(8)]
    try:
        for writer in writers:
            writer.start("work", 2)
        for writer in writers:
            assert writer.result() == 0
            writer.start("work")
        for seed in range(8, 8 + kills):
            hits += sum(reader.get(request(rng)) for _ in range(2))
            (victim := writers.pop(0))._pipe.poll() and victim.result()  # It has ended only if it found a fault.
            victim.kill()
            if seed < kills:
                writers.append(start(seed))
                assert writers[-1].work(1) == 0
                writers[-1].start("work")
            time.sleep(rng.uniform(0, 0.02))
    finally:
        for writer in writers:
            writer.kill()
    assert hits and reader.stat("corrupt_blocks") == reader.stat("failures") == 0
    status, rows = command(capsys, "verify", url)
    assert status == 0 and 0 < rows[0]["file_bytes"] <= 1.25 * BUDGET
    reader.cache.clear()
    assert Objects(url).nbytes() == 0


@pytest.mark.parametrize("meanwhile", ["nothing", "a write", "a collection"])
def test_a_deletion_fails_while_the_stores_mount_is_missing(tmp_path, replica, monkeypatch, meanwhile):
    mounts = [mount := SimpleNamespace(mountpoint=str(tmp_path / "mount"), fstype="nfs")]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    cache = replica(tmp_path / "mount" / "kv")
    cache.cache.clear()  # An empty store is not a missing one.
    cache.put(prompt(1, 3), "tenant")
    (tmp_path / "mount").rename(tmp_path / "away")
    if meanwhile != "nothing":
        mounts.clear()
        cache.put(prompt(2, 3)) if meanwhile == "a write" else cache.cache._chain.tiers[0]._upkeep._collect_if_due()
        assert not (tmp_path / "mount").exists()
    for delete in (cache.cache.clear, lambda: cache.cache.forget(salt="tenant")):
        with pytest.raises(StorageError, match="could not be deleted"):
            delete()
    (tmp_path / "away").rename(tmp_path / "mount")
    mounts[:] = [mount]
    assert objects(tmp_path)
    cache.cache.forget(salt="tenant")
    assert not objects(tmp_path)
