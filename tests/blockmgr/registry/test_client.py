"""What holds for every kind of registry."""

import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from blockmgr.errors import ClosedError, ConfigError
from blockmgr.registry import Registry, client, keeper
from blockmgr.registry.entry import MAX_NAME_BYTES, MAX_VALUE_BYTES
from tests.redis_server import RedisServer


@pytest.fixture(params=["file", "redis"])
def place(request, tmp_path):
    if request.param == "file":
        yield SimpleNamespace(url=(tmp_path / "r").as_uri(), wipe=lambda: shutil.move(tmp_path / "r", tmp_path / "old"))
    else:
        with RedisServer(tmp_path) as server:
            yield SimpleNamespace(url=server.url, wipe=server.restart)


PIECES = ["a", "A", "/", "../", ".", "*", "?", "[a]", "\\", "%", "+", "#", "\0", "\n", "é", "\ud800", "長" * 120]
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map("".join)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.lists(st.tuples(texts, st.none() | st.binary(max_size=8)), max_size=12), texts)
def test_a_registry_is_a_dictionary_whatever_the_names(place, steps, prefix):
    with Registry(place.url) as registry:
        registry.delete(*registry.names())
        model = {}
        for name, value in steps:
            if value is None:
                registry.delete(name)
                model.pop(name, None)
            else:
                registry.put(name, value)
                model[name] = value
        assert registry.get_many([name for name, _ in steps]) == [model.get(name) for name, _ in steps]
        for start in ["", prefix, *(name[:-1] for name in model)]:
            assert list(registry.items(start).items()) == sorted(i for i in model.items() if i[0].startswith(start))


def test_long_names_and_large_values_arrive_whole(place, connect):
    values = {"n" * MAX_NAME_BYTES: b"", "table": os.urandom(8 << 20)}
    for name, value in values.items():
        connect(place.url).put(name, value)
    assert connect(place.url).items() == values


def test_bad_arguments_are_refused_and_write_nothing(place, connect):
    registry = connect(place.url)
    for call, message in [
        (lambda: registry.put("", b""), "non-empty"),
        (lambda: registry.put("n" * (MAX_NAME_BYTES + 1), b""), "longer than"),
        (lambda: registry.put("bad", "text"), "encode it"),
        (lambda: registry.put("big", bytes(MAX_VALUE_BYTES + 1)), "split it"),
        (lambda: registry.put("a", b"", ttl=0), "ttl is 0"),
        (lambda: registry.keep("a", b"", ttl=float("nan")), "ttl is nan"),
        (lambda: registry.get_many("abc"), "list of names"),
        (lambda: registry.wait("a", timeout=None), "timeout is None"),
    ]:
        with pytest.raises(ConfigError, match=message):
            call()
    assert registry.names() == []


def test_an_entry_expires(place, connect, eventually):
    registry = connect(place.url)
    registry.put("short", b"1", ttl=0.02)
    registry.put("long", b"2", ttl=1000)
    eventually(lambda: registry.get("short") is None)
    assert registry.names() == ["long"]


def test_a_reader_never_sees_half_a_value(place, connect):
    writer, reader = connect(place.url), connect(place.url)
    values = [bytes([n]) * (200_000 + n) for n in range(40)]
    writer.put("a", values[0])
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [writer.put("a", value) for value in values])
        while not writing.done():
            assert reader.get("a") in values
    assert reader.get("a") == values[-1]


def test_a_wait_is_woken_by_the_change_itself(place, connect, monkeypatch):
    monkeypatch.setattr(client, "_POLL_SECONDS", (1000, 1000))
    ping, pong = connect(place.url), connect(place.url)
    name = "a" + "長" * 200  # A notice cuts it inside a character.

    def answer():
        value = None
        for _ in range(20):
            value = pong.wait(name, unlike=value, timeout=1000)
            pong.put("other", b"")
            pong.put("reply/" + value.decode(), value)

    with ThreadPoolExecutor(1) as pool:
        answering = pool.submit(answer)
        for n in range(20):
            ping.put(name, b"%d" % n)
            assert ping.wait(f"reply/{n}", timeout=1000) == b"%d" % n
        answering.result()
        gone = pool.submit(pong.wait_until, lambda: pong.get("other") is None, prefix="oth", timeout=1000)
        ping.delete("other")
        assert gone.result() is True


def test_a_wait_ends_at_its_deadline(place, connect):
    registry = connect(place.url)
    registry.put("rank/0", b"")
    assert registry.wait("rank/1", timeout=0.02) is None
    assert registry.wait("rank/0", timeout=0) == b""
    assert registry.wait("rank/0", unlike=b"", timeout=0) is None


def test_closing_ends_a_wait_and_frees_threads_and_descriptors(place):
    before = threading.active_count(), psutil.Process().num_fds()
    registry = Registry(place.url)
    registry.keep("a", b"1")
    started = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(registry.wait_until, started.set, timeout=1000)
        started.wait()
        registry.close()
        with pytest.raises(ClosedError):
            waiting.result()
    assert threading.active_count() <= before[0] and psutil.Process().num_fds() <= before[1]


def test_a_kept_entry_refills_a_wiped_registry_and_a_wait_outlasts_the_wipe(place, connect):
    owner, reader = connect(place.url), connect(place.url)
    owner.keep("peer", b"old", ttl=0.4)
    owner.keep("peer", b"new", ttl=0.4)
    owner.keep("withdrawn", b"", ttl=0.4)
    owner.delete("withdrawn")
    owner.put("plain", b"")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(reader.wait, "later", timeout=60)
        place.wipe()
        assert reader.wait("peer", timeout=60) == b"new"
        assert reader.get_many(["withdrawn", "plain"]) == [None, None]
        owner.put("later", b"1")
        assert waiting.result() == b"1"


@pytest.mark.parametrize("skew", [0, -3600], ids=["same-clock", "slow-clock"])
def test_the_later_of_two_live_owners_has_the_name_after_a_wipe(place, connect, monkeypatch, skew):
    old, new, now = connect(place.url), connect(place.url), time.time_ns
    old.keep("peer", b"old", ttl=1000)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: now() + skew * 10**9)
        new.keep("peer", b"new", ttl=0.4)
    with new._keeper._lock:  # The earlier owner wins the race.
        place.wipe()
        old._keeper._replaced.clear()
        old._keeper._wake.ring()
        assert old.wait("peer", timeout=60) == b"old"
    assert old.wait("peer", unlike=b"old", timeout=60) == b"new"


def test_an_owner_that_was_replaced_refills_only_after_its_successors_turn(place, connect, monkeypatch, eventually):
    monkeypatch.setattr(keeper, "_HEAD_START_SECONDS", 1000)
    old, new = connect(place.url), connect(place.url)
    old.keep("peer", b"old", ttl=0.1)
    old.keep("own", b"old", ttl=0.1)
    new.put("peer", b"new")
    eventually(lambda: old._keeper._replaced)
    place.wipe()
    assert new.wait("own", timeout=60) == b"old" and new.get("peer") is None
    monkeypatch.setattr(keeper, "_HEAD_START_SECONDS", 0)
    assert new.wait("peer", timeout=60) == b"old"


def test_a_refill_does_not_overwrite_what_was_put_just_after_the_entry_was_missed(place, connect, monkeypatch):
    owner, other = connect(place.url), connect(place.url)
    owner.keep("peer", b"old", ttl=1000)
    headers, overtaken = owner._keeper._headers, threading.Event()

    def look_and_be_overtaken(names):
        if (found := headers(names)) == [None]:
            other.put("peer", b"new")
            overtaken.set()
        return found

    with owner._keeper._lock:
        monkeypatch.setattr(owner._keeper, "_headers", look_and_be_overtaken)
        other.delete("peer")
    owner._keeper._wake.ring()
    assert overtaken.wait(60)
    with owner._keeper._lock:
        assert other.get("peer") == b"new"


def test_ctrl_c_ends_a_wait_and_a_process_exits_with_a_wait_in_flight(place):
    code = """if True:
        import signal, sys, threading, blockmgr.registry as r
        registry = r.Registry(sys.argv[1])
        registry.keep("peer", b"1")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
            registry.wait("never", timeout=1000)
        except KeyboardInterrupt:
            print(registry.wait("peer", timeout=60), len(registry._waiters))
        threading.Thread(target=registry.wait, args=("never",), kwargs={"timeout": 1000}, daemon=True).start()
    """
    ended = subprocess.run([sys.executable, "-c", code, place.url], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "b'1' 0\n", "")


def test_a_kept_entry_outlives_its_ttl_but_not_its_owner(place, connect, eventually):
    code = "import sys, blockmgr.registry as r; r.Registry(sys.argv[1]).keep('peer', b'1', ttl=0.2); sys.stdin.read()"
    registry = connect(place.url)
    with subprocess.Popen([sys.executable, "-c", code, place.url], stdin=subprocess.PIPE) as owner:
        assert registry.wait("peer", timeout=60) == b"1"
        time.sleep(0.3)
        assert registry.wait("peer", timeout=60) == b"1"
        owner.kill()
    eventually(lambda: registry.get("peer") is None)


def test_closing_removes_kept_entries_but_not_a_successors(place, connect):
    old, new = connect(place.url), connect(place.url)
    old.keep("shared", b"old", ttl=1000)
    old.keep("own", b"old", ttl=1000)
    new.put("shared", b"new")
    old.close()
    assert new.items() == {"shared": b"new"}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_use_or_close_its_parents_registry(place, connect):
    registry = connect(place.url)
    registry.keep("peer", b"1", ttl=1000)
    if (child := os.fork()) == 0:
        try:
            registry.close()
            registry.get("peer")
        except ClosedError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert registry.get("peer") == b"1"
