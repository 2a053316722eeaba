"""Refits of tiny random models in a real vLLM. Each must give the very log-probabilities of a fresh engine."""

import functools

import pytest
from transformers import PreTrainedModel

from tests.engines.refitting import (
    NOT_ON_0_32,
    ONLY_ON_0_32,
    engine_process,
    fresh_answer,
    random_model,
    save_fp8,
    save_int8,
    tensors_of,
)

BF16 = {"dtype": "bfloat16"}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
WIDE_EXPERTS = EXPERTS | {"hidden_size": 256, "head_dim": 128}
SLIDING = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 32}
GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "shared_expert_intermediate_size": 128,
}
MLA = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 64}
MLA |= {"num_key_value_heads": 4, "head_dim": 64, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
SHORT_CONV = {"layer_types": ["conv", "full_attention"], "conv_dim": 128, "block_dim": 128, "tie_word_embeddings": True}
HYBRID = BF16 | {"enable_prefix_caching": False, "block_size": None}


def case(kind, changes=None, options=None, save=PreTrainedModel.save_pretrained, marks=()):
    return pytest.param(kind, changes or {}, options or {}, save, marks=marks)


def fp8(kind, changes, strategy, compressed=False):
    return case(kind, changes, BF16, functools.partial(save_fp8, strategy=strategy, compressed=compressed), NOT_ON_0_32)


def online(kind, changes, quantization):
    return case(kind, changes, BF16 | {"quantization": quantization}, marks=NOT_ON_0_32)


CASES = {
    "llama": case("llama"),
    "llama, tied, in bf16": case("llama", {"tie_word_embeddings": True}, BF16),
    "qwen2, with biases and a padded vocabulary": case("qwen2", {"vocab_size": 530, "tie_word_embeddings": True}),
    "llama, an MLP as wide as the vocabulary": case("llama", {"intermediate_size": 512}),
    "llama, run by transformers": case("llama", {"tie_word_embeddings": True}, {"model_impl": "transformers"}),
    "phi3, fused in its checkpoint": case("phi3"),
    "gemma3, sliding": case("gemma3_text", SLIDING | {"tie_word_embeddings": True}),
    "gpt2, transposed": case("gpt2", {"tie_word_embeddings": True}),
    "gpt_neox, interleaved": case("gpt_neox"),
    "opt": case("opt", {"ffn_dim": 128, "word_embed_proj_dim": 128, "tie_word_embeddings": True, "init_std": 0.2}),
    "mixtral": case("mixtral", {"num_local_experts": 4}),
    "qwen3_moe, in bf16": case("qwen3_moe", EXPERTS, BF16),
    "qwen2_moe, shared and padded experts": case(
        "qwen2_moe", EXPERTS | {"moe_intermediate_size": 80, "shared_expert_intermediate_size": 128}
    ),
    "glm4_moe, a router's bias": case("glm4_moe", EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1}),
    "gpt_oss, sinks": case("gpt_oss", SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2}, BF16),
    "qwen3_next, hybrid": case("qwen3_next", EXPERTS | GATED_DELTA, HYBRID, marks=ONLY_ON_0_32),
    "falcon_h1, hybrid": case("falcon_h1", MAMBA | {"mamba_d_ssm": 256}, HYBRID, marks=ONLY_ON_0_32),
    "int8": case("llama", {"attention_bias": True}, BF16, save_int8),
    "int8, static": case("llama", {}, BF16 | {"kv_cache_dtype": "bfloat16"}, functools.partial(save_int8, static=True)),
    "fp8, static, for each tensor": fp8("llama", {}, "tensor"),
    "fp8, for each channel": fp8("llama", {}, "channel", compressed=True),
    "fp8 blocks, experts": fp8("qwen3_moe", WIDE_EXPERTS, "block"),
    "fp8 blocks, compressed experts": fp8("qwen3_moe", WIDE_EXPERTS, "block", compressed=True),
    "int8 experts": case("qwen3_moe", EXPERTS, BF16, save_int8, NOT_ON_0_32),
    "fp8 by the server, for each tensor": online("llama", {}, "fp8"),
    "fp8 by the server, for each channel": online("llama", {}, "fp8_per_channel"),
    "fp8 by the server, blocks and experts": online("qwen3_moe", WIDE_EXPERTS, "fp8_per_block"),
    "deepseek_v3, MLA": case("deepseek_v3", EXPERTS | MLA, BF16 | {"block_size": 16, "enable_prefix_caching": False}),
    "lfm2, hybrid": case("lfm2", SHORT_CONV, HYBRID),
    "olmoe, square experts": case("olmoe", {"num_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}),
}


def refit_there_and_back(engine, old, new, state_dicts, expected):
    first = engine.answer()
    assert first != expected
    engine.refit(tensors_of(new))
    assert engine.answer() == expected
    # As a trainer has them: not quantised, and some stacked and named otherwise than in a checkpoint.
    engine.refit(state_dicts[0], staging="device")
    assert engine.answer() != expected
    engine.refit(state_dicts[1])
    assert engine.answer() == expected
    engine.refit(tensors_of(old), staging="in_place")
    assert engine.answer() == first


@pytest.mark.parametrize(("kind", "changes", "options", "save"), CASES.values(), ids=CASES)
def test_a_refit_computes_what_a_fresh_engine_does(kind, changes, options, save, tmp_path):
    old, new, models = tmp_path / "old", tmp_path / "new", []
    for seed, folder in enumerate((old, new)):
        models.append(random_model(kind, seed, **changes))
        save(models[-1], folder)
    expected = fresh_answer(new, **options)
    with engine_process(old, **options) as run:
        run(refit_there_and_back, old, new, [model.state_dict() for model in models], expected)
