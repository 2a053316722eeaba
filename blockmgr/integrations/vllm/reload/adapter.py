"""A LoRA adapter that was published alone. vLLM loads adapters from files, so each rank writes them."""

from __future__ import annotations

import json
import re
import shutil
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from safetensors.torch import save_file
from torch import Tensor
from vllm import envs
from vllm.lora.peft_helper import PEFTHelper

from blockmgr.errors import RefitError
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.receive.conversions import skeleton

CONFIG = "adapter_config.json"
"""The published tensor that holds this file, and marks an adapter."""
_WEIGHTS = "adapter_model.safetensors"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")


class AdapterFiles:
    """Owns the folder of one adapter of this server, as this rank sees it. The Receiver's caller calls it.

    Its path never changes, because requests that wait in the server's queue have that path and will get the new files.
    """

    def __init__(self, vllm_config: Any, name: str) -> None:
        self._config, parallel = vllm_config, vllm_config.parallel_config
        # All data-parallel replicas are told one path, and Ray gives each an id of its own.
        server = vllm_config.instance_id.removesuffix(f"_dp{parallel.data_parallel_index}")
        self._server = Path(envs.VLLM_CACHE_ROOT, "blockmgr-adapters", quote(server, safe=""))
        self.path = self._server / f"adapter-{quote(name, safe='')}"
        self._next = self._server / f"next-{parallel.data_parallel_index}-{parallel.rank}"
        # An adapter outlives the Receiver that brought it, and goes with the server.
        weakref.finalize(vllm_config, shutil.rmtree, self._server, ignore_errors=True)

    def check(self, catalog: Catalog, names: list[str]) -> None:
        """vLLM would ignore layers that its model lacks, and find a wrong shape only with the old adapter gone."""
        if self._config.lora_config is None or not envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING:
            raise RefitError(
                "an adapter was published alone; start the server with --enable-lora and "
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, or publish it merged"
            )
        if (model := skeleton(self._config.model_config.hf_config.to_dict())) is None:
            return
        modules = dict(model.named_modules())
        for name in names:
            if (match := _FACTOR.fullmatch(name)) is None:
                continue
            if (module := modules.get(match[1].removesuffix(".base_layer"))) is None:
                raise RefitError(f"the server's model has no {match[1]} for the adapter's {name}")
            shape = catalog.shape_of(name)
            side, size = ("in_features", shape[-1]) if match[2] == "A" else ("out_features", shape[0])
            if getattr(module, side, size) != size:
                raise RefitError(f"{name} has shape {shape}, and the server's layer has {getattr(module, side)} {side}")

    def stage(self, tensors: Mapping[str, Tensor]) -> None:
        text = tensors[CONFIG].numpy().tobytes()
        try:
            PEFTHelper.from_dict(json.loads(text)).validate_legal(self._config.lora_config)
        except (ValueError, TypeError, AttributeError) as error:
            raise RefitError(f"the server cannot serve this adapter: {error}") from error
        self._next.mkdir(parents=True, exist_ok=True)
        (self._next / CONFIG).write_bytes(text)
        save_file({name: tensor for name, tensor in tensors.items() if name != CONFIG}, self._next / _WEIGHTS)

    def install(self) -> None:
        """Ranks on one machine each put the same files in place."""
        self.path.mkdir(exist_ok=True)
        for name in (CONFIG, _WEIGHTS):
            (self._next / name).replace(self.path / name)
