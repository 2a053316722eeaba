"""What the fork server of forks.py imports, once for all engines and servers."""

import gc
import importlib
import os

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", HF_HUB_OFFLINE="1")
for module in (
    "blockmgr.bench.suites.engines.preload",
    "vllm.entrypoints.llm",
    "vllm.model_executor.models.qwen3_moe",
    "blockmgr.integrations.vllm.receiver",
    "tests.engines.refitting",
):
    importlib.import_module(module)
gc.freeze()
