import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockmgr.errors import ConfigError
from blockmgr.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("size", "spellings"),
    [
        (8 << 30, ["8GiB", " 8 gib\r\n", "8Gi", "8\u00a0GiB", "8192MiB", "8_589_934_592", 8 << 30, np.int64(8 << 30)]),
        (8 * 10**9, ["8 gb", "8GB", "8G", "+8g", "8e9", "0.008 TB", "8000000000 bytes", 8e9]),
        (512, [".5KiB", "512 B", "512.0"]),
        (1126, ["1.1KiB"]),
        (0, ["0", 0, "0 GB"]),
    ],
)
def test_sizes_are_read_as_people_type_them(size, spellings):
    assert [parse_size(text) for text in spellings] == [size] * len(spellings)


@pytest.mark.parametrize(
    "value",
    ["", "GB", "-1GB", -1, "1,5 GB", "8 gigs", "8 G B", "1.5", 0.5, True, None, "nan", 1e999, "1e99", "9" * 9999],
)
def test_anything_else_is_refused_by_the_options_name(value):
    with pytest.raises(ConfigError, match=r"^host_bytes is"):
        parse_size(value, "host_bytes")


@given(st.integers(0, 1 << 60))
def test_a_printed_size_reads_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.006)
