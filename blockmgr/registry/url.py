"""Read a registry's address. No error here quotes the text: a mistyped address can hold a password anywhere."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from blockmgr.errors import ConfigError, UnavailableError
from blockmgr.paths import local_path

_FORMS = "file:///absolute/path, ./relative/path, redis://[[user]:password@]host[:port][/db], or rediss:// for TLS"
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_OPTIONS = ("username", "password", "password_file", "socket_timeout", *_TLS_FILES)
_DEFAULTS = {"port": 6379, "db": 0, "socket_timeout": 5.0, "socket_keepalive": True}
# redis-py skips what it cannot read, so it would take the start of a password with a "/" in it for the host.
_REDIS_URL = re.compile(rf"(?i:redis|valkey)([sS]?)(://[^/?#]+(/\d*)?/?(\?(({'|'.join(_OPTIONS)})=[^&#@]*(&|$))*)?)")


def absolute(url: str | os.PathLike[str]) -> str:
    """The address as text for another process, which has another working directory."""
    return os.fspath(url) if "://" in os.fspath(url) else os.path.abspath(os.path.expanduser(url))


def parse(url: str | os.PathLike[str]) -> Path | dict[str, Any]:
    """A directory, or the arguments of `redis.Redis`."""
    if not isinstance(url, str | os.PathLike):
        raise ConfigError(f"the registry is a {type(url).__name__}; give {_FORMS}")
    if not isinstance(url, str) or (url := url.strip()).lower().startswith(("/", "./", "../", "~", "file:")):
        return Path(local_path(url, "registry"))
    malformed = ConfigError(
        f"the registry's address is malformed; give {_FORMS}. Percent-encode / ? # @ in a password. "
        f"The options are {', '.join(_OPTIONS)}"
    )
    if not (match := _REDIS_URL.fullmatch(url)):
        raise malformed
    try:
        from redis.connection import parse_url
    except ImportError:
        raise UnavailableError("a redis:// registry needs its client: pip install 'blockmgr[redis]'") from None
    try:
        options: dict[str, Any] = _DEFAULTS | parse_url("redis" + match[2].replace("+", "%2B"))
        options["host"].encode("idna")
    except (ValueError, KeyError):
        raise malformed from None
    if not 0 < options["socket_timeout"] <= 3600:
        raise ConfigError("socket_timeout in the registry's address must be a number of seconds, over 0 and up to 3600")
    for name in options.keys() & _TLS_FILES:
        if not match[1]:
            raise ConfigError(f"{name} is given, but redis:// does not encrypt; use rediss://")
        if not os.path.isfile(options[name]):
            raise ConfigError(f"{name} is {options[name]!r:.200}, which is not a file; give the path of a PEM file")
    if (path := options.pop("password_file", None)) and "password" not in options:
        options["password"] = _read_password(path)
    tls = {"ssl": True, "ssl_cert_reqs": "required", "ssl_check_hostname": True} if match[1] else {}
    return options | tls | {"socket_connect_timeout": options["socket_timeout"]}


def _read_password(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return file.readline(4096).rstrip("\r\n")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ConfigError(f"password_file in the registry's address cannot be read: {reason}") from None
