"""The options that every engine takes. They arrive as JSON on a command line, so each is checked at start-up."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from blockmgr.errors import ConfigError
from blockmgr.sizes import parse_size

_SIZES = ("host_bytes", "disk_bytes", "queue_bytes")
_TEXTS = ("disk_dir", "registry", "eviction")
CACHE_OPTIONS = (*_SIZES, *_TEXTS, "weight_version")
DEFAULT_HOST_BYTES = 2 << 30
# Other connectors' words for the same things.
_SYNONYMS = {"size": "bytes", "path": "dir", "cpu": "host", "storage": "disk"}


def check_names(given: object, known: Collection[str], where: str) -> None:
    """Refuse a name that is not known, and say which one was probably meant."""
    if not isinstance(given, Mapping):
        raise ConfigError(f"{where} is a {type(given).__name__}; give an object with any of {', '.join(known)}")
    for name in given:
        if name not in known:
            meant = re.sub("|".join(_SYNONYMS), lambda word: _SYNONYMS[word[0]], str(name).lower())
            near = difflib.get_close_matches(meant, known, n=1, cutoff=0.5)
            guess = f"did you mean {near[0]!r}? " if near else ""
            raise ConfigError(f"{where} has no option {name!r:.80}; {guess}Its options are {', '.join(sorted(known))}")


def manager_options(given: Mapping[str, Any], where: str, *, others: Collection[str] = ()) -> dict[str, Any]:
    """Keyword arguments for `BlockManager`. `others` are the engine's own options, which are let through unread."""
    check_names(given, (*CACHE_OPTIONS, *others), where)
    options = {name: given[name] for name in CACHE_OPTIONS if given.get(name) is not None}
    for name, value in options.items():
        if name in _SIZES:
            options[name] = parse_size(value, name)
        elif name in _TEXTS and not (isinstance(value, str | os.PathLike) and value):
            raise ConfigError(f"{name} in {where} is {value!r:.80}; give it as text, or leave it out")
        elif name == "weight_version" and (isinstance(value, bool) or not isinstance(value, int | str)):
            raise ConfigError(f"weight_version in {where} is {value!r:.80}; give text or a whole number")
    if ("disk_dir" in options) != bool(options.get("disk_bytes")):
        raise ConfigError(f'a disk tier needs both disk_dir and disk_bytes (such as "100GiB") in {where}')
    if "disk_dir" in options:
        options["disk_dir"] = os.path.expanduser(options["disk_dir"])
    return options
