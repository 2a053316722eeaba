"""The connector under vLLM's own scheduler. The driver's model fails the test if it ever reads a wrong block."""

import random
import threading
import time

import pytest
import torch
from vllm.config import KVEventsConfig, MultiModalConfig, VllmConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.request import RequestStatus

from blockmgr import LayoutError
from blockmgr.cache.tiers.disk.survey import survey
from blockmgr.cli.inspect import describe
from blockmgr.integrations.vllm import identity, scheduler
from blockmgr.integrations.vllm.pages import _wrap_groups
from tests.damage import block_files, flip_a_bit, flip_bits_throughout
from tests.engines import driver
from tests.engines.driver import BLOCK, POLICIES_APART, Engine, Layer
from tests.engines.layers import DENSE, FULL, HOST, MODELS, PROMPT, SHAPE, disk, layers
from tests.processes import Child
from tests.stalls import intercept_disk
from tests.tiny_models import tokens


def each_model(*names):
    return pytest.mark.parametrize("specs", [MODELS[name] for name in names or MODELS], ids=names or MODELS)


@pytest.mark.parametrize("layout", [layout.name for layout in KVCacheLayout])
def test_every_axis_order_is_wrapped_in_place(llama, layout):
    with Engine(llama, DENSE, layout=layout, extra=HOST) as engine:
        assert engine.run(PROMPT) == 0
        engine.forget()
        assert engine.run(PROMPT) == 128


def test_pages_that_a_kernel_splits_further(llama):
    with Engine(llama, DENSE, layout="LBNHC", kernel_block=BLOCK // 2, extra=HOST) as engine:
        engine.run(PROMPT)
        engine.forget()
        assert engine.run(PROMPT) == 128


@each_model()
def test_a_restart_on_two_ranks_finds_its_blocks(llama, specs, tmp_path):
    with Engine(llama, specs, ranks=2, blocks=80, extra=disk(tmp_path)) as engine:
        assert engine.run(PROMPT, 3) == 0
    with Engine(llama, specs, ranks=2, blocks=80, extra=disk(tmp_path)) as engine:
        assert engine.run(PROMPT, 3) == 128


def test_another_axis_order_does_not_read_these_blocks(llama, tmp_path):
    for layout in ("LBHNC", "LBNHC"):
        with Engine(llama, DENSE, layout=layout, extra=disk(tmp_path)) as engine:
            assert engine.run(PROMPT) == 0


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("multimodal_config", [MultiModalConfig(mm_processor_kwargs={"do_normalize": on}) for on in (True, False)]),
        ("quantization_config", [{"ignore": []}, {"ignore": ["model.layers.0.mlp"]}]),
    ],
)
def test_a_server_that_computes_otherwise_does_not_read_these_blocks(llama, name, values, tmp_path, monkeypatch):
    def changed(config, *rest, real=identity._page_format):
        setattr(config.model_config, name, value)  # This model would refuse it at start-up.
        return real(config, *rest)

    monkeypatch.setattr(identity, "_page_format", changed)
    for value, hit in [(values[0], 0), (values[0], 128), (values[1], 0)]:  # noqa: B007
        with Engine(llama, DENSE, extra=disk(tmp_path)) as engine:
            assert engine.run(PROMPT) == hit


def test_hits_of_every_length(llama):
    with Engine(llama, DENSE, extra=HOST) as engine:
        request = engine.add(PROMPT, 40)
        engine.drain()
        for prompt, hit in [(PROMPT[:128], 112), (PROMPT[:129], 128), (PROMPT[:16], 0), (request.all_token_ids, 160)]:
            engine.forget()
            assert engine.run(prompt) == hit
        # The load continues a shorter hit in vLLM's own cache.
        engine.forget()
        engine.run(PROMPT[:50])
        assert engine.run(PROMPT) == 128


def test_blocks_that_vllm_keeps_below_a_window_are_loaded_too(llama, monkeypatch):
    monkeypatch.setattr(VllmConfig, "num_prefill_lookahead_tokens", 12)
    with Engine(llama, MODELS["sliding"], extra=HOST) as engine:
        engine.run(PROMPT)
        engine.forget()
        request = engine.admit(PROMPT)
        [table] = engine.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        kept = [block for block in table if block]
        engine.drain()
        assert len(kept) == 4  # The window itself spans three.
        assert all(pages[block].view(torch.uint8).any() for pages in engine.tensors[0].values() for block in kept)


@pytest.mark.skipif(not POLICIES_APART, reason="older releases allocate all of a drafter's window")
@pytest.mark.parametrize("length", [129, 135, 144])
def test_a_dflash_drafter_that_has_only_its_tail_gets_a_hit_and_no_stale_bytes(llama, length):
    draft = Layer("DFlashSlidingWindow", SHAPE, {"sliding_window": 40})
    with Engine(llama, layers(FULL, draft), extra=HOST, max_num_batched_tokens=256) as engine:
        engine.run(tokens(length, 0))
        engine.forget()
        pages = engine.tensors[0]["model.layers.1.attn"]
        pages.fill_(float("inf"))
        request = engine.add(tokens(length, 0))
        while not engine.computed[request.request_id]:
            assert request.status != RequestStatus.RUNNING
            tables = engine.scheduler.kv_cache_manager.get_block_ids(request.request_id)
            engine.step()
        engine.drain()
        assert engine.computed[request.request_id] == length - 128
        loaded = [block for block in min(tables, key=lambda table: table[0]) if block]
        assert len(loaded) == 3
        assert not any(pages[block].isinf().all() for block in loaded)


@pytest.mark.parametrize(("lookahead", "hashed"), [(1, 0), (3, 0), (3, 3)])
def test_a_drafters_block_is_served_only_before_the_tokens_it_looked_ahead_to(llama, lookahead, hashed, monkeypatch):
    monkeypatch.setattr(VllmConfig, "num_prefill_lookahead_tokens", lookahead)
    with Engine(llama, DENSE, extra=HOST, hash_lookahead=hashed) as engine:
        engine.run(PROMPT)
        for shared, hit in [(96 + lookahead, 96), (96 + lookahead - 1, 80)]:
            engine.forget()
            assert engine.run([*PROMPT[:shared], 1, 1, 1, 1]) == hit


def test_it_works_with_vllms_own_prefix_cache_off(llama):
    with Engine(llama, DENSE, extra=HOST, enable_prefix_caching=False) as engine:
        assert [engine.run(PROMPT), engine.run(PROMPT)] == [0, 128]


@each_model("dense", "sliding", "sliding and full", "state and full")
def test_blocks_that_are_corrupt_on_one_rank_are_recomputed(llama, specs, tmp_path):
    with Engine(llama, specs, ranks=2, blocks=80, extra=disk(tmp_path)) as engine:
        engine.run(PROMPT)
    for path in block_files(tmp_path / "rank-1"):
        flip_bits_throughout(path)
    with Engine(llama, specs, ranks=2, blocks=80, extra=disk(tmp_path)) as engine:
        assert engine.run(PROMPT) == 0
        engine.forget()
        assert engine.run(PROMPT) > 0


@each_model("dense", "sliding", "sliding and full")
def test_the_blocks_before_a_corrupt_one_are_still_used(llama, specs, tmp_path):
    with Engine(llama, specs, blocks=80, extra=disk(tmp_path)) as engine:
        engine.run(PROMPT)
    for path in block_files(tmp_path):
        flip_a_bit(path, 0.8)
    with Engine(llama, specs, blocks=80, extra=disk(tmp_path)) as engine:
        if POLICIES_APART and specs is not DENSE:  # vLLM 0.36 asks once, and cannot keep the start of such a load.
            assert engine.run(PROMPT) == 0
        else:
            assert engine.run(PROMPT) == 96


@each_model("dense", "sliding and full")
def test_corrupt_bytes_do_not_stay_in_vllms_memory(llama, specs, tmp_path):
    with Engine(llama, specs, blocks=80, extra=disk(tmp_path)) as engine:
        engine.run(PROMPT)
    for path in block_files(tmp_path):
        flip_bits_throughout(path)
    with Engine(llama, specs, blocks=80, extra=disk(tmp_path)) as engine:
        request = engine.admit(PROMPT)
        assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        engine.abort(request)
        engine.drain()
        assert engine.workers[0]._worker.manager.stats()["disk_corrupt_blocks"]
        assert not any(pages.view(torch.uint8).any() for pages in engine.tensors[0].values())


def test_a_disk_read_that_never_returns_does_not_hold_its_request(llama, tmp_path, monkeypatch):
    thawed, stuck = threading.Event(), []
    with Engine(llama, DENSE, extra=disk(tmp_path)) as engine:
        engine.run(PROMPT)
    with Engine(llama, DENSE, extra=disk(tmp_path)) as engine:
        intercept_disk(monkeypatch, lambda request: request.write or (stuck.append(request), thawed.wait(120)))
        monkeypatch.setattr(engine.workers[0]._worker.manager, "_limit", lambda *_: 1)
        request, deadline = engine.add(PROMPT, 2), time.monotonic() + 60
        while not request.is_finished():
            assert time.monotonic() < deadline, "the request hangs"
            engine.step()
        thawed.set()
    assert stuck and request.status == RequestStatus.FINISHED_LENGTH_CAPPED


def test_a_directory_shows_the_dtype_of_vllms_pages(llama, tmp_path):
    with Engine(llama, DENSE, extra=disk(tmp_path)) as engine:
        engine.run(PROMPT)
    (row,) = map(describe, survey(str(next(tmp_path.rglob("rank-0")))))
    assert row["dtype"] == "bfloat16"


def test_a_tensor_with_more_blocks_than_vllm_uses_is_not_taken_for_split_pages(llama):
    with Engine(llama, DENSE, extra=HOST) as engine:
        reserved = {name: torch.cat([pages, pages]) for name, pages in engine.tensors[0].items()}
        with pytest.raises(LayoutError, match="not 40 pages"):
            _wrap_groups(engine.config, engine.kv_config, reserved)


def test_a_pipeline_stage_that_is_never_told_to_save_stores_all_the_same(llama):
    with Engine(llama, DENSE, ranks=2, extra=HOST) as engine:
        engine.unsaved_ranks = {0}
        engine.run(PROMPT)
        engine.forget()
        assert engine.run(PROMPT) == 128


def test_the_replicas_of_a_dense_model_get_a_directory_each(llama, tmp_path, monkeypatch):
    def second_replica(*args, real=driver.vllm_config, **kwargs):
        config = real(*args, **kwargs)
        config.parallel_config.data_parallel_index = 1
        config.parallel_config.reconfigure_for_independent_dp_rank()
        return config

    with Engine(llama, DENSE, extra=disk(tmp_path)) as first:
        monkeypatch.setattr(driver, "vllm_config", second_replica)
        with Engine(llama, DENSE, extra=disk(tmp_path)) as second:
            for engine in (first, second):
                assert engine.run(PROMPT) == 0
                engine.forget()
                assert engine.run(PROMPT) == 128


def test_a_request_that_is_aborted_during_its_load_gives_its_blocks_back(llama):
    with Engine(llama, DENSE, ranks=2, overlap=True, extra=HOST) as engine:
        engine.run(PROMPT)
        engine.forget()
        request = engine.admit(PROMPT)
        assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        engine.abort(request)
        assert engine.run(PROMPT) == 128


def test_blocks_are_kept_until_their_store_ends(llama, monkeypatch):
    with Engine(llama, DENSE, blocks=17, extra=HOST) as engine:
        worker, late = engine.workers[0]._worker, []
        monkeypatch.setattr(worker, "_store", late.append)
        monkeypatch.setattr(worker, "results", lambda _, real=worker.results: real(set()))
        first, second = engine.add(PROMPT), engine.add(tokens(200, 1))
        for _ in range(20):
            engine.step()
        assert first.is_finished()
        assert not second.is_finished()
        monkeypatch.undo()
        for store in late:
            worker._store(store)
        engine.drain()
        engine.forget()
        assert engine.run(PROMPT) == 128


def test_a_stuck_store_does_not_stop_vllm_from_preempting(llama, monkeypatch):
    with Engine(llama, DENSE, blocks=17, extra=HOST) as engine:
        worker, stuck = engine.workers[0]._worker, []
        real = worker._store
        monkeypatch.setattr(scheduler, "_HOLD_SECONDS", 0.2)
        monkeypatch.setattr(worker, "_store", lambda store: real(store) if stuck else stuck.append(store))
        requests = [engine.add(tokens(20, seed), 150) for seed in range(2)]
        deadline = time.monotonic() + 30
        while not all(request.is_finished() for request in requests):
            assert time.monotonic() < deadline, "the engine hangs"
            engine.step()
        assert any(request.num_preemptions for request in requests)


@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapping steps"])
@each_model("dense", "sliding and full", "unlike block sizes", "state and full")
def test_a_crowd_with_preemptions_aborts_and_evictions(llama, specs, overlap, tmp_path):
    chance = random.Random(0)
    tiers = {"host_bytes": "300KiB", "disk_dir": str(tmp_path), "disk_bytes": "1MiB"}
    blocks = 24 if specs is DENSE else 40
    with Engine(llama, specs, ranks=2, blocks=blocks, overlap=overlap, extra=tiers, max_model_len=192) as engine:
        requests = []
        for _ in range(30):
            prompt = tokens(100, chance.randrange(4))[: chance.randrange(30, 100)] + tokens(9, chance.random())
            requests.append(engine.add(prompt, chance.randrange(1, 70)))
            for _ in range(chance.randrange(4)):
                engine.step()
            if chance.random() < 0.3:
                engine.abort(chance.choice(requests))
        engine.drain()
        assert {request.status.name for request in requests} == {"FINISHED_LENGTH_CAPPED", "FINISHED_ABORTED"}
        assert any(request.num_preemptions for request in requests)
        for worker in engine.workers:
            stats = worker._worker.manager.stats()
            assert stats["host_hit_blocks"] + stats["disk_hit_blocks"] > 0
            assert stats["host_evicted_blocks"] > 0


def test_a_decoder_finds_the_blocks_as_soon_as_the_prefiller_has_answered(llama, tmp_path):
    shared = HOST | {"registry": str(tmp_path)}
    with (
        Engine(llama, DENSE, ranks=2, role="kv_producer", extra=shared) as prefiller,
        Engine(llama, DENSE, ranks=2, role="kv_consumer", extra=shared) as decoder,
    ):
        for seed in range(5):
            request = prefiller.add(tokens(135, seed))
            while not request.is_finished():
                prefiller.step()
            assert decoder.run(tokens(135, seed), 4) == 128


def test_a_frozen_peer_holds_up_only_the_request_that_wants_its_blocks(llama, tmp_path):
    shared = HOST | {"registry": str(tmp_path)}
    peer = Child(Engine, llama, DENSE, extra=shared)
    try:
        for seed in (0, 1):
            peer.run(tokens(135, seed))
        with Engine(llama, DENSE, extra=shared) as engine:
            assert engine.run(tokens(135, 0)) == 128
            running = engine.admit(PROMPT[:5], 50)
            peer.freeze()
            waiting, before = engine.add(tokens(135, 1)), engine.computed[running.request_id]
            engine.step()
            assert (engine.computed[running.request_id], engine.computed[waiting.request_id]) == (before + 1, 0)
            engine.drain()
            assert engine.computed[waiting.request_id] == 135
    finally:
        peer.kill()


def test_events_name_blocks_as_vllms_own_do(llama):
    events = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    with Engine(llama, DENSE, ranks=2, extra={"host_bytes": "130KiB"}, kv_events_config=events) as engine:

        def stored(medium):
            return [event for event in engine.events if isinstance(event, BlockStored) and event.medium == medium]

        def held():
            hashes = set()
            for event in engine.events:
                if getattr(event, "medium", None) == "CPU":
                    hashes ^= set(event.block_hashes)
                    assert isinstance(event, BlockStored if event.block_hashes[0] in hashes else BlockRemoved)
            return hashes

        engine.run(PROMPT, cache_salt="tenant")
        own = [block for event in stored("GPU") for block in event.block_hashes]
        assert [event.block_hashes for event in stored("CPU")] == [[block] for block in own]
        assert [event.parent_block_hash for event in stored("CPU")] == [None, *own[:-1]]
        assert [token for event in stored("CPU") for token in event.token_ids] == PROMPT[:128]
        assert stored("CPU")[0].extra_keys == stored("GPU")[0].extra_keys[:1]

        for seed in (1, 2, 3):
            engine.run(tokens(135, seed))
        assert 8 <= len(held()) <= 10
        engine.scheduler.reset_prefix_cache(reset_connector=True)
        engine.run(PROMPT[:5])
        assert not held()
