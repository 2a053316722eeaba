"""What the fork server imports, once for all of vLLM's servers. Importing is most of a start's time."""

import gc
import importlib
import os
import sys

from blockmgr.bench.suites.engines.server import ENVIRONMENT

os.environ.update(ENVIRONMENT)
sys.dont_write_bytecode = False
for module in (
    "vllm.entrypoints.launchers.api_server.entry",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.transformers",
    "blockmgr.integrations.vllm.connector",
):
    importlib.import_module(module)
# vLLM inspects each new architecture in a new interpreter, so as not to start CUDA. These servers have none.
vars(sys.modules["vllm.model_executor.models.registry"])["_run_in_subprocess"] = lambda inspect: inspect()
gc.freeze()  # vLLM collects several times in a start.
