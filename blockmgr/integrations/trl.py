"""TRL's GRPO trainer, with blockmgr in place of its own weight sync."""

from __future__ import annotations

import os
from typing import Any
from unittest.mock import patch

import trl
from trl.generation.vllm_client import VLLMClient

from blockmgr.errors import ConfigError
from blockmgr.integrations.vllm import refit
from blockmgr.weights import Publisher

__all__ = ["GRPOTrainer"]


class GRPOTrainer(trl.GRPOTrainer):
    """TRL's `GRPOTrainer`, which refits its vLLM server through `registry`. All other arguments are TRL's.

    `publisher` has further arguments of the Publisher, such as `staging` or `dtype`. The trainer owns that Publisher
    while it trains or evaluates, and calls it on its own thread.
    """

    def __init__(
        self, *args: Any, registry: str | os.PathLike[str], publisher: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        if (publisher or {}).get("adapter"):
            raise ConfigError("TRL asks the server's base model, never a LoRA; leave out adapter, and it is merged in")
        # TRL has no switch for this: it would open an NCCL group that a server with our backend never joins.
        with patch.object(VLLMClient, "init_communicator"):
            super().__init__(*args, **kwargs)
        if not self.use_vllm or self.vllm_mode != "server":
            raise ConfigError('blockmgr refits a vLLM server; set use_vllm=True and vllm_mode="server" in GRPOConfig')
        self._registry, self._options = registry, {"model": "policy", **(publisher or {})}
        self._publisher: Publisher | None = None
        self.vllm_generation.sync_weights = self._sync_weights

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train as TRL does, and leave the server with the final weights."""
        with Publisher(self._registry, **self._options) as self._publisher:
            try:
                result = super().train(*args, **kwargs)
                self._sync_weights()
            finally:
                self._publisher = None
        return result

    def _sync_weights(self) -> None:
        if self._publisher is not None:
            return self._refit(self._publisher)
        with Publisher(self._registry, **self._options) as publisher:
            self._refit(publisher)

    def _refit(self, publisher: Publisher) -> None:
        version = self.state.global_step
        publisher.publish(self.model, version=version)
        if self.accelerator.is_main_process:
            server = self.vllm_generation.vllm_client.base_url
            refit(server, self._registry, model=self._options["model"], version=version)
        self.accelerator.wait_for_everyone()
