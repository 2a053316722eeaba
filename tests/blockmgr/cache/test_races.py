"""Calls that something else cuts into."""

from blockmgr import CapacityError, TransferEngine
from blockmgr.cache.naming import Naming
from blockmgr.cache.tiers.peer import members
from blockmgr.transfer.backends.ucx import PeerService
from tests.blockmgr.cache.rig import get, make_cache, make_kv, prompt, put


def test_a_store_is_void_if_the_weights_change_while_its_keys_are_read(monkeypatch):
    resolve = Naming.resolve

    def resolve_then_update(naming, keys):
        resolved = resolve(naming, keys)
        cache.set_weight_version(1)
        return resolved

    with make_cache(make_kv(), host=8) as cache:
        keys = cache.keys(prompt(1, 4))
        monkeypatch.setattr(Naming, "resolve", resolve_then_update)
        assert (put(cache, keys), cache.stats()["host_used_bytes"]) == (0, 0)


def test_blocks_that_could_not_be_lent_are_not_kept_for_the_peer(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise CapacityError("no room for a lease")

    monkeypatch.setattr(members, "PATIENCE_SECONDS", 60)
    monkeypatch.setattr(PeerService, "lease", refuse)
    with (
        TransferEngine() as engine,
        make_cache(make_kv(), host=4, registry=tmp_path, engine=engine) as owner,
        make_cache(make_kv(), registry=tmp_path, engine=engine) as reader,
    ):
        put(owner, keys := owner.keys(prompt(1, 4)))
        assert (reader.match(keys), get(reader, keys)) == (4, 0)
        assert put(owner, owner.keys(prompt(2, 4))) == 4
