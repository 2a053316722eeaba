"""A small engine for the cache's tests. A block's bytes follow from its key, so any wrong block shows."""

import hashlib
import shutil
import time
from pathlib import Path

import numpy as np
import torch

from blockmgr import BlockManager, LayoutConfig, PhysicalLayout
from blockmgr.cache import labels
from blockmgr.cache.tiers import retention

PAGE = 4
LAYERS = 3
BLOCK_BYTES = LAYERS * 2 * PAGE * 16 * 2
HOST_SLOT = BLOCK_BYTES + LAYERS * 2 * 16
DISK_SLOT = 4096


def disk_bytes(blocks):
    """The budget for exactly so many blocks: two headers, the least journal, and a slot with 40 bytes of index."""
    return 2 * 4096 + 64 * 32 + blocks * (DISK_SLOT + 40)


def make_kv(blocks=64, *, device=False, **changes):
    sizes = {"num_layers": LAYERS, "outer_dim": 2, "page_size": PAGE, "inner_dim": 16, "num_heads": 2}
    config = LayoutConfig(**{"num_blocks": blocks, "dtype": torch.int16, **sizes, **changes})
    memory = PhysicalLayout.builder(config).layer_separate("outer block page head dim")
    return (memory.allocate_device() if device else memory.allocate_system()).build()


def make_cache(kv, *, host=0, disk=0, path=None, model="org/model", **options):
    """Budgets are in blocks."""
    on_disk = {"disk_dir": path, "disk_bytes": disk_bytes(disk)} if disk else {}
    options.setdefault("weight_version", "base")
    return BlockManager(kv, model=model, host_bytes=host * HOST_SLOT, **on_disk, **options)


def prompt(seed, blocks):
    return [seed * 1000 + position for position in range(blocks * PAGE)]


def _content(kv, key):
    config = kv.config
    data = np.frombuffer(bytearray(hashlib.shake_128(key).digest(config.block_bytes)), np.uint8)
    return torch.from_numpy(data).view(config.dtype).view(config.num_layers, *kv.view(config.first_layer).shape[1:])


def compute(kv, keys, ids):
    for key, block in zip(keys, ids, strict=True):
        if block is not None:
            for layer, content in zip(kv.config.layers, _content(kv, key), strict=True):
                kv.view(layer)[block] = content


def holds(kv, keys, ids):
    return all(
        torch.equal(torch.stack([kv.view(layer)[block] for layer in kv.config.layers]), _content(kv, key))
        for key, block in zip(keys, ids, strict=True)
    )


def wipe(kv):
    for layer in kv.config.layers:
        kv.view(layer).zero_()


def put(cache, keys, **options):
    kv, ids = cache.groups[0].layout, range(len(keys))
    compute(kv, keys, ids)
    return cache.store(keys, ids, **options).wait()


def get(cache, keys, **options):
    """How many leading blocks load, having checked their bytes."""
    kv = cache.groups[0].layout
    wipe(kv)
    ids = list(range(kv.config.num_blocks))[::-1][: len(keys)]
    count = cache.load(keys, ids, **options).wait()
    assert holds(kv, keys[:count], ids[:count]), "a wrong block was served"
    return count


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def flip(path, offset, bit=0):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


def flip_block(path, kv, key, at=100):
    """Damage a key's block in a block file, found by its bytes."""
    flip(path, path.read_bytes().index(_content(kv, key).numpy().tobytes()) + at)


def tier_of(cache, name):
    return next(tier for tier in cache._chain.tiers if tier.name == name)


def breaker_of(cache, name):
    return tier_of(cache, name).breaker


def lose_blocks(cache):
    """As evictions would, without the pool hearing of it."""
    with cache._chain.lock:
        for tier in cache._chain.tiers:
            tier.discard(0, tier.held(0))


def index_is_written(cache):
    return not any(tier_of(cache, "disk")._writer.journals)


def host_memory(cache, layer=0):
    """A layer of the host tier, to damage."""
    return tier_of(cache, "host").pools[0].layout.view(layer)


def unpack_golden(path):
    """A directory of format 1, with room for 4 blocks, after prompts 1 and 2 of 3 blocks each were stored."""
    shutil.copytree(Path(__file__).parent / "golden" / "directory-v1", path, dirs_exist_ok=True)


class Clock:
    """The time of day as blocks' expiries see it, which stands still until `now` is set."""

    def __init__(self, monkeypatch):
        self.now = float(1 << 31)
        for module in (labels, retention):
            monkeypatch.setattr(module, "time", self)

    def time(self):
        return self.now


def in_files(path, kv, keys):
    """How many of the keys, or of their blocks, are in any file under a path."""
    data = b"".join(file.read_bytes() for file in Path(path).rglob("*") if file.is_file())
    return sum(key in data or _content(kv, key).numpy().tobytes()[-64:] in data for key in keys)
