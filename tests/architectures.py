"""Settings that make tiny models of many architectures, and adapters of many kinds."""

import peft

from tests.tiny_models import tokens

WINDOW = {"sliding_window": 24}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2}
EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ROUTED = EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
MLA = {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 32, "v_head_dim": 16}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 16}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "rope_theta": 1e4}
CACHED = {
    **{kind: {} for kind in ("llama", "qwen2", "qwen3", "gemma", "phi", "phi3", "olmo", "olmo2", "granite", "cohere")},
    **{kind: {} for kind in ("gpt2", "gpt_neox", "gpt_bigcode", "opt", "bloom", "stablelm", "starcoder2", "glm4")},
    **{kind: {} for kind in ("nemotron", "smollm3", "helium", "persimmon", "biogpt", "xglm", "mpt")},
    "gptj": {"rotary_dim": 16},
    "mistral": WINDOW,
    **dict.fromkeys(("gemma2", "gemma3_text", "cohere2", "exaone4", "olmo3"), MIXED),
    **dict.fromkeys(("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe", "phimoe"), EXPERTS),
    "gpt_oss": EXPERTS | MIXED,
    "llama4_text": EXPERTS | {"attention_chunk_size": 24, "intermediate_size_mlp": 64},
    "glm4_moe": ROUTED,
    "deepseek_v3": ROUTED | MLA,
}
UNCACHED = {
    "mamba": {},
    "falcon_mamba": {},
    "rwkv": {},
    "jamba": EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": EXPERTS | LINEAR,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 128},
    "moshi": WINDOW | {"ffn_dim": 128},  # Its window is in its cache, but not in its mask.
    "bart": {"decoder_layers": 2, "decoder_ffn_dim": 64},  # Its positions count the padding.
}
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
RANDOM = ATTENTION | {"init_weights": False}
LORA = ATTENTION | {"init_lora_weights": False}
VIRTUAL = {"num_virtual_tokens": 8}
ADAPTERS = {
    "lora": (peft.LoraConfig, LORA, True),
    "dora": (peft.LoraConfig, LORA | {"use_dora": True}, True),
    "lora with saved modules": (peft.LoraConfig, LORA | {"modules_to_save": ["input_layernorm"]}, True),
    "adalora": (peft.AdaLoraConfig, LORA | {"total_step": 1}, True),
    "ia3": (peft.IA3Config, ATTENTION | {"feedforward_modules": [], "init_ia3_weights": False}, True),
    "ln tuning": (peft.LNTuningConfig, {}, True),
    "vblora": (peft.VBLoRAConfig, ATTENTION | {"vector_length": 32}, True),
    "trainable tokens": (peft.TrainableTokensConfig, {"token_indices": [5, 6], "init_weights": False}, True),
    "c3a": (peft.C3AConfig, RANDOM | {"block_size": 32}, True),
    **{
        kind.lower(): (getattr(peft, f"{kind}Config"), RANDOM, True)
        for kind in "LoHa LoKr OFT BOFT HRA Vera FourierFT RandLora Miss Shira Road Delora Gralora WaveFT".split()  # noqa: SIM905
    },
    "activated lora": (peft.LoraConfig, LORA | {"alora_invocation_tokens": tokens(60, 0)[20:22]}, False),
    "prompt tuning": (peft.PromptTuningConfig, VIRTUAL, False),
    "prefix tuning": (peft.PrefixTuningConfig, VIRTUAL, False),
    "p-tuning": (peft.PromptEncoderConfig, VIRTUAL | {"encoder_hidden_size": 16}, False),
}
