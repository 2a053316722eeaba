"""Which servers and layers are known to reload to what a fresh start gives. All others are refused."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from vllm.device_allocator.cumem import CuMemAllocator
from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS

from blockmgr.errors import RefitError
from blockmgr.integrations.vllm.reload.layers import ModelLayer

# Quantisation methods, and the schemes of compressed-tensors. A method may keep copies of a weight that nothing
# outside it can see, so each is listed once tests/engines/test_vllm_sweep.py has compared it with a fresh engine.
_KNOWN = {
    *("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod", "UnquantizedFusedMoEMethod", "_GateLinearMethod"),
    *("CompressedTensorsW8A8Int8", "CompressedTensorsW8A8Fp8", "Fp8LinearMethod", "Fp8MoEMethod"),
    *("CompressedTensorsW8A8Int8MoEMethod", "CompressedTensorsW8A8Fp8MoEMethod", "Fp8PerBlockOnlineMoEMethod"),
    *("Fp8PerTensorOnlineLinearMethod", "Fp8PerBlockOnlineLinearMethod", "Fp8PtpcOnlineLinearMethod"),
}


def check_server(vllm_config: Any) -> None:
    allocations = CuMemAllocator.instance.pointer_to_data.values() if CuMemAllocator.instance else ()
    if any(allocation.is_asleep and allocation.tag == "weights" for allocation in allocations):
        raise RefitError(
            "the server's weights are asleep, with no memory to write to; POST /wake_up?tags=weights first"
        )
    if vllm_config.parallel_config.enable_eplb:
        raise RefitError("with --enable-eplb the experts are not where vLLM's loader puts them; start without it")
    if vllm_config.offload_config.prefetch.offload_group_size:
        raise RefitError("with --offload-group-size the layers share their memory; start without it")


def check_calibrated(vllm_config: Any, scales: Mapping[str, float]) -> None:
    """The scales of activations that a refit keeps must be a checkpoint's."""
    loaded = vllm_config.load_config.load_format not in ("dummy", "blockmgr")
    for name, scale in scales.items():
        if not loaded or not 0 < scale < math.inf:
            raise RefitError(
                f"the server has no calibrated value of {name} to keep; publish quantised weights with all their scales"
            )


def check_layer(layer: ModelLayer) -> None:
    """Refuse a module that may hold a copy of a weight which no reload renews. The weight may be a child's."""
    module = layer.module
    if layer.method is not None and layer.weights and not layer.scales_kv:
        compressed = type(layer.method).__name__ == "CompressedTensorsLinearMethod"
        if (kind := type(module.scheme if compressed else layer.method).__name__) not in _KNOWN:
            raise RefitError(
                f"{layer.name} uses {kind}, which is not known to reload correctly; "
                "restart the server on the new weights"
            )
    if validate := getattr(module, "validate_weight_reload", None):
        validate()
    if layer.method is not None or hasattr(module, "process_weights_after_loading"):
        return
    # vLLM's record leaves out the buffers that began as views of a parameter.
    for key, buffer in module.named_buffers(recurse=False):
        if key not in layer.recorded and key not in SKIP_TENSORS:
            storages = {parameter.untyped_storage().data_ptr() for parameter in module.parameters()}
            if storages and buffer.untyped_storage().data_ptr() not in storages:
                raise RefitError(f"{layer.name}.{key} is a copy of a weight, and nothing would renew it")
