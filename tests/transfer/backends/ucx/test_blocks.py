import ctypes
import dataclasses
import functools
import math
import resource
import tempfile
import threading
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockmgr import Digest, LayoutConfig, PhysicalLayout
from blockmgr.errors import (
    BlockIdError,
    CapacityError,
    ConfigError,
    IntegrityError,
    LayoutError,
    PeerError,
    StorageError,
    TransferTimeoutError,
)
from blockmgr.transfer.backends.nixl import bindings
from blockmgr.transfer.backends.ucx import packing, service_of
from blockmgr.transfer.backends.ucx.client.connection import ClientConnection
from blockmgr.transfer.backends.ucx.client.scope import CancelScope
from blockmgr.transfer.backends.ucx.server.memory import SharedBlocks
from blockmgr.transfer.backends.ucx.transport.locality import Locality
from blockmgr.transfer.testing import Seeded, checksum, fill
from blockmgr.transfer.testing.sleep import CudaSleep
from blockmgr.transfer.testing.strategies import LayoutSpec, block_moves, layout_pairs
from tests.gpus import gpu, standin  # noqa: F401
from tests.oracle import contents, digest_of
from tests.transfer.backends.ucx.conftest import started
from tests.transfer.backends.ucx.workers import BLOCKS, CONFIG, blocks_of

SMALL = dataclasses.replace(CONFIG, num_blocks=4)


def ends(owner, reader, src, dst, remote):
    return [
        reader.attach(owner.export(layout)) if name in remote else layout
        for name, layout in (("src", src), ("dst", dst))
    ]


def on_disk(path, config=SMALL):
    return PhysicalLayout.builder(config).fully_contiguous().allocate_disk(path).build()


@given(layout_pairs(), st.sampled_from(["src", "dst", "src dst"]), st.booleans(), st.data())
def test_a_remote_copy_changes_the_named_blocks_and_no_others(owner, reader, pair, remote, verify, data):
    with tempfile.TemporaryDirectory() as directory:
        src, dst = (spec.build(directory) for spec in pair)
        fill(src, Seeded(1), engine=owner)
        fill(dst, Seeded(2), engine=owner)
        sources, targets = data.draw(block_moves(src.config.num_blocks))
        first = data.draw(st.sampled_from(src.config.layers))
        wanted, moved = contents(dst), contents(src)[sources]
        wanted[targets, first:] = moved[:, first:]
        one, other = ends(owner, reader, src, dst, remote)
        result = reader.copy(one, sources, other, targets, layers=slice(first, None), verify=verify).wait()
        assert torch.equal(contents(dst), wanted)
        assert result.verified == verify
        moved[:, :first] = 0
        assert [digest.hex() for digest in result.digests] == [digest_of(block) for block in moved] * verify
        owner.peers.revoke(src)
        owner.peers.revoke(dst)


@pytest.mark.parametrize("remote", ["src", "dst", "src dst"])
@pytest.mark.parametrize("by_layer", [False, True])
def test_a_copy_of_many_pieces_arrives_whole(transport, owner, reader, cramped, remote, by_layer):
    config = dataclasses.replace(CONFIG, num_blocks=96)
    reader = cramped if transport == "all" else reader  # Shared memory takes the largest pieces that fit.
    src, dst = blocks_of(config, seed=3, order="layer outer block page head dim"), blocks_of(config)
    one, other = ends(owner, reader, src, dst, remote)
    handle = reader.copy(one, range(96), other, range(95, -1, -1), by_layer=by_layer)
    handle.wait_layer(0)
    assert torch.equal(dst.view(0).flip(0).view(torch.int16), src.view(0).view(torch.int16))
    assert handle.wait().verified
    assert torch.equal(contents(dst).flip(0), contents(src))


@pytest.mark.parametrize(("break_even", "in_place"), [(0, True), (math.inf, False)])
def test_the_measured_cost_chooses_between_descriptors_and_packing(transport, owner, monkeypatch, break_even, in_place):
    monkeypatch.setattr(ClientConnection, "_measure", mock.AsyncMock(return_value=break_even))
    src, dst = blocks_of(SMALL, seed=4, order="layer outer block page head dim"), blocks_of(SMALL)
    expect = owner.copy(src, [3, 1], blocks_of(SMALL), [0, 1]).wait().digests
    result = owner.copy(remote := owner.attach(owner.export(src)), [3, 1], dst, [0, 2], expect=expect).wait()
    owner.peers.remove(remote)
    assert ("read in place" in result.route.why) == (in_place and transport != "tcp")
    assert result.verified and checksum(dst, [0, 2]) == checksum(src, [3, 1])


def test_long_runs_are_read_in_place_and_short_ones_are_packed(transport, owner, reader):
    config = dataclasses.replace(CONFIG, num_blocks=2, num_layers=256)
    remote = reader.attach(owner.export(blocks_of(config)))
    ways = [
        reader.copy(remote, [0], blocks_of(config, order=order), [1], verify=False).wait().route.why
        for order in ("block layer outer page head dim", "block layer outer head page dim")
    ]
    assert ways[0].endswith("TCP, packed" if transport == "tcp" else "CMA, read in place in runs of 16,777,216 bytes")
    assert ways[1].endswith("packed")


def shard(config, rank, size, **changes):
    """With more ranks than heads, each head is held by several."""
    heads = max(config.num_heads // size, 1)
    first = rank * config.num_heads // size
    split = {"num_heads": heads, "inner_dim": heads * config.head_dim, "first_head": first}
    return dataclasses.replace(config, **split, total_heads=config.num_heads, **changes)


MLA = LayoutConfig(4, num_layers=4, outer_dim=1, page_size=16, inner_dim=576, dtype=torch.bfloat16)
TWO_HEADS = dataclasses.replace(SMALL, num_heads=2, inner_dim=256)


@pytest.mark.parametrize("push", [False, True], ids=["read", "push"])
@pytest.mark.parametrize(
    ("config", "prefill", "decode"),
    [(SMALL, 1, 4), (SMALL, 4, 2), (SMALL, 2, 8), (TWO_HEADS, 4, 8), (MLA, 2, 4)],
    ids=["1-to-4", "4-to-2", "2-to-8", "replicated-heads", "mla"],
)
def test_unlike_parallelism_adds_up_to_the_whole_block(owner, reader, config, prefill, decode, push):
    whole = contents(blocks_of(config, seed=5))
    stages = [{"num_layers": 2, "first_layer": first, "total_layers": 4} for first in (0, 2)]
    sources = [blocks_of(shard(config, rank, prefill, **stage), seed=5) for rank in range(prefill) for stage in stages]
    digests = {}
    for rank in range(decode):
        dst = blocks_of(shard(config, rank, decode), order="layer outer block head page dim")
        heads = dst.config.heads
        for src in sources:
            if set(src.config.heads) & set(heads):
                one, other = ends(owner, reader, src, dst, "dst" if push else "src")
                result = reader.copy(one, [2], other, [1]).wait()
                assert result.verified
                digests[result.digests._region] = result.digests[0]
        assert torch.equal(contents(dst)[1], whole[2, :, :, :, heads.start : heads.stop])
    assert sum(digests.values()).hex() == digest_of(whole[2])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"dtype": torch.float16}, "dtype torch.bfloat16 and this side torch.float16"),
        ({"page_size": 32}, "page_size 16 and this side 32"),
        ({"outer_dim": 1}, "outer_dim"),
        ({"num_layers": 3}, "layers in the model"),
        ({"num_heads": 4, "inner_dim": 512}, "heads in the model"),
        ({"inner_dim": 512}, "head dim"),
    ],
)
def test_a_peer_that_cannot_match_is_refused_at_attach(owner, reader, change, named):
    with pytest.raises(LayoutError, match=named):
        reader.attach(owner.export(blocks_of(SMALL)), like=dataclasses.replace(SMALL, **change))


def test_a_peer_with_other_heads_is_refused_at_attach(owner, reader):
    with pytest.raises(LayoutError, match="share nothing"):
        reader.attach(owner.export(blocks_of(shard(SMALL, 0, 2))), like=blocks_of(shard(SMALL, 1, 2)))


@pytest.mark.parametrize("remote", ["src", "dst", "src dst"])
@pytest.mark.parametrize("plain", [False, True], ids=["parts", "sums"])
def test_expect_is_checked_on_the_bytes_that_arrive(owner, reader, remote, plain):
    src, dst = blocks_of(seed=6), blocks_of()
    expect = owner.copy(src, BLOCKS, dst, BLOCKS).wait().digests
    expect = [Digest.fromhex(digest.hex()) for digest in expect] if plain else expect
    one, other = ends(owner, reader, src, dst, remote)
    assert reader.copy(one, BLOCKS, other, BLOCKS[::-1], expect=expect).wait().verified
    src.view(3)[30, 1, 5, 2, 7:8].view(torch.int16).bitwise_xor_(1)
    with pytest.raises(IntegrityError) as caught:
        reader.copy(one, BLOCKS, other, BLOCKS[::-1], expect=expect).wait()
    assert caught.value.blocks == [1]


@pytest.mark.parametrize("remote", ["src", "dst", "src dst"])
def test_a_bit_that_flips_on_the_way_is_caught_without_expect_and_never_sealed(
    owner, reader, remote, monkeypatch, tmp_path
):
    def pack_and_flip(resources, job, chunk, window, offset, *how, pack=packing.pack):
        claim = pack(resources, job, chunk, window, offset, *how)
        ctypes.c_uint8.from_address(window.address + offset + 99).value ^= 4
        return claim

    disk = on_disk(tmp_path / "blocks")
    one, other = ends(owner, reader, blocks_of(SMALL, seed=7), disk, remote)
    monkeypatch.setattr(packing, "pack", pack_and_flip)
    for handle in (
        lambda: reader.copy(one, [0, 1], other, [2, 3]),
        lambda: owner.copy(disk, [2, 3], blocks_of(SMALL), [2, 3]),
    ):
        with pytest.raises(IntegrityError) as caught:
            handle().wait()
        assert caught.value.blocks == [2]


def test_a_source_that_changes_under_a_read_in_place_is_caught(monkeypatch):
    def digest_then_change(self, selection, digest=SharedBlocks.digest):
        parts = digest(self, selection)
        src.view(0)[1].view(torch.int16).add_(1)
        changed.set()
        return parts

    src = blocks_of(SMALL, seed=8)
    changed = threading.Event()
    monkeypatch.setattr(SharedBlocks, "digest", digest_then_change)
    monkeypatch.setattr(CancelScope, "check", lambda _: changed.wait(60))
    monkeypatch.setattr(Locality, "can_share", lambda *_: False)  # As over RDMA.
    monkeypatch.setattr(ClientConnection, "_measure", mock.AsyncMock(return_value=0))
    with started("all") as engine, pytest.raises(IntegrityError) as caught:
        engine.copy(engine.attach(engine.export(src)), [0, 1], blocks_of(SMALL), [2, 3]).wait()
    assert caught.value.blocks == [3]


def test_a_key_that_nixl_refuses_does_not_release_a_read_that_is_still_landing(monkeypatch):
    def post(*args):
        raw.postXferReq(*args)
        posted.set()
        return bindings().NIXL_IN_PROG

    def status(request):
        if slow.loadRemoteMD.called:
            raise RuntimeError("the remote agent was invalidated during transfer")
        return raw.getXferStatus(request) if landed.is_set() else bindings().NIXL_IN_PROG

    monkeypatch.setattr(ClientConnection, "_measure", mock.AsyncMock(return_value=0))
    src, dst, posted, landed = blocks_of(SMALL, seed=14), blocks_of(SMALL), threading.Event(), threading.Event()
    with started("all") as engine:
        known, new = (engine.attach(engine.export(layout)) for layout in (src, blocks_of(SMALL)))
        copy = functools.partial(engine.copy, verify=False)
        copy(known, [0], dst, [0]).wait()
        agent = service_of(engine.peers)._context.transport._agent
        raw = agent.raw
        slow = mock.Mock(wraps=raw, postXferReq=post, getXferStatus=status)  # An adapter, which takes its time.
        slow.loadRemoteMD.side_effect = RuntimeError("NIXL_ERR_NOT_ALLOWED")
        with mock.patch.object(agent, "raw", slow):
            reading = copy(known, [1], dst, [1])
            assert posted.wait(60)
            try:
                with pytest.raises(TransferTimeoutError):
                    copy(new, [0], dst, [2], timeout=0.3).wait()
                assert not reading.released()
            finally:
                landed.set()
            reading.wait()
            with pytest.raises(PeerError, match="NOT_ALLOWED"):
                copy(new, [0], dst, [2]).wait()
        assert "read in place" in copy(new, [0], dst, [2]).wait().route.why
    assert checksum(dst, [0, 1]) == checksum(src, [0, 1])


def test_a_damaged_slot_on_a_peers_disk_is_caught(owner, reader, tmp_path):
    disk = on_disk(tmp_path / "blocks")
    fill(disk, Seeded(9), [0, 1], engine=owner)
    with open(tmp_path / "blocks", "r+b") as file:
        file.seek(5000)
        file.write(b"damage")
    with pytest.raises(IntegrityError) as caught:
        reader.copy(reader.attach(owner.export(disk)), [0, 1, 2], blocks_of(SMALL), [3, 2, 1]).wait()
    assert caught.value.blocks == [3, 1]


@pytest.fixture(scope="module")
def tiny():
    with started("all", staging_bytes="200KiB") as engine:
        yield engine


def test_disks_with_little_staging_take_a_piece_in_steps(tmp_path):
    src, disk, back = blocks_of(seed=10), on_disk(tmp_path / "blocks", CONFIG), blocks_of()
    with started("all", staging_bytes="1MiB") as engine:
        remote = engine.attach(engine.export(disk))
        engine.copy(src, BLOCKS, remote, BLOCKS).wait()
        assert engine.copy(remote, BLOCKS, back, BLOCKS).wait().verified
        huge = blocks_of(dataclasses.replace(CONFIG, num_blocks=1, num_layers=1, page_size=4096))
        with pytest.raises(CapacityError, match="staging_bytes"):
            engine.copy(huge, [0], engine.attach(engine.export(blocks_of(huge.config))), [0]).wait()
    assert checksum(back) == checksum(src)


@pytest.mark.parametrize("disk_is", ["remote", "local"])
def test_a_disk_whose_engine_stages_less_than_a_block_takes_it_in_layers(tiny, cramped, disk_is, tmp_path):
    config = dataclasses.replace(SMALL, num_layers=7)
    src, disk, back = blocks_of(config, seed=13), on_disk(tmp_path / "blocks", config), blocks_of(config)
    engine, there, here, again = cramped, cramped.attach(tiny.export(disk)), src, back
    if disk_is == "local":
        engine, there, here, again = tiny, disk, *(tiny.attach(cramped.export(layout)) for layout in (src, back))
    sums = [digest_of(block) for block in contents(src)[:3]]
    assert [digest.hex() for digest in engine.copy(here, [0, 1, 2], there, [3, 2, 1]).wait().digests] == sums
    read = engine.copy(there, [3, 2, 1], again, [0, 1, 2]).wait()
    assert read.verified and [digest.hex() for digest in read.digests] == sums
    assert checksum(back, [0, 1, 2]) == checksum(src, [0, 1, 2])
    with pytest.raises(IntegrityError) as caught:
        engine.copy(here, [0, 1], there, [3, 2], expect=[Digest.fromhex(sums[1])] * 2).wait()
    assert caught.value.blocks == [3]
    for layers in (range(1), range(7)):
        with pytest.raises(IntegrityError) as caught:
            engine.copy(there, [3, 2], again, [0, 1], layers=layers).wait()
        assert caught.value.blocks == [0]


def test_one_machine_shares_memory_on_a_python_without_memfd_create(cramped, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    blob = cramped.export(blocks_of(SMALL))
    cramped.peers.remove(cramped.attach(blob))
    assert "shared memory" in cramped.copy(cramped.attach(blob), [0], blocks_of(SMALL), [0]).wait().route.why


def test_gpus_work_at_either_end_and_follow_the_stream(gpu, transport):  # noqa: F811
    with started(transport) as engine:
        for storages in (("device", "system"), ("pinned", "device"), ("device", "device")):
            for remote in ("src", "dst"):
                src, dst = (LayoutSpec(SMALL, "outer block page head dim", kind).build() for kind in storages)
                fill(src, Seeded(11))
                one, other = ends(engine, engine, src, dst, remote)
                assert engine.copy(one, [0, 3], other, [2, 1]).wait().verified
                assert checksum(dst, [2, 1]) == checksum(src, [0, 3])
        stream = gpu.stream()
        CudaSleep().launch(0.2, stream)
        gpu.enqueue(stream, lambda: src.view(0)[0].fill_(7))
        engine.copy(src, [0], other, [0], stream=stream).wait()
        assert (dst.view(0)[0] == 7).all()


def test_misuse_is_refused(owner, reader):
    layout = blocks_of(SMALL)
    one, other = (reader.attach(owner.export(layout)) for _ in range(2))
    with pytest.raises(BlockIdError, match="both a source and a destination"):
        reader.copy(one, [0, 1], other, [1, 2]).wait()
    own = owner.attach(owner.export(layout))
    for src, dst in ((own, layout), (layout, own)):
        with pytest.raises(BlockIdError, match="both a source and a destination"):
            owner.copy(src, [0, 1], dst, [1, 0]).wait()
    with pytest.raises(ConfigError, match="engine that attached it"):
        owner.copy(one, [0], layout, [1]).wait()
    with pytest.raises(LayoutError, match="cannot be exported"):
        reader.export(one)
    with pytest.raises(LayoutError, match="not a peer's"):
        reader.peers.remove(layout)
    with pytest.raises(ConfigError, match="on_transfer"):
        owner.peers.share(layout, on_transfer="print")
    assert reader.copy(one, [], layout, []).wait().nbytes == 0


def test_a_limit_on_file_sizes_costs_only_the_shared_window():
    src, dst, before = blocks_of(SMALL, seed=15), blocks_of(SMALL), resource.getrlimit(resource.RLIMIT_FSIZE)
    with started("all", staging_bytes="128MiB") as engine:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100 << 20, before[1]))
        try:
            result = engine.copy(engine.attach(engine.export(src)), [0], dst, [1]).wait()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "shared memory" not in result.route.why and checksum(dst, [1]) == checksum(src, [0])


@pytest.fixture(scope="module")
def cramped():
    with started("all", staging_bytes="8MiB") as engine:
        yield engine


@pytest.mark.parametrize("remote", ["src", "dst", "src dst"])
@pytest.mark.parametrize("by_layer", [False, True])
def test_a_block_that_reaches_a_disk_in_pieces_is_sealed_only_when_whole(
    cramped, remote, by_layer, monkeypatch, tmp_path
):
    def only_the_first_piece(*args, unpack=packing.unpack):
        if args[3].region.layers.start:
            landed.wait(60)
            raise StorageError("the disk failed")
        try:
            return unpack(*args)
        finally:
            landed.set()

    def assert_unsealed():
        for layer in (0, 129):
            with pytest.raises(IntegrityError):
                cramped.copy(disk, [1], back, [0], layers=range(layer, layer + 1)).wait()

    config, landed = dataclasses.replace(CONFIG, num_blocks=2, num_layers=130), threading.Event()
    src, disk, back = blocks_of(config, seed=12), on_disk(tmp_path / "blocks", config), blocks_of(config)
    one, other = ends(cramped, cramped, src, disk, remote)
    copy = functools.partial(cramped.copy, one, [0, 1], other, [1, 0], by_layer=by_layer)
    sums = [Digest.fromhex(digest.hex()) for digest in copy().wait().digests]
    with pytest.raises(IntegrityError) as caught:
        copy(expect=[sums[1], sums[1]]).wait()
    assert caught.value.blocks == [1]
    assert_unsealed()
    copy(expect=sums).wait()
    assert cramped.copy(disk, [1, 0], back, [0, 1]).wait().verified and checksum(back) == checksum(src)
    monkeypatch.setattr(packing, "unpack", only_the_first_piece)
    with pytest.raises(StorageError, match="the disk failed"):
        cramped.copy(one, [1], other, [1], by_layer=by_layer).wait()
    assert_unsealed()
    cramped.peers.revoke(src)
