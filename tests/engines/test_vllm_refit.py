"""A trainer's Publisher refits a real server on two ranks, against a fresh server on the new weights."""

from urllib.error import HTTPError

import pytest

from blockmgr import Publisher, RefitError
from blockmgr.bench.suites.engines.server import blockmgr_flags
from blockmgr.integrations.vllm import refit
from tests.engines.client import ONE_PROCESS, ask, ready
from tests.tiny_models import tiny_model, tokens

PROMPT = tokens(300, 0)
BACKEND = ("--weight-transfer-config", '{"backend": "blockmgr"}')
OLD, NEW = tiny_model(seed=0).state_dict(), tiny_model(seed=1).state_dict()


@pytest.fixture(scope="module")
def servers(launch, llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("new")
    tiny_model(seed=1).save_pretrained(path)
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
            refit(server.url, tmp_path, model="policy", version=version)
            check(server, expected, 0)
            check(server, expected, 288)
            server.reset()
            check(server, expected, 288)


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


@pytest.mark.parametrize(
    ("weights", "told"),
    [
        ({name: tensor for name, tensor in NEW.items() if "1.mlp.down" not in name}, "model.layers.1.mlp.down_proj"),
        ({name: tensor for name, tensor in NEW.items() if "1.self_attn.k" not in name}, "part of .*1.self_attn.qkv"),
        (NEW | {"model.norm.weight": NEW["model.norm.weight"][:64]}, "keeps its own"),
        (NEW | {"value_head.weight": NEW["model.norm.weight"].clone()}, "value_head"),
        (None, "no newer|nothing"),
    ],
    ids=["a tensor is missing", "part of a fused one is", "a wrong shape", "an unknown name", "nothing is published"],
)
def test_a_refit_that_fails_leaves_the_server_serving_whole_weights(servers, tmp_path, weights, told):
    server, *_ = servers
    server.reset()
    before = ask(server, PROMPT)
    with Publisher(tmp_path, model="policy") as publisher:
        if weights is not None:
            publisher.publish({name: tensor * 2 for name, tensor in weights.items()}, version=1)
        with pytest.raises(RefitError, match=told):
            refit(server.url, tmp_path, model="policy", timeout=60 if weights else 1)
    check(server, before, 0)
