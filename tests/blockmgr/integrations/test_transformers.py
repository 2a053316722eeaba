"""`PrefixCache.generate` against the model's own `generate`."""

import functools
import hashlib
import json
import os
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import transformers

from blockmgr import ClosedError, ConfigError, digest
from blockmgr.cli.main import main
from blockmgr.integrations.transformers import PrefixCache, generate, paging
from tests.damage import block_files, flip_a_bit
from tests.tiny_models import tiny_model, tokens

GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
LOGITS = {"return_dict_in_generate": True, "output_logits": True}
SLIDING = {"sliding_window": 24}
MODELS = {
    "full attention": ("llama", {}),
    "sliding window": ("mistral", SLIDING),
    "both": ("gemma3_text", {**SLIDING, "layer_types": ["sliding_attention", "full_attention"]}),
    "learnt positions": ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 24}),
    "keys and values of unlike size": (
        "deepseek_v3",
        {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 32, "v_head_dim": 16},
    ),
}


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture(autouse=True)
def small_buffer(monkeypatch):
    """A few blocks, so that a prompt passes through it in several parts."""
    monkeypatch.setattr(paging, "_BUFFER_BYTES", 50_000)


def batch(*prompts):
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def check(cache, model, inputs, cached, **options):
    """The same tokens and logits as without the cache, for no more work than the hits leave."""
    options = GREEDY | LOGITS | options
    ours = {name: options.pop(name) for name in ("salt", "ttl", "keep") if name in options}
    torch.manual_seed(0)
    expected = model.generate(**inputs, **options)
    torch.manual_seed(0)
    with mock.patch("torch.embedding", wraps=torch.embedding) as embed:
        output = cache.generate(**inputs, **ours, **options)
    table = model.get_input_embeddings().weight
    run = [call.args[1].shape[1] for call in embed.call_args_list if call.args[0] is table]
    assert cache.cached_tokens == cached
    assert torch.equal(output.sequences, expected.sequences)
    torch.testing.assert_close(output.logits, expected.logits, atol=1e-3, rtol=1e-3)
    if len(cached) == 1:
        assert run[-len(output.logits)] == inputs["input_ids"].shape[1] - cached[0]
    return output.sequences


@pytest.mark.parametrize(("kind", "changes"), MODELS.values(), ids=MODELS)
def test_a_restart_continues_from_the_longest_stored_prefix(kind, changes, tmp_path):
    model, prompt = tiny_model(kind, **changes), tokens(100, 0)
    disk = {"disk_dir": tmp_path, "disk_bytes": "4MiB"}
    with PrefixCache(model, **disk) as cache:
        check(cache, model, batch(prompt), [0])
    with PrefixCache(model, **disk) as cache:
        check(cache, model, batch(prompt), [96])
        check(cache, model, batch(prompt[:96]), [80])
        check(cache, model, batch(prompt[:50] + tokens(30, 1)), [48])
        rows = batch(prompt, tokens(70, 2), prompt[:40] + tokens(90, 3), tokens(3, 4))
        check(cache, model, rows, [96, 0, 32, 0])
        check(cache, model, rows, [96, 64, 128, 0])


def test_blocks_from_a_padded_batch_serve_a_lone_prompt_and_the_next_turn(model):
    short = tokens(45, 1)
    with PrefixCache(model, host_bytes="4MiB") as cache:
        sequences = check(cache, model, batch(tokens(100, 0), short), [0, 0])
        check(cache, model, batch(short), [32])
        check(cache, model, batch(sequences[1, 55:].tolist() + tokens(5, 2)), [48])


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True, "num_return_sequences": 3}],
    ids=str,
)
def test_beams_and_samples(model, options):
    rows = batch(tokens(62, 0), tokens(45, 1))
    with PrefixCache(model, host_bytes="4MiB") as cache:
        sequences = check(cache, model, rows, [0, 0], **options)
        check(cache, model, rows, [48, 32], **options)
        # What was sampled is stored too, but not what a beam chose.
        check(cache, model, batch(sequences[len(sequences) // 2 - 1].tolist()), [48 if "num_beams" in options else 64])


def test_a_corrupt_block_is_recomputed(model, tmp_path):
    prompt, disk = batch(tokens(165, 0)), {"disk_dir": tmp_path, "disk_bytes": "1MiB"}
    with PrefixCache(model, **disk) as cache:
        check(cache, model, prompt, [0])
    flip_a_bit(*block_files(tmp_path), 0.55)
    with PrefixCache(model, **disk) as cache:
        check(cache, model, prompt, [80])
        assert cache.manager.stats()["disk_corrupt_blocks"] == 1
        check(cache, model, prompt, [160])


def test_other_weights_settings_and_salts_share_nothing(model):
    prompt = batch(tokens(40, 0))
    with PrefixCache(model, host_bytes="4MiB") as cache:
        check(cache, model, prompt, [0])
        check(cache, model, prompt, [0], salt="tenant")
        check(cache, model, prompt, [32], salt="tenant")
        model.model.layers[0].self_attn.k_proj.weight.data[3, 5] += 1
        check(cache, model, prompt, [0])
        model.config.rms_norm_eps *= 2
        check(cache, model, prompt, [0])
        check(cache, model, prompt, [32])


def test_named_weights_are_trusted_until_they_are_renamed(model):
    prompt = batch(tokens(40, 0))
    with PrefixCache(model, host_bytes="4MiB", weight_version=1) as cache:
        check(cache, model, prompt, [0])
        check(cache, model, prompt, [32])
        cache.manager.set_weight_version(2)
        check(cache, model, prompt, [0])


def test_a_prompt_past_the_length_where_rotary_frequencies_adapt_is_not_cached():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    model, prompt = tiny_model(rope_parameters=rope, max_position_embeddings=64), tokens(100, 0)
    with PrefixCache(model, host_bytes="4MiB") as cache:
        check(cache, model, batch(prompt[:50]), [0])
        check(cache, model, batch(prompt[:50]), [48])
        cache.generate(**batch(prompt), **GREEDY)
        assert cache.cached_tokens == [0]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"position_ids": torch.arange(5, 45)[None]}, "position_ids is not part of the keys"),
        ({"attention_mask": (torch.arange(40) != 7).long()[None]}, "not padded on the left"),
        ({"output_hidden_states": True}, "output_hidden_states is set"),
        ({"is_causal": False}, "is_causal is set"),
        ({"generation_config": transformers.GenerationConfig(prefill_chunk_size=40)}, "prefill_chunk_size is set"),
    ],
)
def test_a_call_that_the_keys_do_not_cover_runs_without_the_cache(model, change, why, caplog):
    prompt = batch(tokens(40, 0))
    with PrefixCache(model, host_bytes="4MiB") as cache:
        check(cache, model, prompt, [0])
        check(cache, model, prompt | change, [0])
        assert why in caplog.text
        check(cache, model, {"input_ids": prompt["input_ids"]}, [32])


def test_what_cannot_be_cached_is_refused_at_once(model):
    with pytest.raises(ConfigError, match="did you mean 'disk_bytes'"):
        PrefixCache(model, disk_size="1GiB")
    with pytest.raises(ConfigError, match="with generate"):
        PrefixCache(model.model)


def test_a_model_with_another_kind_of_state_runs_without_the_cache(caplog):
    config = transformers.MambaConfig(vocab_size=512, hidden_size=16, num_hidden_layers=1)
    model = transformers.MambaForCausalLM(config).eval()
    with PrefixCache(model) as cache:
        for _ in range(2):
            check(cache, model, batch(tokens(40, 0)), [0])
    assert "full or sliding-window attention" in caplog.text


def steer(model):
    return model.model.layers[0].register_forward_hook(lambda *seen: seen[-1] * 2).remove


def patched(owner, name, change):
    patch = mock.patch.object(owner, name, change(getattr(owner, name)))
    patch.start()
    return patch.stop


def halved(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) / 2)


def halved_attention(functions):
    def attention(*args, **kwargs):
        return functions["sdpa"](*args, **kwargs)[0] / 2, None

    return functions | {"sdpa": attention}


CHANGES = {
    "buffer": (lambda model: patched(model.model.rotary_emb, "inv_freq", lambda old: old / 2), True),
    "attribute": (lambda model: patched(model.model.layers[0].self_attn, "scaling", lambda old: old / 2), True),
    "module": (lambda model: patched(model.model.layers[0].mlp, "_modules", lambda old: old | RELU), True),
    "attention": (lambda model: patched(model.config, "_attn_implementation_internal", lambda _: "eager"), True),
    "hook": (steer, False),
    "global hook": (lambda _: torch.nn.modules.module.register_module_forward_hook(lambda *_: None).remove, False),
    "forward": (lambda model: patched(model.model.layers[0].mlp, "forward", halved), False),
    "class": (lambda model: patched(type(model.model.layers[0].mlp), "forward", halved), False),
    "function": (lambda model: patched(sys.modules[type(model).__module__], "rotate_half", halved), False),
    "registered": (lambda _: patched(transformers.AttentionInterface, "_global_mapping", halved_attention), False),
    "training": (lambda model: patched(model.model.layers[0].self_attn, "training", lambda _: True), False),
    "dtype": (lambda model: model.double().float, False),
}
RELU = {"act_fn": torch.nn.ReLU().eval()}


@pytest.mark.parametrize(("change", "cacheable"), CHANGES.values(), ids=CHANGES)
def test_a_change_to_the_model_is_noticed_even_under_named_weights(model, change, cacheable):
    prompt = batch(tokens(40, 0))
    with PrefixCache(model, host_bytes="4MiB", weight_version=1) as cache:
        check(cache, model, prompt, [0])
        undo = change(model)
        try:
            check(cache, model, prompt, [0])
            check(cache, model, prompt, [32 if cacheable else 0])
        finally:
            undo()
        check(cache, model, prompt, [32])


def test_a_model_whose_tokens_see_later_ones_fails_the_proof(caplog):
    model = tiny_model(is_causal=False)
    with PrefixCache(model, host_bytes="4MiB") as cache:
        for _ in range(2):
            check(cache, model, batch(tokens(40, 0)), [0])
    assert "a restored prefix changes the model's logits" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_loaded_model_keeps_the_keys_of_the_first_release_wherever_it_is_saved(model, dtype, tmp_path):
    prompt = batch(tokens(40, 0))
    for folder, hit in (("here", 0), ("there", 32)):
        model.save_pretrained(tmp_path / folder)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder, dtype=dtype)
        config = loaded.config.to_dict()
        for name in ("_name_or_path", "transformers_version", "use_cache"):
            del config[name]
        lines = [
            f"{name} {each.dtype} {tuple(each.shape)} {digest(each)}\n" for name, each in loaded.named_parameters()
        ]
        with PrefixCache(loaded, disk_dir=tmp_path / "kv", disk_bytes="4MiB") as cache:
            cache.generate(**prompt, **GREEDY)
            assert cache.cached_tokens == [hit]
            cache.manager.set_weight_version(hashlib.sha256("".join(lines).encode()).hexdigest())
            salt = [json.dumps([config, []], sort_keys=True, default=str), None]
            assert cache.manager.match(cache.manager.keys(prompt["input_ids"][0], salt=salt)) == 2


def test_the_first_releases_blocks_of_a_changed_model_hit_once_they_are_adopted(model, monkeypatch):
    prompt = batch(tokens(40, 0))
    model.model.rotary_emb.inv_freq /= 2
    with PrefixCache(model, host_bytes="4MiB") as cache:
        with monkeypatch.context() as patch:  # Release 0.1 took every model to be as it was built.
            patch.setattr(generate, "state_as_built", generate.model_state)
            check(cache, model, prompt, [0])
        cache._proofs.clear()
        cache.adopt_old_blocks()
        check(cache, model, prompt, [32])
        model.model.rotary_emb.inv_freq /= 2
        check(cache, model, prompt, [0])


def test_after_ctrl_c_the_next_call_waits_for_the_store_that_still_reads_the_buffer(model, monkeypatch):
    first, second = batch(tokens(40, 0)), batch(tokens(40, 1))
    with PrefixCache(model, host_bytes="4MiB") as cache:

        class Slow:
            """A store that reads its blocks only when somebody waits for it a second time."""

            def __init__(self, *arguments):
                self.arguments, self.waits = arguments, 0

            def wait_released(self):
                self.waits += 1
                if self.waits == 1:
                    raise KeyboardInterrupt
                if self.waits == 2:
                    cache.manager.store(*self.arguments).wait_released()

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(type(cache.manager), "store", lambda _, *arguments, **terms: Slow(*arguments))
            cache.generate(**first, **GREEDY)
        check(cache, model, second, [0])
        check(cache, model, first, [32])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_leaves_the_parents_cache_whole(model, tmp_path):
    prompt = batch(tokens(40, 0))
    with PrefixCache(model, disk_dir=tmp_path, disk_bytes="4MiB", weight_version=1) as cache:
        check(cache, model, prompt, [0])
        with cache._lock:  # As when another thread is in a call.
            if not (child := os.fork()):
                threading.Timer(60, os._exit, [2]).start()
                try:
                    cache.generate(**prompt, **GREEDY)
                except ClosedError:
                    cache.close()
                    os._exit(0)
                finally:
                    os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        check(cache, model, prompt, [32])


def test_a_call_can_skip_the_cache_limit_its_life_or_keep_its_prompt(model, monkeypatch):
    skipped, brief, kept = (batch(tokens(70, seed)) for seed in range(3))
    with PrefixCache(model, host_bytes="256KiB", eviction="lru", keep_share=0.5) as cache:
        for _ in range(2):
            check(cache, model, skipped, [0], ttl=0)
        check(cache, model, brief, [0], ttl=100)
        check(cache, model, brief, [64], ttl=100)
        monkeypatch.setattr(time, "time", lambda real=time.time: real() + 200)
        check(cache, model, brief, [0])
        check(cache, model, kept, [0])
        check(cache, model, kept, [64], keep=40)
        for seed in range(10, 16):
            cache.generate(**batch(tokens(200, seed)), max_new_tokens=1)
        check(cache, model, kept, [32])


def test_a_tenant_is_forgotten_in_the_shared_store_and_in_a_call_that_runs(model, tmp_path):
    def forget(_, scores):
        assert main(["control", str(tmp_path / "control"), "--forget", "gone"]) == 0
        return scores

    options, prompt = {"shared": tmp_path / "store", "shared_bytes": "64MiB"}, batch(tokens(70, 0))
    with PrefixCache(model, **options, control=tmp_path / "control", trace=tmp_path / "trace") as cache:
        for salt in ("gone", "stays", None):
            check(cache, model, prompt, [0], salt=salt)
        cache.generate(**prompt, salt="gone", max_new_tokens=1, logits_processor=[forget])
    assert len((tmp_path / "trace").read_text().splitlines()) == 4
    with PrefixCache(model, **options) as cache:
        for salt, cached in (("gone", 0), ("stays", 64), (None, 64)):
            check(cache, model, prompt, [cached], salt=salt)
