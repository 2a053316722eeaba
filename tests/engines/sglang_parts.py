"""SGLang's own classes, of either supported line, made on a CPU."""

import sys
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import transformers

OLD = metadata.version("sglang") == "0.5.21"
PAGE, LAYERS, TOKENS, CPU = 16, range(3), 256, torch.device("cpu")
SIZING = {"host_to_device_ratio": 2, "host_size": 0, "pin_memory": False}
PAGED = SIZING | {"page_size": PAGE, "device_capacity_tokens": TOKENS}
DEVICE = {"size": TOKENS, "page_size": PAGE, "dtype": torch.bfloat16, "device": "cpu"}
# SGLang imports these for images, audio, notebooks and other formats. No test reaches them.
_UNUSED = (
    *("torchvision", "torchvision.io", "torchvision.transforms", "torchvision.transforms.functional"),
    *("torchvision.transforms.v2", "torchvision.transforms.v2.functional", "IPython", "IPython.display", "gguf"),
    *("orjson", "soundfile"),
)


def srt(name):
    transformers.utils.is_torchvision_available()  # It remembers the answer.
    absent = [module for module in _UNUSED if find_spec(module.partition(".")[0]) is None]
    sys.modules.update({module: MagicMock(__path__=[], __spec__=ModuleSpec(module, None)) for module in absent})
    sys.modules.setdefault("sglang.srt.multimodal.exact_gpu_image_preprocess", MagicMock())
    try:
        return import_module(f"sglang.srt.{name}")
    finally:
        for module in absent:
            del sys.modules[module]


# SGLang refuses even these pools of a few KiB unless 10 GiB are free besides.
srt("mem_cache.pool_host.base").HICACHE_HOST_MEMORY_RESERVE_BYTES = 0
MHATokenToKVPoolHost = srt("mem_cache.pool_host.mha").MHATokenToKVPoolHost
MLATokenToKVPoolHost = srt("mem_cache.pool_host.mla").MLATokenToKVPoolHost
MambaPoolHost = srt("mem_cache.pool_host.mamba").MambaPoolHost
info = srt("mem_cache.memory_pool" if OLD else "mem_cache.device_pool_info")


def _stage(layers, **more):
    return {"start_layer": layers.start, "end_layer": layers.stop} | more


def mha(layout="page_first", heads=2, layers=LAYERS):
    if OLD:
        device = info.MHATokenToKVPool(
            **DEVICE,
            **_stage(layers, layer_num=len(layers)),
            head_num=heads,
            head_dim=32,
            enable_memory_saver=False,
            enable_alt_stream=False,
        )
        return MHATokenToKVPoolHost(device, page_size=PAGE, layout=layout, **SIZING)
    k, v = (tuple(torch.zeros(TOKENS, heads, 32, dtype=torch.bfloat16) for _ in layers) for _ in "kv")
    pointers = (torch.tensor([layer.data_ptr() for layer in side], dtype=torch.uint64) for side in (k, v))
    buffers = info.KVBuffers(
        k=k, v=v, k_data_ptrs=next(pointers), v_data_ptrs=next(pointers), layout=info.KVBufferLayout.NHD
    )
    described = info.MHABufferInfo(
        buffers=buffers, page_size=PAGE, head_num=heads, head_dim=32, v_head_dim=32, dtype=torch.bfloat16, device=CPU
    )
    return MHATokenToKVPoolHost(described, layout=layout, **PAGED, **_stage(layers))


def mla(layout, layers=LAYERS):
    if OLD:
        device = info.MLATokenToKVPool(
            **DEVICE,
            **_stage(layers, layer_num=len(layers)),
            kv_lora_rank=64,
            qk_rope_head_dim=32,
            enable_memory_saver=False,
        )
        return MLATokenToKVPoolHost(device, page_size=PAGE, layout=layout, **SIZING)
    buffers = tuple(torch.zeros(TOKENS, 1, 96, dtype=torch.bfloat16) for _ in layers)
    described = info.MLABufferInfo(
        buffers=buffers,
        data_ptrs=torch.tensor([layer.data_ptr() for layer in buffers], dtype=torch.uint64),
        layer_indices=tuple(range(len(layers))),
        device_layer_num=len(layers),
        page_size=PAGE,
        kv_lora_rank=64,
        qk_rope_head_dim=32,
        kv_cache_dim=96,
        dtype=torch.bfloat16,
        device=CPU,
    )
    return MLATokenToKVPoolHost(described, layout=layout, target_layer_num=len(layers), **PAGED, **_stage(layers))


def mamba():
    state = {"temporal": torch.zeros(2, 8, 2, 8, 16), "conv": (torch.zeros(2, 8, 64, 3),)}
    if OLD:
        device = SimpleNamespace(mamba_cache=SimpleNamespace(**state), num_mamba_layers=2, size=8, device="cpu")
        return MambaPoolHost(device, layout="page_first", **SIZING)
    described = info.MambaStateBufferInfo(**state)
    return MambaPoolHost(described, device_capacity=8, layout="page_first", **SIZING)
