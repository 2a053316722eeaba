"""What stops a start, and what does not."""

import psutil
import pytest
import vllm
from vllm.config import KVTransferConfig, PoolerConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1, KVConnectorRole
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention

from blockmgr import ConfigError
from blockmgr.integrations import vllm as integration
from blockmgr.integrations.vllm import BlockmgrConnector
from blockmgr.integrations.vllm.groups import group_rules
from blockmgr.integrations.vllm.startup import before_loading
from tests.engines.driver import POLICIES_APART, Engine, Layer, vllm_config
from tests.engines.layers import DENSE, HOST, PROMPT, SHAPE, layers


@pytest.mark.parametrize("version", ["0.30.2", "0.37.0rc1", "1.0.0", "dev"])
@pytest.mark.parametrize("name", ["BlockmgrConnector", "WeightReceiver"])
def test_a_release_outside_the_range_is_refused_with_the_range(version, name, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", version)
    with pytest.raises(ConfigError, match=f"vLLM 0.31 to 0.36, and this is {version}"):
        getattr(integration, name)


def test_a_wrong_option_is_found_inside_a_multiconnector(llama):
    config = vllm_config(llama)
    ours = {"kv_connector": "BlockmgrConnector", "kv_role": "kv_both", "kv_connector_extra_config": {"host_byte": 1}}
    config.kv_transfer_config = KVTransferConfig(
        kv_connector="MultiConnector", kv_role="kv_both", kv_connector_extra_config={"connectors": [ours]}
    )
    with pytest.raises(ConfigError, match="did you mean 'host_bytes'"):
        before_loading(config, 0)


@pytest.mark.parametrize(
    "broken",
    [{"disk_dir": "file/kv", "disk_bytes": "8MiB"}, {"disk_dir": "kv", "disk_bytes": 10}, {"registry": "./file/peers"}],
    ids=["a disk that cannot be opened", "a disk too small for a block", "a registry that cannot be opened"],
)
def test_a_tier_that_cannot_be_had_is_left_out_and_counted(llama, broken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with Engine(llama, DENSE, extra=HOST | broken) as engine:
        counts = engine.workers[0].get_kv_connector_stats().data
        assert counts["registry_away" if "registry" in broken else "cold_starts"] == 1
        engine.run(PROMPT)
        engine.forget()
        assert engine.run(PROMPT) == 128


def test_a_prefix_language_model_is_refused(llama):
    with Engine(llama, DENSE, extra=HOST) as engine:
        engine.config.compilation_config.static_forward_context["prefix"] = object.__new__(PrefillPrefixLMAttention)
        with pytest.raises(ConfigError, match="attend to later ones"):
            group_rules(engine.config, engine.kv_config)


@pytest.mark.parametrize(
    ("config", "told"),
    [
        ({"extra": {"disk_path": "/kv"}}, "no option 'disk_path'; did you mean 'disk_dir'"),
        ({"extra": {"host_bytes": "lots"}}, "host_bytes is 'lots'"),
        ({"extra": {"host_bytes": psutil.virtual_memory().total * 2 // 3}, "tensor_parallel_size": 2}, "for 2 here"),
        ({"role": "kv_consumer"}, "needs a registry"),
    ],
)
def test_a_wrong_option_is_refused_before_the_model_loads(llama, config, told):
    with pytest.raises(ConfigError, match=told):
        before_loading(vllm_config(llama, **config), 0)


@pytest.mark.parametrize(
    ("part", "name", "value", "told"),
    [
        ("parallel_config", "prefill_context_parallel_size", 2, "--decode-context-parallel-size"),
        ("parallel_config", "enable_elastic_ep", True, "--enable-elastic-ep"),
        ("model_config", "enable_sleep_mode", True, "--enable-sleep-mode"),
        ("model_config", "enable_cumem_allocator", True, "--enable-cumem-allocator"),
        ("model_config", "is_diffusion", True, "diffusion"),
        ("aux_output_config", "enabled", True, "--enable-return-routed-experts"),
    ],
)
def test_a_setup_in_which_it_could_not_be_right_is_refused(llama, part, name, value, told, tmp_path, monkeypatch):
    config = vllm_config(llama, extra={"registry": str(tmp_path)})
    before_loading(config, 0)
    settings = getattr(config, part)
    monkeypatch.delattr(KVConnectorBase_V1, "unregister_kv_caches", raising=False)  # As before vLLM 0.33.
    monkeypatch.setattr(type(settings), name, property(lambda _: value), raising=False)  # A CPU would refuse it first.
    with pytest.raises(ConfigError, match=told):
        before_loading(config, 0)


def test_a_scheduler_that_does_not_hear_from_every_worker_refuses_to_start(llama):
    with Engine(llama, DENSE, ranks=2, extra=HOST) as engine:
        shaken = {(0, 0): engine.workers[0].get_handshake_metadata(), (0, 1): "another connector's"}
        connector = BlockmgrConnector(engine.config, KVConnectorRole.SCHEDULER, engine.kv_config)
        with pytest.raises(ConfigError, match="1 of 2 workers"):
            connector.set_xfer_handshake_metadata_pp_aware(shaken)


def test_pooling_over_the_whole_prompt_is_refused(llama):
    def start(pooling):
        pooler = PoolerConfig(seq_pooling_type=pooling)
        config = vllm_config(llama, runner="pooling", pooler_config=pooler, max_model_len=64)
        before_loading(config, 0)

    start("LAST")
    with pytest.raises(ConfigError, match="whole prompt"):
        start("MEAN")


def test_layers_whose_kv_depends_on_the_prompts_end_are_refused(llama):
    with pytest.raises(ConfigError, match="RSWA"):
        Engine(llama, layers(*[Layer("RSWA", SHAPE, {"rswa_window": 32})] * 2), extra=HOST)


@pytest.mark.skipif(POLICIES_APART, reason="its specs no longer say so")
def test_a_plugins_layers_that_attend_to_later_tokens_are_refused(llama):
    with pytest.raises(ConfigError, match="cannot cache this model's layers"):
        Engine(llama, layers(*[Layer("FullAttention", SHAPE, {"non_causal": True})] * 2), extra=HOST)


def test_layers_that_it_cannot_cache_are_refused_with_the_way_out(llama):
    with pytest.raises(ConfigError, match="--disable-hybrid-kv-cache-manager"):
        Engine(llama, layers(*[Layer("ChunkedLocalAttention", SHAPE, {"attention_chunk_size": 32})] * 2), extra=HOST)
