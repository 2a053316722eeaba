"""Digests as values. docs/formats.md defines the digest; the kernels compute it."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import overload

import numpy as np

from blockmgr.errors import ConfigError
from blockmgr.transfer.plan import Parts
from blockmgr.transfer.region import Region

_LANE = (1 << 64) - 1

_memcmp = ctypes.PyDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def same_parts(one: Parts, other: Parts) -> bool:
    """Unlike a comparison of arrays this keeps the GIL, which a busy thread would not give back for 5 ms."""
    one, other = np.ascontiguousarray(one), np.ascontiguousarray(other)
    return one.nbytes == other.nbytes and not _memcmp(one.ctypes.data, other.ctypes.data, one.nbytes)


class Digest:
    """128 bits that depend on every byte and its logical position. The digests of a partition add up to the whole's.

    It detects faults, missing a random one with a chance of about 2^-64. It is no defence against an attacker.
    """

    __slots__ = ("_lanes",)

    def __init__(self, first: int = 0, second: int = 0) -> None:
        self._lanes = (int(first) & _LANE, int(second) & _LANE)

    def __add__(self, other: Digest) -> Digest:
        if not isinstance(other, Digest):
            return NotImplemented
        return Digest(self._lanes[0] + other._lanes[0], self._lanes[1] + other._lanes[1])

    def __radd__(self, zero: int) -> Digest:
        """For `sum`, which starts from 0."""
        return self if zero == 0 else NotImplemented

    def __eq__(self, other: object) -> bool:
        return self._lanes == other._lanes if isinstance(other, Digest) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._lanes)

    def hex(self) -> str:
        """32 hexadecimal digits, which stay valid in later releases."""
        return f"{self._lanes[0]:016x}{self._lanes[1]:016x}"

    __str__ = hex

    @staticmethod
    def fromhex(text: str) -> Digest:
        """The digest that `hex` spelt."""
        if not isinstance(text, str) or len(text) != 32 or text.strip("0123456789abcdefABCDEF"):
            raise ConfigError(f"{text!r:.80} is not a digest, which is 32 hexadecimal digits")
        return Digest(int(text[:16], 16), int(text[16:], 16))

    def __repr__(self) -> str:
        return f"Digest.fromhex({self.hex()!r})"


class BlockDigest(Digest):
    """The digest of one block, which also knows its parts [layer, head, 2] and so can check any of them alone."""

    __slots__ = ("_parts", "_region")

    def __init__(self, parts: Parts, region: Region) -> None:
        super().__init__(*parts.sum(axis=(0, 1)))
        self._parts = parts
        self._region = region


class BlockDigests(Sequence[Digest]):
    """One digest a block. As `expect=`, they also check any of the layers and heads that were moved alone."""

    __slots__ = ("_parts", "_region")  # [block, layer, head, 2], over what was moved.

    def __init__(self, parts: Parts, region: Region) -> None:
        self._parts = parts
        self._region = region

    def __len__(self) -> int:
        return len(self._parts)

    @overload
    def __getitem__(self, index: int) -> Digest: ...
    @overload
    def __getitem__(self, index: slice) -> BlockDigests: ...
    def __getitem__(self, index: int | slice) -> Digest | BlockDigests:
        return (BlockDigests if isinstance(index, slice) else BlockDigest)(self._parts[index], self._region)

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, Sequence) else NotImplemented

    def __add__(self, other: Sequence[Digest]) -> list[Digest]:
        """Join, as lists do."""
        return [*self, *other]

    def __radd__(self, other: Sequence[Digest]) -> list[Digest]:
        return [*other, *self]

    def __repr__(self) -> str:
        return f"<{len(self)} block digests over {self._region}>"
