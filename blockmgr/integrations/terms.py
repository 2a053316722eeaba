"""What a request asks of the cache: in vLLM's fields, in KV hints, in LMCache's fields, and in ours."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from blockmgr.cache.labels import checked_ttl
from blockmgr.errors import ConfigError

_log = logging.getLogger(__name__)

_OURS = ("blockmgr.ttl", "blockmgr.keep")
_LIKE_OURS = ("blockmgr.", "blockmgr_", "blockmgr-")
_PASSED_ON = "blockmgr.passed_on"
_PLACES = {
    "host": {"medium": "CPU", "locality": "LOCAL"},
    "disk": {"medium": "STORAGE", "locality": "LOCAL"},
    "peers": {"medium": "CPU", "locality": "REMOTE"},
    "shared": {"medium": "STORAGE", "locality": "REMOTE"},
}
# As in vLLM's own offloading.
_LEASE_SECONDS, _MOST_LEASE_SECONDS, _MOST_LEASE_LENGTH = 300.0, 3600.0, 256


@dataclass
class RequestTerms:
    """Plain data. `load` and `store` are the most tokens to do that with, and `keep` counts leading tokens."""

    salt: str
    load: int = sys.maxsize
    store: int = sys.maxsize
    tiers: frozenset[str] = frozenset(_PLACES)
    ttl: float | None = None
    keep: int = 0
    tags: bytes = b""
    """Requests share blocks only if these are equal."""
    local: bool = False
    """Its keys cover a random name, so the shared store has no use for its blocks."""
    retains: dict[str, float] = field(default_factory=dict)
    """For each lease that is to hold its blocks when it ends, for how many seconds."""
    releases: list[tuple[str, bool]] = field(default_factory=list)
    """The leases to end, each with whether its blocks are dropped too."""


def read_terms(salt: str | None, fields: Any, prompt_tokens: int, hints: Any, session: str | None) -> RequestTerms:
    """A field that cannot be read may have been meant to keep the request out of the cache, so it does."""
    terms = RequestTerms(salt or "")
    try:
        if fields:
            _read_fields(terms, fields, prompt_tokens)
        if hints:
            _read_hints(terms, hints, session)
    except ConfigError as error:
        refuse(terms, str(error))
    return terms


def refuse(terms: RequestTerms, why: str) -> RequestTerms:
    _warn_once(why)
    terms.load = terms.store = 0
    return terms


def passed_on(fields: Any) -> dict[str, Any]:
    """For a prefiller's reply, whose fields take the place of the caller's on their way to the decoder."""
    if not (isinstance(fields, Mapping) and fields.get("do_remote_decode")):
        return {}
    starts = (*_LIKE_OURS, "lmcache.", "max_offload_tokens")
    terms = {name: value for name, value in fields.items() if str(name).startswith(starts)}
    return {_PASSED_ON: terms} if terms else {}


@functools.lru_cache(maxsize=256)
def _warn_once(why: str) -> None:
    _log.warning("a request is not cached: %s", why)


def _read_fields(terms: RequestTerms, fields: Any, prompt_tokens: int) -> None:
    if not isinstance(fields, Mapping):
        raise ConfigError(f"its fields for the cache are {fields!r:.80}; give an object")
    given = {str(name): value for name, value in fields.items() if value is not None}
    for nest in (_PASSED_ON, "kv_transfer_params", "custom_params"):  # The last two are from callers of SGLang.
        if not isinstance(nested := given.pop(nest, {}), Mapping):
            raise ConfigError(f"{nest} is {nested!r:.80}; give an object")
        given = {str(name): value for name, value in nested.items() if value is not None} | given
    for name, value in given.items():
        if name.startswith(_LIKE_OURS) and name not in _OURS:
            raise ConfigError(f"there is no field {name!r:.80}; ours are {' and '.join(_OURS)}")
        if name == "blockmgr" and isinstance(value, Mapping) and ("ttl" in value or "keep" in value):
            raise ConfigError(f"our fields are not nested in 'blockmgr'; their names are {' and '.join(_OURS)}")
    terms.load = 0 if given.get("lmcache.skip_load") else _tokens(given, "max_load_tokens")
    terms.store = min(_tokens(given, "max_offload_tokens"), _tokens(given, "lmcache.max_offload_tokens"))
    terms.ttl = checked_ttl(given.get("blockmgr.ttl"))
    if given.get("lmcache.skip_save") or terms.ttl == 0:
        terms.store = 0
    keep = given.get("blockmgr.keep", False)
    terms.keep = keep * prompt_tokens if isinstance(keep, bool) else _tokens(given, "blockmgr.keep")
    if tags := sorted((name, ascii(value)) for name, value in given.items() if name.startswith("lmcache.tag.")):
        terms.tags = b"%a" % tags
    if (matchers := given.get("kv_load_tiers")) is not None:
        if not (isinstance(matchers, list) and all(isinstance(matcher, Mapping) for matcher in matchers)):
            raise ConfigError(f'kv_load_tiers is {matchers!r:.80}; give a list such as [{{"medium": "CPU"}}]')
        terms.tiers = frozenset(
            tier
            for tier, place in _PLACES.items()
            for matcher in matchers
            if all(str(matcher.get(name) or own).upper() == own for name, own in place.items())
        )


def _tokens(given: Mapping[str, Any], name: str) -> int:
    count = given.get(name, sys.maxsize)
    if type(count) is not int or count < 0:
        raise ConfigError(f"{name} is {count!r:.80}; give a number of tokens")
    return count


def _read_hints(terms: RequestTerms, hints: Any, session: str | None) -> None:
    for action in hints.actions:
        kind, payload = action.action_type, action.payload
        if kind == "cpu.invalidate" and "scope" in payload:
            terms.store = 0
        elif hints.protocol_version == "0.1" and action.action_version.split(".")[0] == "1":
            lease = payload.get("lease_id") or (None if kind == "cpu.invalidate" else session)
            if not (isinstance(lease, str) and len(lease) <= _MOST_LEASE_LENGTH):
                continue
            seconds = _LEASE_SECONDS if payload.get("ttl_s") is None else payload["ttl_s"]
            if kind in ("cpu.release", "cpu.invalidate"):
                terms.retains.pop(lease, None)
                terms.releases.append((lease, kind == "cpu.invalidate"))
            elif kind == "cpu.retain" and type(seconds) in (int, float) and seconds > 0:
                terms.retains[lease] = max(min(seconds, _MOST_LEASE_SECONDS), terms.retains.get(lease, 0))
