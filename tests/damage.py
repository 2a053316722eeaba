"""Damage to a disk tier, done with no knowledge of its format but that blocks are most of it."""

import numpy as np


def block_files(directory):
    files = [path for path in directory.rglob("*") if path.is_file()]
    largest = max(path.stat().st_size for path in files)
    return [path for path in files if path.stat().st_size > largest // 4]


def flip_a_bit(path, fraction=0.5):
    """In the byte that lies this far through those that are not zero."""
    data = np.memmap(path, np.uint8, "r+")
    used = np.flatnonzero(data)
    data[used[int(len(used) * fraction)]] ^= 1
    data.flush()


def flip_bits_throughout(path):
    """In every 4 KiB after the header."""
    data = np.memmap(path, np.uint8, "r+")
    data[6000::4096] ^= 1
    data.flush()
