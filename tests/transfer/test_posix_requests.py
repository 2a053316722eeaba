"""Merging disk requests moves the same bytes between the same places."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from blockmgr.transfer.backends import posix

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
