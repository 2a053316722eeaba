"""What every block and weight must hold. It shares no code with what it checks: only hashlib and NumPy."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from random import Random
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Words: TypeAlias = NDArray[np.int16]

AXES = ("block", "layer", "outer", "page", "head", "dim")


class Violation(Exception):
    """The product broke a promise."""


def require(kept: object, promise: str) -> None:
    if not kept:
        raise Violation(promise)


def noise(shape: Sequence[int], *name: object) -> Words:
    """The words that this name stands for, in every process."""
    seed, count = int.from_bytes(hashlib.sha256(repr(name).encode()).digest(), "little"), math.prod(shape)
    return np.random.PCG64(seed).random_raw(-(-count // 4)).view(np.int16)[:count].reshape(shape)


def compare(found: Words, due: Words, what: str) -> None:
    if not np.array_equal(found, due):
        wrong = np.argwhere(found != due)
        first = tuple(wrong[0].tolist())
        raise Violation(f"wrong bytes in {what}: {len(wrong):,} of {due.size:,} words differ, the first at {first}")


def flip(words: Words, rng: Random) -> None:
    words[tuple(rng.randrange(size) for size in words.shape)] ^= 1 << rng.randrange(15)


def weight(shape: Sequence[int], name: object, version: object) -> Words:
    """Versions differ in one word of a hundred, as after a training step, so that deltas are worth sending."""
    words = noise(shape, name)
    changed = words.reshape(-1)[::100]
    changed[:] = noise(changed.shape, name, version)
    return words


class OracleBlocks:
    """Memory for the product to work on, in any axis `order`, and a record of what each block must hold."""

    def __init__(self, count: int, shape: Sequence[int], order: str) -> None:
        sizes = dict(zip(AXES, (count, *shape), strict=True))
        axes = order.split()
        self.order = order
        self.memory: Words = np.zeros([sizes[axis] for axis in axes], np.int16)
        self.live: Words = self.memory.transpose([axes.index(axis) for axis in AXES])
        self._due = np.zeros_like(self.live)

    def write(self, ids: Iterable[int], contents: Iterable[Words]) -> None:
        for block, words in zip(ids, contents, strict=True):
            self.live[block] = self._due[block] = words

    def scrub(self, ids: Sequence[int], rng: Random) -> None:
        """Give blocks new contents, so that a copy that did nothing shows, and so does a write that comes late."""
        self.live[ids] = self._due[ids] = rng.randrange(1 << 15)

    def arrived(self, ids: Iterable[int], contents: Iterable[Words], what: str) -> None:
        for position, (block, words) in enumerate(zip(ids, contents, strict=True)):
            compare(self.live[block], words, f"block {position} of {what}")
            self._due[block] = words

    def untouched(self, ids: range, what: str) -> None:
        part = slice(ids.start, ids.stop)
        compare(self.live[part], self._due[part], f"blocks that {what} should have left alone")
