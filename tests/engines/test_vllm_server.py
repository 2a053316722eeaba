"""Real servers with the connector, against a real server without it."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
import torch
import zmq
from vllm.distributed.kv_events import BlockStored, KVEventBatch

from blockmgr import Publisher, UnavailableError
from blockmgr.bench.suites.engines.server import blockmgr_flags
from blockmgr.integrations.vllm import refit
from tests.damage import block_files, flip_a_bit
from tests.engines.client import ONE_PROCESS, ask, ready, wait_for_disk
from tests.tiny_models import tiny_model, tokens


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="module")
def servers(launch, llama, shared):
    tiers = {"host_bytes": "1MiB", "disk_dir": shared / "disk", "disk_bytes": "32MiB", "registry": shared / "registry"}
    events = f'{{"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": "ipc://{shared}/events"}}'
    return ready(launch(llama, env=ONE_PROCESS), launch(llama, *blockmgr_flags(**tiers), "--kv-events-config", events))


@pytest.fixture
def plain(servers):
    return servers[0]


@pytest.fixture
def server(servers):
    return servers[1]


def check(server, plain, prompt, cached, **body):
    answer = ask(server, prompt, **body)
    assert answer.agrees_with(ask(plain, prompt))
    assert answer.cached == cached


def test_a_prompt_that_vllm_has_evicted_comes_back_from_the_tiers(server, plain):
    prompt = tokens(300, 0)
    check(server, plain, prompt, 0)
    server.reset()
    check(server, plain, prompt, 288)
    assert server.metric("blockmgr_hit_blocks_total", tier="host") >= 9
    for seed in range(100, 108):
        ask(server, tokens(400, seed), 1)
    check(server, plain, prompt, 288)
    assert server.metric("external_prefix_cache_hits_total") >= 2 * 288
    assert server.metric("blockmgr_evicted_blocks_total", tier="host") > 0
    assert 0 < server.metric("blockmgr_used_bytes", tier="host") <= 1 << 20
    server.reset()
    check(server, plain, prompt[:288], 256)
    check(server, plain, prompt, 0, cache_salt="tenant")


def test_concurrent_and_aborted_requests(server, plain):
    prompts = [tokens(200, seed % 4 + 200)[: 100 + 4 * seed] + tokens(20, seed) for seed in range(24)]

    def abort(prompt):
        with server.open("/v1/completions", prompt=prompt, max_tokens=250, ignore_eos=True, stream=True) as reply:
            reply.readline()

    expected = [ask(plain, prompt, 100) for prompt in prompts[:12]]
    hits = server.metric("external_prefix_cache_hits_total")
    for _ in range(2):
        with ThreadPoolExecutor(24) as clients:
            work = [
                (clients.submit(ask, server, one, 100), clients.submit(abort, other))
                for one, other in zip(prompts[:12], prompts[12:], strict=True)
            ]
        for (answer, aborted), right in zip(work, expected, strict=True):
            aborted.result()
            assert answer.result().agrees_with(right)
        server.reset()  # It succeeds only when every block is free again.
    assert server.metric("num_preemptions_total") > 0
    assert server.metric("external_prefix_cache_hits_total") > hits


def test_routers_hear_of_the_tiers_on_vllms_own_stream(server, shared):
    media = set()
    with zmq.Context() as context, context.socket(zmq.SUB) as stream:
        stream.subscribe(b"")
        stream.connect(f"ipc://{shared}/events")
        for seed in range(300, 400):
            ask(server, tokens(40, seed), 2)
            while stream.poll(50):
                batch = msgspec.msgpack.decode(stream.recv_multipart()[-1], type=KVEventBatch)
                media |= {event.medium for event in batch.events if isinstance(event, BlockStored)}
            if len(media) == 3:
                break
    assert media == {"GPU", "CPU", "STORAGE"}


def test_a_second_instance_decodes_what_the_first_has_prefilled(server, plain, launch, llama, shared):
    (decoder,) = ready(launch(llama, *blockmgr_flags("kv_consumer", host_bytes=0, registry=shared / "registry")))
    for seed in range(400, 404):
        ask(server, tokens(300, seed), 1, kv_transfer_params={"do_remote_decode": True})
        check(decoder, plain, tokens(300, seed), 288)
    assert decoder.metric("blockmgr_hit_blocks_total", tier="peers") == 4 * 9
    decoder.stop()
    check(server, plain, tokens(300, 404), 0)


def test_a_server_offloads_restarts_restores_and_is_refitted(plain, launch, llama, tmp_path):
    tiers = blockmgr_flags(host_bytes="4MiB", disk_dir=tmp_path / "kv", disk_bytes="4MiB")
    flags = [*tiers, "--weight-transfer-config", '{"backend": "blockmgr"}']
    intact, damaged = tokens(300, 500), tokens(300, 501)
    (server,) = ready(launch(llama, *flags))
    for blocks, prompt in ((9, intact), (18, damaged)):
        check(server, plain, prompt, 0)
        wait_for_disk(server, blocks)
        server.post("/pause")
        server.post("/resume")
    server.stop()
    flip_a_bit(*block_files(tmp_path / "kv"), 0.75)

    new = tiny_model(seed=1)
    new.save_pretrained(tmp_path / "new")
    server, fresh = ready(launch(llama, *flags, forked=False), launch(tmp_path / "new", env=ONE_PROCESS))
    assert re.search(r"INFO .* 18 blocks", server.log.read_text())
    check(server, plain, intact, 288)
    assert ask(server, damaged).agrees_with(ask(plain, damaged))
    assert server.metric("blockmgr_corrupt_blocks_total", tier="disk") == 1
    server.reset(connector=True)
    check(server, plain, intact, 0)

    assert ask(fresh, intact).tokens != ask(plain, intact).tokens
    with Publisher(tmp_path / "job", model="policy") as publisher:
        publisher.publish(new.state_dict(), version=1)
        refit(server.url, tmp_path / "job", model="policy")
    check(server, fresh, intact, 0)
    server.reset()
    check(server, fresh, intact, 288)
    for each in (server, fresh):
        each.stop()


def test_updates_by_vllms_own_means_end_the_old_kv_on_two_ranks(launch, llama, tmp_path):
    model, prompt = tiny_model(), tokens(300, 700)

    def check(cached):
        greedy = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False, eos_token_id=None)
        answer = ask(server, prompt)
        assert (answer.tokens, answer.cached) == (greedy[0, 300:].tolist(), cached)

    flags = [*blockmgr_flags(host_bytes="4MiB", registry=tmp_path / "peers"), "--tensor-parallel-size", "2"]
    flags += ["--worker-extension-cls", "tests.engines.extension.ScaleNorm"]
    env = {"PYTHONPATH": str(Path(__file__).parents[2])}
    (server,) = ready(launch(llama, *flags, env=env))
    check(0)
    server.post("/collective_rpc", method="scale_norm", args=["1"])
    for route in ("/pause", "/resume", "/sleep?level=2", "/wake_up"):
        server.open(route).close()
    check(288)

    for resets in (True, False):
        model.model.layers[0].input_layernorm.weight.data.mul_(2)
        server.post("/collective_rpc", method="scale_norm", args=["2"])
        if resets:
            server.reset()
        check(0)

    # Only a weight that the kernel has packed, and that no digest can read.
    model.model.layers[0].self_attn.v_proj.weight.data.mul_(2)
    model.save_pretrained(tmp_path / "new")
    server.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(tmp_path / "new")})
    check(0)
    server.reset()
    check(288)
    server.stop()


def test_it_serves_inside_a_multiconnector_that_would_fail_a_bad_load(plain, launch, llama, tmp_path):
    ours = json.loads(blockmgr_flags(host_bytes=0, disk_dir=tmp_path, disk_bytes="4MiB")[1])
    both = {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": {"connectors": [ours]}}
    (server,) = ready(launch(llama, "--kv-transfer-config", json.dumps(both), env=ONE_PROCESS))
    prompt = tokens(300, 800)
    check(server, plain, prompt, 0)
    server.reset()
    check(server, plain, prompt, 288)
    server.reset()
    flip_a_bit(*block_files(tmp_path))
    assert ask(server, prompt).agrees_with(ask(plain, prompt))
    server.stop()


def test_a_model_with_sliding_and_full_layers(launch, tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    tiny_model("ministral", sliding_window=48, layer_types=kinds).save_pretrained(tmp_path)
    plain, server = ready(launch(tmp_path, env=ONE_PROCESS), launch(tmp_path, *blockmgr_flags(host_bytes="4MiB")))
    prompt = tokens(300, 600)
    check(server, plain, prompt, 0)
    server.reset()
    check(server, plain, prompt, 288)
    assert server.metric("blockmgr_hit_blocks_total") == 9 + 2
    server.reset()
    check(server, plain, prompt[:200], 192)
    for each in (server, plain):
        each.stop()


def test_a_misspelt_option_stops_the_start_before_the_weights_load(plain, launch, llama):
    server = launch(llama, *blockmgr_flags(host_byte="1GiB"), env=ONE_PROCESS)
    with pytest.raises(UnavailableError, match="no option 'host_byte'; did you mean 'host_bytes'"):
        ready(server)
    assert "Loading safetensors" in plain.log.read_text()
    assert "Loading safetensors" not in server.log.read_text()
