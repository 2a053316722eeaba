"""Resets, pauses and weight updates, through vLLM's own engine core. The driver's model fails on KV of old weights."""

import errno
import os
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from vllm.config import WeightTransferConfig
from vllm.lora.request import LoRARequest
from vllm.model_executor.offloader import get_offloader
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from tests.engines.driver import Engine
from tests.engines.layers import DENSE, HOST, PROMPT, disk
from tests.tiny_models import tokens

RECEIVER = {"weight_transfer_config": WeightTransferConfig(backend="blockmgr")}


def in_a_call_to_the_workers(engine):
    engine.core.collective_rpc(lambda worker: worker.parallel_config.rank and engine.write_weights())


def in_a_call_that_fails(engine):
    with pytest.raises(ZeroDivisionError):
        engine.core.collective_rpc(lambda _: (engine.write_weights(), 1 / 0))


def before_a_bare_reset(engine):
    engine.write_weights()
    assert engine.core.reset_prefix_cache()


def before_a_reset_that_vllm_refuses(engine):
    engine.admit(tokens(20, 9), 5)
    engine.write_weights()
    assert not engine.core.reset_prefix_cache()


def in_a_pause(engine):
    engine.core.pause_scheduler()
    engine.write_weights()
    engine.core.resume_scheduler()


def in_a_pause_that_keeps_the_cache_and_steps(engine):
    aborted, _ = (engine.admit(tokens(5, seed), 5) for seed in (8, 9))
    engine.core.pause_scheduler("keep", clear_cache=False)
    engine.abort(aborted)
    engine.step()
    engine.write_weights()
    engine.core.resume_scheduler()


def in_the_drafter(engine):
    engine.core.model_executor.drafter.weight.data[0, 0] += 1
    engine.weights += 1
    engine.core.collective_rpc("start_draft_weight_update")


def after_a_sleep(engine):
    engine.core.sleep(2)
    engine.core.wake_up()
    engine.write_weights()


def in_a_buffer(engine):
    engine.core.model_executor.models[0].register_buffer("scale", torch.ones(1))
    engine.weights += 1
    assert engine.core.reset_prefix_cache()


def in_a_cpu_kernel(engine):
    engine.core.model_executor.models[0].cpu_linear = lambda: None
    engine.weights += 1
    assert engine.core.reset_prefix_cache()


@pytest.mark.parametrize(
    "update",
    [
        *(in_a_call_to_the_workers, in_a_call_that_fails, before_a_bare_reset, before_a_reset_that_vllm_refuses),
        *(in_a_pause, after_a_sleep, in_a_buffer, in_a_cpu_kernel),
        *(in_a_pause_that_keeps_the_cache_and_steps, in_the_drafter),
    ],
)
def test_a_change_on_one_rank_ends_the_old_kv_and_the_name(llama, update, tmp_path):
    options = disk(tmp_path) | HOST | {"weight_version": "release-1"}
    with Engine(llama, DENSE, ranks=2, extra=options, **RECEIVER) as engine:
        engine.run(PROMPT)
        update(engine)
        assert engine.run(PROMPT) == 0
        engine.forget()
        assert engine.run(PROMPT) == 128
    with Engine(llama, DENSE, ranks=2, extra=options) as engine:
        assert engine.run(PROMPT) == 0


@pytest.mark.parametrize("refitted", [False, True])
def test_a_new_weight_version_is_taken_as_news_of_a_change(llama, refitted):
    with Engine(llama, DENSE, extra=HOST, **RECEIVER if refitted else {}) as engine:
        if refitted:
            refit(engine, "update", partial=False)
        engine.run(PROMPT)
        engine.write_weights()
        engine.core.set_weight_version("2")
        assert engine.run(PROMPT) == 0


@pytest.mark.parametrize("kind", ["wrapped", "shared", "offloaded"])
def test_weights_that_lie_outside_their_parameter_are_read_there(llama, kind, monkeypatch):
    weight, held = torch.ones(4), torch.empty(0)
    if kind == "wrapped":
        held = TwoTensor(torch.ones(4), weight)
    elif kind == "shared":
        held.partitions = {0: weight}
    else:
        layer = SimpleNamespace(_param_offloaders={"weight": SimpleNamespace(_cpu_storage=weight)})
        monkeypatch.setattr(get_offloader(), "module_offloaders", [layer], raising=False)
    with Engine(llama, DENSE, extra=HOST) as engine:
        engine.core.model_executor.models[0].register_buffer("held", held)
        for added, hit in [(0, 0), (0, 128), (1, 0)]:
            weight += added
            engine.weights += added
            assert engine.core.reset_prefix_cache()
            assert engine.run(PROMPT) == hit


def test_without_a_change_a_server_keeps_its_blocks_its_peers_and_its_next_start(llama, tmp_path):
    shared = HOST | {"registry": str(tmp_path / "registry")}
    options = disk(tmp_path / "kv") | shared
    with Engine(llama, DENSE, ranks=2, extra=options) as engine, Engine(llama, DENSE, ranks=2, extra=shared) as peer:
        core = engine.core
        engine.run(PROMPT)
        for calls in [
            (core.pause_scheduler, core.resume_scheduler),
            (lambda: core.sleep(2), core.wake_up),
            (lambda: core.collective_rpc("report"), core.reset_prefix_cache),
        ]:
            for call in calls:
                call()
            assert engine.run(PROMPT) == 128
        assert core.reset_prefix_cache(reset_connector=True)
        assert engine.run(PROMPT) == 0
        assert peer.run(PROMPT) == 128
    with Engine(llama, DENSE, ranks=2, extra=options) as engine:
        assert engine.run(PROMPT) == 128


def test_a_program_that_holds_the_engine_may_write_weights_between_its_batches(llama):
    with Engine(llama, DENSE, extra=HOST, enable_prefix_caching=False) as engine:
        assert [engine.run(PROMPT, in_process=True) for _ in range(2)] == [0, 128]
        engine.write_weights()
        assert [engine.run(PROMPT, in_process=True) for _ in range(2)] == [0, 128]


def test_the_weights_are_not_read_while_they_are_asleep(llama):
    with Engine(llama, DENSE, extra=HOST) as engine:
        engine.run(PROMPT)
        engine.core.sleep(1)
        request = engine.add(PROMPT)
        engine.abort(request)
        engine.drain()
        assert request.status == RequestStatus.FINISHED_ABORTED
        engine.core.wake_up()
        assert engine.run(PROMPT) == 128


def refit(engine, identity, *, partial):
    """The calls that the weight receiver's update makes and gets."""

    executor = engine.core.model_executor

    def update(rank):
        engine.write_weights(rank)
        engine.workers[rank]._worker.set_weights(identity, partial=partial)

    def finish(_):  # vLLM derives some of a drafter's weights here.
        executor.drafter.weight.data += 1

    executor.worker_methods = {"update_weights": update, "finish_weight_update": finish}
    engine.core.pause_scheduler()
    for method in ("start_weight_update", "update_weights", "finish_weight_update"):
        engine.core.collective_rpc(method)
    engine.core.resume_scheduler()


@pytest.mark.parametrize(
    ("other", "partial", "hit"),
    [
        ("the same base", True, 128),
        ("another base", True, 0),
        ("a base that was written to", True, 0),
        ("dummy weights", True, 0),
        ("another base", False, 128),
        ("dummy weights", False, 128),
    ],
)
def test_a_partial_refit_builds_on_the_name_of_its_base(llama, other, partial, hit, tmp_path):
    options = HOST | {"registry": str(tmp_path), "weight_version": "base"}
    theirs = options | ({"weight_version": "other"} if other == "another base" else {})
    load_format = "dummy" if other == "dummy weights" else "auto"
    with (
        Engine(llama, DENSE, extra=options, **RECEIVER) as first,
        Engine(llama, DENSE, extra=theirs, load_format=load_format, **RECEIVER) as second,
    ):
        if other == "a base that was written to":
            second.write_weights()
        for engine in (first, second):
            refit(engine, "update", partial=partial)
            assert engine.core.reset_prefix_cache()
        first.run(PROMPT)
        assert second.run(PROMPT) == hit


@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapping steps"])
def test_a_reset_asks_for_no_step_of_an_engine_that_may_be_asleep(llama, overlap):
    with Engine(llama, DENSE, ranks=2, overlap=overlap, extra=HOST) as engine:
        engine.run(PROMPT)
        for _ in range(2):
            assert engine.scheduler.reset_prefix_cache(reset_connector=True)
        assert not engine.scheduler.has_requests()
        assert not any(worker._worker.manager.stats()["host_used_bytes"] for worker in engine.workers)
        assert engine.run(PROMPT) == 0
        engine.forget()
        assert engine.run(PROMPT) == 128


def test_a_reset_empties_the_tiers_for_good(llama, tmp_path):
    with Engine(llama, DENSE, ranks=2, extra=disk(tmp_path) | HOST) as engine:
        engine.run(PROMPT)
        assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    with Engine(llama, DENSE, ranks=2, extra=disk(tmp_path) | HOST) as engine:
        assert engine.run(PROMPT) == 0


def test_a_reset_on_a_broken_disk_does_not_end_the_engine(llama, tmp_path, monkeypatch):
    def broken(_):
        raise OSError(errno.EIO, "broken")

    with Engine(llama, DENSE, extra=disk(tmp_path)) as engine:
        engine.run(PROMPT)
        for sync in ("fsync", "fdatasync"):
            monkeypatch.setattr(os, sync, broken)
        assert engine.scheduler.reset_prefix_cache(reset_connector=True)
        assert engine.run(PROMPT) == 0


def test_nothing_from_before_a_weight_update_is_served_even_from_vllms_own_cache(llama):
    with Engine(llama, DENSE, ranks=2, extra=HOST) as engine:
        engine.run(PROMPT[:70])
        spanning = engine.admit(tokens(200, 1), 30)
        engine.weights += 1
        for worker in engine.workers:
            worker._worker.set_weights("new")
        engine.step()
        assert engine.run(PROMPT[:70]) == 0
        assert engine.run(spanning.all_token_ids) == 0
        engine.forget()
        assert engine.run(PROMPT[:70]) == 64


def test_a_first_block_that_spans_a_weight_update_is_not_reused(llama):
    with Engine(llama, DENSE, extra=HOST) as engine:
        spanning = engine.admit(PROMPT[:5], 40)
        engine.weights += 1
        engine.workers[0]._worker.set_weights("new")
        engine.run(tokens(20, 1))
        assert engine.run(spanning.all_token_ids) == 0


@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapping steps"])
@pytest.mark.parametrize("state", ["running", "loading"])
def test_a_request_starts_over_after_an_update_without_a_pause(llama, state, overlap):
    with Engine(llama, DENSE, ranks=2, overlap=overlap, extra=HOST) as engine:
        if state == "loading":
            engine.run(PROMPT)
            engine.forget()
        spanning = engine.admit(PROMPT, 30)
        while state == "running" and spanning.num_output_tokens < 3:
            engine.step()
        before = engine.computed[spanning.request_id]
        in_a_call_to_the_workers(engine)
        engine.drain()
        assert engine.computed[spanning.request_id] - before == len(PROMPT) + 29
        engine.forget()
        assert engine.run(spanning.all_token_ids) == 160


def test_a_request_that_keeps_its_kv_through_a_pause_stores_nothing_even_if_it_is_preempted(llama):
    with Engine(llama, DENSE, extra=HOST) as engine:
        spanning = engine.admit(PROMPT[:40], 60)
        engine.core.pause_scheduler("keep", clear_cache=False)
        engine.write_weights()
        engine.core.resume_scheduler()
        while spanning.num_output_tokens < 30:
            engine.step()
        assert not spanning.num_preemptions
        assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
        engine.drain()
        assert not engine.workers[0]._worker.manager.stats()["host_used_bytes"]
        assert engine.run(spanning.all_token_ids) == 0


@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapping steps"])
@pytest.mark.parametrize("state", ["loading", "loaded"])
def test_a_pause_that_keeps_requests_empties_the_cache_though_one_has_a_hit(llama, state, overlap):
    with Engine(llama, DENSE, ranks=2, overlap=overlap, extra=HOST, max_num_seqs=1) as engine:
        engine.run(PROMPT)
        engine.forget()
        kept = engine.admit(PROMPT, 3)
        if state == "loaded":  # As when a step has no room left for it.
            with patch.object(engine.scheduler.kv_cache_manager, "allocate_slots", return_value=None):
                while kept.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                    engine.step()
        engine.scheduler.set_pause_state(PauseState.PAUSED_ALL)
        while engine.scheduler.has_requests() or engine._steps:  # A server's pause waits for this.
            engine.step()
        engine.core.pause_scheduler("keep")
        engine.write_weights()
        engine.core.resume_scheduler()
        engine.drain()
        assert engine.computed[kept.request_id] == len(PROMPT) + 2


@pytest.mark.parametrize("folder", ["first", "second"])
def test_a_request_that_continues_on_a_new_adapter_has_no_part_in_the_old_ones_blocks(llama, folder, tmp_path):
    def load(folder, content):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "adapter_model.safetensors").write_bytes(content)
        engine.core.add_lora(LoRARequest("policy", 1, str(tmp_path / folder), load_inplace=True))
        return LoRARequest("policy", 1, str(tmp_path / folder))

    with Engine(llama, DENSE, extra=HOST) as engine:
        kept = engine.admit(PROMPT, 40, lora_request=load("first", b"old"))
        while not kept.num_output_tokens:
            engine.step()
        engine.core.pause_scheduler("keep", clear_cache=False)
        while engine.scheduler.has_requests():
            engine.step()
        engine.core.pause_scheduler("keep")
        load(folder, b"newer")
        engine.core.resume_scheduler()
        before = engine.computed[kept.request_id]
        engine.drain()
        assert engine.computed[kept.request_id] - before == len(PROMPT) + 39
        engine.forget()
        assert engine.run(kept.all_token_ids, lora_request=load("first", b"old")) == 128
