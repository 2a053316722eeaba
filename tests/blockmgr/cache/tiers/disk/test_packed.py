"""The disk tier with bfloat16 blocks. A block's bytes follow from its key and its kind."""

import errno
import hashlib
import json
import os
import random
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from blockmgr import BlockManager, LayerGroup, LayoutConfig, PhysicalLayout, TransferEngine
from blockmgr.bench.shapes import SHAPES
from blockmgr.cache.tiers.disk import blocks, migration
from blockmgr.cache.tiers.disk.directory import costs
from blockmgr.cache.tiers.disk.index import Entries
from blockmgr.cli.main import main
from blockmgr.layouts.file import FileShape
from blockmgr.transfer.backends import files
from blockmgr.transfer.backends.cuda import cufile
from blockmgr.transfer.backends.disk import window
from blockmgr.transfer.packing import packed_shape
from blockmgr.transfer.pipeline import layer_groups
from blockmgr.transfer.testing.standin import StandIn
from tests.blockmgr.cache.rig import flip, make_kv, tier_of, until, wipe

SIZES = {"dtype": torch.bfloat16, "num_layers": 3, "page_size": 16, "inner_dim": 82}  # Slots of 3 pages, not 4.
SLOT, GOLDEN = 4 * 4096, Path(__file__).parents[2] / "golden"
NORMAL, RANDOM, MIXED = "n", "r", "nrzron"


def content(config, key, kind):
    words = np.frombuffer(bytearray(hashlib.shake_128(key).digest(config.block_bytes)), np.uint16)
    if kind != "r":
        words = words & 0x83FF | 120 << 7  # Eight neighbouring exponents.
    if kind == "z":
        words[len(words) // 3 :] = 0
    if kind == "o":
        words[5:10] = 0x7FC1, 0xFF80, 0x0001, 0x8000, 0x0080  # NaN, infinity, subnormal, -0 and the least normal.
    return torch.from_numpy(words.astype(np.uint16)).view(config.dtype)


def budget(unpacked_blocks):
    return 2 * 4096 + 64 * 32 + unpacked_blocks * (SLOT + 40)


def start(path, room=24, *, pack=True, kv=None, **options):
    group = LayerGroup(kv or make_kv(64, **SIZES), dtype=None if pack else torch.int16)
    return BlockManager([group], model="m", weight_version="w", disk_dir=path, disk_bytes=budget(room), **options)


def chain(cache, seed, count):
    """Seeds from 1,000 on are a tenant's."""
    tokens = [seed * 10_000 + token for token in range(count * cache.block_tokens)]
    return cache.keys(tokens, salt="t" if seed >= 1000 else None)


def write(cache, seed, count, kinds):
    kv, keys = cache.groups[0].layout, chain(cache, seed, count)
    for block, key in enumerate(keys):
        for layer, data in enumerate(content(kv.config, key, kinds[block % len(kinds)]).chunk(kv.config.num_layers)):
            kv.view(layer)[block] = data.view_as(kv.view(layer)[block])
    return cache.store(keys, range(count)).wait()


def read(cache, seed, count, kinds, **options):
    kv, keys = cache.groups[0].layout, chain(cache, seed, count)
    wipe(kv)
    loaded = cache.load(keys, range(count), **options).wait()
    for block, key in enumerate(keys[:loaded]):
        found = torch.cat([kv.view(layer)[block].flatten() for layer in kv.config.layers]).cpu()
        assert torch.equal(
            found.view(torch.uint8), content(kv.config, key, kinds[block % len(kinds)]).view(torch.uint8)
        )
    return loaded


def command(capsys, *words):
    capsys.readouterr()
    status = main([*map(str, words), "--json"])
    return status, json.loads(capsys.readouterr().out)[0]


def is_packed(path):
    return bool(blocks.recorded_shape(str(path / "rank-0" / "group-0.blocks")).packed_bytes)


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.name)
def test_a_budget_holds_a_third_more_and_nearly_as_many_that_do_not_pack(shape):
    packed, plain = packed_shape(shape.config(1)), FileShape(shape.config(1))
    gain = costs(plain)[1] / costs(packed)[1]
    assert gain >= 1.3
    assert gain / (1 + 1 / packed.cells_per_slot) >= 0.97


@pytest.mark.parametrize(("kinds", "held"), [(NORMAL, 31), (RANDOM, 23), ("nr", 26)])
@pytest.mark.parametrize("host_bytes", [0, 1 << 21])
def test_one_store_fills_the_budget_with_what_fits_and_so_does_the_next(tmp_path, engine, kinds, held, host_bytes):
    for seed in range(2):
        with start(tmp_path, engine=engine, host_bytes=host_bytes) as cache:
            assert write(cache, seed, 40, kinds) == (40 if host_bytes else held)
            cache.flush()
            cache.check_integrity()
        with start(tmp_path, engine=engine) as cache:
            assert read(cache, seed, 40, kinds) == held
        assert size_of(tmp_path) <= budget(24)


def test_blocks_pack_again_soon_after_a_run_of_those_that_do_not(tmp_path, engine):
    with start(tmp_path, 200, engine=engine) as cache:
        file, kinds = tier_of(cache, "disk").pools[0].layout._storage, RANDOM * 20 + NORMAL * 44
        write(cache, 0, 4, RANDOM)
        assert write(cache, 1, 64, kinds) == read(cache, 1, 64, kinds) == 64
        assert 4 + 20 <= (file.cells >= 0).sum() < 4 + 20 + 8
        cache.check_integrity()


def test_any_history_of_stores_clears_and_budgets_keeps_every_block_exact(tmp_path, engine):
    chance, stored = random.Random(0), []
    for _ in range(15):
        with start(tmp_path, chance.choice([9, 14, 30]), engine=engine, eviction="lru") as cache:
            assert not stored or read(cache, *stored[-1]) == stored[-1][1]
            for request in stored[-12:]:
                assert cache.match(chain(cache, *request[:2])) == read(cache, *request)
            if chance.random() < 0.15:
                cache.clear()
            for _ in range(5):
                stored.append((len(stored), chance.randint(1, 6), chance.choice([NORMAL, RANDOM, RANDOM, MIXED])))
                assert write(cache, *stored[-1]) == stored[-1][1]
                cache.check_integrity()
            assert cache.stats()["disk_corrupt_blocks"] == 0


def test_a_clear_between_the_two_writes_of_a_store_leaves_nothing(tmp_path, engine, monkeypatch):
    with start(tmp_path, engine=engine) as cache:
        tier, copy, copies = tier_of(cache, "disk"), engine.copy, []

        def copy_then_clear(*args, **options):
            copies.append(copy(*args, **options))
            if len(copies) == 2:
                cache.set_weight_version("other")
            return copies[-1]

        monkeypatch.setattr(engine, "copy", copy_then_clear)
        write(cache, 1, 6, MIXED)
        assert len(copies) == 2 and not tier.held(0)
        cache.check_integrity()


@pytest.mark.parametrize("kinds", [NORMAL, RANDOM, MIXED])
def test_no_piece_of_a_forgotten_block_stays_in_a_slot_a_cell_or_their_padding(tmp_path, engine, kinds):
    def pieces():
        data = np.frombuffer(snapshot(tmp_path)["group-0.blocks"][4096:], np.uint8).reshape(-1, 32)
        return {piece.tobytes() for piece in data if len(set(piece.tolist())) > 16}

    with start(tmp_path, 18, engine=engine, eviction="lru") as cache:
        write(cache, 1000, 8, kinds), write(cache, 1001, 9, kinds)
        theirs = pieces()
        write(cache, 1, 6, MIXED), write(cache, 2, 4, "rn")
        cache.forget(salt="t")
        assert len(theirs) > 5000 and not theirs & pieces()
        assert [read(cache, *each) for each in ((1, 6, MIXED), (2, 4, "rn"), (1001, 9, kinds))] == [6, 4, 0]
        cache.check_integrity()


def test_layers_and_heads_are_read_alone(tmp_path, engine):
    with start(tmp_path, engine=engine) as cache:
        write(cache, 1, 6, MIXED)
        kv = cache.groups[0].layout
        with cache._chain.context.lock:
            source = tier_of(cache, "disk").pin(0, chain(cache, 1, 6)).blocks()
        for layer in range(3):
            part = {"num_layers": 1, "first_layer": layer, "total_layers": 3, "inner_dim": 41, "num_heads": 1}
            shard = make_kv(6, **SIZES | part, first_head=1, total_heads=2)
            assert engine.copy(source.layout, source.ids, shard, range(6), _tags=source.tags).wait().verified
            assert torch.equal(shard.view(layer).view(torch.int16), kv.view(layer)[:6, :, :, 1:].view(torch.int16))


def test_blocks_larger_than_the_staging_go_a_layer_at_a_time(tmp_path):
    kv = make_kv(6, **SIZES | {"num_layers": 12})
    with TransferEngine(staging_bytes=64 << 10) as small, start(tmp_path, 40, kv=kv, engine=small) as cache:
        assert is_packed(tmp_path)
        assert write(cache, 1, 6, MIXED) == read(cache, 1, 6, MIXED) == 6


@pytest.mark.parametrize("by_layer", [False, True])
def test_large_blocks_are_read_in_parts_without_reading_much_again(tmp_path, engine, monkeypatch, by_layer):
    kv, read_bytes, slot_copy = make_kv(4, **SIZES | {"num_layers": 30, "inner_dim": 8192}), [], files.slot_copy
    with start(tmp_path, 5000, kv=kv, engine=engine) as cache:
        assert is_packed(tmp_path) and write(cache, 1, 3, "nro") == 3

        def counted(kernel, file, slots, tags, memory, region, **options):
            groups = layer_groups(region, options["group_layers"])
            read_bytes.extend(window(file.config, each.layers, file.shape.packed_bytes).room for each in groups)
            return slot_copy(kernel, file, slots, tags, memory, region, **options)

        monkeypatch.setattr(files, "slot_copy", counted)
        assert read(cache, 1, 3, "nro", by_layer=by_layer) == 3
    assert len(read_bytes) > 1 and sum(read_bytes) < 0.8 * kv.config.block_bytes


def test_a_peer_reads_a_packed_disk(tmp_path):
    with start(tmp_path / "a", registry=tmp_path / "registry") as holder:
        write(holder, 1, 6, MIXED)
        kv = make_kv(8, **SIZES)
        with BlockManager(kv, model="m", weight_version="w", registry=tmp_path / "registry") as reader:
            until(lambda: reader.match(chain(reader, 1, 6)) == 6)
            assert read(reader, 1, 6, MIXED) == 6


@pytest.mark.parametrize("gds", [False, True])
def test_a_gpu_packs_unless_it_has_gds_and_reads_packed_blocks_either_way(tmp_path, engine, monkeypatch, gds):
    monkeypatch.setattr(cufile, "BACKEND", "POSIX")
    monkeypatch.setattr(cufile, "SEGMENT", "DRAM_SEG")
    with start(tmp_path / "host", engine=engine) as cache:
        write(cache, 1, 6, MIXED)
    with StandIn(gds=gds):
        for name in ("host", "gpu"):
            with start(tmp_path / name, kv=make_kv(8, device=True, **SIZES)) as cache:
                assert write(cache, 2, 6, MIXED) == read(cache, 2, 6, MIXED) == 6
                assert read(cache, 1, 6, MIXED) == 6 * (name == "host")
    assert is_packed(tmp_path / "gpu") != gds


def test_plain_bytes_pack_under_the_keys_that_they_had(tmp_path, engine, capsys):
    kv = PhysicalLayout.builder(LayoutConfig(8, 3, 1, 1, 5248, torch.uint8)).layer_separate().allocate_system().build()
    options = {"model": "m", "weight_version": "w", "disk_dir": tmp_path, "disk_bytes": budget(8), "engine": engine}
    with BlockManager(kv, **options) as cache:
        write(cache, 1, 8, NORMAL)
    assert not is_packed(tmp_path)
    with BlockManager([LayerGroup(kv, dtype=torch.bfloat16)], **options) as cache:
        assert read(cache, 1, 8, NORMAL) == 8
    row = command(capsys, "inspect", tmp_path)[1]
    assert (row["dtype"], row["packed"], row["blocks"], row["capacity"]) == ("bfloat16", True, 8, 10)


def test_damage_to_a_body_a_seal_the_notes_or_a_cell_costs_that_block(tmp_path, engine, capsys):
    with start(tmp_path, engine=engine) as cache:
        write(cache, 1, 6, "nnnnrn")
        file = tier_of(cache, "disk").pools[0].layout._storage
    seals = 3 * (20 * 192 + 128)
    for slot, at in enumerate([100, seals + 3, seals + 6 * 16 + 1]):
        flip(file.path, file.shape.slot_offset(slot) + at)
    flip(file.path, file.shape.cell_offset(int(file.cells[4])) + 9)
    assert command(capsys, "verify", tmp_path, "--repair")[1]["corrupt"] == 4
    status, row = command(capsys, "verify", tmp_path)
    assert (status, row["blocks"]) == (0, 2)


def test_zeros_whose_notes_are_damaged_do_not_pass_for_their_digest_of_zero(tmp_path, engine):
    with start(tmp_path, engine=engine) as cache:
        cache.store(keys := chain(cache, 1, 1), [0]).wait()
        flip(tmp_path / "rank-0" / "group-0.blocks", 4096 + 3 * (20 * 192 + 128) + 6 * 16 + 2)
        assert cache.load(keys, [0]).wait() == 0


@pytest.mark.parametrize("name", ["group-0.index", "group-0.blocks"])
def test_either_header_says_that_the_files_are_packed(tmp_path, engine, name):
    with start(tmp_path, engine=engine) as cache:
        write(cache, 1, 6, MIXED)
    flip(tmp_path / "rank-0" / name, 100)
    with start(tmp_path, engine=engine, pack=False) as cache:
        assert read(cache, 1, 6, MIXED) == 6


def test_of_two_claims_to_one_place_the_later_wins():
    shape = packed_shape(make_kv(9, **SIZES).config)
    claims = [(0, -1), (1, 0), (2, 9), (3, -1), (4, 1), (5, 1), (6, 18), (7, 27)]  # Slots and cells, three to a slot.
    slots, cells = np.array(claims).T
    entries = Entries.empty(slots)._replace(cells=cells)
    assert blocks.consistent(entries, shape, 9).slots.tolist() == [1, 3, 5]


@pytest.mark.parametrize("name", ["directory-v1-bf16", "directory-v2"])
def test_the_golden_directories_open_whole(tmp_path, engine, name):
    shutil.copytree(GOLDEN / name, tmp_path, dirs_exist_ok=True)
    with start(tmp_path, 6, engine=engine) as cache:
        assert read(cache, 1, 6, MIXED) == 6
    assert is_packed(tmp_path)


def test_a_packed_directory_is_written_as_its_golden_was(tmp_path, engine):
    with start(tmp_path, 6, engine=engine) as cache:
        write(cache, 1, 6, MIXED)
    assert snapshot(tmp_path) == snapshot(GOLDEN / "directory-v2")


def unpacked(path, engine, kinds, room=12):
    with start(path, room, pack=False, engine=engine, eviction="lru") as cache:
        for seed in (1, 2, 3):
            write(cache, seed, room // 3, kinds)
        read(cache, 1, room // 3, kinds)


def test_a_migration_keeps_the_order_of_use_and_leaves_damage_visible(tmp_path, engine):
    unpacked(tmp_path, engine, NORMAL)
    flip(tmp_path / "rank-0" / "group-0.blocks", 4096 + 11 * SLOT + 7)
    with start(tmp_path, 12, engine=engine, eviction="lru") as cache:
        write(cache, 4, 7, NORMAL)
        assert [read(cache, seed, 4, NORMAL) for seed in (1, 2, 3)] == [4, 0, 3]


@pytest.mark.parametrize("room", [12, 8])
def test_a_directory_whose_blocks_would_not_all_fit_stays_unpacked(tmp_path, engine, room):
    unpacked(tmp_path, engine, RANDOM)
    with start(tmp_path, room, engine=engine) as cache:
        assert sum(read(cache, seed, 4, RANDOM) for seed in (1, 2, 3)) == room
    assert not is_packed(tmp_path)


def moments(monkeypatch, path, seen):
    """Call `seen` before each change to a file, which is what a kill at that point would leave."""
    for name in ("pwrite", "ftruncate", "replace", "unlink", "posix_fallocate"):
        monkeypatch.setattr(os, name, partial(lambda real, *args: (seen(path), real(*args))[1], getattr(os, name)))


def snapshot(path):
    return {file.name: file.read_bytes() for file in (path / "rank-0").iterdir()}


@pytest.mark.parametrize("change", ["migration", "shrinking"])
def test_a_kill_at_any_point_loses_no_block(tmp_path, engine, monkeypatch, change):
    live, states, kinds = tmp_path / "live", [], "nrr"
    if change == "migration":
        unpacked(live, engine, kinds, 9)
    else:
        with start(live, 30, engine=engine, eviction="lru") as cache:
            for seed in (5, 6, 1, 7, 2, 8, 3, 9):
                write(cache, seed, 3, kinds)
            assert [read(cache, seed, 3, kinds) for seed in (1, 2, 3)] == [3] * 3
    with monkeypatch.context() as patch:
        moments(patch, live, lambda path: states.append(snapshot(path)))
        start(live, 9, engine=engine).close()
    distinct = {frozenset(state.items()): state for state in states}
    assert len(distinct) > 15
    for number, state in enumerate(distinct.values()):
        (cut := tmp_path / str(number) / "rank-0").mkdir(parents=True)
        for name, data in state.items():
            (cut / name).write_bytes(data)
        if number % 7 == 0:
            main(["verify", "--repair", str(cut)])
        with start(cut.parent, 9, engine=engine) as cache:
            assert [read(cache, seed, 3, kinds) for seed in (1, 2, 3)] == [3] * 3, number
            cache.check_integrity()
        assert is_packed(cut.parent) and len(os.listdir(cut)) == 3


@pytest.mark.parametrize("pack", [False, True])
def test_a_kill_at_any_point_of_opening_a_full_directory_of_version_1_loses_no_block(
    tmp_path, engine, monkeypatch, pack
):
    states, live = [], shutil.copytree(GOLDEN / "directory-v1-bf16", tmp_path / "live")
    with monkeypatch.context() as patch:
        moments(patch, live, lambda path: states.append(snapshot(path)))
        start(live, 6, pack=pack, engine=engine).close()
    distinct = {frozenset(state.items()): state for state in states}
    assert len(distinct) > 3
    for number, state in enumerate(distinct.values()):
        (cut := tmp_path / str(number) / "rank-0").mkdir(parents=True)
        for name, data in state.items():
            (cut / name).write_bytes(data)
        with start(cut.parent, 6, pack=pack, engine=engine) as cache:
            assert read(cache, 1, 6, MIXED) == 6
        assert len(os.listdir(cut)) == 3 and size_of(cut) <= budget(6)
        assert (cut / "group-0.index").read_bytes()[16] == 2


@pytest.mark.parametrize("kinds", [NORMAL, "nr"])
def test_a_migration_needs_little_room_and_without_it_changes_nothing(tmp_path, engine, monkeypatch, kinds):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    unpacked(tmp_path, engine, kinds, 48)
    before, sizes = size_of(tmp_path), []
    with monkeypatch.context() as patch:
        patch.setattr(migration, "allocate", full)
        with start(tmp_path, 48, engine=engine) as cache:
            assert [read(cache, seed, 16, kinds) for seed in (1, 2, 3)] == [16] * 3
    assert size_of(tmp_path) == before and not is_packed(tmp_path)
    moments(monkeypatch, tmp_path, lambda path: sizes.append(size_of(path)))
    with start(tmp_path, 48, engine=engine) as cache:
        assert [read(cache, seed, 16, kinds) for seed in (1, 2, 3)] == [16] * 3
    assert is_packed(tmp_path) and max(sizes) < 1.15 * before
