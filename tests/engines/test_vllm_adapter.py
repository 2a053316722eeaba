"""An adapter that is published alone, against the same adapter as PEFT saves it and vLLM loads it."""

import copy

import peft
import pytest
import torch

from blockmgr import Publisher, RefitError
from blockmgr.bench.suites.engines.server import blockmgr_flags
from blockmgr.integrations.vllm import refit
from blockmgr.integrations.vllm.reload.adapter import CONFIG, AdapterFiles
from tests.engines.client import ask, ready
from tests.engines.driver import vllm_config
from tests.tiny_models import tiny_model, tokens

PROMPT = tokens(100, 0)


def adapted(seed, rank=8, **changes):
    config = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(tiny_model(seed=seed, **changes), config)


@pytest.fixture(scope="module")
def server(launch, llama, tmp_path_factory):
    flags = ["--enable-lora", "--max-lora-rank", "8", "--dtype", "bfloat16", "--served-model-name", "base"]
    flags += ["--weight-transfer-config", '{"backend": "blockmgr"}', *blockmgr_flags(host_bytes="4MiB")]
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache"))}
    return ready(launch(llama, *flags, "--tensor-parallel-size", "2", env=env))[0]


def test_each_version_is_served_under_the_models_name(server, tmp_path):
    answers = [ask(server, PROMPT, model="base")]
    with Publisher(tmp_path, model="org/policy", adapter=True) as publisher:
        for version in (1, 2):
            (model := adapted(version)).save_pretrained(path := tmp_path / str(version))
            server.open("/v1/load_lora_adapter", lora_name=f"saved {version}", lora_path=str(path)).close()
            answers.append(ask(server, PROMPT, model=f"saved {version}"))
            publisher.publish(model, version=version)
            assert refit(server.url, tmp_path, model="org/policy") == version
            assert ask(server, PROMPT, model="org/policy").agrees_with(answers[-1])
    assert not answers[1].agrees_with(answers[0])
    assert not answers[2].agrees_with(answers[1])
    assert ask(server, PROMPT, model="base").agrees_with(answers[0])


@pytest.mark.parametrize(
    ("changes", "told"),
    [({"rank": 16}, "rank 16"), ({"intermediate_size": 64}, "mlp.*has shape"), ({"num_hidden_layers": 3}, "layers.2")],
)
def test_an_adapter_that_does_not_fit_leaves_the_last_one_served(server, tmp_path, changes, told):
    with Publisher(tmp_path, model="policy", adapter=True) as publisher:
        publisher.publish(adapted(1), version=1)
        refit(server.url, tmp_path, model="policy")
    before = ask(server, PROMPT, model="policy")
    with Publisher(tmp_path, model="policy", adapter=True) as publisher:
        publisher.publish(adapted(2, **changes), version=2)
        with pytest.raises(RefitError, match=told):
            refit(server.url, tmp_path, model="policy")
    assert ask(server, PROMPT, model="policy").agrees_with(before)


@pytest.mark.parametrize("suffix", ["", "_dp{}"], ids=["processes", "Ray"])
def test_data_parallel_replicas_put_an_adapter_at_one_path(llama, suffix, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    config, replicas = vllm_config(llama, enable_lora=True), []
    for index in range(2):
        own = copy.deepcopy(config)
        own.instance_id, own.parallel_config.data_parallel_index = own.instance_id + suffix.format(index), index
        replicas.append(AdapterFiles(own, "policy"))
    text = b'{"r": 8, "lora_alpha": 8, "target_modules": ["q_proj"]}'
    for files in replicas:
        files.stage({CONFIG: torch.tensor(list(text), dtype=torch.uint8), "factor": torch.ones(2)})
    for files in replicas:
        files.install()
    (path,) = {files.path for files in replicas}
    assert (path / CONFIG).read_bytes() == text
