"""Directories as people name them: by a path, or by a file:// URL."""

from __future__ import annotations

import os
import re
from urllib.parse import unquote

from blockmgr.errors import ConfigError

# Of the three slashes in a file URL, pathlib leaves one.
_SCHEME = re.compile(r"\s*(file(?=:/)|[a-z][a-z0-9+]*(?=://)):(//)?", re.IGNORECASE)


def local_path(given: object, option: str) -> str:
    """The absolute path that the value of `option` names. No error quotes a URL, which may hold a password."""
    path = os.fspath(given) if isinstance(given, os.PathLike) else given
    if isinstance(path, str) and (url := _SCHEME.match(path)):
        path = unquote(path[url.end() :].strip().removeprefix("localhost"), errors="surrogateescape")
        if url[1].lower() != "file":
            raise ConfigError(f"{option} is a {url[1]:.20}:// URL; give a directory's path, or a file:// URL")
        if not path.startswith("/"):
            raise ConfigError(f"a file:// {option} needs an absolute path, so three slashes: file:///run/job")
    if not isinstance(path, str) or not path or "\0" in path:
        raise ConfigError(f"{option} is {given!r:.80}; give a path, or a file:// URL")
    return os.path.abspath(os.path.expanduser(path))
