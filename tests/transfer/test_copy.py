"""What a copy does to the bytes, against plain torch indexing."""

import dataclasses
import itertools
import tempfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blockmgr import Digest, IntegrityError, LayoutConfig, PhysicalLayout, TransferEngine, digest
from blockmgr.transfer.kernels.host import KERNELS
from blockmgr.transfer.testing import Seeded, checksum, fill
from blockmgr.transfer.testing.strategies import DTYPES, STORAGES, LayoutSpec, block_moves, layout_pairs, orders
from tests.oracle import as_bytes, contents, digest_of, digest_of_bytes

NHD, HND, KV_FIRST = "block outer page head dim", "block outer head page dim", "outer block page head dim"


def filled(spec, seed, directory=None, engine=None):
    layout = spec.build(directory)
    fill(layout, Seeded(seed), engine=engine)
    return layout


@pytest.mark.parametrize(("source", "target"), list(itertools.product(STORAGES, repeat=2)))
@settings(max_examples=25)
@given(data=st.data())
def test_a_copy_changes_the_named_blocks_and_layers_and_no_others(engine, source, target, data):
    one, other = data.draw(layout_pairs([source], [target]))
    config = one.config
    src_ids, dst_ids = data.draw(block_moves(config.num_blocks))
    first = data.draw(st.integers(0, config.num_layers - 1))
    end = data.draw(st.integers(first + 1, config.num_layers))
    first, end = data.draw(st.sampled_from([(0, config.num_layers), (first, end)]))
    verify, by_layer, background = (data.draw(st.sampled_from([on, not on])) for on in (True, False, False))
    with tempfile.TemporaryDirectory() as directory:
        src, dst = filled(one, 1, directory, engine), filled(other, 2, directory, engine)
        before, wanted = contents(src), contents(dst)
        wanted[dst_ids, first:end] = before[src_ids, first:end]

        options = {"layers": range(first, end), "verify": verify, "by_layer": by_layer, "background": background}
        out = engine.copy(src, src_ids, dst, dst_ids, **options).wait()

        assert torch.equal(contents(dst), wanted)
        assert torch.equal(contents(src), before)
        assert out.nbytes == wanted[dst_ids, first:end].numel()
        assert out.verified == (verify and source == "disk")
        moved = [before[block, first:end].numpy().tobytes() for block in src_ids if verify]
        assert [d.hex() for d in out.digests] == [digest_of_bytes(m, first * config.layer_bytes) for m in moved]
        # Whatever was or was not rewritten on disk still matches its seal.
        everything, back = range(config.num_blocks), LayoutSpec(config, NHD, "system").build()
        engine.copy(dst, everything, back, everything).wait()
        assert torch.equal(contents(back), wanted)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_crosses_every_storage_pair_and_usual_order(engine, tmp_path, dtype):
    config = LayoutConfig(3, 2, 2, 3, 2 * 24, dtype, 2)
    specs = itertools.product([NHD, HND, KV_FIRST, "layer outer block page head dim"], STORAGES)
    layouts = [filled(LayoutSpec(config, *spec), seed, tmp_path, engine) for seed, spec in enumerate(specs)]
    for src, dst in itertools.permutations(layouts, 2):
        engine.copy(src, [0], dst, [2]).wait()
        assert torch.equal(contents(dst)[2], contents(src)[0])


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("head_dim", "storage"), [(64, "system"), (64, "wrapped"), (1031, "system"), (2050, "wrapped")]
)
def test_large_copies_stream_on_threads_with_every_kernel(monkeypatch, kernel, head_dim, storage):
    monkeypatch.setenv("BLOCKMGR_HOST_KERNEL", kernel)
    config = LayoutConfig(2 + 5000 // head_dim, 4, 2, 16, 3 * head_dim, torch.bfloat16, 3)
    src, dst = filled(LayoutSpec(config, KV_FIRST, "system"), 1), LayoutSpec(config, HND, storage).build()
    ids = list(range(config.num_blocks))
    with TransferEngine(threads=3) as engine:
        out = engine.copy(src, ids[::-1], dst, ids).wait()
        assert out.nbytes > 3 << 20
        assert torch.equal(contents(dst), contents(src).flip(0))
        assert [d.hex() for d in out.digests] == [digest_of(block) for block in contents(dst)]
        engine.copy(src, ids, dst, ids, verify=False).wait()
        assert torch.equal(contents(dst), contents(src))


@given(orders(), orders(), st.sampled_from(STORAGES), st.sampled_from(STORAGES))
@settings(max_examples=25)
def test_shards_take_their_layers_and_heads_and_the_digests_add_up(engine, one, other, whole_storage, shard_storage):
    config = LayoutConfig(2, 4, 2, 4, 6 * 9, torch.float16, 6)
    with tempfile.TemporaryDirectory() as directory:
        whole = filled(LayoutSpec(config, one, whole_storage), 1, directory, engine)
        joined = LayoutSpec(config, one, whole_storage).build(directory)
        known = engine.copy(whole, [1], LayoutSpec(config, NHD, "system").build(), [0]).wait().digests
        total = Digest()
        for (layer, layers), (head, heads) in itertools.product([(0, 1), (1, 3)], [(0, 2), (2, 4)]):
            part = {"first_layer": layer, "total_layers": 4, "first_head": head, "total_heads": 6}
            shape = dataclasses.replace(config, num_layers=layers, num_heads=heads, inner_dim=9 * heads, **part)
            shard = LayoutSpec(shape, other, shard_storage).build(directory)
            out = engine.copy(whole, [1], shard, [0], expect=known).wait()
            assert out.verified
            assert torch.equal(
                contents(shard)[0], contents(whole)[1, layer : layer + layers, :, :, head : head + heads]
            )
            engine.copy(shard, [0], joined, [0], expect=out.digests).wait()
            total += out.digests[0]
        assert total == known[0]
        assert engine.copy(joined, [0], joined, [1], expect=[total]).wait().verified
        assert checksum(joined, [1]) == checksum(whole, [1])


def test_a_block_digests_like_its_logical_tensor(engine):
    config = LayoutConfig(2, 3, 2, 4, 32, torch.bfloat16, 4)
    src = filled(LayoutSpec(config, HND, "wrapped"), 1)
    out = engine.copy(src, [1], src, [0]).wait()
    assert out.digests[0] == digest(torch.stack([src.view(layer)[1] for layer in range(3)]))


@pytest.mark.parametrize("blocks", [4, 400], ids=["inline", "on a worker"])
@pytest.mark.parametrize("form", ["result", "list", "plain"])
def test_expect_names_the_bad_blocks_and_the_others_arrive(engine, blocks, form):
    config = LayoutConfig(blocks, 4, 2, 8, 64, torch.bfloat16, 2)
    src, dst = filled(LayoutSpec(config, KV_FIRST, "system"), 1), LayoutSpec(config, NHD, "pinned").build()
    ids = list(range(blocks))
    digests = engine.copy(src, ids, dst, ids).wait().digests
    expect = {"result": digests, "list": list(digests), "plain": [Digest.fromhex(d.hex()) for d in digests]}[form]
    assert engine.copy(src, ids, dst, ids, expect=expect).wait().verified
    as_bytes(src.view(2))[1, 1, 7, 1, 31, 1] ^= 0x80
    as_bytes(src.view(0))[3, 0, 0, 0, 0, 0] ^= 1

    with pytest.raises(IntegrityError) as caught:
        engine.copy(src, ids, dst, ids[::-1], expect=expect, by_layer=True).wait()

    assert caught.value.blocks == [blocks - 2, blocks - 4]
    assert checksum(dst, [blocks - 1, blocks - 3]) == checksum(src, [0, 2])
    if form != "plain":
        assert engine.copy(src, ids, dst, ids, expect=expect, layers=1).wait().verified
        with pytest.raises(IntegrityError) as caught:
            engine.copy(src, ids, dst, ids, expect=expect, layers=range(2, 4)).wait()
        assert caught.value.blocks == [1]


def test_a_result_names_its_route_and_why(engine, tmp_path):
    config = LayoutConfig(1, 1, 1, 1, 8, torch.uint8)
    host, disk = (LayoutSpec(config, NHD, storage).build(tmp_path) for storage in ("system", "disk"))
    assert str(engine.copy(host, [], host, []).wait().route) == "host copy (both ends are in host memory)"
    route = engine.copy(host, [0], disk, [0]).wait().route
    assert route.hops == ("host copy", "POSIX write")
    assert str(tmp_path) in route.why
    assert engine.copy(disk, [0], host, [0]).wait().route.hops == ("POSIX read", "host copy")


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_large_copy_into_padded_tokens_leaves_the_padding_alone(kernel, monkeypatch):
    """Each run is whole cache lines, but only some of them start on one."""
    monkeypatch.setenv("BLOCKMGR_HOST_KERNEL", kernel)
    config, ids = LayoutConfig(128, 1, 2, 16, 1024, torch.uint8), range(128)
    src, memory = filled(LayoutSpec(config, NHD, "system"), 1), torch.zeros(128, 2, 16, 1, 1024 + 8, dtype=torch.uint8)
    dst = PhysicalLayout.builder(config).layer_separate(NHD).wrap([memory[..., :1024]]).build()
    with TransferEngine() as engine:
        engine.copy(src, ids, dst, ids).wait()
    assert torch.equal(contents(dst), contents(src))
    assert not memory[..., 1024:].any()
