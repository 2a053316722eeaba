"""A manager's keys, and the other spellings that it accepts.

All ranks of an engine hash the same *common* chain, which a scheduler can compute once. A rank's *own* keys are those
masked with the identity of its dtype, geometry and shard, so they differ from every other rank's at no second hash.
The local tiers store those. What leaves the rank goes by *shared* keys, which have a mask that no split changes.
"""

from __future__ import annotations

import hashlib
import numbers
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from blockmgr.cache.description import DescribedVersion
from blockmgr.cache.keys import KEY_BYTES, Field, Keys, KeySpace, Media, Tokens, continuing, unpack_keys
from blockmgr.errors import ConfigError

AnyKeys: TypeAlias = Iterable[int | str | bytes]
Version: TypeAlias = int | str | bytes | None

MAX_VERSION_LENGTH = 4096
UNNAMED_BY_0_1 = "blockmgr-0.1:unnamed"
"""The weight version that opens the blocks which release 0.1 stored without one."""


def _weights_name(version: int | str | bytes) -> str:
    if isinstance(version, numbers.Integral) and not isinstance(version, bool):
        return str(int(version))
    if isinstance(version, str) and version == UNNAMED_BY_0_1:
        return "None"
    if isinstance(version, str | bytes) and len(version) <= MAX_VERSION_LENGTH:
        return ascii(str.__str__(version) if isinstance(version, str) else version)
    raise ConfigError(f"the weight version is {version!r:.80}; pass an int, or a string such as a revision or digest")


def listed_keys(keys: AnyKeys) -> list[Any]:
    if isinstance(keys, str | bytes | set | frozenset) or not isinstance(keys, Iterable):
        raise ConfigError(f"keys is {keys!r:.80}; pass a list with one key for each block")
    return keys if isinstance(keys, list) else list(keys)


def checked_pin(pin: str) -> str:
    if not isinstance(pin, str):
        raise ConfigError(f"pin is {pin!r:.80}; pass a string, such as the request's id")
    return pin


def void_space(page_size: int) -> KeySpace:
    """For requests that begin while the weights are unknown. Its keys are stale on every rank."""
    return KeySpace(model="void", dtype="", page_size=page_size)


class Naming:
    """The keys under one set of weights. It never changes, so any thread may use it; an update makes a new one."""

    def __init__(self, own: KeySpace, earlier: Naming | None = None) -> None:
        self.own = own
        self.common = replace(own, dtype="", geometry=None, shard=None, private=None)
        # The stamps of all spaces so far tell stale keys from an engine's own hashes.
        self._stamps: set[bytes] = {void_space(own.page_size).stamp} if earlier is None else earlier._stamps
        self._stamps.update((own.stamp, self.common.stamp))
        self._beneath: tuple[Version, Field] | None = None  # The partial update that made this, and what it lay on.
        self._mask = own.identity[: -len(own.stamp)] + _xor(own.stamp, self.common.stamp)
        self._shared_masks: dict[bytes, bytes] = {}

    @property
    def private(self) -> bool:
        """Whether the weights have no name, so that no other manager has these keys."""
        return self.own.private is not None

    def with_weights(self, version: Version, *, partial: bool = False, replaces: Version = None) -> Naming:
        """The naming after an update. A `partial` one leaves some weights as they were, so it builds on this name."""
        base = self._beneath[1] if self._beneath and self._beneath[0] == replaces else self.own.weights
        name = "unnamed" if version is None else _weights_name(version)
        # An engine's ranks must agree on the common chain, so only the mask is random.
        if partial or version is None:
            name = "after " + hashlib.sha256(f"{name} {base}".encode()).hexdigest()
        private = version is None or (partial and self.private)
        private |= isinstance(version, DescribedVersion) and version.private
        own = self.own.with_weights(name, secrets.token_bytes(16) if private else None)
        if own is self.own:
            return self
        naming = Naming(own, self)
        naming._beneath = (version, base) if partial and version is not None else None
        return naming

    @property
    def unnamed_tag(self) -> bytes:
        """The tag of the keys that release 0.1 made without a weight version."""
        return self.own.with_weights(_weights_name(UNNAMED_BY_0_1)).tag

    def keys(self, tokens: Tokens, salt: Field, lora: Field, media: Media, known: Sequence[bytes]) -> Keys:
        if not self.own.owns(known):
            maker = known.space if isinstance(known, Keys) else None
            if maker is None or maker.shard != self.own.shard or not maker.owns(known):
                raise ConfigError("known holds keys of another model or of other weights; pass what keys() returned")
            # The request began under other weights. Its later blocks must not pass for current ones.
            return Naming(maker).keys(tokens, salt, lora, media, known)
        hashed = self.common.hash_blocks(tokens, salt, lora, media, known)
        made = _masked(hashed.keys, self._mask)
        return continuing(known, Keys(made, self.own, hashed, made))

    def bind(self, hashes: AnyKeys, salt: Field = None, lora: Field = None) -> Keys:
        """Own keys for any spelling. Stale keys stay stale."""
        listed = listed_keys(hashes)
        maker = listed.space if isinstance(listed, Keys) else None
        if self.are_hashes(listed):
            return Keys(self._flip(self.common.bind(listed, salt=salt, lora=lora)), self.own)
        if salt is not None or lora is not None:
            raise ConfigError("these keys are bound already; give salt= and lora= to the call that makes them")
        if self.own.owns(listed):
            return Keys(listed, self.own)
        if self.common.owns(listed):
            return Keys(self._flip(listed), self.own)
        return Keys(listed, void_space(self.own.page_size) if maker in (None, self.own) else maker)

    def unpacked(self, packed: bytes) -> list[bytes]:
        """A scheduler's keys. Current ones become own keys at once, so that nothing looks at them one by one."""
        if not self.common.stamped(packed):
            return unpack_keys(packed)
        return Keys(made := _masked(packed, self._mask), self.own, made=made)

    def resolve(self, keys: AnyKeys) -> tuple[list[bytes], bool]:
        """The keys as the tiers store them, and whether they were made under these weights."""
        if isinstance(keys, Keys) and keys.space is self.own and keys.made == keys:
            return self.restamped(keys.made), True
        bound = self.bind(keys)
        return self.restamped(list(bound)), bound.space is self.own

    def restamped(self, keys: list[bytes]) -> list[bytes]:
        """Own keys as they are stored, or back. The two differ only once the weights have returned."""
        if not self.own.returns:
            return keys
        return _masked(b"".join(keys), _xor(self.own.stamp, self.own.tag).rjust(KEY_BYTES, b"\0"))

    def shared(self, keys: Sequence[bytes], shard: bytes) -> list[bytes]:
        """Stored keys as all ranks with a `KvShard` of this name spell them, or back. No key may be empty."""
        return _masked(b"".join(keys), self.shared_mask(shard))

    def shared_mask(self, shard: bytes) -> bytes:
        """What `shared` XORs each key with."""
        if shard not in self._shared_masks:
            space = replace(self.own, dtype="", geometry=shard, shard=None)
            self._shared_masks[shard] = _xor(self.own.identity, space.identity)
        return self._shared_masks[shard]

    def are_hashes(self, listed: list[Any]) -> bool:
        """Whether these are an engine's own hashes, which say nothing of the weights."""
        if isinstance(listed, Keys) and listed.space is not None:
            return False
        # After many updates, one hash of an engine's may end with a stamp by chance. Two hardly do.
        return not (listed and self._is_stamped(listed[0]) and self._is_stamped(listed[-1]))

    def _is_stamped(self, key: object) -> bool:
        return isinstance(key, bytes) and key[KEY_BYTES - len(self.own.stamp) :] in self._stamps

    def _flip(self, keys: Sequence[bytes]) -> list[bytes]:
        """Common keys to own ones, or back."""
        return _masked(b"".join(keys), self._mask)


def _masked(packed: bytes | NDArray[np.uint8], mask: bytes) -> list[bytes]:
    words = np.frombuffer(packed, np.uint64)
    return unpack_keys(words ^ np.frombuffer(mask * (len(words) // 2), np.uint64))


def _xor(first: bytes, second: bytes) -> bytes:
    return bytes(one ^ other for one, other in zip(first, second, strict=True))
