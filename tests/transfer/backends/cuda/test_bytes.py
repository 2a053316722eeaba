"""What a copy with a GPU end does to the bytes, against torch indexing and the digest's definition."""

import dataclasses
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blockmgr import IntegrityError, LayoutConfig, LayoutError, PhysicalLayout, digest
from blockmgr.layouts.memory import allocate_host
from blockmgr.transfer.backends.cuda import blocking, run_now, tuning
from blockmgr.transfer.plan import Mode, Moves, logical_strides, plan_tensors
from blockmgr.transfer.testing import Seeded, checksum, fill
from blockmgr.transfer.testing.strategies import DTYPES, LayoutSpec, block_moves, layout_pairs
from tests.oracle import as_bytes, contents, digest_of, digest_of_bytes

NHD, HND, KV_FIRST = "block outer page head dim", "block outer head page dim", "outer block page head dim"
WHOLE = "block layer outer page head dim"


def filled(spec, seed, directory=None, engine=None):
    layout = spec.build(directory)
    fill(layout, Seeded(seed), engine=engine)
    return layout


def copies_exactly(engine, src, src_ids, dst, dst_ids, **options):
    before, wanted = contents(src), contents(dst)
    layers = options.get("layers", src.config.layers)
    chosen = slice(layers.start, layers.stop)
    wanted[dst_ids, chosen] = before[src_ids, chosen]

    out = engine.copy(src, src_ids, dst, dst_ids, **options).wait()

    assert torch.equal(contents(dst), wanted)
    assert torch.equal(contents(src), before)
    moved = [before[block, chosen].numpy().tobytes() for block in src_ids if options.get("verify", True)]
    assert [d.hex() for d in out.digests] == [digest_of_bytes(m, layers.start * src.config.layer_bytes) for m in moved]
    return out


OTHERS = ("pinned", "system", "wrapped", "disk")


@pytest.mark.parametrize(
    ("source", "target"), [("device", "device"), *(("device", o) for o in OTHERS), *((o, "device") for o in OTHERS)]
)
@settings(max_examples=20)
@given(data=st.data())
def test_a_copy_changes_the_named_blocks_and_layers_and_no_others(engine, source, target, data):
    if "disk" in (source, target):
        pytest.importorskip("nixl")
    one, other = data.draw(layout_pairs([source], [target]))
    src_ids, dst_ids = data.draw(block_moves(one.config.num_blocks))
    first = data.draw(st.integers(0, one.config.num_layers - 1))
    layers = range(first, data.draw(st.integers(first + 1, one.config.num_layers)))
    verify, by_layer, background = (data.draw(st.sampled_from([on, not on])) for on in (True, False, False))
    with tempfile.TemporaryDirectory() as directory:
        src, dst = filled(one, 1, directory, engine), filled(other, 2, directory, engine)
        options = {"layers": layers, "verify": verify, "by_layer": by_layer, "background": background}
        assert "CUDA copy" in copies_exactly(engine, src, src_ids, dst, dst_ids, **options).route.hops


@settings(max_examples=30)
@given(data=st.data())
def test_a_copy_through_scratch_changes_the_named_blocks_and_layers_and_no_others(engine, small_scratch, data):
    host, kv = data.draw(layout_pairs(["pinned"], ["device"]))
    config, order = host.config, data.draw(st.sampled_from([WHOLE, "block layer outer head page dim", host.order]))
    small_scratch(config.block_bytes * data.draw(st.integers(1, 2)))
    ends = [filled(LayoutSpec(config, order, "pinned"), 1), filled(kv, 2)]
    src, dst = data.draw(st.permutations(ends))
    src_ids, dst_ids = data.draw(block_moves(config.num_blocks))
    layers = range(data.draw(st.integers(0, config.num_layers - 1)), config.num_layers)
    verify, by_layer = data.draw(st.sampled_from([True, False])), data.draw(st.booleans())
    copies_exactly(engine, src, src_ids, dst, dst_ids, layers=layers, verify=verify, by_layer=by_layer)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_blocks_of_a_real_size_take_several_turns_in_scratch(engine):
    config = LayoutConfig(36, 32, 2, 16, 1024, torch.bfloat16, 8)
    host, kv = LayoutSpec(config, WHOLE, "pinned").build(), LayoutSpec(config, KV_FIRST, "device").build()
    for layer in config.layers:
        as_bytes(host.view(layer)).random_()
    ids = np.random.default_rng(0).permutation(36).tolist()
    copies_exactly(engine, host, sorted(ids), kv, ids)
    copies_exactly(engine, kv, ids, host, ids[::-1])


@pytest.mark.parametrize("shift", [0, 1, 2, 4, 8, 19])
def test_wrapped_tensors_may_have_any_alignment(gpu, engine, shift):
    config = LayoutConfig(5, 2, 2, 4, 96, torch.uint8, 2)
    page = config.layer_bytes
    memory = [gpu.tensor(torch.zeros(5, page + 32, dtype=torch.uint8)) for _ in range(2)]
    tensors = [layer[:, shift : shift + page].view(5, 2, 4, 2, 48) for layer in memory]
    kv = PhysicalLayout.builder(config).layer_separate().wrap(tensors).build()
    host = filled(LayoutSpec(config, HND, "pinned"), 1)
    assert (kv.kind, kv.device, host.page_locked) == ("device", 0, True)
    copies_exactly(engine, host, [0, 1, 2], kv, [4, 0, 3])
    copies_exactly(engine, kv, [4, 3], host, [3, 4])
    assert not any(layer[:, :shift].any() or layer[:, shift + page :].any() for layer in memory)


@pytest.mark.parametrize("storage", ["pinned", "system"])
@pytest.mark.parametrize(
    "config",
    [LayoutConfig(2, 2, 1, 67, 576 + 3, torch.bfloat16), LayoutConfig(333, 8, 1, 1, 64, torch.uint8, 4)],
    ids=["parts cut into tasks", "pairs taken in groups"],
)
def test_large_parts_and_many_blocks(engine, monkeypatch, config, storage):
    monkeypatch.setattr(blocking, "BOUNCE_BYTES", 100_000)
    monkeypatch.setitem(tuning.forced, "batch_bytes", 100_000)
    kv, host = LayoutSpec(config, KV_FIRST, "device").build(), LayoutSpec(config, WHOLE, storage).build()
    for layer in config.layers:
        as_bytes(host.view(layer)).random_()
    ids = np.random.default_rng(0).permutation(config.num_blocks).tolist()
    copies_exactly(engine, host, sorted(ids), kv, ids)
    copies_exactly(engine, kv, ids, host, ids[::-1])


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    ("config", "order"),
    [
        (LayoutConfig(5, 2, 2, 16, 1024, torch.bfloat16, 8), KV_FIRST),
        (LayoutConfig(40, 2, 2, 16, 192, torch.bfloat16, 3), HND),
        (LayoutConfig(3, 3, 1, 16, 576, torch.bfloat16, 1), NHD),
        (LayoutConfig(3, 2, 2, 32, 192, torch.bfloat16, 2), NHD),
    ],
    ids=["heads of two lines", "heads of one", "half a round left over", "heads of a line and a half"],
)
def test_the_shapes_of_real_models_in_whole_lines(engine, monkeypatch, config, order, verify):
    monkeypatch.setitem(tuning.forced, "local_sms", 1)  # So that a warp takes several pairs.
    kv, other = filled(LayoutSpec(config, order, "device"), 1), filled(LayoutSpec(config, WHOLE, "device"), 2)
    ids = np.random.default_rng(0).permutation(config.num_blocks).tolist()
    copies_exactly(engine, kv, ids, other, sorted(ids), verify=verify, layers=range(1, config.num_layers))


def test_separately_allocated_layers_that_touch(gpu, engine, monkeypatch):
    monkeypatch.setitem(tuning.forced, "piece_bytes", 0)
    config = LayoutConfig(2, 2, 2, 16, 16384, torch.bfloat16, 1)
    layers = gpu.neighbours(torch.zeros(2, 2, 2, 16, 1, 16384, dtype=torch.bfloat16))
    kv = PhysicalLayout.builder(config).layer_separate().wrap(layers).build()
    host = filled(LayoutSpec(config, "layer block outer page head dim", "pinned"), 1)
    copies_exactly(engine, host, [0, 1], kv, [0, 1])
    copies_exactly(engine, kv, [1, 0], host, [0, 1], verify=False)


def test_head_shards_on_the_gpu_verify_against_the_whole(engine):
    config = LayoutConfig(2, 3, 2, 4, 6 * 9, torch.float16, 6)
    whole, copy = filled(LayoutSpec(config, HND, "pinned"), 1), LayoutSpec(config, NHD, "system").build()
    known = engine.copy(whole, [1], copy, [0]).wait().digests
    part = dataclasses.replace(config, num_heads=4, inner_dim=36, first_head=2, total_heads=6)
    shard = LayoutSpec(part, KV_FIRST, "device").build()
    assert engine.copy(whole, [1], shard, [0], expect=known).wait().verified
    assert torch.equal(contents(shard)[0], contents(whole)[1, :, :, :, 2:])


def test_a_flipped_bit_names_its_block_and_holds_back_its_layer(engine):
    config = LayoutConfig(4, 4, 2, 8, 64, torch.bfloat16, 2)
    kv, host = filled(LayoutSpec(config, KV_FIRST, "device"), 1), LayoutSpec(config, WHOLE, "pinned").build()
    digests = engine.copy(kv, [0, 1], host, [0, 1]).wait().digests
    as_bytes(host.view(2))[1, 1, 7, 1, 31, 1] ^= 0x80

    handle = engine.copy(host, [0, 1], kv, [2, 3], expect=digests, by_layer=True)

    handle.wait_layer(1)
    with pytest.raises(IntegrityError) as caught:
        handle.wait_layer(2)
    assert caught.value.blocks == [3]
    assert checksum(kv, [2]) == checksum(kv, [0])


def test_copies_work_on_a_second_gpu_and_between_two(gpu, engine):
    if gpu.count() < 2:
        pytest.skip("needs two GPUs")
    config = LayoutConfig(3, 2, 2, 4, 64, torch.bfloat16, 2)
    first, second = (PhysicalLayout.builder(config).layer_separate().allocate_device(n).build() for n in (0, 1))
    host = filled(LayoutSpec(config, HND, "pinned"), 1)
    assert second.device == 1
    copies_exactly(engine, host, [0, 1], second, [2, 0], stream=gpu.stream(0))
    copies_exactly(engine, second, [2], first, [1])
    copies_exactly(engine, first, [1], second, [1], verify=False)
    assert digest(second.view(1)) == digest(second.view(1).cpu().clone())


@st.composite
def views(draw):
    """A shape, and a way to look at a tensor of that shape."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 8, 17]), max_size=6).filter(lambda s: np.prod(s) < 30_000))
    order = draw(st.permutations(range(len(shape))))
    cuts = tuple(slice(draw(st.integers(0, size - 1)), None, draw(st.sampled_from([1, 1, 2]))) for size in shape)
    return shape, lambda tensor: tensor[cuts].permute(order)


@given(views(), st.sampled_from(DTYPES))
def test_a_tensor_on_the_gpu_has_the_digest_of_its_bytes(gpu, view, dtype):
    shape, look = view
    raw = torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8)
    tensor = look(gpu.tensor(raw).view(dtype).squeeze(-1))
    assert digest(tensor).hex() == digest_of(tensor)


def test_a_box_far_inside_a_tensor_digests_at_its_position(gpu):
    values = torch.randint(256, (2_500_003,), dtype=torch.uint8)
    offset = (1 << 41) + 5
    found = digest(gpu.tensor(values), offset=[offset], full_shape=[1 << 42])
    assert found.hex() == digest_of_bytes(values.numpy().tobytes(), offset)


def plan_for(pairs, mode):
    rows = [
        (s.shape, 2, s.data_ptr(), np.array(s.stride()) * 2, d.data_ptr(), np.array(d.stride()) * 2, 0, positions)
        for s, d in pairs
        for positions in [logical_strides(s.shape, 2)]
    ]
    return plan_tensors(Moves(*(np.array(column, np.int64) for column in zip(*rows, strict=True))), mode)


@pytest.mark.parametrize("pinned", [True, False], ids=["pinned", "pageable"])
@pytest.mark.parametrize("shapes", [[(7, 33), (900, 1024), (1, 5)], [(1100, 1024)]], ids=["mixed", "one long run"])
def test_tensors_go_to_the_gpu_and_back(gpu, monkeypatch, pinned, shapes):
    monkeypatch.setattr(blocking, "BOUNCE_BYTES", 1 << 20)

    def on_host():
        return [allocate_host(2 * r * c, pinned=pinned).tensor.view(torch.int16).view(r, c) for r, c in shapes]

    sources, back = [tensor.random_() for tensor in on_host()], on_host()
    there = [gpu.tensor(torch.zeros_like(tensor)) for tensor in sources]
    if len(there) > 1:
        there[0] = there[0].view(33, 7).T
    for pairs in (zip(sources, there, strict=True), zip(there, back, strict=True)):
        plan = plan_for(pairs, Mode.COPY_AND_DIGEST)
        totals = plan.totals(run_now(plan, 0))
        assert [f"{first:016x}{second:016x}" for first, second in totals.tolist()] == list(map(digest_of, sources))
    assert all(map(torch.equal, sources, back))


def test_a_side_that_mixes_gpu_and_pageable_memory_is_refused_before_it_can_fault(gpu):
    host = torch.ones(4, 4, dtype=torch.int16)
    one, two, three = (gpu.tensor(host) for _ in range(3))
    with pytest.raises(LayoutError, match="partly beyond cuda:0"):
        run_now(plan_for([(one, two), (host, three)], Mode.COPY), 0)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(("source", "target"), [("pinned", "device"), ("device", "pinned"), ("device", "device")])
def test_blocks_that_are_contiguous_at_both_ends(engine, monkeypatch, source, target, verify):
    monkeypatch.setitem(tuning.forced, "segment_bytes", 1 << 20)
    config = LayoutConfig(7, 4, 2, 16, 2048, torch.bfloat16, 2)
    src, dst = filled(LayoutSpec(config, WHOLE, source), 1), LayoutSpec(config, WHOLE, target).build()
    copies_exactly(engine, src, [0, 1, 5, 3, 3], dst, [2, 3, 0, 6, 4], verify=verify)
