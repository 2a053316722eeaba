"""The options that every engine takes. They arrive as JSON on a command line, so each is checked at start-up."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from blockmgr.cache.eviction import POLICIES
from blockmgr.cache.labels import checked_share, checked_ttl
from blockmgr.cache.naming import MAX_VERSION_LENGTH
from blockmgr.cache.tiers.shared.url import checked_store
from blockmgr.errors import ConfigError
from blockmgr.paths import local_path
from blockmgr.registry import url
from blockmgr.runtime.limits import memory_bytes
from blockmgr.sizes import parse_size

_SIZES = ("host_bytes", "disk_bytes", "shared_bytes", "queue_bytes")
_PATHS = ("disk_dir", "trace", "control")
_TEXTS = (*_PATHS, "registry", "eviction")
_SHARES = ("tenant_share", "keep_share")
CACHE_OPTIONS = (*_SIZES, *_TEXTS, *_SHARES, "shared", "ttl", "weight_version")
DEFAULT_HOST_BYTES = 2 << 30
# Other connectors' words for the same things.
_SYNONYMS = {"size": "bytes", "path": "dir", "cpu": "host", "storage": "disk", "remote": "shared"}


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
    """Keyword arguments for `open_manager`. `others` are the engine's own options, which are let through unread."""
    check_names(given, (*CACHE_OPTIONS, *others), where)
    options = {name: given[name] for name in CACHE_OPTIONS if given.get(name) is not None}
    for name, value in options.items():
        if name in _SIZES:
            options[name] = parse_size(value, name)
        elif name in _SHARES:
            checked_share(value, name)
        elif name in _TEXTS and not (isinstance(value, str | os.PathLike) and value):
            raise ConfigError(f"{name} in {where} is {value!r:.80}; give it as text, or leave it out")
        elif name == "weight_version" and (isinstance(value, bool) or not isinstance(value, int | str)):
            raise ConfigError(f"weight_version in {where} is {value!r:.80}; give text or a whole number")
    if ("disk_dir" in options) != bool(options.get("disk_bytes")):
        raise ConfigError(f'a disk tier needs both disk_dir and disk_bytes (such as "100GiB") in {where}')
    if len(str(options.get("weight_version"))) > MAX_VERSION_LENGTH or options.get("weight_version") == "":
        raise ConfigError(f"weight_version in {where} must have 1 to {MAX_VERSION_LENGTH} characters")
    if options.get("eviction", POLICIES[0]) not in POLICIES:
        raise ConfigError(f"eviction in {where} is {options['eviction']!r:.80}; choose {' or '.join(POLICIES)}")
    if options.get("queue_bytes") == 0:
        raise ConfigError(f"queue_bytes in {where} is 0, which would drop every store; raise it")
    if "registry" in options:
        url.parse(options["registry"])
    checked_store(options.get("shared"), options.get("shared_bytes", 0))
    checked_ttl(options.get("ttl"))
    options |= {name: local_path(options[name], name) for name in _PATHS if name in options}
    if "control" in options:
        _make_directory(options["control"], where)
    return options


def _make_directory(path: str, where: str) -> None:
    """A server that could not be told to forget must not start."""
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise ConfigError(f"control in {where} is {path!r}: {error.strerror}; give a directory to write in") from None


def check_budgets(options: Mapping[str, Any], ranks: int, where: str) -> None:
    """Refuse what `ranks` managers with these options could never get from this machine, however idle it were."""
    limits = {"host_bytes": (memory_bytes(), "this machine or its container has")}
    if "disk_dir" in options:
        limits["disk_bytes"] = _file_system_size(options["disk_dir"]), f"the file system of {options['disk_dir']!r} has"
    for name, (limit, holder) in limits.items():
        if 0 < limit < (total := options.get(name, 0) * ranks):
            raise ConfigError(
                f"{name} in {where} is {options[name]:,} for each rank, so {total:,} for {ranks} here, but {holder} "
                f"{limit:,} bytes; ask for less than {limit // ranks:,}"
            )


def _file_system_size(path: str) -> int:
    """Where the directory is or will be. 0 if the file system does not say."""
    for folder in (Path(path), *Path(path).parents):
        with contextlib.suppress(OSError):
            return shutil.disk_usage(folder).total
    return 0
