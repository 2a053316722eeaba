"""A prefiller hands whole prompts to a decoder. The driver's model checks every page that it reads."""

import base64
import contextlib
import ctypes
import json
import runpy
import socket
from pathlib import Path
from unittest.mock import AsyncMock

import pytest
import vllm
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.interface import PauseState

from blockmgr import Registry
from blockmgr.bench.suites.engines.server import FOR_PREFILL, blockmgr_flags, free_port
from blockmgr.cache.tiers.peer import handoff
from blockmgr.cache.tiers.peer.members import Fleets
from blockmgr.integrations.vllm.handoff import HandOffTicket
from blockmgr.runtime import rpc
from blockmgr.transfer.backends.ucx import packing, service_of
from blockmgr.transfer.backends.ucx.client.connection import ClientConnection
from tests.engines.client import ONE_PROCESS, ask, ready
from tests.engines.driver import Engine
from tests.engines.layers import DENSE, HOST, MLA, MODELS, PROMPT, layers
from tests.processes import Child
from tests.tiny_models import tokens
from tests.transfer.backends.ucx.conftest import as_over_rdma


@pytest.fixture
def start(llama, tmp_path):
    """Engines with no tiers, unless they ask for them, so that blocks can come only by a hand-off."""
    with contextlib.ExitStack() as stack:

        def start(role, specs=DENSE, extra=None, child=False, **options):
            extra = {"host_bytes": 0, "registry": str(tmp_path)} | (extra or {})
            options = {"role": f"kv_{role}", "extra": extra, "blocks": 80, "backend": "FLASH_ATTN"} | options
            if not child:
                return stack.enter_context(Engine(llama, specs, **options))
            engine = Child(Engine, llama, specs, **options)
            stack.callback(engine.kill)
            return engine

        yield start


@pytest.fixture
def pair(start):
    return start("producer"), start("consumer")


def edited(params, **fields):
    ticket = rpc.decode(HandOffTicket, base64.b64decode(params["blockmgr"]))._replace(**fields)
    return {"blockmgr": base64.b64encode(rpc.encode(ticket)).decode()}


def lent(engine):
    pool = engine.scheduler.kv_cache_manager.block_pool
    return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()


@pytest.fixture(autouse=True)
def _loans_do_not_expire(monkeypatch):
    """So a prefiller that drains has been given its blocks back."""
    monkeypatch.setattr(handoff, "LOAN_SECONDS", 600)


@pytest.mark.parametrize(
    ("specs", "sizes", "options"),
    [
        (DENSE, (1, 2), {}),
        (DENSE, (4, 1), {"overlap": True, "layout": "LBNHC"}),
        (MODELS["sliding and full"], (2, 1), {}),
        (MODELS["sliding"], (1, 1), {}),
        (MODELS["unlike block sizes"], (1, 1), {}),
        (layers(MLA.but(max_tp_shards=1)), (4, 2), {"backend": "TRITON_MLA"}),
        (DENSE, (2, 2), {"backend": "A_PLUGINS"}),
    ],
)
def test_the_decoder_computes_one_token_of_any_prompt(start, specs, sizes, options):
    prefiller = start("producer", specs, ranks=sizes[0], **options)
    decoder = start("consumer", specs, ranks=sizes[1], **options)
    # The last ones begin with blocks that both have in vLLM's own cache.
    for prompt in (*(tokens(length, length) for length in (2, 16, 17, 18, 64, 103)), PROMPT[:70], PROMPT, PROMPT):
        assert decoder.decode(prompt, prefiller.prefill(prompt)) == 1
        prefiller.drain()
    assert prefiller.prefill([7]) is None


def test_with_a_drafter_the_decoder_computes_what_it_looks_ahead_to(start, monkeypatch):
    monkeypatch.setattr(VllmConfig, "num_prefill_lookahead_tokens", 3)
    prefiller, decoder = start("producer"), start("consumer")
    assert decoder.decode(PROMPT, prefiller.prefill(PROMPT)) == 3
    decoder.forget()
    assert decoder.decode([*PROMPT[:-1], PROMPT[-1] + 1], prefiller.prefill(PROMPT)) == len(PROMPT)


def test_a_model_with_a_state_goes_by_the_tiers(start):
    prefiller, decoder = (start(role, MODELS["state and full"], HOST) for role in ("producer", "consumer"))
    assert prefiller.prefill(PROMPT) is None
    assert decoder.decode(PROMPT, None) == len(PROMPT) % 16


def test_a_prefiller_reads_its_own_tiers(start):
    prefiller, decoder = start("producer", extra=HOST, overlap=True), start("consumer")
    assert prefiller.run(PROMPT) == 0 and prefiller.scheduler.defer_block_free
    prefiller.forget()
    assert decoder.decode(PROMPT, prefiller.prefill(PROMPT)) == 1
    assert prefiller.computed["1"] == len(PROMPT) % 16


def test_what_a_request_asks_of_the_prefiller_holds_for_the_decoder(start):
    prefiller, decoder = start("producer"), start("both", extra=HOST)
    asked = [({}, 128), ({"lmcache.skip_save": True}, 0), ({"max_offload_tokens": 50}, 48), ({"lmcache.tag.a": 1}, 0)]
    for seed, (fields, hit) in enumerate(asked):
        prompt = tokens(135, seed)
        assert decoder.decode(prompt, prefiller.prefill(prompt, FOR_PREFILL | fields)) == 1
        decoder.forget()
        assert decoder.run(prompt) == hit, fields


def test_a_ticket_is_good_only_for_its_own_prompt_and_weights(start, pair):
    prefiller, decoder = pair
    other = [*PROMPT[:-2], PROMPT[-2] + 1, PROMPT[-1]]
    mine = prefiller.prefill(other)
    for prompt, fields in ((other, {}), (PROMPT, {"cache_salt": "tenant"}), (PROMPT[:100], {})):
        decoder.forget()
        assert decoder.decode(prompt, prefiller.prefill(PROMPT), **fields) == len(prompt)
    assert start("consumer", extra={"weight_version": "other"}).decode(PROMPT, prefiller.prefill(PROMPT)) == len(PROMPT)
    # A ticket that passes the decoder's own check, with the secret of another request's loan.
    secret = rpc.decode(HandOffTicket, base64.b64decode(prefiller.prefill(PROMPT)["blockmgr"])).secret
    for forged in (secret, bytes(16)):
        decoder.forget()
        assert decoder.decode(other, edited(mine, secret=forged)) == len(other)
    decoder.forget()
    assert decoder.decode(other, mine) == 1


def test_a_decoder_whose_weights_changed_takes_nothing(pair):
    prefiller, decoder = pair
    params = prefiller.prefill(PROMPT)
    decoder.write_weights()
    decoder.forget()
    assert decoder.decode(PROMPT, params) == len(PROMPT)
    assert decoder.workers[0]._worker.manager.stats()["peers_failures"] == 0


@pytest.mark.parametrize(("content", "computed"), [(None, 1), (b"newer", len(PROMPT))])
def test_a_request_that_waits_for_room_takes_nothing_of_a_replaced_adapter(pair, tmp_path_factory, content, computed):
    (prefiller, decoder), folder = pair, tmp_path_factory.mktemp("adapter")
    (weights := folder / "adapter_model.safetensors").write_bytes(b"old")
    lora, pool = LoRARequest("policy", 1, str(folder)), decoder.scheduler.kv_cache_manager.block_pool
    params, room = prefiller.prefill(PROMPT, lora_request=lora), pool.get_new_blocks(pool.get_num_free_blocks())
    request = decoder.add(PROMPT, extra_args={"kv_transfer_params": params}, lora_request=lora)
    decoder.step()
    if content:
        weights.write_bytes(content)
        decoder.core.add_lora(LoRARequest("policy", 1, str(folder), load_inplace=True))
    pool.free_blocks(room)
    decoder.drain()
    prefiller.drain()
    assert decoder.computed[request.request_id] == computed


def test_what_a_client_writes_is_never_an_address_nor_an_error(pair, tmp_path):
    prefiller, decoder = pair
    with socket.create_server(("127.0.0.1", 0)) as listener, Registry(tmp_path) as registry:
        port, good = listener.getsockname()[1], prefiller.prefill(PROMPT)
        names = registry.names()
        for params in (
            {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": port, "remote_block_ids": [[1]]},
            *({"blockmgr": value} for value in (7, "", "?", "é", "AAAA", "A" * 10**6, [], good["blockmgr"][:-8])),
            *(edited(good, tokens=count) for count in (-1, 0, 64, 1 << 62)),
            *(edited(good, ranks=ranks) for ranks in ([], [("127.0.0.1", str(port))], [("..", "..")], [("a", "b")])),
            edited(good, version=3),
        ):
            decoder.forget()
            assert decoder.decode(PROMPT, params) == len(PROMPT)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
        assert registry.names() == names


def test_a_prefiller_that_is_newer_than_the_listing_is_found_in_the_registry(start, monkeypatch):
    monkeypatch.setattr(Fleets, "take_listing", lambda *_: None)
    decoder, prefiller = start("consumer"), start("producer", ranks=2)
    assert decoder.decode(PROMPT, prefiller.prefill(PROMPT)) == 1


@pytest.mark.parametrize("model", ["dense", "sliding and full"])
def test_blocks_that_are_damaged_on_the_way_are_computed_again(start, monkeypatch, model):
    def damage(resources, job, side, chunk, window, offset, *rest):
        ctypes.c_uint8.from_address(window.address + offset).value ^= 1
        return unpack(resources, job, side, chunk, window, offset, *rest)

    prefiller, decoder, unpack = start("producer", MODELS[model]), start("consumer", MODELS[model]), packing.unpack
    monkeypatch.setattr(packing, "unpack", damage)
    assert decoder.decode(PROMPT, prefiller.prefill(PROMPT)) == len(PROMPT)
    assert decoder.workers[0]._worker.manager.stats()["peers_corrupt_blocks"] > 0
    prefiller.drain()


def test_a_loan_that_nobody_fetches_ends_and_the_tiers_stand_in(start, monkeypatch):
    prefiller, decoder = start("producer", extra=HOST, ranks=2), start("consumer")
    monkeypatch.setattr(handoff, "LOAN_SECONDS", 0.2)
    params = prefiller.prefill(PROMPT)
    prefiller.drain()
    monkeypatch.setattr(handoff, "LOAN_SECONDS", 600)
    assert decoder.decode(PROMPT, params) == len(PROMPT) % 16


@pytest.mark.parametrize("fate", ["kill", "freeze"])
def test_a_prefiller_that_is_lost_costs_a_recompute(start, monkeypatch, fate):
    monkeypatch.setattr(handoff, "_ANSWER_SECONDS", 0.2)
    prefiller, decoder = start("producer", child=True), start("consumer")
    params = prefiller.prefill(PROMPT)
    getattr(prefiller, fate)()
    assert decoder.decode(PROMPT, params) == len(PROMPT)


def test_a_request_that_ends_early_on_either_side_ends_its_loan(pair):
    prefiller, decoder = pair
    decoder.abort(decoder.add(PROMPT, extra_args={"kv_transfer_params": prefiller.prefill(PROMPT)}))
    decoder.drain()
    prefiller.drain()
    request = prefiller.add(PROMPT[:40], 50, extra_args={"kv_transfer_params": FOR_PREFILL})
    while not request.num_output_tokens:
        prefiller.step()
    prefiller.abort(request)
    prefiller.drain()


def test_a_reset_takes_loans_back_and_a_pause_does_not_wait_for_them(pair):
    prefiller, decoder = pair
    params = prefiller.prefill(PROMPT)
    prefiller.step()
    assert lent(prefiller) == 9 and prefiller.scheduler.has_requests()
    prefiller.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    assert not prefiller.scheduler.has_requests()
    prefiller.forget()
    assert lent(prefiller) == 0 and decoder.decode(PROMPT, params) == len(PROMPT)


@as_over_rdma()
def test_memory_is_not_registered_during_a_sleep_and_is_read_in_place_after_it(start, monkeypatch):
    def registered(engine):
        manager = engine.workers[0]._worker.manager
        return (
            manager.groups[0].layout in service_of(manager._context.engine.peers)._context.transport.registrations._held
        )

    monkeypatch.setattr(ClientConnection, "_measure", AsyncMock(return_value=4096))
    monkeypatch.setattr(packing, "unpack", None)
    engines = prefiller, decoder = start("producer"), start("consumer")
    for _ in range(2):
        assert decoder.decode(PROMPT, prefiller.prefill(PROMPT)) == 1
        prefiller.prefill(PROMPT[::-1])
        for engine in engines:
            engine.core.sleep(1)
            engine.workers[0].unregister_kv_caches()
            assert not registered(engine) and not lent(engine)
            engine.workers[0].restore_kv_caches()
            engine.core.wake_up()
            assert registered(engine)


def test_a_caller_that_passes_no_ticket_on_does_not_fill_the_prefiller(start):
    prefiller, decoder = start("both", extra=HOST, blocks=24), start("consumer")
    for seed in range(6):
        params = prefiller.prefill(prompt := tokens(135, seed), {"do_remote_decode": True})
        assert decoder.run(prompt) == 128
    decoder.forget()
    assert decoder.decode(prompt, params) == 1


def hand_over(prefiller, decoder, plain, prompt):
    """As vLLM's proxy does it. Returns how many tokens the decoder loaded."""
    params = prefiller.complete(prompt, 1, kv_transfer_params=FOR_PREFILL)["kv_transfer_params"]
    before = decoder.metric("external_prefix_cache_hits_total")
    assert ask(decoder, prompt, kv_transfer_params=params).agrees_with(ask(plain, prompt))
    return decoder.metric("external_prefix_cache_hits_total") - before


@pytest.fixture(scope="module")
def plain(launch, llama):
    return launch(llama, env=ONE_PROCESS)


def test_real_servers_hand_over_across_tp_sizes_and_outlive_each_other(launch, llama, plain, tmp_path):
    flags = blockmgr_flags(host_bytes=0, registry=tmp_path)
    _, one, two = ready(plain, launch(llama, *flags, env=ONE_PROCESS), launch(llama, *flags, "-tp", "2"))
    for seed, length in enumerate((5, 32, 33, 300)):
        assert hand_over(one, two, plain, tokens(length, seed)) == length - 1
        assert hand_over(two, one, plain, tokens(length, seed + 10)) == length - 1
    assert one.metric("blockmgr_hit_blocks_total", tier="peers") == 1 + 1 + 1 + 10
    assert one.metric("blockmgr_failures_total") == two.metric("blockmgr_failures_total") == 0
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/disaggregated.py"))["through_vllm"]
    before, prompt = two.metric("external_prefix_cache_hits_total"), tokens(50, 9)
    assert example(one.url, two.url, prompt, 4) == ask(plain, prompt, 4).tokens
    assert two.metric("external_prefix_cache_hits_total") - before == 49
    params = two.complete(PROMPT, 1, kv_transfer_params=FOR_PREFILL)["kv_transfer_params"]
    two.stop()
    assert ask(one, PROMPT, kv_transfer_params=params).agrees_with(ask(plain, PROMPT))
    one.stop()


@pytest.mark.skipif(vllm.__version_tuple__ < (0, 35), reason="its MultiConnector mixes up handshakes")
def test_it_stands_beside_the_nixl_connector_in_either_order(launch, llama, plain, tmp_path):
    def serve(order):
        ours = json.loads(blockmgr_flags(host_bytes=0, registry=tmp_path)[1])
        both = {"connectors": [ours, {"kv_connector": "NixlConnector", "kv_role": "kv_both"}][::order]}
        config = {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": both}
        env = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        return launch(llama, "--kv-transfer-config", json.dumps(config), env=ONE_PROCESS | env)

    _, ours_first, nixl_first = ready(plain, serve(1), serve(-1))
    assert hand_over(nixl_first, ours_first, plain, tokens(300, 20)) == 299
    assert hand_over(ours_first, nixl_first, plain, tokens(300, 21)) == 300
    assert [each.metric("blockmgr_hit_blocks_total") for each in (ours_first, nixl_first)] == [10, 0]
    for server in (ours_first, nixl_first):
        server.reset()  # It succeeds only when every block is free again.
        server.stop()
