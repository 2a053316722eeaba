"""Merging and batching disk requests moves the same bytes between the same places."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockmgr import LayoutConfig
from blockmgr.layouts.file import BlockFile
from blockmgr.transfer.backends import posix
from blockmgr.transfer.staging import StagingPool
from tests.stalls import intercept_disk

UNIT = 4096
gaps = st.sampled_from([0, 0, 0, 1])


@given(st.lists(st.tuples(gaps, gaps, st.integers(0, 5)), min_size=1, max_size=12))
def test_merged_requests_cover_what_the_originals_did(tmp_path, requests):
    memory_gaps, file_gaps, sizes = np.array(requests).T * UNIT
    at, offsets = (np.cumsum(gap + sizes) - sizes for gap in (memory_gaps, file_gaps))
    file = BlockFile(tmp_path / "blocks", LayoutConfig(72, 1, 1, 1, 8, torch.uint8))
    stored = np.random.default_rng(0).integers(1, 256, 72 * UNIT, np.uint8)
    with open(file.path, "r+b") as opened:
        opened.seek(4096)
        opened.write(stored)
    buffer, wanted = StagingPool(72 * UNIT).try_take(72 * UNIT), np.zeros(72 * UNIT, np.uint8)
    posix.transfer(file, buffer, at, offsets + 4096, sizes, write=False)
    for start, offset, size in zip(at, offsets, sizes, strict=True):
        wanted[start : start + size] = stored[offset : offset + size]
    assert np.array_equal(buffer.array, wanted)


def test_neighbours_merge_up_to_two_huge_pages(tmp_path, monkeypatch):
    file = BlockFile(tmp_path / "blocks", LayoutConfig(1, 1, 1, 1, 9 << 20, torch.uint8))
    buffer, at, seen = StagingPool(9 << 20).try_take(9 << 20), np.arange(9) << 20, []
    intercept_disk(monkeypatch, lambda request: seen.extend(len(span) >> 20 for span in request.spans))
    posix.transfer(file, buffer, at, at + 4096, np.full(9, 1 << 20), write=False)
    assert seen == [4, 4, 1]


def test_more_requests_than_an_agent_holds_all_land(tmp_path):
    count = 2 * 4096 + 3
    config = LayoutConfig(count, 1, 1, 1, 8, torch.uint8)
    buffer = StagingPool(count * 4096).try_take(count * 4096)
    buffer.array.view(np.uint32)[:] = np.arange(count * 1024)
    at = np.arange(count) * 4096
    file = BlockFile(tmp_path / "blocks", config)
    posix.transfer(file, buffer, at, file.shape.file_bytes - 4096 - at, np.full(count, 4096), write=True)
    stored = np.fromfile(tmp_path / "blocks", np.uint8, offset=4096).reshape(count, 4096)
    assert np.array_equal(stored[::-1].ravel(), buffer.array)
