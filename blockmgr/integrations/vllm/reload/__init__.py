"""Checkpoint-format tensors into a running vLLM model: all of them, as a fresh start would load them, or none.

`dry_run` runs the model's own loader on placeholders, and traces where every byte would go. `judge` refuses unless
the traces of all ranks show that the publication and the model fit each other exactly. Only then does `install` write.
"""

from blockmgr.integrations.vllm.reload.install import install
from blockmgr.integrations.vllm.reload.trace import dry_run
from blockmgr.integrations.vllm.reload.verdict import judge

__all__ = ["dry_run", "install", "judge"]
