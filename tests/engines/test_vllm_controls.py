"""What requests and operators ask of the cache, under vLLM's own scheduler."""

import json
import time
from pathlib import Path

import pytest
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.lora.request import LoRARequest
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from blockmgr.cli.main import main
from blockmgr.integrations.vllm import leases
from blockmgr.integrations.vllm.journal import HashJournal
from tests.engines.driver import Engine
from tests.engines.layers import DENSE, HOST, MODELS, PROMPT, disk
from tests.tiny_models import tokens

SMALL = {"host_bytes": "500KiB", "keep_share": 0.5, "eviction": "lru"}  # About 40 blocks.
EVENTS = {"kv_events_config": KVEventsConfig(enable_kv_cache_events=True, publisher="null")}


def fields(given):
    return {"extra_args": {"kv_transfer_params": given}}


def hint(kind, **payload):
    return {"kv_hints": KvHintsEnvelope("0.1", "message", [KvHintAction("action", kind, "1.0", payload)])}


def store(path):
    return HOST | {"shared": f"file://{path}", "shared_bytes": "64MiB"}


def later(monkeypatch, seconds):
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + seconds)


def flood(engine, **request):
    for seed in range(100, 107):
        engine.run(tokens(135, seed), **request)
    engine.forget()


def test_a_request_says_how_much_of_it_is_stored(llama):
    asked = [
        (fields({"max_offload_tokens": 0}), 0),
        (fields({"max_offload_tokens": 50}), 48),
        (fields({"lmcache.max_offload_tokens": 32}), 32),
        (fields({"lmcache.skip_save": True}), 0),
        (fields({"lmcache.skip_save": False, "max_offload_tokens": None, "other": 1}), 128),
        (fields({"lmcache.tag.user": "a"}), 0),
        (fields({"blockmgr.ttl": 0}), 0),
        (hint("cpu.invalidate", scope="request"), 0),
        *((fields(wrong), 0) for wrong in ({"max_offload_tokens": "0"}, {"blockmgr.ttl": "1h"}, {"blockmgr.tll": 1})),
        *((fields(wrong), 0) for wrong in ({"blockmgr_ttl": 0}, {"blockmgr": {"ttl": 0}})),
    ]
    with Engine(llama, DENSE, extra=HOST) as engine:
        for seed, (request, hit) in enumerate(asked):
            engine.run(tokens(135, seed), 20, **request)
            engine.forget()
            assert engine.run(tokens(135, seed)) == hit, request


@pytest.mark.parametrize("specs", [DENSE, MODELS["sliding and full"]], ids=["dense", "sliding and full"])
def test_a_request_says_how_much_of_it_is_loaded_and_from_where(llama, specs, tmp_path):
    with Engine(llama, specs, blocks=80, extra=disk(tmp_path)) as engine:
        engine.run(PROMPT)
    asked = [
        ({"max_load_tokens": 0}, 0),
        ({"lmcache.skip_load": True}, 0),
        ({"kv_load_tiers": []}, 0),
        ({"kv_load_tiers": [{"medium": "cpu"}, {"locality": "REMOTE"}]}, 0),
        ({"max_load_tokens": 40}, 32),
        ({"kv_load_tiers": [{"medium": "CPU"}]}, 32),
        ({"kv_load_tiers": [{"medium": "CPU"}, {"medium": "STORAGE"}]}, 128),
    ]
    with Engine(llama, specs, blocks=80, extra=disk(tmp_path) | HOST) as engine:
        for given, hit in asked:
            assert engine.run(PROMPT, **fields(given | {"max_offload_tokens": 0})) == hit, given
            engine.forget()


def test_blocks_live_as_long_as_their_request_or_the_default_says(llama, monkeypatch):
    with Engine(llama, DENSE, extra=HOST | {"ttl": 1000}) as engine:
        for seed, given in enumerate([{"blockmgr.ttl": 100}, {}, {}, {"blockmgr.ttl": 5000}]):
            engine.run(tokens(135, seed), **fields(given))
        engine.forget()
        later(monkeypatch, 500)
        assert [engine.run(tokens(135, seed)) for seed in (0, 1)] == [0, 128]
        later(monkeypatch, 1000)
        assert [engine.run(tokens(135, seed)) for seed in (2, 3)] == [0, 128]


def test_a_kept_prefix_outlasts_a_flood_until_the_operator_lets_it_go(llama, tmp_path):
    with Engine(llama, DENSE, extra=SMALL | {"control": str(tmp_path)}) as engine:
        engine.run(PROMPT)
        engine.run(PROMPT, **fields({"blockmgr.keep": 70}))  # vLLM's own cache has it.
        engine.run(tokens(135, 1), **fields({"blockmgr.keep": True}))
        flood(engine)
        assert [engine.run(PROMPT), engine.run(tokens(135, 1))] == [64, 128]
        assert main(["control", str(tmp_path), "--unkeep"]) == 0
        flood(engine)
        assert engine.run(PROMPT) == 0


def test_one_tenant_takes_no_more_than_its_share(llama):
    with Engine(llama, DENSE, extra=SMALL | {"tenant_share": 0.5}) as engine:
        engine.run(PROMPT, cache_salt="quiet")
        flood(engine, cache_salt="loud")
        assert engine.run(PROMPT, cache_salt="quiet") == 128


@pytest.mark.parametrize("end", ["released", "expired"])
def test_a_hint_retains_a_sessions_blocks_for_a_while(llama, end, monkeypatch):
    with Engine(llama, DENSE, extra=SMALL) as engine:
        for seed in range(4):  # The share has room for two and a half.
            engine.run(tokens(135, seed), session_id=f"session {seed}", **hint("cpu.retain", ttl_s=600))
        flood(engine)
        quiet = fields({"max_offload_tokens": 0})
        assert [engine.run(tokens(135, seed), **quiet) for seed in (0, 1, 3)] == [128, 128, 0]
        if end == "released":
            engine.run([1], **hint("cpu.release", lease_id="session 0"))
        else:
            monkeypatch.setattr(leases.time, "monotonic", lambda real=time.monotonic: real() + 601)
        flood(engine)
        assert engine.run(tokens(135, 0)) == 0


def test_an_invalidated_lease_loses_the_blocks_that_nothing_else_holds(llama, tmp_path):
    prompts = {"alone": tokens(135, 1), "shares": PROMPT, "kept": tokens(135, 2), "unnamed": tokens(135, 3)}
    with Engine(llama, DENSE, extra=HOST | disk(tmp_path)) as engine:
        engine.run(PROMPT[:70], **hint("cpu.retain", lease_id="other"))
        engine.run(prompts["kept"], **fields({"blockmgr.keep": 32}))
        for lease, prompt in prompts.items():
            engine.run(prompt, **hint("cpu.retain", lease_id=lease))
        engine.workers[0]._worker.manager.flush()
        for lease in ("alone", "shares", "kept"):
            engine.run([1], **hint("cpu.invalidate", lease_id=lease))
        engine.run([1], session_id="unnamed", **hint("cpu.invalidate"))
        engine.forget()
        assert [engine.run(prompt) for prompt in prompts.values()] == [0, 64, 32, 128]
        engine.workers[0]._worker.manager.check_integrity()


@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapping steps"])
@pytest.mark.parametrize("order", [["--forget", "gone"], ["--clear"]], ids=["forget", "clear"])
def test_a_forgotten_tenant_is_neither_served_nor_stored_again(llama, order, overlap, tmp_path):
    options = disk(tmp_path / "disk") | store(tmp_path / "store") | {"control": str(tmp_path / "control")}
    with Engine(llama, DENSE, ranks=2, blocks=80, overlap=overlap, extra=options) as engine:
        for salt in ("gone", "stays", None):
            engine.run(PROMPT, cache_salt=salt)
        running = engine.admit(tokens(150, 1), 40, cache_salt="gone")
        queued = engine.add(tokens(135, 2), cache_salt="gone")
        assert main(["control", options["control"], *order]) == 0
        assert engine.run(PROMPT, cache_salt="gone") == 0
        for request in (running, queued):
            assert engine.run(request.all_token_ids, cache_salt="gone", **fields({"blockmgr.ttl": 0})) == 0
        for worker in engine.workers:
            worker._worker.manager.flush()
            assert worker._worker.manager.stats()["host_used_bytes"] == (8 if order == ["--clear"] else 24) * 3 * 4096
        assert {engine.run(PROMPT, cache_salt=salt) for salt in ("stays", None)} == {0 if order == ["--clear"] else 128}
        engine.forget()
        assert engine.run(PROMPT, cache_salt="gone") == 128  # The request that came afterwards has stored it.
    assert main(["control", options["control"], *order]) == 1


def test_a_server_follows_a_forget_that_a_peer_was_told(llama, tmp_path):
    options = HOST | {"registry": str(tmp_path / "peers")}
    with (
        Engine(llama, DENSE, extra=options | {"control": str(tmp_path / "control")}) as told,
        Engine(llama, DENSE, extra=options) as peer,
    ):
        peer.run(PROMPT, cache_salt="gone")
        assert told.run(PROMPT, cache_salt="gone") == 128
        assert main(["control", str(tmp_path / "control"), "--forget", "gone"]) == 0
        assert peer.run(PROMPT, cache_salt="gone") == 0


def test_the_store_continues_a_hit_in_vllms_own_cache_and_outlasts_a_reset(llama, tmp_path):
    with Engine(llama, DENSE, ranks=2, extra=store(tmp_path)) as engine:
        engine.run(PROMPT)
        engine.workers[0]._worker.manager.flush(), engine.workers[1]._worker.manager.flush()
        assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    with Engine(llama, DENSE, ranks=2, extra=store(tmp_path)) as engine:
        assert engine.run(PROMPT[:50] + tokens(30, 1)) == 48
        assert engine.run(PROMPT) == 128


def test_a_trace_has_whole_prompts_for_simulate(llama, tmp_path):
    with Engine(llama, DENSE, ranks=2, extra=HOST | {"trace": str(trace := tmp_path / "trace.jsonl")}) as engine:
        for prompt in (PROMPT, PROMPT, PROMPT[:70] + tokens(30, 1)):
            engine.run(prompt)
        engine.run(tokens(135, 2), **fields({"lmcache.skip_save": True}))
    first, again, branch = (json.loads(line)["hash_ids"] for line in trace.read_text().splitlines())
    assert (len(first), again, branch[:4], len({*first, *branch})) == (8, first, first[:4], 10)
    assert main(["simulate", str(trace)]) == 0


def test_blocks_that_are_found_at_the_start_are_announced(llama, tmp_path):
    def hashes(kind, medium):
        events = [event for event in engine.events if isinstance(event, kind) and event.medium == medium]
        return [own for event in events for own in event.block_hashes]

    options = disk(tmp_path) | {"control": str(tmp_path / "control")}
    with Engine(llama, DENSE, extra=options, **EVENTS) as engine:
        engine.run(PROMPT, cache_salt="tenant")
        own = hashes(BlockStored, "GPU")
    for _ in range(2):
        with Engine(llama, DENSE, extra=options, **EVENTS) as engine:
            engine.drain()
            assert hashes(BlockStored, "STORAGE") == own
            assert [event.parent_block_hash for event in engine.events] == [None, *own[:-1]]
    with Engine(llama, DENSE, extra=options, **EVENTS) as engine:
        assert engine.run(PROMPT, cache_salt="tenant") == 128
        on_disk = [event for event in engine.events if event.medium == "STORAGE"]
        assert [token for event in on_disk for token in event.token_ids] == PROMPT[:128]
        assert main(["control", options["control"], "--forget", "tenant"]) == 0
        engine.run([1])
        assert set(hashes(BlockRemoved, "STORAGE")) == set(hashes(BlockRemoved, "GPU")) == set(own)


def test_a_journal_of_hashes_is_read_as_far_as_it_is_whole(tmp_path):
    golden = (Path(__file__).parent / "golden" / "engine-hashes").read_bytes()
    entries = [(bytes(16), 7, None), (b"k" * 16, b"h" * 32, 7)]
    (journal := HashJournal(str(tmp_path))).write(entries, anew=True)
    journal.close()
    path = tmp_path / "engine-hashes"
    assert path.read_bytes() == golden
    for content, read in [(golden, 2), (golden[:-1], 1), (golden + b"\xc1", 2), (golden + b"\x01", 2), (golden[1:], 0)]:
        path.write_bytes(content)
        assert journal.read() == entries[:read]


def test_the_blocks_of_an_adapter_from_memory_stay_out_of_the_store(llama, tmp_path):
    with Engine(llama, DENSE, extra=store(tmp_path)) as engine:
        for hit in (0, 128):
            assert engine.run(PROMPT, lora_request=LoRARequest("tuned", 1, "in memory")) == hit
        engine.workers[0]._worker.manager.flush()
        assert engine.workers[0]._worker.manager.stats()["host_used_bytes"]
        assert not list(tmp_path.rglob("*.kv"))
        engine.run(PROMPT)
    assert list(tmp_path.rglob("*.kv"))
