"""A trainer's Publisher refits a real server on two ranks, against a fresh server on the new weights."""

import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import pytest
import vllm

from blockmgr import Publisher, RefitError
from blockmgr.bench.suites.engines.server import blockmgr_flags
from blockmgr.integrations.vllm import refit
from blockmgr.registry import Registry
from tests.engines.client import ONE_PROCESS, ask, ready
from tests.tiny_models import tiny_model, tokens

PROMPT, BIAS = tokens(300, 0), "model.layers.0.self_attn.o_proj.bias"
BACKEND = ("--weight-transfer-config", '{"backend": "blockmgr"}')


def biased(seed):
    """vLLM treats biases apart from weights during a reload."""
    model = tiny_model(seed=seed, attention_bias=True)
    for name, tensor in model.state_dict().items():
        if name.endswith("bias"):
            tensor.normal_()
    return model


OLD, NEW = biased(0).state_dict(), biased(1).state_dict()
# Each of two ranks finds its own slice in these.
WIDE = tiny_model(attention_bias=True, intermediate_size=192).state_dict()
MORE_HEADS = tiny_model(attention_bias=True, num_key_value_heads=4).state_dict()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    path = tmp_path_factory.mktemp("old")
    biased(0).save_pretrained(path)
    return str(path)


@pytest.fixture(scope="module")
def servers(launch, llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("new")
    biased(1).save_pretrained(path)
    flags = [*blockmgr_flags(host_bytes="4MiB"), *BACKEND, "--tensor-parallel-size", "2"]
    server, fresh = ready(launch(llama, *flags), launch(path, env=ONE_PROCESS))
    old, new = ask(server, PROMPT), ask(fresh, PROMPT)
    fresh.stop()
    assert old.tokens != new.tokens
    return server, old, new


def check(server, expected, cached):
    answer = ask(server, PROMPT)
    assert answer.agrees_with(expected)
    assert answer.cached == cached


def test_each_refit_answers_as_a_fresh_server_does(servers, tmp_path):
    server, old, new = servers
    with Publisher(tmp_path, model="policy") as publisher:
        for version, (weights, expected) in enumerate([(NEW, new), (OLD, old), (NEW, new)]):
            publisher.publish(weights, version=version)
            staging = "in_place" if version == 1 else "host"
            assert refit(server.url, tmp_path, model="policy", staging=staging) == version
            check(server, expected, 0)
            check(server, expected, 288)
            server.reset()
            check(server, expected, 288)


def test_the_server_answers_while_a_refit_waits_for_its_version(servers, tmp_path):
    server, old, new = servers
    with Publisher(tmp_path, model="policy") as publisher, ThreadPoolExecutor(1) as thread:
        publisher.publish(OLD, version=0)
        refit(server.url, tmp_path, model="policy")
        # A trainer that went away has left a fetch behind.
        abandoned = {"registry": str(tmp_path), "model": "policy", "version": 9, "ticket": "abandoned"}
        server.post("/init_weight_transfer_engine", init_info=abandoned)
        waiting = thread.submit(refit, server.url, tmp_path, model="policy", version=1)
        with Registry(tmp_path) as registry:

            def begun():
                return sum("abandoned" not in name for name in registry.names("refits/")) == 2

            assert registry.wait_until(begun, timeout=120)
        check(server, old, 0)
        check(server, old, 288)
        assert not waiting.done()
        publisher.publish(NEW, version=1)
        assert waiting.result() == 1
    check(server, new, 0)


def refit_under_load(server, old, new, registry):
    """Clients keep asking. None is turned away, and each gets all of its answer from one version."""
    done = threading.Event()

    def keep_asking():
        while not done.is_set():
            answer = ask(server, PROMPT)
            assert answer.agrees_with(old) or answer.agrees_with(new)

    with Publisher(registry, model="policy") as publisher, ThreadPoolExecutor(3) as threads:
        clients = [threads.submit(keep_asking) for _ in range(3)]
        try:
            for version, (weights, expected) in enumerate([(OLD, old), (NEW, new)] * 2):
                publisher.publish(weights, version=version)
                refit(server.url, registry, model="policy")
                assert ask(server, PROMPT).agrees_with(expected)
        finally:
            done.set()
        for client in clients:
            client.result()
    assert server.metric("engine_sleep_state", sleep_state="awake") == 1


def test_no_request_fails_during_refits(servers, tmp_path):
    refit_under_load(*servers, tmp_path)


@pytest.mark.skipif(vllm.__version_tuple__[:2] == (0, 32), reason="on a CPU, its own pipeline fails the first request")
def test_nor_without_the_connector_on_a_pipeline(servers, launch, llama, tmp_path):
    (server,) = ready(launch(llama, *BACKEND, "--pipeline-parallel-size", "2"))
    refit_under_load(server, *servers[1:], tmp_path)
    with Publisher(tmp_path, model="first stage only") as publisher:
        publisher.publish({name: tensor for name, tensor in OLD.items() if "0.mlp.down" not in name}, version=0)
        with pytest.raises(RefitError, match=r"nobody published model\.layers\.0"):
            refit(server.url, tmp_path, model="first stage only")
    check(server, servers[2], 288)  # It was refused before the pause, which empties the cache.
    server.reset()
    check(server, servers[2], 0)
    server.stop()


def test_a_refit_without_a_pause_does_not_serve_what_vllm_had_cached_itself(servers, tmp_path):
    server, old, new = servers
    with Publisher(tmp_path, model="policy") as publisher:
        server.post("/init_weight_transfer_engine", init_info={"registry": str(tmp_path), "model": "policy"})
        for version, (weights, expected) in enumerate([(OLD, old), (NEW, new)]):
            publisher.publish(weights, version=version)
            server.post("/start_weight_update")
            server.post("/update_weights", update_info={})
            server.post("/finish_weight_update")
            check(server, expected, 0)
            check(server, expected, 288)


def test_a_partial_update_replaces_only_what_was_published(servers, tmp_path):
    server, _, new = servers
    late = {name: tensor for name, tensor in NEW.items() if "layers.1." in name}
    for run, (weights, partial) in enumerate([(NEW | {name: OLD[name] for name in late}, False), (late, True)]):
        with Publisher(tmp_path, model=f"run {run}") as publisher:
            publisher.publish(weights, version=0)
            refit(server.url, tmp_path, model=f"run {run}", partial=partial)
    check(server, new, 0)


def test_a_misspelt_option_names_the_right_one(servers):
    server, *_ = servers
    with pytest.raises(HTTPError) as refusal:
        server.post("/init_weight_transfer_engine", init_info={"registery": "/run/job", "model": "policy"})
    assert "did you mean 'registry'" in refusal.value.read().decode()


def test_a_reload_by_vllms_own_way_is_noticed(servers, tmp_path, llama):
    server, old, new = servers
    with Publisher(tmp_path, model="policy") as publisher:
        publisher.publish(NEW, version=0)
        refit(server.url, tmp_path, model="policy")
    check(server, new, 0)
    server.reset()
    server.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": llama})
    assert ask(server, PROMPT).agrees_with(old)
    with Publisher(tmp_path, model="afterwards") as publisher:
        publisher.publish(NEW, version=0)
        refit(server.url, tmp_path, model="afterwards")
    check(server, new, 0)


@pytest.mark.parametrize(
    ("weights", "told"),
    [
        ({name: tensor for name, tensor in NEW.items() if "1.mlp.down" not in name}, "model.layers.1.mlp.down_proj"),
        ({name: tensor for name, tensor in NEW.items() if "1.self_attn.k" not in name}, "part of .*1.self_attn.qkv"),
        (NEW | {BIAS: NEW[BIAS][:64]}, BIAS),
        (NEW | {"model.norm.weight": NEW["model.norm.weight"][:64]}, "model.norm.weight"),
        (WIDE, r"mlp.*proj.weight has shape .* room for 67%"),
        (MORE_HEADS, r"[kv]_proj.* room for 50%"),
        (NEW | {"value_head.weight": NEW["model.norm.weight"].clone()}, "value_head"),
    ],
    ids=["one is missing", "part of a fused one is", "a short bias", "a wrong shape", "wide", "more heads", "unknown"],
)
def test_a_refit_that_fails_leaves_the_server_serving_whole_weights(servers, tmp_path, weights, told):
    server, *_ = servers
    server.reset()
    before = ask(server, PROMPT)
    with Publisher(tmp_path, model="policy") as publisher:
        publisher.publish({name: tensor * 2 for name, tensor in weights.items()}, version=1)
        with pytest.raises(RefitError, match=told):
            refit(server.url, tmp_path, model="policy")
    check(server, before, 288)
    server.reset(connector=True)
    check(server, before, 0)


def test_a_refit_that_finds_no_version_leaves_even_the_caches_as_they_were(servers, tmp_path):
    server, *_ = servers
    before = ask(server, PROMPT)
    with pytest.raises(RefitError, match="no newer version"):
        refit(server.url, tmp_path, model="policy", timeout=1)
    check(server, before, 288)
