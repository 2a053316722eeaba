"""Real servers, none in development mode, that come and go around one shared store."""

import json
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch
import vllm
from prometheus_client.parser import text_string_to_metric_families

from blockmgr.bench.suites.engines.server import blockmgr_flags
from tests.blockmgr.cache import test_dashboard
from tests.engines.client import ONE_PROCESS, ask, ready
from tests.s3 import s3, s3_server  # noqa: F401
from tests.tiny_models import tiny_model, tokens


def wait_for(server, name, least, **labels):
    deadline = time.monotonic() + 60
    while server.metric(name, **labels) < least:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def check_dashboard(server):
    with urllib.request.urlopen(f"{server.url}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    series = {each.name: (family, {*each.labels, "instance"}) for family in families for each in family.samples}
    panels = json.loads((Path(__file__).parents[2] / "docs" / "grafana-vllm.json").read_text())["panels"]
    shown = set().union(*(test_dashboard.check(target, series) for panel in panels for target in panel["targets"]))
    ours = {family.name for name, (family, _) in series.items() if "blockmgr" in name and "_created" not in name}
    assert shown == ours


@pytest.mark.parametrize("kind", ["directory", pytest.param("s3", marks=pytest.mark.sweep)])
def test_the_cache_outlives_every_replica_and_a_rolling_deploy(launch, llama, kind, tmp_path, request):
    env = ONE_PROCESS | {"VLLM_SERVER_DEV_MODE": "0"}
    url = f"file://{tmp_path}/store"
    if kind == "s3":
        url, env = request.getfixturevalue("s3") + "/fleet", env | request.getfixturevalue("s3_server").variables
    options = {"host_bytes": "4MiB", "shared": url, "shared_bytes": "256MiB", "control": tmp_path / "control"}

    def replica(model, *flags):
        return launch(model, *blockmgr_flags(**options), "--shutdown-timeout", "25", *flags, env=env)

    def check(server, right, seed, cached):
        answer = ask(server, tokens(300, seed), cache_salt=f"tenant {seed}")
        assert answer.agrees_with(right[seed])
        assert answer.cached == cached

    tiny_model(seed=1).save_pretrained(retrained := tmp_path / "retrained")
    *fresh, first = ready(launch(llama, env=env), launch(retrained, env=env), replica(llama))
    old, new = ([ask(server, tokens(300, seed)) for seed in range(3)] for server in fresh)
    assert old[0].tokens != new[0].tokens
    for server in fresh:
        server.stop()
    wait_for(first, "blockmgr_capacity_bytes", 1, tier="shared")  # Before any request.
    check_dashboard(first)
    check(first, old, 0, 0)

    # One replica comes with other flags and one with other weights, while the first still serves.
    second, updated = ready(replica(llama, "--max-num-seqs", "4"), replica(retrained))
    check(first, old, 1, 0)
    first.stop()
    check(updated, new, 0, 0)
    for seed, cached in enumerate((288, 288, 0)):
        check(second, old, seed, cached)
    assert second.metric("blockmgr_hit_blocks_total", tier="shared") == 18
    if vllm.__version_tuple__ >= (0, 36):
        assert second.metric("prompt_tokens_cached_by_source_total", source="disk") == 2 * 288
    command = [sys.executable, "-m", "blockmgr", "control", options["control"], "--forget", "tenant 1"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "done on 2 ranks\n"
    answer = ask(second, tokens(300, 1), cache_salt="tenant 1", kv_transfer_params={"lmcache.skip_save": True})
    assert (answer.cached, answer.agrees_with(old[1])) == (0, True)
    for server in (second, updated):
        server.stop()

    last, last_updated = ready(replica(llama), replica(retrained))
    for seed, cached in enumerate((288, 0, 288)):
        check(last, old, seed, cached)
    check(last_updated, new, 0, 288)
    for server in (last, last_updated):
        server.stop()


@pytest.mark.sweep
def test_a_request_that_runs_through_an_update_ends_as_on_the_new_weights(launch, llama):
    flags = [*blockmgr_flags(host_bytes="4MiB"), "--worker-extension-cls", "tests.engines.extension.ScaleNorm"]
    (server,) = ready(launch(llama, *flags, env=ONE_PROCESS | {"PYTHONPATH": str(Path(__file__).parents[2])}))
    model, prompt = tiny_model(), tokens(100, 0)
    body = {"prompt": prompt, "max_tokens": 400, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    while not server.metric("num_preemptions_total"):  # The request may end before the update comes.
        with server.open("/v1/completions", **body, stream=True) as reply:
            lines = [reply.readline()]
            server.post("/collective_rpc", method="scale_norm", args=["2"])
            model.model.layers[0].input_layernorm.weight.data.mul_(2)
            lines += reply.readlines()
        assert model.model.layers[0].input_layernorm.weight.max() < 100, "no request was recomputed"
    chunks = [json.loads(line[len("data: ") :]) for line in lines if line.startswith(b"data: {")]
    whole = prompt + [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    greedy = model(torch.tensor([whole])).logits[0].argmax(-1).tolist()
    assert (len(whole), whole[-1]) == (500, greedy[-2])
    server.reset()
    answer = ask(server, whole[:-1], 1)
    assert (answer.tokens, answer.cached) == (whole[-1:], 480)
    server.stop()
