"""An engine whose ranks are managers in this process. A block's values follow from its tokens, layer and head."""

import contextlib
import itertools

import torch

from blockmgr import BlockManager, LayerGroup, LayoutConfig, PhysicalLayout

LAYERS, HEADS, PAGE, DIM, BLOCKS = 6, 4, 4, 32, 16


def values(tokens, layer, heads):
    """[block, outer, page, head, dim]"""
    generator = torch.Generator().manual_seed(tokens[0] * LAYERS + layer)
    whole = torch.randn(BLOCKS, 2, PAGE, HEADS, DIM, generator=generator).bfloat16()
    return whole[: len(tokens) // PAGE, :, :, heads.start : heads.stop]


def layout(layers, heads, order="block outer page head dim"):
    place = {"first_layer": layers.start, "total_layers": LAYERS, "first_head": heads.start, "total_heads": HEADS}
    config = LayoutConfig(BLOCKS, len(layers), 2, PAGE, DIM * len(heads), torch.bfloat16, len(heads), **place)
    return PhysicalLayout.builder(config).layer_separate(order).allocate_system().build()


class Replica(contextlib.ExitStack):
    """`stages` are the layers at which a pipeline is cut. Beyond four ranks, each head is held by several."""

    def __init__(self, tp=1, stages=(), **options):
        super().__init__()
        spans, self.ranks = [range(*pair) for pair in itertools.pairwise([0, *stages, LAYERS])], []
        options = {"model": "m", "weight_version": "v", "world_size": tp * len(spans)} | options
        for rank, (layers, place) in enumerate(itertools.product(spans, range(tp))):
            first = place * HEADS // tp
            heads = range(first, first + max(HEADS // tp, 1))
            kv = layout(layers, heads, "block head page outer dim" if tp == 2 else "block outer page head dim")
            group = LayerGroup(kv, replicas=tp // HEADS if tp > HEADS else None)
            self.ranks.append(self.enter_context(BlockManager(group, rank=rank, **options)))

    def store(self, tokens, first=0, ranks=None):
        for cache in ranks or self.ranks:
            kv, keys = cache.groups[0].layout, cache.keys(tokens)
            for layer in kv.config.layers:
                kv.view(layer)[: len(keys)] = values(tokens, layer, kv.config.heads)
            assert cache.store(keys[first:], range(first, len(keys))).wait() == len(keys) - first

    def load(self, tokens, **options):
        """Each rank's hit, having checked its values."""
        hits = []
        for cache in self.ranks:
            kv, keys = cache.groups[0].layout, cache.keys(tokens)
            for layer in kv.config.layers:
                kv.view(layer).zero_()
            hits.append(hit := cache.load(keys, range(len(keys)), **options).wait())
            for layer in kv.config.layers:
                assert torch.equal(kv.view(layer)[:hit], values(tokens, layer, kv.config.heads)[:hit])
        return hits
