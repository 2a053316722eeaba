"""What every registered backend must do. A new one is tested here through its `probe`, with no line added."""

import contextlib
import dataclasses
import threading
import zlib
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blockmgr import (
    ClosedError,
    IntegrityError,
    LayoutConfig,
    PhysicalLayout,
    TransferCancelledError,
    TransferEngine,
    TransferTimeoutError,
    UnavailableError,
    probe,
)
from blockmgr.transfer import trial
from blockmgr.transfer.backends.cuda import compatibility, cufile
from blockmgr.transfer.backends.registry import BACKENDS
from blockmgr.transfer.capabilities import Status
from blockmgr.transfer.engine import resources_of
from blockmgr.transfer.testing import Seeded, checksum, fill
from blockmgr.transfer.testing.standin import StandIn
from blockmgr.transfer.testing.strategies import LayoutSpec, block_moves
from tests.stalls import stall_kernels
from tests.transfer.backends import compressed

CONFIG = LayoutConfig(6, 3, 2, 16, 128, torch.float16, 2)
ORDER = "outer block head page dim"
ALL = range(CONFIG.num_blocks)


@pytest.fixture(autouse=True)
def registered(monkeypatch, tmp_path):
    monkeypatch.setitem(BACKENDS, "ZLIB", compressed.REGISTRATION)
    monkeypatch.setattr("blockmgr.transfer.engine._INLINE_BYTES", 0)  # Or the host backend would get no copy.
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=[*BACKENDS, "ZLIB"])
def name(request, registered, monkeypatch):
    with contextlib.ExitStack() as stack:
        if request.param == "cuda" or "gpu" in BACKENDS[request.param].needs:
            stack.enter_context(StandIn(gds=True))
            # The stand-in's GPU memory is host memory, which NIXL's POSIX plugin reaches through the same calls.
            monkeypatch.setattr(cufile, "BACKEND", "POSIX")
            monkeypatch.setattr(cufile, "SEGMENT", "DRAM_SEG")
            monkeypatch.setattr(compatibility, "ruled_out", contextlib.nullcontext)
        yield request.param


@pytest.fixture
def ends(name):
    """An engine, a layout in memory with known bytes, and one that the backend reaches with other known bytes."""
    before = set(threading.enumerate())
    with TransferEngine(staging_bytes=1 << 20) as engine:
        backend = resources_of(engine).backend(BACKENDS[name].backend)
        here, there = backend.probe(PhysicalLayout.builder(CONFIG).layer_separate(ORDER), 0)
        fill(here, Seeded(1)), fill(there, Seeded(2), engine=engine)
        yield SimpleNamespace(engine=engine, here=here, there=there, copy=engine.copy)
    assert not [each for each in set(threading.enumerate()) - before if each.name.startswith("blockmgr")]


def contents(ends, layout):
    return [checksum(layout, layers=layer, engine=ends.engine) for layer in CONFIG.layers]


def test_it_passes_the_probes_trial(name):
    trial._there_and_back(name)


def test_a_copy_takes_its_route_and_changes_the_named_blocks_and_layers_alone(name, ends):
    @settings(max_examples=6)
    @given(block_moves(CONFIG.num_blocks), st.sampled_from([range(3), range(1, 2)]), *[st.booleans()] * 3)
    def check(move, layers, outwards, by_layer, background):
        src, dst = (ends.here, ends.there) if outwards else (ends.there, ends.here)
        source, wanted = contents(ends, src), contents(ends, dst)
        for layer in layers:
            for origin, target in zip(*move, strict=True):
                wanted[layer][target] = source[layer][origin]
        handle = ends.copy(src, move[0], dst, move[1], layers=layers, by_layer=by_layer, background=background)
        handle.wait_layer(layers[0])
        assert BACKENDS[name].hops[outwards] in handle.wait().route.hops and handle.released()
        assert (contents(ends, src), contents(ends, dst)) == (source, wanted)

    check()
    assert resources_of(ends.engine).staging.in_use == 0


def test_its_digests_are_the_hosts_and_a_wrong_one_names_its_block(ends):
    plain = LayoutSpec(CONFIG, "block layer outer page head dim", "system").build()
    fill(plain, Seeded(1))
    digests = ends.copy(plain, [0, 1, 2], plain, [3, 4, 5]).wait().digests
    assert ends.copy(ends.here, [0, 1, 2], ends.there, [0, 1, 2]).wait().digests == digests
    assert ends.copy(ends.there, [0, 1, 2], ends.here, [3, 4, 5], expect=digests).wait().verified
    with pytest.raises(IntegrityError) as failure:
        ends.copy(ends.there, [2, 4, 0], ends.here, [0, 1, 2], expect=digests[::-1]).wait()
    assert failure.value.blocks == [1]
    assert checksum(ends.here, [0, 2]) == checksum(plain, [2, 0])


def test_a_shard_gets_its_own_layers_and_heads(ends):
    sizes = {"num_layers": 1, "first_layer": 1, "total_layers": 3, "num_heads": 1, "first_head": 1, "total_heads": 2}
    spec = LayoutSpec(dataclasses.replace(CONFIG, inner_dim=64, **sizes), ORDER, "system")
    shard, wanted = spec.build(), spec.build()
    fill(wanted, Seeded(2))
    ends.copy(ends.there, ALL, shard, ALL).wait()
    assert checksum(shard) == checksum(wanted)


@pytest.mark.parametrize("how", ["cancel", "timeout"])
def test_a_stuck_copy_ends_at_once_and_is_released_only_when_it_lets_go(ends, monkeypatch, how):
    started, thawed = threading.Event(), threading.Event()
    with monkeypatch.context() as patch:
        stall_kernels(patch, lambda: (started.set(), thawed.wait(60)))
        handle = ends.copy(ends.here, ALL, ends.there, ALL, timeout=0.05 if how == "timeout" else 60)
        if how == "cancel":
            assert started.wait(60) and handle.cancel()
        with pytest.raises(TransferCancelledError if how == "cancel" else TransferTimeoutError):
            handle.wait(60)
        assert not (started.is_set() and handle.released())
        thawed.set()
        handle.wait_released(60)
    ends.copy(ends.here, ALL, ends.there, ALL).wait()
    assert contents(ends, ends.there) == contents(ends, ends.here)


def test_closing_ends_and_releases_every_copy(ends):
    handles = [ends.copy(ends.there, [block], ends.here, [block]) for block in ALL]
    ends.engine.close(cancel=True)
    assert all(handle.done() and handle.released() for handle in handles)
    with pytest.raises(ClosedError):
        ends.copy(ends.there, [0], ends.here, [0])


def test_one_registration_gives_a_backend_its_row_its_requirement_and_its_refusal():
    found = probe(trials=False)
    *others, row = found.backends
    assert (row.name, row.runnable) == ("ZLIB", True) and trial.attempt("ZLIB") == {"failure": None}
    TransferEngine(require=["zlib"]).close()
    failed = dataclasses.replace(row, status=Status.FAILED, why="it broke")
    with TransferEngine(capabilities=dataclasses.replace(found, backends=(*others, failed))) as engine:
        here, there = compressed.ZlibBackend(None).probe(PhysicalLayout.builder(CONFIG).fully_contiguous(), 0)
        with pytest.raises(UnavailableError, match="needs ZLIB, which cannot run: it broke"):
            engine.copy(here, [0], there, [0])


def test_a_new_backend_reaches_disks_gpus_and_peers_and_notices_its_own_damage(tmp_path):
    with StandIn(), TransferEngine() as engine:
        here, there = compressed.ZlibBackend(None).probe(PhysicalLayout.builder(CONFIG).fully_contiguous(), 0)
        disk, device = (LayoutSpec(CONFIG, ORDER, storage).build(tmp_path) for storage in ("disk", "device"))
        for seed, other in enumerate((disk, device, engine.attach(engine.export(here)))):
            fill(other, Seeded(seed), engine=engine)
            engine.copy(other, [0, 1], there, [2, 3]).wait()
            assert engine.copy(there, [2, 3], other, [4, 5]).wait().verified
            assert checksum(other, [4, 5], engine=engine) == checksum(other, [0, 1], engine=engine)
        there._storage.blocks[3] = zlib.compress(bytes(CONFIG.block_bytes))
        with pytest.raises(IntegrityError) as failure:
            engine.copy(there, [2, 3], here, [0, 1]).wait()
        assert failure.value.blocks == [1]
