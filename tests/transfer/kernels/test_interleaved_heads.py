"""The kernel's own loop for heads that take turns within a row, on both sides of each condition that selects it."""

import pytest
import torch

from blockmgr import LayoutConfig, PhysicalLayout
from blockmgr.transfer.engine import TransferEngine
from blockmgr.transfer.kernels.host import KERNELS
from blockmgr.transfer.testing import Seeded, fill
from tests.oracle import contents, digest_of


def build(config, order):
    return PhysicalLayout.builder(config).layer_separate(order).allocate_system().build()


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("heads", "head_dim"), [(3, 64), (8, 128), (9, 128), (32, 32), (33, 32), (3, 96)])
def test_each_head_has_the_digest_of_its_own_bytes(monkeypatch, kernel, heads, head_dim):
    monkeypatch.setenv("BLOCKMGR_HOST_KERNEL", kernel)
    config = LayoutConfig(1, 2, 2, 7, heads * head_dim, torch.float16, heads)
    src, dst = build(config, "outer block page head dim"), build(config, "block outer page head dim")
    fill(src, Seeded(heads))
    with TransferEngine() as engine:
        [parts] = engine.copy(src, [0], dst, [0]).wait().digests._parts
    [block] = contents(src)
    assert torch.equal(contents(dst)[0], block)
    for layer, head in ((0, 0), (1, heads - 1)):
        alone = torch.zeros_like(block)
        alone[layer, :, :, head] = block[layer, :, :, head]
        assert "{:016x}{:016x}".format(*parts[layer, head]) == digest_of(alone)
