"""The 12-bit form of bfloat16, against an encoder written from docs/formats.md."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockmgr import LayoutConfig, PhysicalLayout
from blockmgr.transfer.kernels.host import KERNELS, HostKernel
from blockmgr.transfer.packing import Packing, body_bytes, least_notes_bytes, logical_block
from blockmgr.transfer.plan import Mode, plan_blocks
from blockmgr.transfer.region import Region
from tests.oracle import contents, digest_of, packed_block
from tests.transfer.kernels.values import KINDS, values

ORDERS = ["outer block page head dim", "block outer head page dim", "block head outer dim page"]


@pytest.fixture(scope="module", params=KERNELS)
def kernel(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BLOCKMGR_HOST_KERNEL", request.param)
        return HostKernel()


def filled(config, order, kind, seed=0):
    layout = PhysicalLayout.builder(config).layer_separate(order).allocate_system().build()
    for layer in config.layers:
        layout.view(layer).copy_(values(kind, layout.view(layer).shape, seed + layer))
    return layout


def pack(kernel, layout, room):
    config, ids = layout.config, np.arange(layout.config.num_blocks)
    body = config.num_layers * body_bytes(config)
    notes = least_notes_bytes(config) + room
    form = Packing(config.layer_bytes, config.num_layers, body + notes, 0, body, notes)
    blocks = torch.full((len(ids), form.step), 0xAA, dtype=torch.uint8)
    plan = plan_blocks(layout._geometry, logical_block(config), Region.of(config), Mode.COPY_AND_DIGEST)
    return blocks, form, *kernel.recode(plan, ids, ids, blocks.data_ptr(), form, pack=True)


def unpack(kernel, blocks, form, layout, region):
    ids = np.arange(len(blocks))
    plan = plan_blocks(logical_block(layout.config), layout._geometry, region, Mode.COPY_AND_DIGEST)
    return kernel.recode(plan, ids, ids, blocks.data_ptr(), form, pack=False)


@st.composite
def configs(draw):
    layers, page, heads, dim = (draw(st.sampled_from(sizes)) for sizes in ([1, 3], [1, 5, 16], [1, 3], [7, 64, 128]))
    return LayoutConfig(2, layers, 2, page, heads * dim, torch.bfloat16, heads)


@given(configs(), st.sampled_from(ORDERS), st.sampled_from(ORDERS), st.sampled_from(KINDS), st.data())
def test_every_bit_pattern_packs_as_defined_and_comes_back(kernel, config, order, back_order, kind, data):
    source, back = filled(config, order, kind, data.draw(st.integers(0, 99))), filled(config, back_order, "zeros")
    blocks, form, parts, ends = pack(kernel, source, config.block_bytes // 2)
    wanted = contents(source)
    for block, original, end in zip(blocks, wanted, ends, strict=True):
        assert block.numpy().tobytes() == packed_block(original).ljust(form.step, b"\0")
        assert form.notes + end == len(packed_block(original))
    digests = [f"{a:016x}{b:016x}" for a, b in parts.reshape(2, -1, 2).sum(axis=1)]
    assert digests == [digest_of(block) for block in wanted]

    layer, head = data.draw(st.integers(0, config.num_layers - 1)), data.draw(st.integers(0, config.num_heads - 1))
    some, ends = unpack(kernel, blocks, form, back, Region(config.layers[layer:], range(head, config.num_heads)))
    wanted[:, :layer], wanted[:, :, :, :, :head] = 0, 0
    assert (ends > 0).all() and torch.equal(contents(back), wanted)
    assert np.array_equal(some, parts.reshape(2, config.num_layers, -1, 2)[:, layer:, head:].ravel())


@pytest.mark.parametrize("kind", KINDS)
def test_one_percent_of_room_is_enough_for_all_but_noise(kernel, kind):
    config = LayoutConfig(24, 4, 2, 16, 1024, torch.bfloat16, 8)  # Enough for threads and streaming stores.
    source, back = filled(config, ORDERS[0], kind), filled(config, ORDERS[1], "zeros")
    blocks, form, parts, ends = pack(kernel, source, config.block_bytes // 100 // 64 * 64 - 80)
    if kind in ("random bits", "every pattern"):
        assert (ends == -1).all()
    else:
        found, read = unpack(kernel, blocks, form, back, Region.of(config))
        assert (ends > 0).all() and np.array_equal(read, ends)
        assert np.array_equal(found, parts) and torch.equal(contents(back), contents(source))
