"""A scheduler with no tensors, and ranks that agree."""

import os
import socket
import stat
import subprocess
import sys
from contextlib import ExitStack
from unittest import mock

import pytest
import torch.distributed as dist

from blockmgr import BlockManager, CacheClient, ClosedError, ConfigError, FormatError, LayerGroup, PeerError
from blockmgr.cache.scheduler import client as client_module
from blockmgr.cache.scheduler import messages
from blockmgr.runtime import rpc
from tests.blockmgr.cache.rig import PAGE, compute, get, holds, make_cache, make_kv, prompt, put, until
from tests.processes import Child

TOKENS = prompt(1, 6)


@pytest.fixture
def ranks(tmp_path_factory):
    """Two ranks, which hold 6 and 4 blocks of one prompt, and their addresses."""
    with ExitStack() as stack:
        caches = [stack.enter_context(make_cache(make_kv(), host=6, rank=rank, world_size=2)) for rank in (0, 1)]
        for cache, blocks in zip(caches, (6, 4), strict=True):
            put(cache, cache.keys(TOKENS)[:blocks])
        yield caches, [caches[0].serve(tmp_path_factory.mktemp("s") / "0"), caches[1].serve("tcp://127.0.0.1:0")]


def room(cache):
    """How many blocks are not pinned. Finding out evicts them."""
    return put(cache, cache.keys(prompt(9, 6)))


def test_a_hit_is_what_all_ranks_have_and_stays_pinned_until_each_loads_it(ranks):
    caches, addresses = ranks
    assert stat.S_IMODE(os.stat(addresses[0]).st_mode) == 0o600
    with CacheClient(addresses, timeout=60) as client:
        keys = client.keys(TOKENS, known=client.keys(TOKENS[:PAGE]))
        assert (client.block_tokens, client.match(keys, pin="r"), client.match(client.keys(TOKENS, salt="x"))) == (
            4,
            4,
            0,
        )
        for cache in caches:
            assert cache.bind(list(keys)) == cache.keys(TOKENS) != keys
            assert room(cache) == 2
            assert cache.load(list(keys[:4]), range(4), pin="r").wait() == 4
            assert holds(cache.groups[0].layout, cache.keys(TOKENS)[:4], range(4))
            assert room(cache) == 6


@pytest.mark.parametrize("end", [lambda client: client.unpin("r"), CacheClient.close])
def test_pins_end_with_the_request_or_the_connection(ranks, end):
    caches, addresses = ranks
    with CacheClient(addresses, timeout=60) as client:
        assert client.match(client.keys(TOKENS), pin="r") == 4
        end(client)
        until(lambda: [room(cache) for cache in caches] == [6, 6])
    with pytest.raises(ClosedError):
        client.match([])


def test_the_scheduler_follows_the_ranks_weights(ranks):
    caches, addresses = ranks
    with CacheClient(addresses, timeout=60) as client:
        before = client.bind(["a", "b"])
        caches[0].set_weight_version(7)
        during = client.bind(["a", "b"])
        caches[1].set_weight_version(7)
        after = client.bind(["a", "b"])
        assert [client.is_current(keys) for keys in (before, during, after)] == [False, False, True]
        for cache in caches:
            assert [cache.store(list(keys), [0, 1]).wait() for keys in (before, during, after)] == [0, 0, 2]
        assert [client.match(keys) for keys in (before, during, after, ["a", "b"])] == [0, 0, 2, 2]
        for cache in caches:
            cache.set_weight_version(8), cache.set_weight_version(7)
            assert [cache.store(keys, [0, 1]).wait() for keys in (list(after), cache.bind(["a", "b"]))] == [0, 2]
        assert (client.match(after), client.match(client.bind(["a", "b"]))) == (0, 2)
        client.clear()
        assert [cache.stats()["host_used_bytes"] for cache in caches] == [0, 0]


def test_a_scheduler_process_needs_no_torch(ranks):
    program = f"""
import sys, blockmgr
client = blockmgr.CacheClient({ranks[1]!r}, timeout=60)
print(client.match(client.keys({TOKENS})), "torch" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "4 False\n"


class Rank:
    def __init__(self, address):
        self.cache = make_cache(make_kv(), host=6)
        put(self.cache, self.cache.keys(TOKENS))
        self.cache.serve(address)

    def room(self):
        return room(self.cache)


def test_a_frozen_or_dead_rank_is_a_miss_until_it_is_back(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(client_module, "_RECONNECT_SECONDS", 0)
    address = tmp_path_factory.mktemp("s") / "rank"
    with Child(Rank, address) as rank, CacheClient(address, timeout=0.3) as client:
        keys = client.keys(TOKENS)
        rank.freeze()
        assert client.match(keys, pin="late") == client.match(keys) == 0 and client.keys(TOKENS) == keys
        rank.thaw()
        until(lambda: client.match(keys[:2]) == 2)
        rank.freeze(), client.lookup(keys, pin="answered"), rank.thaw()
        until(lambda: client.match(keys[:2]) == 2)
        rank.freeze(), client.match(keys), client.lookup(keys, pin="answered")
        with pytest.raises(PeerError, match="may still hold"):
            client.clear()
        client.unpin("answered"), rank.thaw()
        until(lambda: client.match(keys[:2]) == 2)
        assert rank.room() == 6
        rank.kill()
        assert client.match(keys) == 0
        with pytest.raises(PeerError, match="may still hold"):
            client.clear()
        with Child(Rank, address):
            until(lambda: client.match(keys) == 6)


def test_bad_addresses_and_messages_are_refused(ranks, tmp_path):
    caches, addresses = ranks
    for address in ("", "tcp://127.0.0.1", "http://127.0.0.1:1", "x" * 200, 5, *addresses):
        with pytest.raises(ConfigError):
            caches[0].serve(address)
    with pytest.raises(PeerError, match="does not answer"):
        CacheClient(tmp_path.parent / "nobody", connect_timeout=0)
    with make_cache(make_kv(), model="other") as other, pytest.raises(ConfigError, match="differ in model"):
        CacheClient([addresses[0], other.serve("tcp://127.0.0.1:0")])
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(addresses[0]), connection.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert connection.recv(1) == b""
    raw = rpc.BlockingConnection(addresses[0])
    for keys in (bytes(17), bytes(16 * messages.MAX_KEYS + 16), [1] * (2 << 20)):
        with pytest.raises(FormatError):
            raw.call(messages.Match(keys, None, True, b"")).wait(60)
    raw.close()
    with CacheClient(addresses, timeout=60) as client:
        with pytest.raises(ConfigError, match="own key"):
            client.match([1.5])
        assert client.match(client.keys(TOKENS)) == 4 and get(caches[0], caches[0].keys(TOKENS)) == 6


class WindowRank:
    """With a window of one block, rank 0 has hits of 2 and 6 keys, and rank 1 of 2 and 4."""

    def __init__(self, rank, path):
        kv, self.rank = make_kv(), rank
        options = {"model": "m", "disk_dir": path, "disk_bytes": "1MiB", "rank": rank, "world_size": 2}
        self.cache = BlockManager([LayerGroup(kv, window=PAGE)], **options)
        keys, ids = self.cache.keys(TOKENS), [row if row in (1, 5 - 2 * rank) else None for row in range(6)]
        compute(kv, keys, ids)
        self.cache.store(keys, ids).wait()

    def serve(self):
        return self.cache.serve("tcp://127.0.0.1:0")

    def agree(self, rendezvous):
        dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=self.rank, world_size=2)
        keys = self.cache.keys(TOKENS)
        hits = self.cache.match(keys), self.cache.match_ranks(keys)
        dist.destroy_process_group()
        return hits


def test_ranks_share_a_directory_and_agree_on_a_hit_that_each_of_them_has(tmp_path):
    with Child(WindowRank, 0, tmp_path) as first, Child(WindowRank, 1, tmp_path) as second:
        calls = [rank.start("agree", tmp_path / "rendezvous") for rank in (first, second)]
        assert [call.result() for call in calls] == [(6, 2), (4, 2)]
        with CacheClient([first.serve(), second.serve()], timeout=60) as client:
            assert client.match(client.keys(TOKENS)) == 2


def test_a_reply_that_ctrl_c_left_unread_never_answers_a_later_match(ranks, monkeypatch):
    with CacheClient(ranks[1], timeout=60) as client:
        keys = client.keys(TOKENS)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(rpc.PendingReply, "done", mock.Mock(side_effect=KeyboardInterrupt))
            client.match(keys[:1])
        until(lambda: client.match(keys[:3]))
        assert [client.match(keys[:count]) for count in (6, 2, 3)] == [4, 2, 3]
        assert ranks[0][1].stats()["matched_blocks"] == 1 + 3 + 4 + 2 + 3


def test_a_prompt_with_more_keys_than_a_message_holds_has_its_hit(ranks):
    with CacheClient(ranks[1], timeout=60) as client:
        keys = client.keys(TOKENS)
        assert client.match(keys + keys[-1:] * messages.MAX_KEYS) == 4


def test_a_socket_can_lie_in_a_deep_folder(ranks, tmp_path):
    (folder := tmp_path / ("a" * 150)).mkdir()
    with CacheClient(ranks[0][0].serve(folder / "rank"), timeout=60) as client:
        assert client.match(client.keys(TOKENS)) == 6


def test_a_lookup_says_not_yet_until_all_ranks_have_answered(ranks, tmp_path):
    with Child(Rank, tmp_path / "rank") as rank, CacheClient([tmp_path / "rank"], timeout=60) as client:
        keys = client.keys(TOKENS)
        rank.freeze()
        assert [client.lookup(keys, pin=pin) for pin in ("kept", "kept", "aborted")] == [None] * 3
        assert client.lookup(keys[:2], pin="kept") is None
        client.unpin("aborted")
        rank.thaw()
        hits = []
        until(lambda: hits.append(client.lookup(keys[:2], pin="kept")) or hits[-1] is not None)
        client.keys(TOKENS)  # The rank has now seen all that was sent before.
        assert (hits[-1], rank.room()) == (2, 4)
