import dataclasses
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given

from blockmgr import CapacityError, LayoutConfig, LayoutError, PhysicalLayout
from blockmgr.transfer.testing.strategies import orders

CONFIG = LayoutConfig(
    num_blocks=6, num_layers=3, outer_dim=2, page_size=4, inner_dim=35, dtype=torch.int32, num_heads=5
)
SIZES = {"block": 6, "layer": 3, "outer": 2, "page": 4, "head": 5, "dim": 7}
BUILDER = PhysicalLayout.builder(CONFIG)


def numbered(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.int32).view(shape)


@pytest.mark.parametrize(
    "change",
    [
        {"num_blocks": 0},
        {"num_layers": -1},
        {"page_size": 4.0},
        {"outer_dim": True},
        {"inner_dim": None},
        {"num_heads": 4},
        {"dtype": "float16"},
        {"first_layer": 1},
        {"first_head": 1, "total_heads": 5},
        {"total_layers": 0},
    ],
)
def test_a_bad_config_names_its_field(change):
    with pytest.raises(LayoutError, match=next(iter(change))):
        dataclasses.replace(CONFIG, **change)


def test_sizes():
    config = dataclasses.replace(CONFIG, num_blocks=np.int64(6))
    assert (config.head_dim, config.layer_bytes, config.block_bytes, config.nbytes) == (7, 1120, 3360, 20160)
    with pytest.raises(LayoutError, match="more than"):
        dataclasses.replace(CONFIG, num_blocks=2**60)
    with pytest.raises(CapacityError):
        PhysicalLayout.builder(
            dataclasses.replace(CONFIG, num_blocks=2**40)
        ).fully_contiguous().allocate_system().build()


@given(orders())
def test_wrap_shares_memory_and_views_it_in_the_logical_order(order):
    axes = order.split() if "layer" in order else ["layer", *order.split()]
    memory = numbered(*(SIZES[axis] for axis in axes))
    shaped = BUILDER.fully_contiguous(order) if "layer" in order else BUILDER.layer_separate(order)
    wrapped = shaped.wrap(memory if "layer" in order else list(memory)).build()
    allocated = shaped.allocate_system().build()
    memory += 1
    for layer in range(3):
        assert torch.equal(wrapped.view(layer), memory.permute([axes.index(axis) for axis in SIZES])[:, layer])
        assert allocated.view(layer).stride() == wrapped.view(layer).stride()
        assert not allocated.view(layer).any()


@pytest.mark.parametrize("shape", [(6, 2, 4, 35), (6, 280), (1680,), (6, 1, 8, 5, 7)])
def test_neighbouring_axes_may_be_joined(shape):
    layout = BUILDER.layer_separate().wrap([numbered(*shape) for _ in range(3)]).build()
    assert torch.equal(layout.view(2), numbered(6, 2, 4, 5, 7))


def test_padded_pages_are_followed():
    pages = [numbered(6, 300) for _ in range(3)]
    layout = BUILDER.layer_separate().wrap([page[:, :280] for page in pages]).build()
    assert layout.view(1)[2, 0, 0, 0, 0] == 600


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([numbered(2, 6, 4, 5, 7) for _ in range(3)], "check the order"),
        ([numbered(6, 2, 5, 4, 7) for _ in range(3)], "check the order"),
        ([numbered(6, 300) for _ in range(3)], "padding"),
        ([numbered(6, 280) for _ in range(2)], "2 tensors for 3 layers"),
        ([numbered(6, 280).float() for _ in range(3)], "torch.float32"),
        ([numbered(6, 280)] * 3, "layers 0 and 1 share memory"),
        ([numbered(1, 280).expand(6, -1) for _ in range(3)], "parts of layer 0 share memory"),
        ([numbered(6, 280).to("meta") for _ in range(3)], "meta"),
        ([np.zeros((6, 280), np.int32)] * 3, "ndarray"),
        ({"layer.0": numbered(6, 280)}, "dict"),
    ],
)
def test_wrap_refuses(tensors, message):
    with pytest.raises(LayoutError, match=message):
        BUILDER.layer_separate().wrap(tensors)


@pytest.mark.parametrize("order", ["block outer page head", "block block outer page head dim", "NHD", None])
def test_a_bad_order_lists_the_axes(order):
    with pytest.raises(LayoutError, match="block outer page head dim"):
        BUILDER.layer_separate(order)


def test_a_view_is_of_a_held_layer_in_memory(tmp_path):
    shaped = PhysicalLayout.builder(dataclasses.replace(CONFIG, first_layer=4, total_layers=9)).layer_separate()
    assert shaped.allocate_system().build().view(6).shape == (6, 2, 4, 5, 7)
    with pytest.raises(LayoutError, match="holds 4 to 6"):
        shaped.allocate_system().build().view(0)
    with pytest.raises(LayoutError, match="no tensors"):
        shaped.allocate_disk(tmp_path / "f").build().view(4)


def test_pinned_memory_has_its_exact_size_and_says_whether_it_is_locked():
    config = LayoutConfig(65, 1, 1, 1, 1 << 20, torch.uint8)
    before = psutil.Process().memory_info().rss
    layout = PhysicalLayout.builder(config).fully_contiguous().allocate_pinned().build()
    view = layout.view(0).fill_(1)
    assert view.untyped_storage().nbytes() == 65 << 20
    assert torch.cuda.is_available() or psutil.Process().memory_info().rss - before < 80 << 20
    assert layout.page_locked == torch.cuda.is_available() == ("not page-locked" not in repr(layout))
    del layout
    assert view.all()


def test_the_type_checker_allows_only_the_next_step(tmp_path):
    program = """\
        from blockmgr import LayoutConfig, PhysicalLayout, TransferEngine

        def use(config: LayoutConfig, engine: TransferEngine) -> None:
            layout = PhysicalLayout.builder(config).fully_contiguous().allocate_system().build()
            PhysicalLayout.builder(config).allocate_system()  # no shape
            PhysicalLayout.builder(config).fully_contiguous().build()  # no memory
            PhysicalLayout.builder(config).fully_contiguous().layer_separate()  # two shapes
            engine.copy(layout, [0], PhysicalLayout.builder(config).layer_separate().allocate_pinned(), [0])  # unbuilt
            engine.copy(layout, [0], layout, [1]).wait().digests
    """
    (tmp_path / "user.py").write_text(textwrap.dedent(program))
    command = [sys.executable, "-m", "mypy", tmp_path / "user.py"]
    report = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout
    assert re.findall(r"user\.py:(\d+): error", report) == ["5", "6", "7", "8"]


def test_without_a_head_count_the_page_must_still_be_in_its_place():
    shaped = PhysicalLayout.builder(LayoutConfig(3, 1, 2, 4, 8 * 5, torch.int32)).layer_separate()
    assert shaped.wrap([numbered(3, 2, 4, 8, 5)]).build().view(0).shape == (3, 2, 4, 1, 40)
    with pytest.raises(LayoutError, match="check the order"):
        shaped.wrap([numbered(3, 2, 8, 4, 5)])
