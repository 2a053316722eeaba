"""The planner against torch's own slicing. The shards are in this process, so a kernel run stands for the reads."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blockmgr import ConfigError, RefitError
from blockmgr.transfer.plan import Mode
from blockmgr.weights import LocalShard, Shard, ShardedTensor, ShardTable, Source
from blockmgr.weights.catalog import Catalog
from blockmgr.weights.passes import Pass
from blockmgr.weights.receive.installer import Installer
from blockmgr.weights.receive.live import LiveWeights
from blockmgr.weights.receive.planner import plan_refit


@pytest.fixture(autouse=True)
def no_modules(monkeypatch):
    """Looking for modules that use a view takes a pass over the heap, for each of hundreds of examples."""
    monkeypatch.setattr("blockmgr.weights.receive.modules._all_modules", list)


class Published:
    """`boxes[name]` has one (offset, shape) for each rank."""

    def __init__(self, tensors, boxes=None):
        boxes = boxes or {name: [((0,) * tensor.dim(), tuple(tensor.shape))] for name, tensor in tensors.items()}
        self.held, tables = [], []
        for rank in range(max(map(len, boxes.values()))):
            entries = []
            for name, tensor in tensors.items():
                offset, shape = boxes[name][rank % len(boxes[name])]
                self.held.append(tensor[region(offset, shape)].contiguous().clone())
                shard = Shard("a", -1, self.held[-1].data_ptr(), offset, shape)
                entries.append(ShardedTensor(name, str(tensor.dtype), tensor.itemsize, tuple(tensor.shape), (shard,)))
            tables.append(ShardTable(tuple(entries)))
        self.catalog = Catalog(tables, [f"rank {rank}" for rank in range(len(tables))])

    def pull(self, destination):
        return Pass(destination.moves, destination.devices, Mode.COPY_AND_DIGEST).run()

    def into(self, tensors, mapping=None, partial=False):
        self.catalog.check_cover()
        live = LiveWeights(tensors, mapping)
        plan = plan_refit(self.catalog, live, partial)
        Installer(plan, live).ready(self, eager=False)[0]()
        assert live.damaged() == []
        return plan


def region(offset, shape):
    return tuple(slice(at, at + size) for at, size in zip(offset, shape, strict=True))


@st.composite
def tilings(draw, offset, shape, depth=3):
    """Cut a box in two along any axis, again and again. Parts may be empty."""
    if not shape or not depth or not draw(st.integers(0, 3)):
        return [(offset, shape)]
    axis = draw(st.integers(0, len(shape) - 1))
    cut = draw(st.integers(0, shape[axis]))

    def put(values, value):
        return (*values[:axis], value, *values[axis + 1 :])

    rest = tilings(put(offset, offset[axis] + cut), put(shape, shape[axis] - cut), depth - 1)
    return draw(tilings(offset, put(shape, cut), depth - 1)) + draw(rest)


@st.composite
def expressions(draw, tensors, depth=3):
    """A Source, and its value by torch."""
    if not depth:
        name = draw(st.sampled_from(sorted(tensors)))
        return Source(name), tensors[name]
    source, value = draw(expressions(tensors, depth - 1))
    step = draw(
        st.sampled_from(["cat", "stack", "narrow", "shard", "select", "transpose"] if value.dim() else ["stack"])
    )
    dim = draw(st.integers(-value.dim(), max(value.dim() - 1, 0)))
    if step in ("cat", "stack"):
        other = next(((Source(name), t) for name, t in tensors.items() if t.shape == value.shape), (source, value))
        return getattr(Source, step)([source, other[0]], dim), getattr(torch, step)([value, other[1]], dim)
    size = value.shape[dim]
    if step == "narrow":
        start = draw(st.integers(0, size))
        length = draw(st.integers(0, size - start))
        return source.narrow(dim, start, length), value.narrow(dim, start, length)
    if step == "shard":
        rank, chunks = draw(st.integers(0, 2)), value.chunk(3, dim)
        return source.shard(dim, rank, 3), chunks[rank] if rank < len(chunks) else value.narrow(dim, 0, 0)
    if step == "select" and size:
        index = draw(st.integers(-size, size - 1))
        return source.select(dim, index), value.select(dim, index)
    return source.transpose(dim, 0), value.transpose(dim, 0)


@settings(max_examples=200)
@given(st.data())
def test_any_mapping_from_any_shards_gives_what_torch_gives(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 7), max_size=3)))
    dtype = data.draw(st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.int64]))
    tensors = {name: torch.randint(1, 200, shape).to(dtype) for name in "ab"}
    published = Published(tensors, {name: data.draw(tilings((0,) * len(shape), shape)) for name in tensors})
    source, value = data.draw(expressions(tensors, data.draw(st.integers(0, 4))))
    offset, size = data.draw(st.sampled_from(data.draw(tilings((0,) * value.dim(), tuple(value.shape), 1))))
    # Inside a larger tensor with its axes reversed, so that a stray write or a wrong stride shows.
    room = torch.zeros([each + 2 for each in reversed(size)], dtype=dtype).permute(list(reversed(range(len(size)))))
    inner, expected = region([1] * len(size), size), torch.zeros_like(room)
    expected[inner] = value[region(offset, size)]

    plan = published.into({"t": LocalShard(room[inner], offset, value.shape)}, {"t": source})

    assert torch.equal(room, expected)
    assert plan.sizes.sum() == room[inner].nbytes


@settings(max_examples=200)
@given(st.data())
def test_gaps_and_overlaps_are_found_exactly(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)))
    boxes = data.draw(tilings((0,) * len(shape), shape))
    at = data.draw(st.integers(0, len(boxes) - 1))
    moved = tuple(data.draw(st.integers(0, whole - size)) for whole, size in zip(shape, boxes[at][1], strict=True))
    boxes[at] = (moved, boxes[at][1])
    counts = np.zeros(shape, int)
    for box in set(boxes):
        counts[region(*box)] += 1
    catalog = Published({"w": torch.zeros(shape)}, {"w": boxes}).catalog
    if (counts == 1).all():
        catalog.check_cover()
    else:
        with pytest.raises(RefitError, match=r"shards of 'w' .*(gap|overlap)"):
            catalog.check_cover()


def test_reads_are_spread_over_replicas():
    tensors = {f"w{index}": torch.randn(8 + index, 4) for index in range(30)}
    halves = {name: [((0, 2 * (rank % 2)), (len(t), 2)) for rank in range(6)] for name, t in tensors.items()}
    plan = Published(tensors, halves).into({name: torch.zeros_like(tensor) for name, tensor in tensors.items()})
    loads = [plan.sizes[rows].sum() for rows in plan.by_owner.values()]
    assert len(loads) == 6
    assert max(loads) < 1.15 * min(loads)


def test_a_hook_sets_a_weight_and_its_scale():
    def quantise(weight):
        scale = weight.abs().max() / 448
        return (weight / scale).to(torch.float8_e4m3fn), scale

    tensors = {name: torch.randn(6, 4) for name in ("gate", "up")}
    live = {"scale": torch.zeros(()), "w": torch.zeros(6, 4, dtype=torch.float8_e4m3fn)}
    fused = Source.cat(Source(name).shard(0, 1, 2) for name in tensors)
    Published(tensors).into(live, {"w": fused.apply(quantise, also=["scale"])})
    weight, scale = quantise(torch.cat([tensors["gate"][3:], tensors["up"][3:]]))
    assert torch.equal(live["w"].view(torch.uint8), weight.view(torch.uint8))
    assert live["scale"] == scale


def test_wide_floats_are_cast():
    for old, new in itertools.permutations([torch.float32, torch.bfloat16], 2):
        value, live = torch.randn(5, 3).to(old), torch.zeros(2, 3, dtype=new)
        Published({"w": value}).into({"w": LocalShard(live, (3, 0), (5, 3))})
        assert torch.equal(live, value[3:].to(new))


def test_a_tied_tensor_needs_only_one_of_its_names():
    value, live = torch.randn(4, 2), torch.zeros(4, 2)
    plan = Published({"embed": value}).into({"head": live, "embed": live.detach()})
    assert torch.equal(live, value)
    assert plan.sizes.sum() == value.nbytes


@pytest.mark.parametrize(
    ("live", "mapping", "partial", "complaint"),
    [
        (
            {"model.q.weight": torch.zeros(4, 2)},
            None,
            False,
            r"nobody published 'model.q.weight'.*closest .* 'q.weight'",
        ),
        ({"qk": torch.zeros(8, 2)}, {"qk": Source.cat(["q.weight", "k"])}, True, "nobody published 'k', which 'qk'"),
        ({"q.weight": torch.zeros(2, 2)}, None, False, r"'q.weight' has shape \(2, 2\) here.*\(4, 2\)"),
        ({"q.weight": torch.zeros(4, 2, dtype=torch.float8_e4m3fn)}, None, False, "Source.apply"),
        ({"x": torch.zeros(4, 2)}, {"x": Source("q.weight").narrow(0, 3, 4)}, False, "mapping of 'x'.*outside"),
        ({"x": torch.zeros(4, 2)}, {"x": Source("q.weight").shard(2, 0, 1)}, False, "no axis 2"),
        ({"x": torch.zeros(6, 2)}, {"x": Source.cat(["q.weight", Source("q.weight").transpose()])}, False, "join"),
        ({"x": torch.zeros(4, 2)}, {"x": Source("q.weight").apply(torch.t)}, False, r"hook returned .*\(2, 4\)"),
        ({"x": torch.zeros(1, 2).expand(4, 2)}, {"x": "q.weight"}, False, "expanded"),
    ],
)
def test_what_cannot_be_filled_is_named(live, mapping, partial, complaint):
    with pytest.raises(RefitError, match=complaint):
        Published({"q.weight": torch.randn(4, 2)}).into(live, mapping, partial)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Source(3),
        lambda: Source.cat("q"),
        lambda: Source("q").shard(0, 2, 2),
        lambda: Source("q").narrow(0, 1.5, 2),
        lambda: Source("q").apply(abs).transpose(),
        lambda: LiveWeights({"w": torch.zeros(1)}, {"typo": "w"}),
        lambda: LiveWeights({"w": torch.zeros(1)}, {"w": Source("w").apply(abs, also=["typo"])}),
    ],
)
def test_a_bad_mapping_is_refused_when_it_is_made(mistake):
    with pytest.raises(ConfigError):
        mistake()
