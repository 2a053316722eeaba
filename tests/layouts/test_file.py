import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockmgr import FormatError, LayoutConfig, LayoutError, PhysicalLayout, StorageError
from blockmgr.layouts.file import FileShape, decode_header
from blockmgr.transfer.testing import Seeded, checksum, fill

CONFIG = LayoutConfig(4, 2, 2, 4, 16, torch.float16, 2)


def disk(path, **changes):
    return PhysicalLayout.builder(dataclasses.replace(CONFIG, **changes)).fully_contiguous().allocate_disk(path).build()


def test_a_file_is_preallocated_private_kept_and_reopened(tmp_path):
    path = tmp_path / "new dir" / "blöcks"
    first = disk(path)
    fill(first, Seeded(1))
    first.flush()
    first.close()
    status = path.stat()
    assert status.st_blocks * 512 >= status.st_size == FileShape(CONFIG).file_bytes
    assert status.st_mode & 0o777 == 0o600
    assert checksum(disk(str(path), total_layers=2)) == checksum(first)
    assert decode_header(path.read_bytes(), str(path))[0].config.block_bytes == CONFIG.block_bytes


@pytest.mark.parametrize("change", [{"num_blocks": 5}, {"dtype": torch.bfloat16}, {"num_heads": 4}, {"total_heads": 4}])
def test_another_config_is_refused_by_field_and_nothing_is_lost(tmp_path, change):
    disk(tmp_path / "f")
    before = (tmp_path / "f").read_bytes()
    with pytest.raises(LayoutError, match=next(iter(change))):
        disk(tmp_path / "f", **change)
    assert (tmp_path / "f").read_bytes() == before


@given(at=st.integers(0, 4095) | st.integers(0, 250), bit=st.integers(0, 7))
def test_any_damage_to_the_header_is_refused_and_left_alone(tmp_path, at, bit):
    path = tmp_path / "f"
    disk(path)
    whole = path.read_bytes()
    damaged = whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :]
    path.write_bytes(damaged)
    with pytest.raises(FormatError):
        disk(path)
    assert path.read_bytes() == damaged
    path.write_bytes(whole)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "f").write_bytes(b"blockmgr-blocks\n\x03".ljust(8192, b"\0"))
    with pytest.raises(FormatError, match=r"format 3 .* upgrade"):
        disk(tmp_path / "f")


@pytest.mark.parametrize("size", [100, 4096, FileShape(CONFIG).file_bytes - 1])
def test_a_truncated_file(tmp_path, size):
    disk(tmp_path / "f")
    os.truncate(tmp_path / "f", size)
    with pytest.raises(StorageError, match="truncated"):
        disk(tmp_path / "f")


def test_what_is_not_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe", tmp_path / "pipe" / "f"):
        with pytest.raises(StorageError):
            disk(path)
    for path in ("", None, 3, "a\0b"):
        with pytest.raises(LayoutError):
            disk(path)


def test_an_interrupted_creation_is_finished_by_the_next_open(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "posix_fallocate", interrupt)
        disk(tmp_path / "f")
    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(disk, [tmp_path / "f"] * 4))) == 4
    assert (tmp_path / "f").stat().st_size == FileShape(CONFIG).file_bytes
