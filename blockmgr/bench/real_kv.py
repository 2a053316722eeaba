"""Values for the suites whose speed depends on them."""

from __future__ import annotations

import inspect

import torch

from blockmgr.bench.harness import Bench

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS, _PAGE = 512, 16


def kv_values(bench: Bench) -> torch.Tensor:
    """A real model's bf16 KV, flat and in the order of blocks. Without that model, normally distributed values."""
    if not bench.quick:
        try:
            return model_kv()
        except (ImportError, OSError):
            bench.skip("real KV", f"normal values stand in; install transformers, and download {_MODEL}")
    return torch.randn(1 << 20, generator=torch.Generator().manual_seed(0)).bfloat16()


def model_kv() -> torch.Tensor:
    from transformers import AutoModel, AutoTokenizer

    text = inspect.getdoc(torch.nn.LSTM)
    tokens = AutoTokenizer.from_pretrained(_MODEL, local_files_only=True)(text, return_tensors="pt").input_ids
    model = AutoModel.from_pretrained(_MODEL, local_files_only=True, dtype=torch.float32)
    with torch.no_grad():
        layers = model(tokens[:, :_TOKENS], use_cache=True).past_key_values.layers
    kv = torch.stack([torch.cat([layer.keys, layer.values]) for layer in layers])  # [layer, outer, head, token, dim]
    return torch.stack(kv.split(_PAGE, 3)).transpose(3, 4).bfloat16().flatten()
