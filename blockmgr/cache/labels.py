"""What a tier knows of a block beside its key: whose it is, when it expires, and whether it is kept."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from blockmgr.errors import ConfigError

LABEL = np.dtype([("tenant", "<u8"), ("expires", "<f8"), ("keep", "?")])
"""`tenant` is what `keys.tenant_of` makes of a salt. `expires` is a Unix time, and infinite without a time to live."""
Labels: TypeAlias = NDArray[np.void]

NO_TENANT = 0
UNKNOWN_TENANT = 1
"""Such a block may be anyone's, so it goes whenever a tenant is forgotten."""

MAX_TTL = 1e9
_REMEMBERED = 1 << 16


class Terms(NamedTuple):
    """What one store asks for. `keep` counts leading keys. The defaults change nothing about a block that is held."""

    tenant: int = UNKNOWN_TENANT
    expires: float = 0.0
    keep: int = 0

    def labels(self, count: int) -> Labels:
        labels = np.zeros(count, LABEL)
        labels["tenant"], labels["expires"] = self.tenant, self.expires
        if self.keep > 0:
            labels["keep"][: self.keep] = True
        return labels

    def covers(self, later: Terms) -> bool:
        """Whether a later store would add little to these terms: at most a 16th of its time to live."""
        if self.tenant != later.tenant or self.keep < later.keep:
            return False
        return self.expires >= later.expires or 16 * (later.expires - self.expires) < later.expires - time.time()


def expiry(ttl: float | None) -> float:
    """It is rounded down by at most a 64th, or a second, so that blocks expire in batches."""
    if ttl is None:
        return math.inf
    step = min(2.0 ** math.floor(math.log2(max(ttl, 1e-3) / 64)), 1.0)
    return (time.time() + ttl) // step * step


def checked_ttl(ttl: Any) -> float | None:
    if ttl is not None and not (_is_number(ttl) and 0 <= ttl <= MAX_TTL):
        raise ConfigError(f"ttl is {ttl!r:.80}; pass a number of seconds from 0 to {MAX_TTL:,.0f}, or leave it out")
    return None if ttl is None else float(ttl)


def checked_share(share: Any, name: str) -> float:
    if not (_is_number(share) and 0 <= share <= 1):
        raise ConfigError(f"{name} is {share!r:.80}; pass a share of a tier from 0 to 1, such as 0.25")
    if share == 0 and name == "tenant_share":
        raise ConfigError("tenant_share is 0, which leaves a tenant no room; for no cap, pass 1 or leave it out")
    return float(share)


def checked_keep(keep: Any) -> int:
    if not isinstance(keep, numbers.Integral) or keep < 0:
        raise ConfigError(f"keep is {keep!r:.80}; pass True, or how many leading keys to keep")
    return 1 << 62 if keep is True else int(keep)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


class RecentTenants:
    """Owns the tenants of recent requests by their first keys, since a plain list of keys does not carry its salt.

    Any thread may use it.
    """

    def __init__(self) -> None:
        self._new: dict[bytes, int] = {}
        self._old: dict[bytes, int] = {}

    def note(self, first: bytes, tenant: int) -> None:
        if len(self._new) >= _REMEMBERED:
            self._old, self._new = self._new, {}
        self._new[first] = tenant

    def of(self, keys: Sequence[bytes]) -> int:
        if (tenant := getattr(keys, "tenant", None)) is not None or not keys:
            return int(tenant or NO_TENANT)
        return self._new.get(keys[0], self._old.get(keys[0], UNKNOWN_TENANT))
