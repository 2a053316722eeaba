"""One rank's plan for a model that no machine here could hold. vLLM builds its share with no memory behind it."""

from __future__ import annotations

import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import psutil
import torch

from blockmgr.bench.harness import Bench
from blockmgr.bench.results import Measurement, Target
from blockmgr.bench.suites.engines.server import FORKS
from blockmgr.weights import Shard, ShardedTensor, ShardTable
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.receive.conversions import skeleton
from blockmgr.weights.state import chunk_bounds

_TRAINER_RANKS = 64


class _Case(NamedTuple):
    config: dict[str, Any]
    """What its config.json has beyond transformers' defaults, which are DeepSeek-V3's own."""
    tensor_ranks: int
    replicas: int = 1
    """Of the attention layers. The experts are then dealt out among all ranks."""


_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128256, "hidden_size": 8192}
_LLAMA |= {"intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
_DEEPSEEK = {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "num_hidden_layers": 61}
_DEEPSEEK |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_CASES = {"Llama-70B at TP=8": _Case(_LLAMA, 8), "DeepSeek-V3 on 64 ranks (TP=8, EP=64)": _Case(_DEEPSEEK, 8, 8)}


class _Figures(NamedTuple):
    published: int
    share: int
    read: int
    kept: int
    planning_bytes: int
    seconds: float


def run(bench: Bench) -> None:
    for name, case in _CASES.items():
        bench.progress(name, 0)
        sized = case._replace(config=case.config | ({"num_hidden_layers": 4} if bench.quick else {}))
        with ProcessPoolExecutor(1, FORKS) as process:
            figures = process.submit(_plan, sized, bench.directory / case.config["model_type"]).result()
        sizes = [
            Measurement("read", "ours", (figures.read / 1e9,)),
            Measurement("kept between refits", "ours", (figures.kept / 1e9,)),
            Measurement("its share, in bf16", "limit", (figures.share / 1e9,)),
            Measurement("the trainer's fp32 masters", "other", (figures.published / 1e9,)),
            Measurement("peak memory of planning", "other", (figures.planning_bytes / 1e9,)),
        ]
        bench.record(f"{name}: a rank's bytes", sizes, unit="GB", target=Target(1.1, "limit"))
        took = Measurement(f"from {_TRAINER_RANKS} FSDP ranks, once a run", "ours", (figures.seconds,))
        bench.record(f"{name}: planning", [took], unit="s")


def _plan(case: _Case, folder: Path) -> _Figures:
    from blockmgr.bench.suites.vllm_refit.extension import share_of
    from blockmgr.integrations.vllm.reload.served import ServedModel

    with folder.with_suffix(".log").open("wb") as log:  # vLLM logs to stdout, where the results go.
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    trained = skeleton(case.config)
    trained.config.save_pretrained(folder)
    shapes = {name: tuple(tensor.shape) for name, tensor in trained.state_dict().items()}
    tables = [_fsdp_table(shapes, rank) for rank in range(_TRAINER_RANKS)]
    config, model = _last_rank(case, folder)
    Path("/proc/self/clear_refs").write_text("5")  # The peak counts from here.
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    catalog = Catalog(tables, list(map(str, range(_TRAINER_RANKS))))
    plan = ServedModel(model, config, torch.device("cpu"), "policy", {}, "host").plan(catalog, (), False)
    seconds = time.perf_counter() - start
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    read = plan.nbytes + (plan.streamed.nbytes if plan.streamed else 0)
    published = sum(tensor.nbytes for tensor in trained.state_dict().values())
    return _Figures(published, share_of(model), read, plan.nbytes, peak - before, seconds)


def _fsdp_table(shapes: dict[str, tuple[int, ...]], rank: int) -> ShardTable:
    def entry(at: int, name: str) -> ShardedTensor:
        rows, *rest = shapes[name]
        start, end = chunk_bounds(rows, rank, _TRAINER_RANKS)
        shard = Shard(str(rank), -1, (at + 1) << 36, (start, *[0] * len(rest)), (end - start, *rest))
        return ShardedTensor(name, "torch.float32", 4, shapes[name], (shard,))

    return ShardTable(tuple(entry(at, name) for at, name in enumerate(shapes)))


def _last_rank(case: _Case, folder: Path) -> tuple[Any, Any]:
    """vLLM's config and model. Its layers ask their process groups only for a size and a rank."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    options = {"dtype": "bfloat16", "max_model_len": 256, "enforce_eager": True, "skip_tokenizer_init": True}
    config = EngineArgs(str(folder), enable_prefix_caching=False, **options).create_engine_config()
    parallel, ranks = config.parallel_config, case.tensor_ranks * case.replicas
    parallel.tensor_parallel_size, parallel.data_parallel_size = case.tensor_ranks, case.replicas
    parallel.enable_expert_parallel = case.replicas > 1
    sizes = {"WORLD": ranks, "EP": ranks, "TP": case.tensor_ranks, "ETP": case.tensor_ranks, "DP": case.replicas}
    for name, size in (sizes | {"PP": 1, "PCP": 1, "DCP": 1}).items():
        group = SimpleNamespace(world_size=size, rank_in_group=size - 1, is_first_rank=size == 1, is_last_rank=True)
        group.device_group = SimpleNamespace(size=lambda size=size: size, rank=lambda size=size: size - 1)
        setattr(parallel_state, f"_{name}", group)
    make_map = ExpertMapManager.__init__

    def on_the_host(*args: Any, **kwargs: Any) -> None:
        with torch.device("cpu"):  # vLLM 0.32 makes the experts' map on the default device, and reads it.
            make_map(*args, **kwargs)

    ExpertMapManager.__init__ = on_the_host
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
        return config, initialize_model(config)
