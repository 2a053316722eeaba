"""The C kernel outside Python: under sanitizers, and for Arm under emulation."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings

from blockmgr import LayoutConfig
from blockmgr.cache.tiers.shared.objects import SlotSource
from blockmgr.layouts.geometry import Geometry
from blockmgr.transfer.kernels import _host
from blockmgr.transfer.packing import body_bytes
from blockmgr.transfer.plan import BOX, Mode, plan_blocks
from blockmgr.transfer.region import Region
from blockmgr.transfer.testing import Seeded, fill
from blockmgr.transfer.testing.strategies import LayoutSpec, layout_pairs
from tests.blockmgr.cache.tiers.shared import rig
from tests.oracle import as_bytes, contents, digest_of, packed_block
from tests.transfer.kernels.test_wire import boxes_of, end_to_end, stream_of
from tests.transfer.kernels.values import KINDS, values

KERNELS = Path(__file__).parents[3] / "transfer" / "kernels"
STREAM = 4
# ThreadSanitizer cannot place its shadow memory under the wide address randomisation of recent kernels.
BUILDS = {
    "address": (["cc", "-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"], [], "portable"),
    "thread": (["cc", "-Og", "-fsanitize=thread"], ["setarch", platform.machine(), "-R"], "portable"),
    "arm": (["aarch64-linux-gnu-gcc", "-O1", "-static"], ["qemu-aarch64"], "neon"),
}


@pytest.fixture(scope="module", params=BUILDS)
def build(request, tmp_path_factory):
    compiler, runner, kernel = BUILDS[request.param]
    for program in (compiler[0], *runner[:1]):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    folder, compile_c = tmp_path_factory.mktemp("kernel"), [*compiler, "-Wall", "-Werror", "-pthread", f"-I{KERNELS}"]
    subprocess.run([*compile_c, "-c", KERNELS / "copy.c", "-o", folder / "copy.o"], check=True)
    for name in ("driver", "fuzz_object", "fuzz_packing", "fuzz_wire"):
        source = Path(__file__).with_name(f"{name}.c")
        subprocess.run([*compile_c, source, folder / "copy.o", "-o", folder / name], check=True)
    return runner, folder, kernel


def memory_and_geometry(layout):
    geometry = layout._geometry
    memory = torch.empty(0, dtype=torch.uint8).set_(layout.view(0).untyped_storage()).numpy()
    return memory, Geometry(layout.config, geometry.starts - memory.ctypes.data, geometry.strides)


def large(head_dim):
    config = LayoutConfig(2, 6, 2, 16, 2 * head_dim, torch.float16, 2)
    return tuple(LayoutSpec(config, f"block outer {order} dim", "system") for order in ("page head", "head page"))


@given(pair=layout_pairs(["system"], ["system"]))
@example(pair=large(512))
@example(pair=large(1031))
@settings(max_examples=15)
def test_every_kernel_stays_in_bounds_and_matches_the_oracle(build, pair):
    runner, folder, must_run = build
    src, dst = (spec.build() for spec in pair)
    fill(src, Seeded(1))
    (src_memory, src_geometry), (dst_memory, dst_geometry) = memory_and_geometry(src), memory_and_geometry(dst)
    plan = plan_blocks(src_geometry, dst_geometry, Region.of(src.config), Mode.COPY_AND_DIGEST)
    ids = np.arange(src.config.num_blocks)
    sizes = np.array([len(plan.boxes), len(ids), plan.num_parts, plan.mode | STREAM, len(src_memory), len(dst_memory)])
    call = b"".join(array.tobytes() for array in (sizes, plan.boxes, ids, ids[::-1], src_memory))

    done = subprocess.run([*runner, folder / "driver"], input=call, capture_output=True)

    assert (done.returncode, done.stderr.decode()) == (0, "")
    result = [("name", "S16"), ("dst", "u1", dst_memory.shape), ("parts", "<u8", (len(ids), plan.num_parts, 2))]
    results = np.frombuffer(done.stdout, result)
    assert must_run.encode() in results["name"]
    for _, landed, parts in results:
        dst_memory[:] = landed
        assert torch.equal(contents(dst), contents(src).flip(0))
        assert [f"{a:016x}{b:016x}" for a, b in parts.sum(axis=1)] == [digest_of(block) for block in contents(src)]


@pytest.mark.parametrize("head_dim", [64, 333])
def test_every_kernel_packs_alike_and_its_decoder_survives_any_bytes(build, head_dim):
    runner, folder, must_run = build
    config = LayoutConfig(1, 3, 2, 8, head_dim, torch.bfloat16)
    blocks = [as_bytes(values(kind, (3, 2, 8, 1, head_dim))) for kind in KINDS]
    wanted = [packed_block(block) for block in blocks]
    geometry, step = Geometry.packed(config), max(map(len, wanted))
    plan, whole = (plan_blocks(geometry, geometry, Region.of(config), m) for m in (Mode.COPY_AND_DIGEST, Mode.COPY))
    sizes = np.array([len(blocks), 3, config.layer_bytes, step - 3 * body_bytes(config), 200])
    call = b"".join(array.tobytes() for array in (sizes, plan.boxes, whole.boxes, torch.stack(blocks).numpy()))

    done = subprocess.run([*runner, folder / "fuzz_packing"], input=call, capture_output=True)

    assert (done.returncode, done.stderr.decode()) == (0, "")
    results = np.frombuffer(done.stdout, [("name", "S16"), ("packed", "u1", len(blocks) * step), ("unnoticed", "<i8")])
    assert must_run.encode() in results["name"]
    for _, packed, unnoticed in results:
        assert (packed.tobytes(), unnoticed) == (b"".join(block.ljust(step, b"\0") for block in wanted), 0)


def test_every_kernel_makes_the_same_stream_and_its_decoder_survives_any_bytes(build):
    runner, folder, must_run = build
    boxes = boxes_of([*((kind, 5000) for kind in KINDS[:6]), ("normal", 77), ("random bits", 1024), ("normal", 4096)])
    stream, sizes = stream_of(boxes)[0], np.array([len(boxes), sum(map(len, boxes)), 300])
    arrays = sizes, end_to_end(boxes, Mode.COPY_AND_DIGEST).boxes, torch.cat(boxes).numpy()

    done = subprocess.run(
        [*runner, folder / "fuzz_wire"], input=b"".join(a.tobytes() for a in arrays), capture_output=True
    )

    assert (done.returncode, done.stderr.decode()) == (0, "")
    results = np.frombuffer(done.stdout, [("name", "S16"), ("unnoticed", "<i8"), ("stream", "u1", len(stream))])
    assert must_run.encode() in results["name"]
    assert all((unnoticed, made.tobytes()) == (0, stream) for _, unnoticed, made in results)


@pytest.mark.parametrize("packable", [True, False])
def test_every_kernel_reads_an_object_through_short_reads_and_survives_any_bytes(
    build, tmp_path, monkeypatch, packable
):
    runner, folder, must_run = build
    calls, read_object, prompt = [], _host.read_object, rig.prompt(1, 3)
    monkeypatch.setattr(_host, "read_object", lambda *call: calls.append(call) or read_object(*call))
    rig.set_patience(60, monkeypatch.setattr)
    monkeypatch.setattr(rig, "ORDERS", ["block outer page head dim"])
    with rig.Replica(tmp_path, blocks=3, packable=packable) as replica:
        replica.cache._chain.tiers[0]._client.step_bytes = 2 * rig.BLOCK_BYTES
        assert replica.put(prompt) == replica.get(prompt) == 3
    ((boxes, parts, _, _, source, tags, salts, *_),), (stored,) = calls, rig.objects(tmp_path)
    boxes, source = np.frombuffer(boxes, BOX).copy(), np.frombuffer(source, np.int64).copy()
    boxes["dst"], boxes["dst_step"] = np.arange(rig.LAYERS) * rig.BLOCK_BYTES // rig.LAYERS, rig.BLOCK_BYTES
    source[SlotSource._fields.index("touching")] = 0
    sizes = np.array([rig.LAYERS, parts, 3, rig.BLOCK_BYTES, stored.stat().st_size, 60])
    call = b"".join(array.tobytes() for array in (sizes, source, boxes, np.arange(3))) + tags + salts

    done = subprocess.run([*runner, folder / "fuzz_object"], input=call + stored.read_bytes(), capture_output=True)

    assert (done.returncode, done.stderr.decode()) == (0, "")
    results = np.frombuffer(done.stdout, [("name", "S16"), ("blocks", "u1", 3 * rig.BLOCK_BYTES), ("unnoticed", "<i8")])
    assert must_run.encode() in results["name"]
    wanted = rig.values(prompt, packable=packable).numpy().tobytes()
    assert all((blocks.tobytes(), unnoticed) == (wanted, 0) for _, blocks, unnoticed in results)
