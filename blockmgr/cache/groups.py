"""Layer groups, and the rule that says how long a hit is when each group needs other blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import torch
from numpy.typing import NDArray

from blockmgr.cache.keys import KeySpace
from blockmgr.errors import BlockIdError, ConfigError, LayoutError
from blockmgr.layouts.config import encode_config
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.layouts.storage import MemoryStorage
from blockmgr.transfer.request import block_ids

Mask: TypeAlias = NDArray[np.bool_]
Offers: TypeAlias = Sequence[int | None]

MAX_GROUPS = 256
_MAX_NAME = 64


@dataclass(frozen=True)
class LayerGroup:
    """Layers whose blocks have one shape and one block table. By default a hit needs every block of its prefix.

    With a sliding `window` of so many tokens, it needs only the blocks in the window. With `state`, as for Mamba, it
    needs only the last. `block_tokens` is how many tokens a block stands for, if that is not the layout's `page_size`.
    `dtype` is that of the values in a layout of plain bytes. It lets bfloat16 pack on disk, and is in no key.

    The layout's config says which of the group's layers and heads a rank holds, so that other splits can load them.
    `replicas` is how many neighbouring ranks hold just these, with equal values, as all do under MLA. `name` tells
    groups of one shape apart where not every rank lists them all in the same order.
    """

    layout: PhysicalLayout
    _: KW_ONLY
    window: int | None = None
    state: bool = False
    block_tokens: int | None = None
    dtype: torch.dtype | None = None
    replicas: int | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.layout, PhysicalLayout) or not isinstance(self.layout._storage, MemoryStorage):
            raise LayoutError(f"the engine's blocks are {self.layout!r:.80}; pass a built layout in host or GPU memory")
        for name, value in (("window", self.window), ("block_tokens", self.block_tokens)):
            if value is not None and (type(value) is not int or value < 1):
                raise ConfigError(f"{name} is {value!r:.80}; pass a number of tokens, 1 or more")
        if self.dtype is not None and not isinstance(self.dtype, torch.dtype):
            raise ConfigError(f"dtype is {self.dtype!r:.80}; pass a torch dtype, such as torch.bfloat16")
        if self.replicas is not None and (type(self.replicas) is not int or self.replicas < 1):
            raise ConfigError(f"replicas is {self.replicas!r:.80}; pass a number of ranks, 1 or more")
        if self.name is not None and not (isinstance(self.name, str) and len(self.name) <= _MAX_NAME):
            raise ConfigError(f"name is {self.name!r:.80}; pass a string of up to {_MAX_NAME} characters")
        if self.state and self.window is not None:
            raise ConfigError("a group has a window or is a state, not both; leave one out")


class HitRule(NamedTuple):
    """A group's block stands for `stride` keys. A hit needs its last `reach` blocks, or all if that is None."""

    stride: int
    reach: int | None

    def needed(self, hit: int) -> range:
        end = hit // self.stride
        return range(0 if self.reach is None else max(end - self.reach, 0), end)


class Groups:
    """Owns a model's layer groups and their rules. It never changes, so any thread may use it.

    A request has one list of keys for each group, which names that group's blocks.
    """

    def __init__(self, kv: PhysicalLayout | LayerGroup | Sequence[PhysicalLayout | LayerGroup]) -> None:
        given: Sequence[Any] = kv if isinstance(kv, list | tuple) else [kv]
        if not 0 < len(given) <= MAX_GROUPS:
            raise LayoutError(f"there are {len(given)} layer groups; pass 1 to {MAX_GROUPS}")
        self.members = tuple(item if isinstance(item, LayerGroup) else LayerGroup(item) for item in given)
        self.layouts = [group.layout for group in self.members]
        self.block_bytes = [layout.config.block_bytes for layout in self.layouts]
        if len({layout.device for layout in self.layouts}) > 1:
            raise LayoutError("the layer groups are on several devices; make one BlockManager for each, with rank=")
        tokens = [group.block_tokens or group.layout.config.page_size for group in self.members]
        self.block_tokens = math.gcd(*tokens)
        self.rules = [
            HitRule(size // self.block_tokens, _reach(group, size))
            for group, size in zip(self.members, tokens, strict=True)
        ]
        self.unit = math.lcm(*(rule.stride for rule in self.rules))
        spans = [layout.config.layers for layout in self.layouts]
        self.layers = range(min(span.start for span in spans), max(span.stop for span in spans))

    def describe(self) -> list[dict[str, int | str | None]]:
        """What decides the bytes of each group's blocks."""
        named = any(group.name is not None for group in self.members)
        return [
            {name: value for name, value in encode_config(group.layout.config).items() if name != "num_blocks"}
            | {"window": group.window, "state": int(group.state), "block_tokens": rule.stride * self.block_tokens}
            | ({"name": group.name} if named else {})
            for group, rule in zip(self.members, self.rules, strict=True)
        ]

    def key_space(self, model: str, rank: int, world_size: int) -> KeySpace:
        """A rank's own, before it has weights."""
        return KeySpace(
            model=model,
            dtype=str(self.layouts[0].config.dtype),
            page_size=self.block_tokens,
            geometry=[sorted(group.items()) for group in self.describe()],
            shard=(rank, world_size),
        )

    def keys_by_group(self, keys: list[bytes]) -> list[list[bytes]]:
        """A longer block is named by the last key that it covers."""
        return [keys if stride == 1 else keys[stride - 1 :: stride] for stride, _ in self.rules]

    def nbytes(self, keys: Sequence[list[bytes]]) -> int:
        return sum(len(own) * size for own, size in zip(keys, self.block_bytes, strict=True))

    def needed(self, hit: int) -> list[range]:
        """For each group, the blocks that a hit of so many keys needs."""
        return [rule.needed(hit) for rule in self.rules]

    def hit(self, held: Sequence[Mask]) -> int:
        """The most keys for which every group has the blocks it needs. `held` has a mask for each group."""
        most = min(len(mask) * rule.stride for mask, rule in zip(held, self.rules, strict=True))
        for mask, (stride, reach) in zip(held, self.rules, strict=True):
            if reach is None and (gap := mask.tobytes().find(0)) >= 0:
                most = min(most, gap * stride)
        if all(rule.reach is None for rule in self.rules):
            return most - most % self.unit
        lengths = np.arange(0, most + 1, self.unit)
        for mask, (stride, reach) in zip(held, self.rules, strict=True):
            if reach is not None:
                gaps, ends = np.append(0, np.cumsum(~mask)), lengths // stride
                lengths = lengths[gaps[ends] == gaps[np.maximum(ends - reach, 0)]]
        return int(lengths[-1])

    def is_whole(self, held: Sequence[Mask]) -> bool:
        """Whether no other block could make the hit longer."""
        return self.hit(held) == self.hit([np.ones_like(mask) for mask in held])

    def split(self, budget: int, slot_bytes: Sequence[int], overhead: int, name: str) -> list[int]:
        """How many slots each group gets of a tier's budget, so that all hold the same number of tokens."""
        shares = [self.unit // rule.stride for rule in self.rules]
        least = sum(share * size for share, size in zip(shares, slot_bytes, strict=True))
        if budget < overhead + least:
            raise ConfigError(
                f"{name} is {budget:,} bytes, but one block with its digests needs {overhead + least:,}; "
                "raise it, or leave the tier out"
            )
        return [(budget - overhead) // least * share for share in shares]

    def offers(self, ids: Any, keys: int, role: str) -> list[Offers]:
        """The engine's block ids, checked: for each group, one id or None for each of its blocks."""
        if len(self.members) == 1 and not _is_one_list(ids):
            ids = [ids]
        if not isinstance(ids, list | tuple) or len(ids) != len(self.members):
            raise BlockIdError(f"block_ids is {ids!r:.80}; pass one list for each of {len(self.members)} layer groups")
        offers = [_checked(listed, layout, role) for listed, layout in zip(ids, self.layouts, strict=True)]
        for group, (offered, rule) in enumerate(zip(offers, self.rules, strict=True)):
            if len(offered) != keys // rule.stride:
                where = f" in layer group {group}" if len(offers) > 1 else ""
                raise BlockIdError(f"{keys} keys need {keys // rule.stride} block ids{where}, not {len(offered)}")
        return offers


def _reach(group: LayerGroup, block_tokens: int) -> int | None:
    if group.window is None:
        return 1 if group.state else None
    # The next token attends to itself and to the `window` - 1 before it.
    return max(-(-(group.window - 1) // block_tokens), 1)


def _is_one_list(ids: Any) -> bool:
    if not isinstance(ids, list | tuple) or len(ids) != 1:
        return False
    return isinstance(ids[0], list | tuple | range) or getattr(ids[0], "ndim", 0) > 0


def first_offered(ids: Offers) -> int:
    """The row of the first id, or the length if there is none. It is quick where all the Nones come first."""
    gaps = ids.count(None) if ids and ids[0] is None else 0
    if not gaps or None not in ids[gaps:]:
        return gaps
    return next(row for row, block in enumerate(ids) if block is not None)


def _checked(ids: Any, layout: PhysicalLayout, role: str) -> Offers:
    def check(given: Any) -> list[int]:
        return cast(list[int], block_ids(given, layout.config.num_blocks, role, unique=role == "destination").tolist())

    if not isinstance(ids, list | tuple) or None not in ids:
        return check(ids)
    rest = ids[(first := first_offered(ids)) :]
    following = iter(check([block for block in rest if block is not None]))
    offers: list[int | None] = [None] * len(ids)
    offers[first:] = [None if block is None else next(following) for block in rest]
    return offers
