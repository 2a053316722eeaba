"""Block keys: 16 bytes that name a block's tokens, everything before them, and whatever else shaped its bytes.

A key is 13 bytes of chained BLAKE2b and a 3-byte tag of its key space. The hash alone keeps spaces apart. The tag lets
a manager see that a key is from before a weight update, even after the key has crossed a process boundary.
"""

from __future__ import annotations

import array
import numbers
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from itertools import pairwise
from typing import Any, NamedTuple, SupportsIndex, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

from blockmgr.cache.labels import NO_TENANT, UNKNOWN_TENANT
from blockmgr.errors import ConfigError
from blockmgr.transfer.kernels import _host

KEY_VERSION = 1
KEY_BYTES = 16
_HASH_BYTES = 13
_TOKEN_BYTES = 4

Field: TypeAlias = "int | str | bytes | Sequence[Field] | None"
MediaItem: TypeAlias = "str | bytes | tuple[int, str | bytes]"
Media: TypeAlias = "str | bytes | Sequence[MediaItem] | None"
Tokens: TypeAlias = Any  # a sequence of ints, a NumPy array or a tensor; naming the last would import torch


class Hashed(NamedTuple):
    """What one call hashed, and its keys, one a row. A later call for the same request goes on from here."""

    root: bytes
    tokens: NDArray[np.int32]
    media: dict[int, list[tuple[int, str | bytes]]]
    keys: NDArray[np.uint8]

    def is_start_of(self, later: Hashed) -> bool:
        blocks = len(self.keys)
        return (
            self.root == later.root
            and self.media == {block: items for block, items in later.media.items() if block < blocks}
            and np.array_equal(self.tokens, later.tokens[:blocks])
        )


class Keys(list[bytes]):
    """A list of keys that remembers, through slices and sums, the key space that made it and what was hashed.

    `made` is its own copy of what that space made. While the two are equal, no key needs to be looked at. `tenant`
    stands for their salt.
    """

    __slots__ = ("hashed", "made", "space", "tenant")

    def __init__(
        self,
        keys: Iterable[bytes] = (),
        space: KeySpace | None = None,
        hashed: Hashed | None = None,
        made: list[bytes] | None = None,
        tenant: int | None = None,
    ) -> None:
        super().__init__(keys)
        self.space, self.hashed, self.made, self.tenant = space, hashed, made, tenant

    @overload
    def __getitem__(self, index: SupportsIndex, /) -> bytes: ...
    @overload
    def __getitem__(self, index: slice, /) -> Keys: ...
    def __getitem__(self, index: SupportsIndex | slice, /) -> bytes | Keys:
        if isinstance(index, slice):
            made = self.made and self.made[index]
            return Keys(super().__getitem__(index), self.space, self.hashed, made, self.tenant)
        return super().__getitem__(index)

    def __add__(self, other: list[bytes], /) -> Keys:  # type: ignore[override]
        return Keys(super().__add__(other), self.space, self.hashed, tenant=self.tenant)

    def copy(self) -> Keys:
        return self[:]


@dataclass(frozen=True, kw_only=True)
class KeySpace:
    """Everything but the request that decides a block's bytes. Equal spaces give equal keys on every machine."""

    model: str
    dtype: str
    page_size: int
    geometry: Field = None
    shard: Field = None
    weights: Field = None
    private: bytes | None = None  # Random, where the weights have no name. No other space then equals this one.
    identity: bytes = field(init=False, repr=False)
    returns: int = 0  # How often its manager has had these weights before.
    _visits: dict[str, int] = field(default_factory=dict, repr=False, compare=False)  # The same, for all its weights.
    stamp: bytes = field(init=False, repr=False)
    """The bytes that the keys which it hands out end with. They differ from `tag` once the weights have returned, so
    that even a plain copy of a key from their earlier time is known to be stale."""

    def __post_init__(self) -> None:
        if not isinstance(self.model, str) or not self.model:
            raise ConfigError(f'model is {self.model!r:.80}; give a name such as "org/name", which goes into each key')
        if not _is_int(self.page_size) or self.page_size < 1:
            raise ConfigError(f"page_size is {self.page_size!r:.80}; give the number of tokens in a block")
        identity = _hash(
            b"space",
            version=KEY_VERSION,
            model=self.model,
            dtype=str(self.dtype).removeprefix("torch."),
            page_size=self.page_size,
            geometry=self.geometry,
            shard=self.shard,
            weights=self.weights if self.private is None else (self.weights, self.private),
        )
        object.__setattr__(self, "identity", identity)
        again = _hash(b"return", space=identity, returns=self.returns) if self.returns else identity
        object.__setattr__(self, "stamp", again[_HASH_BYTES:])

    @property
    def tag(self) -> bytes:
        """The bytes that every stored key of this space ends with."""
        return self.identity[_HASH_BYTES:]

    def with_weights(self, weights: Field, private: bytes | None = None) -> KeySpace:
        """The space that follows a weight update: this one, if the identity is the same."""
        updated = replace(self, weights=weights, private=private)
        if updated.identity == self.identity:
            return self
        self._visits[repr(self.weights)] = self.returns + 1
        return replace(updated, returns=self._visits.get(repr(weights), 0))

    def keys(
        self,
        tokens: Tokens,
        *,
        salt: Field = None,
        lora: Field = None,
        media: Media = None,
        known: Sequence[bytes] = (),
    ) -> Keys:
        """One key for each full block of `tokens`.

        `media` lists (token offset, content hash) pairs; a hash with no offset counts from the first token. `known`
        holds the keys of an earlier call for the same request, whose blocks are not hashed again.
        """
        if not self.owns(known):
            # The request began under other weights. Its later blocks must not pass for current ones.
            maker = known.space if isinstance(known, Keys) else None
            if maker is None or not maker.owns(known):
                raise ConfigError("known holds keys of another model or of other weights; pass what keys() returned")
            return maker.keys(tokens, salt=salt, lora=lora, media=media, known=known)
        hashed = self.hash_blocks(tokens, salt, lora, media, known)
        return continuing(known, Keys(made := unpack_keys(hashed.keys), self, hashed, made))

    def hash_blocks(self, tokens: Tokens, salt: Field, lora: Field, media: Media, known: Sequence[bytes]) -> Hashed:
        """All full blocks. Those that `known` came from are not hashed again, if this request starts with them."""
        ids = _token_ids(tokens)
        count = len(ids) // self.page_size
        request = Hashed(
            self._root(b"tokens", salt, lora),
            ids[: count * self.page_size].reshape(count, self.page_size),
            {
                block: items
                for block, items in _media_by_block(media, len(ids), self.page_size).items()
                if block < count
            },
            np.empty((count, KEY_BYTES), np.uint8),
        )
        earlier, first = known.hashed if isinstance(known, Keys) else None, 0
        if earlier is not None and earlier.is_start_of(request):
            first = len(earlier.keys)
            request.keys[:first] = earlier.keys
        self._hash_from(first, request)
        return request

    def _hash_from(self, first: int, request: Hashed) -> None:
        keys, blocks, page_bytes = request.keys, len(request.keys), self.page_size * _TOKEN_BYTES
        key = keys[first - 1, :_HASH_BYTES].tobytes() + self.tag if first else request.root
        for start, stop in pairwise(sorted({first, blocks, *(block for block in request.media if block > first)})):
            if start in request.media:
                key = _hash(b"media", parent=key, media=request.media[start])
            packed = _host.chain(key, self.tag, request.tokens[start:stop].tobytes(), page_bytes)
            keys[start:stop], key = np.frombuffer(packed, np.uint8).reshape(-1, KEY_BYTES), packed[-KEY_BYTES:]
        keys[first:, _HASH_BYTES:] = np.frombuffer(self.stamp, np.uint8)

    def bind(self, hashes: Iterable[int | str | bytes], *, salt: Field = None, lora: Field = None) -> Keys:
        """Keys for an engine that hashes for itself. Each of its hashes must cover its block's whole prefix."""
        if isinstance(hashes, str | bytes) or not isinstance(hashes, Iterable):
            raise ConfigError(f"keys is {hashes!r:.80}; give a list with one hash for each block")
        fresh = blake2b(self._root(b"engine", salt, lora), digest_size=_HASH_BYTES, person=b"bound").copy
        keys, stamp = list[bytes](), self.stamp
        for own in hashes:
            if not isinstance(own, bytes | str) and not _is_int(own):
                raise ConfigError(f"key {len(keys)} is {own!r:.80}; an engine's own key is bytes, a str or an int")
            state = fresh()
            state.update(_encode(own, "key"))
            keys.append(state.digest() + stamp)
        return Keys(keys, self, made=keys)

    def owns(self, keys: Sequence[bytes]) -> bool:
        """Whether every key was made in this space, with no weight update since."""
        if isinstance(keys, Keys) and keys.space is not None:
            if (keys.space.identity, keys.space.returns) != (self.identity, self.returns):
                return False
            if keys.made == keys:
                return True
        try:
            joined = b"".join(keys)
        except TypeError:
            return False
        return len(joined) == len(keys) * KEY_BYTES and self.stamped(joined)

    def stamped(self, packed: bytes) -> bool:
        first, second, third = (packed[at::KEY_BYTES] for at in range(_HASH_BYTES, KEY_BYTES))
        return first.count(self.stamp[0]) == second.count(self.stamp[1]) == third.count(self.stamp[2]) == len(first)

    def _root(self, kind: bytes, salt: Field, lora: Field) -> bytes:
        return _hash(kind, space=self.identity, salt=salt, lora=lora)


def continuing(known: Sequence[bytes], keys: Keys) -> Keys:
    """`keys`, if they start with `known`."""
    if len(known) > len(keys):
        raise ConfigError(f"known holds {len(known)} keys, but the tokens fill {len(keys)} blocks; pass all the tokens")
    if keys[: len(known)] != list(known):
        block = next(block for block, key in enumerate(known) if key != keys[block])
        raise ConfigError(
            f"known was made from other tokens, salt, lora or media, from block {block} on; pass the same ones to each "
            f"call for a request, or keep only known[:{block}]"
        )
    return keys


def tenant_of(salt: Field) -> int:
    """A salt as a number of 32 bits, which is the same for every model. 7, b"7" and "7" are one tenant."""
    if isinstance(salt, bytes):
        salt = salt.decode("utf-8", "surrogateescape")
    elif isinstance(salt, numbers.Integral) and not isinstance(salt, bool) and abs(int(salt)) < 1 << 1024:
        salt = str(int(salt))
    if salt is None or (isinstance(salt, str) and not salt):
        return NO_TENANT
    return max(int.from_bytes(_hash(b"tenant", salt=salt)[:4], "little"), UNKNOWN_TENANT + 1)


def forgettable(salt: Field) -> int:
    if (tenant := tenant_of(salt)) == NO_TENANT:
        raise ConfigError(f"salt is {salt!r}, which names no tenant; pass a tenant's salt, or call clear()")
    return tenant


def unpack_keys(packed: bytes | NDArray[Any]) -> list[bytes]:
    keys: list[bytes] = np.frombuffer(packed, f"V{KEY_BYTES}").tolist()
    return keys


def _is_int(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _hash(purpose: bytes, **fields: object) -> bytes:
    data = b"".join(_encode(value, name) for name, value in fields.items())
    return blake2b(data, digest_size=KEY_BYTES, person=purpose).digest()


def _encode(value: object, name: str) -> bytes:
    """A type letter, a length and a body, so that no two values or runs of values share an encoding."""
    if isinstance(value, bytes):
        kind, body = b"b", value
    elif isinstance(value, str):
        kind, body = b"s", value.encode("utf-8", "surrogatepass")
    elif value is None:
        kind, body = b"n", b""
    elif isinstance(value, numbers.Integral) and not isinstance(value, bool):
        kind, body = b"i", b"%x" % int(value)
    elif isinstance(value, list | tuple):
        kind, body = b"l", b"".join(_encode(item, name) for item in value)
    else:
        raise ConfigError(f"{name} holds {value!r:.80}; only a str, bytes, an int or a list of these can go into a key")
    return kind + len(body).to_bytes(8, "little") + body


def _token_ids(tokens: Tokens) -> NDArray[np.int32]:
    """A copy of the tokens, as little-endian int32."""
    rule = "give one sequence of token ids, whole numbers that fit in 32 signed bits"
    if isinstance(tokens, list | tuple | range):
        with suppress(TypeError, OverflowError):
            unsigned = array.array("I")  # the fastest way out of a list
            unsigned.fromlist(tokens)  # type: ignore[arg-type]
            signed = np.frombuffer(unsigned, np.int32)
            if signed.min(initial=0) == 0:
                return signed.astype("<i4", copy=False)
        try:
            return np.frombuffer(struct.pack(f"<{len(tokens)}i", *tokens), "<i4")
        except (struct.error, TypeError, OverflowError):
            at = next(at for at, token in enumerate(tokens) if not _is_int(token) or not -(2**31) <= token < 2**31)
            raise ConfigError(f"token {at} is {tokens[at]!r:.80}; {rule}") from None
    try:
        ids = np.asarray(tokens.detach().cpu() if hasattr(tokens, "detach") else tokens)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"tokens cannot be read ({error}); {rule}") from None
    if ids.ndim == 2 and len(ids) == 1:  # a tokenizer's batch of one
        ids = ids[0]
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ConfigError(f"tokens is a {type(tokens).__name__} of shape {ids.shape} and type {ids.dtype}; {rule}")
    narrow = ids.astype("<i4")
    wrong = np.flatnonzero(narrow != ids)
    if wrong.size:
        raise ConfigError(f"token {wrong[0]} is {ids[wrong[0]]}; {rule}")
    return narrow


def _media_by_block(media: Media, tokens: int, page_size: int) -> dict[int, list[tuple[int, str | bytes]]]:
    """Each item goes into the block where it starts, and the chain carries it on. Text before it stays shared."""
    rule = "give a list of (token offset, content hash) pairs, each hash a str or bytes"
    items = () if media is None else [media] if isinstance(media, str | bytes) else media
    if not isinstance(items, list | tuple):
        raise ConfigError(f"media is {media!r:.80}; {rule}")
    marks: dict[int, list[tuple[int, str | bytes]]] = {}
    for item in items:
        pair = (0, item) if isinstance(item, str | bytes) else item
        if not (isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[1], str | bytes) and pair[1]):
            raise ConfigError(f"media holds {item!r:.80}; {rule}")
        if not _is_int(pair[0]) or not 0 <= pair[0] < max(tokens, 1):
            raise ConfigError(f"media holds the offset {pair[0]!r:.80}, which is none of the {tokens} tokens; {rule}")
        marks.setdefault(pair[0] // page_size, []).append((pair[0], pair[1]))
    return {block: sorted(pairs, key=lambda pair: pair[0]) for block, pairs in marks.items()}
