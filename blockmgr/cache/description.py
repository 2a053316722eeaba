"""What decides a manager's keys, in words, so that a log line can say why a peer shares nothing."""

from __future__ import annotations

import hashlib
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_MAX_TEXT = 200
_SHARD_FIELDS = ("first_layer", "num_layers", "first_head", "num_heads", "inner_dim")
_SPLIT_FIELDS = {"rank", "world_size", *(f"geometry ({name})" for name in _SHARD_FIELDS)}
_PRIVATE_NAME = re.compile(r"no name \([0-9a-f]{32}\)")


def private_name(unique: str | None = None) -> str:
    """A name for weights that no peer and no later start will have. An engine's ranks give it the same `unique`."""
    return f"no name ({secrets.token_hex(16) if unique is None else hashlib.sha256(unique.encode()).hexdigest()[:32]})"


def is_private(name: object) -> bool:
    """Whether a `private_name` is part of it, so that nobody else could read its blocks."""
    return bool(_PRIVATE_NAME.search(str(name)))


class DescribedVersion(str):
    """A weight version that an engine has hashed from `fields`. Only the text goes into keys. It never changes."""

    fields: Mapping[str, object]

    def __new__(cls, name: str, fields: Mapping[str, object] | None = None) -> DescribedVersion:
        version = super().__new__(cls, name)
        version.fields = dict(fields or {})
        return version

    @property
    def private(self) -> bool:
        return any(map(is_private, self.fields.values()))

    @property
    def settings(self) -> str:
        """A hash of the fields that are not about the weights, such as the dtype behind opaque pages."""
        fields = sorted((name, str(value)) for name, value in self.fields.items() if not name.startswith("weight"))
        return hashlib.sha256(repr(fields).encode()).hexdigest()[:16]


class Description(NamedTuple):
    """`weights` is their name in the keys, or None while they have none and the manager's blocks are private."""

    weights: str | None
    fields: list[tuple[str, str]]

    def without_split(self) -> Description:
        """For a comparison with a manager whose blocks would fit these in any split."""
        return self._replace(fields=[field for field in self.fields if field[0] not in _SPLIT_FIELDS])

    def differences(self, theirs: Description) -> dict[str, str]:
        """Each field that differs, with both values. Unequal weights count if no other field explains them."""
        here, there = dict(self.fields), dict(theirs.fields)
        pairs = {name: (there[name], value) for name, value in here.items() if there.get(name, value) != value}
        if not pairs and theirs.weights != self.weights:
            pairs["weights"] = theirs.weights or "no weight_version", self.weights or "no weight_version"
        return {name: f"{there:.{_MAX_TEXT}} there, {here:.{_MAX_TEXT}} here" for name, (there, here) in pairs.items()}


def describe(
    model: str, shard: tuple[int, int], groups: Sequence[Mapping[str, object]], weights: str | None, version: object
) -> Description:
    """`version` is the weight version as the user gave it."""
    fields: dict[str, object] = {"model": model, "rank": shard[0], "world_size": shard[1]}
    for name in groups[0]:
        fields[name if name == "dtype" else f"geometry ({name})"] = ", ".join(str(group[name]) for group in groups)
    if isinstance(version, DescribedVersion):
        fields = {**version.fields, **fields}
    return Description(weights, [(name, str(value)) for name, value in fields.items()])
