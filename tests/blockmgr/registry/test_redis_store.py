import logging
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import redis

from blockmgr.errors import ConfigError, RegistryError, UnavailableError
from blockmgr.registry import Registry, entry
from blockmgr.registry.url import parse
from tests.redis_server import RedisServer, redis_server  # noqa: F401

PASSWORD = "hunter2 /@#?&%+"
COMMANDS = [f"+{name}" for name in "ping select set getrange pexpire scan del publish subscribe".split()]  # noqa: SIM905


def failure(kind, call, *arguments):
    """The whole traceback, as a log would show it."""
    with pytest.raises(kind) as caught:
        call(*arguments)
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("tls", [False, True])
def test_a_password_is_needed_and_never_shown(tmp_path, caplog, tls):
    caplog.set_level(logging.DEBUG)
    with RedisServer(tmp_path, password=PASSWORD, tls=tls) as server, Registry(server.url) as registry:
        registry.keep("a", b"1")
        assert registry.wait("a", timeout=60) == b"1"
        shown = [repr(registry), registry.url, failure(RegistryError, Registry, server.url.replace("%2B", "x"))]
        assert "refused the user or password" in shown[-1]
        server.stop()
        shown.append(failure(RegistryError, registry.get, "a"))
    assert "left to expire" in caplog.text
    assert "hunter2" not in "".join([*shown, caplog.text])


def test_a_server_that_quotes_the_password_back_does_not_leak_it(tmp_path):
    with RedisServer(tmp_path, arguments=["--rename-command", "AUTH", ""]) as server:
        url = server.url.replace("//", f"//:{'hunter2' * 40}@")
        assert "hunter2" not in failure(RegistryError, Registry, url)


def test_a_user_with_a_password_file_and_no_channels_can_work(tmp_path, connect):
    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbfhunter2\r\n")
    user = ["--user", "worker", "on", ">hunter2", "~blockmgr:*", "resetchannels", *COMMANDS]
    with RedisServer(tmp_path, arguments=user) as server:
        registry = connect(f"{server.url}?username=worker&password_file={tmp_path}/secret")
        registry.keep("a", b"1")
        assert registry.names() == ["a"]
        assert [registry.wait(name, timeout=0.05) for name in "ab"] == [b"1", None]


def test_tls_checks_the_certificate_and_the_host_name(tmp_path):
    with RedisServer(tmp_path, tls=True) as server:
        for url in (server.url.partition("?")[0], server.url.replace("127.0.0.1", "localhost")):
            with pytest.raises(RegistryError, match="certificate verify failed"):
                Registry(url)


def test_a_frozen_server_gives_an_error_and_is_used_again_once_it_thaws(redis_server, connect):  # noqa: F811
    registry = connect(redis_server.url + "?socket_timeout=1")
    registry.put("a", b"1")
    registry.put("b", b"2")
    redis_server.freeze()
    with pytest.raises(RegistryError, match="cannot be reached"):
        registry.wait("a", timeout=0.01)
    redis_server.thaw()
    assert registry.wait("b", timeout=60) == b"2"


def test_a_server_restored_from_an_old_snapshot_is_brought_up_to_date(redis_server, connect):  # noqa: F811
    registry = connect(redis_server.url)
    registry.keep("peer", b"old", ttl=1000)
    with redis.Redis("127.0.0.1", redis_server.port) as raw:
        raw.save()
    registry.keep("peer", b"new", ttl=1000)
    redis_server.restart()
    assert registry.wait("peer", unlike=b"old", timeout=60) == b"new"


def test_a_full_server_refuses_with_a_typed_error(tmp_path, connect):
    with RedisServer(tmp_path, arguments=["--maxmemory", "1"]) as server, pytest.raises(RegistryError, match="memory"):
        connect(server.url).put("a", b"1")


def test_a_cluster_is_refused(tmp_path):
    arguments = ["--cluster-enabled", "yes"]
    with RedisServer(tmp_path, arguments=arguments) as server, pytest.raises(RegistryError, match="cluster mode"):
        Registry(server.url)


def test_a_server_that_evicts_is_warned_of(tmp_path, connect, caplog):
    with RedisServer(tmp_path, arguments=["--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru"]) as server:
        connect(server.url)
    assert "allkeys-lru" in caplog.text


def test_a_primary_that_became_a_replica_is_connected_to_afresh(redis_server, tmp_path, connect):  # noqa: F811
    registry = connect(redis_server.url)
    with RedisServer(tmp_path / "other") as other, redis.Redis("127.0.0.1", redis_server.port) as raw:
        raw.slaveof("127.0.0.1", other.port)
        with pytest.raises(RegistryError, match="replica"):
            registry.put("a", b"1")
        raw.slaveof()
        before = raw.info()["total_connections_received"]
        registry.put("a", b"1")
        assert raw.info()["total_connections_received"] == before + 1


def test_more_threads_than_redis_pys_pool_holds_may_call_at_once(redis_server, connect, eventually):  # noqa: F811
    registry = connect(redis_server.url + "?socket_timeout=60")
    with ThreadPoolExecutor(110) as pool:
        redis_server.freeze()
        calls = [pool.submit(registry.get, "a") for _ in range(110)]
        eventually(lambda: len(registry._store._client.connection_pool._in_use_connections) == 110)
        redis_server.thaw()
        assert [call.result() for call in calls] == [None] * 110


def test_the_reply_to_a_call_that_ctrl_c_cut_short_reaches_no_other(redis_server, connect, monkeypatch):  # noqa: F811
    registry = connect(redis_server.url)
    registry.put("a", b"1")
    registry.put("b", b"2")
    with monkeypatch.context() as patch:
        patch.setattr(redis.client.Pipeline, "parse_response", mock.Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            registry.get("a")
    monkeypatch.setattr(redis.Connection, "can_read", lambda *_, **__: False)  # As if the reply were still on its way.
    assert registry.get("b") == b"2"


def test_a_missing_client_names_the_extra(redis_server, monkeypatch):  # noqa: F811
    monkeypatch.setitem(sys.modules, "redis.connection", None)
    with pytest.raises(UnavailableError, match=r"blockmgr\[redis\]"):
        Registry(redis_server.url)


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2",
        "redis://:hunter2/x@127.0.0.1",
        "redis://user:12/hunter2@127.0.0.1",
        "redis://user:12?password=hunter2@127.0.0.1",
        "redis://user:12#hunter2@127.0.0.1",
        "redis://:hunter2@[::1",
        "redis://:hunter2@127.0.0.1:99999",
        "redis://127.0.0.1?password=a&hunter2",
        "redis://:hunter2@127.0.0.1?socket_timeout=0",
        "redis://:hunter2@127.0.0.1?ssl_ca_certs=ca.pem",
        "rediss://:hunter2@127.0.0.1?ssl_ca_certs=/no/such.pem",
        "redis://127.0.0.1?password_file=hunter2",
        "reds://:hunter2@127.0.0.1",
        ":hunter2@127.0.0.1",
        "file://relative/path",
        b"redis://:hunter2@127.0.0.1",
        "",
    ],
)
def test_a_bad_address_is_refused_without_quoting_it(url):
    assert "hunter2" not in failure(ConfigError, parse, url)


def test_an_address_gives_the_clients_arguments():
    options = parse(" Valkeys://me:a%2Fb@[::1]:7000/3?socket_timeout=2 ")
    expected = {"host": "::1", "port": 7000, "db": 3, "username": "me", "password": "a/b", "ssl": True}
    assert options.items() >= (expected | {"socket_timeout": 2, "socket_connect_timeout": 2}).items()
    assert parse("redis://127.0.0.1?password=a+b%26&username=me")["password"] == "a+b&"


def test_one_scan_finds_the_entries_of_the_last_release_and_no_listing_scans_again(redis_server, connect):  # noqa: F811
    with redis.Redis("127.0.0.1", redis_server.port) as raw:
        raw.mset({f"foreign:{n}": b"" for n in range(100_000)})
        raw.set(b"blockmgr:old/a", entry.encode("old/a", b"1", b"12345678", 3, 0).data)
        first = connect(redis_server.url)
        first.put("new/a", b"2")
        assert first.items() == {"new/a": b"2", "old/a": b"1"}
        raw.config_resetstat()
        second = connect(redis_server.url)
        second.keep("new/b", b"3")
        first.delete("new/a")
        assert second.wait_until(lambda: second.names("none/") or None, timeout=0.05) is None
        assert (first.names("new/"), second.names("old/")) == (["new/b"], ["old/a"])
        assert "cmdstat_scan" not in raw.info("commandstats")


def test_names_that_nobody_lists_leave_the_index(redis_server, connect, eventually):  # noqa: F811
    registry = connect(redis_server.url)
    registry.put("short", b"", ttl=0.01)
    eventually(lambda: registry.get("short") is None)
    connect(redis_server.url).put("long", b"")
    with redis.Redis("127.0.0.1", redis_server.port) as raw:
        assert raw.zrange(b"blockmgr:\xffnames", 0, -1) == [b"long"]
