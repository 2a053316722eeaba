"""Refit a real model from 2 FSDP2-style ranks into 3 tensor-parallel ones, beside gloo and a distributed checkpoint."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from blockmgr.bench.harness import Bench
from blockmgr.bench.suites.refit import deltas, fanout, planning, warm
from blockmgr.errors import UnavailableError
from blockmgr.transfer.capabilities import probe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(bench: Bench) -> None:
    planning.run(bench)
    for part in (warm, deltas, fanout):
        try:
            if why := probe(trials=False).why_not("UCX"):
                raise UnavailableError(why)
            part.run(bench, model_directory(bench))
        except UnavailableError as error:
            bench.skip(part.__name__.rpartition(".")[2], str(error))


def model_directory(bench: Bench) -> Path:
    """A quick run makes a tiny random model of the same kind."""
    if importlib.util.find_spec("transformers") is None:
        raise UnavailableError("it needs transformers; install it with `pip install transformers`")
    if bench.quick:
        return _tiny_model(bench.directory / "model")
    import huggingface_hub

    weights = huggingface_hub.try_to_load_from_cache(MODEL, "model.safetensors")
    if not isinstance(weights, str):
        raise UnavailableError(f"{MODEL} is not downloaded; run `hf download {MODEL}`")
    return Path(weights).parent


def _tiny_model(directory: Path) -> Path:
    import torch
    import transformers
    from safetensors.torch import save_file

    if not directory.exists():
        sizes = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 3}
        config = transformers.AutoConfig.for_model("llama", vocab_size=384, **sizes)
        config.save_pretrained(directory)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        save_file(model.state_dict(), directory / "model.safetensors", {"format": "pt"})
    return directory
