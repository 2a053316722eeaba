"""Small random models whose output depends on every token of the prompt."""

import random

import torch
import transformers

VOCABULARY = 512
_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny_model(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **_SHARED | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def tokens(count, seed):
    return random.Random(seed).choices(range(3, VOCABULARY), k=count)
