"""Models for the driver, as their layers' KV, and what most of its tests start from."""

import torch

from tests.engines.driver import BLOCK, Layer
from tests.tiny_models import tokens

SHAPE = {"block_size": BLOCK, "num_kv_heads": 2, "head_size": 32, "dtype": torch.bfloat16}
FULL, WINDOW = Layer("FullAttention", SHAPE), Layer("SlidingWindow", SHAPE, {"sliding_window": 40})
MLA = Layer("MLAAttention", SHAPE).but(num_kv_heads=1, head_size=576)
STATE = Layer(
    "Mamba",
    {"block_size": BLOCK, "shapes": ((3, 64), (2, 8, 16)), "dtypes": (torch.float32,) * 2, "page_size_padded": 4096},
    {"mamba_cache_mode": "align"},
)


def layers(*specs):
    return {f"model.layers.{index}.attn": spec for index, spec in enumerate(specs)}


DENSE = layers(FULL, FULL, FULL)
MODELS = {
    "dense": DENSE,
    "fp8": layers(*[FULL.but(dtype=torch.float8_e4m3fn)] * 2),
    "MLA": layers(MLA, MLA),
    "MLA with an indexer": layers(MLA, MLA.but(head_size=132, dtype=torch.uint8), MLA),
    "sliding": layers(WINDOW, WINDOW),
    "sliding and full": layers(WINDOW, WINDOW, FULL, WINDOW, WINDOW, FULL),
    "unlike block sizes": layers(WINDOW.but(num_kv_heads=1), FULL),
    "state and full": layers(STATE, FULL, STATE, FULL),
}
HOST = {"host_bytes": "16MiB"}
PROMPT = tokens(135, 0)


def disk(path):
    return {"host_bytes": 0, "disk_dir": str(path), "disk_bytes": "8MiB"}
