"""Merging and batching disk requests moves the same bytes between the same places."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockmgr import LayoutConfig
from blockmgr.layouts.file import BlockFile
from blockmgr.transfer.backends import posix
from blockmgr.transfer.staging import StagingPool

UNIT = 512 << 10
gaps = st.sampled_from([0, 0, 0, 1])


def unit_by_unit(at, offsets, sizes):
    return [(a + n, o + n) for a, o, size in zip(at, offsets, sizes, strict=True) for n in range(0, size, UNIT)]


@given(st.lists(st.tuples(gaps, gaps, st.integers(1, 5)), min_size=1, max_size=12))
def test_merged_requests_cover_what_the_originals_did(requests):
    memory_gaps, file_gaps, sizes = np.array(requests).T * UNIT
    at, offsets = (np.cumsum(gap + sizes) - sizes for gap in (memory_gaps, file_gaps))
    assert unit_by_unit(*posix._merged(at, offsets, sizes)) == unit_by_unit(at, offsets, sizes)


def test_neighbours_merge_up_to_a_huge_page():
    at = np.arange(9) * UNIT
    assert posix._merged(at, at + 4096, np.full(9, UNIT))[2].tolist() == [4 * UNIT, 4 * UNIT, UNIT]


def test_more_requests_than_an_agent_holds_all_land(tmp_path):
    count = 2 * posix.MAX_REQUESTS + 3
    config = LayoutConfig(count, 1, 1, 1, 8, torch.uint8)
    buffer = StagingPool(count * 4096).try_take(count * 4096)
    buffer.array.view(np.uint32)[:] = np.arange(count * 1024)
    at = np.arange(count) * 4096
    file = BlockFile(tmp_path / "blocks", config)
    posix.transfer(file, buffer, at, file.shape.file_bytes - 4096 - at, np.full(count, 4096), write=True)
    stored = np.fromfile(tmp_path / "blocks", np.uint8, offset=4096).reshape(count, 4096)
    assert np.array_equal(stored[::-1].ravel(), buffer.array)
