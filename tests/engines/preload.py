"""What the fork server of forks.py imports, once for all engines and servers."""

import gc
import importlib
import os
import sys

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "UCX_NET_DEVICES": "lo",
    "UCX_MODULES": "^efa",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
}
os.environ.update(ENVIRONMENT)
sys.dont_write_bytecode = False
for module in (
    "vllm.entrypoints.llm",
    "vllm.entrypoints.launchers.api_server.entry",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.qwen3_moe",
    "blockmgr.integrations.vllm.connector",
    "blockmgr.integrations.vllm.receiver",
    "tests.engines.refitting",
):
    importlib.import_module(module)
# vLLM inspects each new architecture in a new interpreter, so as not to start CUDA. There is none here.
sys.modules["vllm.model_executor.models.registry"]._run_in_subprocess = lambda inspect: inspect()
gc.freeze()  # vLLM collects several times in a start.
