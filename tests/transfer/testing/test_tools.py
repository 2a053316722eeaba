import dataclasses
import hashlib

import pytest
import torch

from blockmgr import ConfigError, LayoutConfig
from blockmgr.transfer.testing import Constant, Seeded, Sequential, checksum, fill, guard_blocks
from blockmgr.transfer.testing.strategies import STORAGES, LayoutSpec
from tests.oracle import contents

CONFIG = LayoutConfig(3, 2, 2, 4, 16, torch.float16, 2)


@pytest.fixture(params=STORAGES)
def layout(request, tmp_path):
    return LayoutSpec(CONFIG, "outer block head page dim", request.param).build(tmp_path)


def test_fill_writes_the_chosen_blocks_and_layers_only(layout):
    fill(layout, Constant(7))
    fill(layout, Sequential(), [2], layers=1)
    wanted = torch.full((3, 2, 256), 7, dtype=torch.uint8)
    wanted[2, 1] = (torch.arange(256) + 3) % 256
    assert torch.equal(contents(layout).flatten(2), wanted)


def test_the_seeded_pattern_is_unique_everywhere_and_repeats_by_seed(layout):
    fill(layout, Seeded(1))
    first = contents(layout)
    assert len(first.reshape(-1, 16).unique(dim=0)) == 3 * 2 * 2 * 4 * 2
    fill(layout, Seeded(2))
    assert not torch.equal(contents(layout), first)
    fill(layout, Seeded(1))
    assert torch.equal(contents(layout), first)


def test_a_shard_is_filled_with_its_part_of_the_whole(layout):
    config = dataclasses.replace(CONFIG, num_heads=1, inner_dim=8, first_head=1, total_heads=2)
    shard = LayoutSpec(config, "block outer page head dim", "system").build()
    for each in (layout, shard):
        fill(each, Seeded(4))
    assert torch.equal(contents(shard), contents(layout)[:, :, :, :, 1:])


def test_a_checksum_is_the_sha256_of_the_logical_bytes(layout):
    fill(layout, Seeded(1))
    assert checksum(layout) == [hashlib.sha256(block.numpy().tobytes()).hexdigest() for block in contents(layout)]
    assert checksum(layout, [2], 1) == [hashlib.sha256(contents(layout)[2, 1].numpy().tobytes()).hexdigest()]


def test_a_guard_names_the_block_that_changed(layout):
    with guard_blocks(layout, [0, 2]):
        fill(layout, Constant(1), [1])
    with pytest.raises(AssertionError, match=r"\[2\]"), guard_blocks(layout, [0, 2]):
        fill(layout, Constant(1), [1, 2], layers=0)


def test_bad_patterns_are_refused(layout):
    for attempt in (lambda: Constant(256), lambda: fill(layout, 0)):
        with pytest.raises(ConfigError):
            attempt()
