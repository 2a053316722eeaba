"""A request's fields, from its HTTP body to the scheduler. SGLang carries only `custom_params`, on some endpoints."""

from __future__ import annotations

import json
import re
from typing import Any

import msgspec
from sglang.srt.managers.kv_hints import KvHintsEnvelope

from blockmgr.integrations.terms import RequestTerms, read_terms, refuse

_CARRIED = "blockmgr.body"
_NAMES = r"custom_params|kv_transfer_params|kv_hints|kv_load_tiers|max_(?:off)?load_tokens|blockmgr|lmcache\."
_FIELD, _IN_BODY = re.compile(_NAMES), re.compile(f'"(?:{_NAMES})'.encode())


def carry(tokenizer_manager: Any, obj: Any, request: Any = None) -> None:
    """Before the tokenizer manager takes a request, which every endpoint has it do."""
    # FastAPI has read the body by now. It can hold many megabytes of media, so it is parsed again only if need be.
    raw = getattr(request, "_body", b"")
    lost_salt = getattr(obj, "cache_salt", None) is None and b'"cache_salt"' in raw
    if not (lost_salt or _IN_BODY.search(raw)):
        return
    try:
        body = json.loads(raw)
    except ValueError:  # A form.
        return
    fields = {name: body[name] for name in body if _FIELD.match(name) and body[name] is not None}
    if isinstance(custom := fields.get("custom_params"), dict):
        del fields["custom_params"]
        fields |= {name: custom[name] for name in custom if _FIELD.match(name)}
    if lost_salt and (salt := body.get("cache_salt")):  # Pages that lack it would outlive a --forget.
        if isinstance(salt, str) and hasattr(obj, "cache_salt"):
            obj.cache_salt = salt
        else:
            fields["lmcache.skip_save"] = True
    if fields:
        text, given = json.dumps(fields), obj.sampling_params  # SGLang lets no nested value through.
        obj.sampling_params = [_with(each, text) for each in given] if isinstance(given, list) else _with(given, text)


def _with(sampling: Any, text: str) -> Any:
    custom = (sampling or {}).get("custom_params") or {}
    return {**(sampling or {}), "custom_params": custom | {_CARRIED: text}} if isinstance(custom, dict) else sampling


def terms_of(req: Any) -> RequestTerms:
    # For a request with media, SGLang 1.0 puts a salt of its own in the place of the caller's.
    salt = getattr(req, "_user_cache_salt", req.cache_salt)
    fields, hints = req.sampling_params.custom_params, req.kv_hints
    if isinstance(fields, dict) and _CARRIED in fields:
        try:
            fields = json.loads(fields[_CARRIED]) | {name: fields[name] for name in fields.keys() - {_CARRIED}}
            if hints is None and fields.get("kv_hints") is not None:
                hints = msgspec.convert(fields["kv_hints"], KvHintsEnvelope)
        except (ValueError, TypeError, RecursionError, msgspec.ValidationError) as error:
            return refuse(RequestTerms(salt or ""), f"its fields for the cache cannot be read: {error}")
    terms = read_terms(salt, fields, len(req.origin_input_ids), hints, None)
    if terms.tags:
        refuse(terms, "SGLang's pages cannot be kept apart by lmcache.tag; use extra_key or cache_salt")
    if terms.tiers != RequestTerms.tiers:
        terms.load = 0
    return terms
