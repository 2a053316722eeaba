"""Replicas of one small model, in any split. A block's values follow from its tokens, so any wrong block shows."""

import hashlib
import os
from pathlib import Path

import numpy as np
import torch

from blockmgr import BlockManager, LayerGroup, LayoutConfig, PhysicalLayout
from blockmgr.cache.tiers.shared import client, tier, writer

LAYERS, HEADS, PAGE, DIM = 4, 4, 8, 32
BLOCK_BYTES = LAYERS * 2 * PAGE * HEADS * DIM * 2
ORDERS = ("outer block page head dim", "block head outer page dim")


def set_patience(seconds, assign=setattr):
    assign(client, "STALL_SECONDS", seconds)
    assign(writer, "STALL_SECONDS", seconds)
    assign(tier, "LOOKUP_SECONDS", seconds)


def tokens(*pages):
    """Each number stands for a block."""
    return [page for each in pages for page in np.atleast_1d(each).tolist() for _ in range(PAGE)]


def prompt(seed, blocks):
    return tokens(range(seed * 10_000, seed * 10_000 + blocks))


def values(prompt, salt=None, version="v1", *, packable=True):
    """[block, layer, outer, page, head, dim], as int16."""
    state, blocks = hashlib.sha256(repr((salt, version)).encode()), []
    for page in prompt[::PAGE]:
        state.update(b"%d " % page)
        blocks.append(hashlib.shake_128(state.digest()).digest(BLOCK_BYTES))
    words = np.frombuffer(b"".join(blocks), np.uint16).reshape(-1, LAYERS, 2, PAGE, HEADS, DIM)
    return torch.from_numpy((words & 0x83FF | 0x3C00 if packable else words.copy()).view(np.int16))


class Replica:
    """One rank, with a shared store and no other tier unless the options give one."""

    def __init__(self, url, *, tp=1, pp=1, rank=0, blocks=160, device=False, packable=True, window=None, **options):
        stage, place = divmod(rank, tp)
        layers, heads = LAYERS // pp, max(HEADS // tp, 1)
        first_head = place * HEADS // tp
        self._part = np.s_[:, stage * layers : (stage + 1) * layers, :, :, first_head : first_head + heads]
        shard = {"first_layer": stage * layers, "total_layers": LAYERS, "first_head": first_head, "total_heads": HEADS}
        config = LayoutConfig(blocks, layers, 2, PAGE, heads * DIM, torch.bfloat16, heads, **shard)
        memory = PhysicalLayout.builder(config).layer_separate(ORDERS[tp // 2 % 2])
        self.kv, self.packable = (memory.allocate_device() if device else memory.allocate_system()).build(), packable
        options = {"model": "org/model", "weight_version": "v1", "shared_bytes": "1GiB", **options}
        group = LayerGroup(self.kv, window=window, replicas=max(tp // HEADS, 1))
        self.cache = BlockManager([group], shared=url, rank=rank, world_size=tp * pp, **options)
        self.version = options["weight_version"]

    def compute(self, prompt, salt=None):
        due = values(prompt, salt, self.version, packable=self.packable)[self._part]
        for view, layer in zip(self._views(), due.unbind(1), strict=True):
            view[: len(due)] = layer
        return self.cache.keys(prompt, salt=salt)

    def put(self, prompt, salt=None, *, first=0, **options):
        """Offers the blocks from the `first` on."""
        keys = self.compute(prompt, salt)
        stored = self.cache.store(keys, [None] * first + list(range(first, len(keys))), **options).wait()
        self.cache.flush()
        return stored

    def get(self, prompt, salt=None, *, first=0, check_last=None, **options):
        """How many blocks from the `first` on load, having checked their bytes."""
        keys = list(self.cache.keys(prompt, salt=salt))[first:]
        for view in self._views():
            view.zero_()
        count = self.cache.load(keys, range(len(keys))[::-1], **options).wait()
        start = 0 if check_last is None else max(count - check_last, 0)
        found = torch.stack(self._views(), 1)[: len(keys)].flip(0)[start:count].cpu()
        due = values(prompt[: (first + count) * PAGE], salt, self.version, packable=self.packable)[self._part]
        assert torch.equal(found, due[first + start :]), "a wrong block was served"
        return count

    def match(self, prompt, salt=None):
        return self.cache.match(self.cache.keys(prompt, salt=salt))

    def stat(self, name):
        return self.cache.stats()[f"shared_{name}"]

    def close(self):
        self.cache.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _views(self):
        return [self.kv.view(layer).view(torch.int16) for layer in self.kv.config.layers]


def objects(directory):
    return sorted(Path(directory).rglob("*.kv"), key=lambda path: path.name)


def bytes_in(directory):
    return sum(os.path.getsize(os.path.join(top, name)) for top, _, names in os.walk(directory) for name in names)


class Objects:
    """A store's objects as an operator's tools see them, by their paths."""

    def __init__(self, url):
        import obstore.store

        self._store = obstore.store.from_url(url, **{"client_options": {"allow_http": True}} if "s3:" in url else {})

    def paths(self):
        """By their names, so a run's first object comes first."""
        found = [each["path"] for each in self._store.list().collect() if each["path"].endswith(".kv")]
        return sorted(found, key=os.path.basename)

    def nbytes(self):
        return sum(each["size"] for each in self._store.list().collect())

    def __getitem__(self, path):
        return self._store.get(path).bytes().to_bytes()

    def __setitem__(self, path, data):
        self._store.put(path, data)

    def __delitem__(self, path):
        self._store.delete(path)
