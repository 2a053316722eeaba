"""Read a registry's address. No error here quotes the text: a mistyped address can hold a password anywhere."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from blockmgr.errors import ConfigError
from blockmgr.paths import local_path

DEFAULT_SOCKET_TIMEOUT = 5.0
_FORMS = "file:///absolute/path, redis://[[user]:password@]host[:port][/db], or rediss:// for TLS"
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_OPTIONS = ("username", "password", "password_file", "socket_timeout", *_TLS_FILES)


@dataclass(frozen=True)
class ServerAddress:
    url: str  # without credentials
    options: dict[str, Any] = field(repr=False)  # for redis.Redis

    def scrub(self, text: str) -> str:
        password = self.options["password"]
        if password and "unknown command" in text:  # the server quotes the arguments, and may cut them short
            return "unknown command"
        return text.replace(password, "***") if password else text


def parse(url: str | os.PathLike[str]) -> Path | ServerAddress:
    if not isinstance(url, str | os.PathLike):
        raise ConfigError(f"the registry is a {type(url).__name__}; give {_FORMS}")
    if not isinstance(url, str) or url.strip().lower().startswith(("/", "./", "../", "~", "file:")):
        return Path(local_path(url.strip() if isinstance(url, str) else url, "registry"))
    if (scheme := url.strip().partition("://")[0].lower()) in ("redis", "rediss", "valkey", "valkeys"):
        return _server(url.strip(), tls=scheme in ("rediss", "valkeys"))
    raise ConfigError(f"the registry's address has no known scheme; give {_FORMS}")


def _server(text: str, *, tls: bool) -> ServerAddress:
    malformed = ConfigError(f"the registry's address is malformed; give {_FORMS}. Percent-encode / ? # @ in a password")
    try:
        parts = urlsplit(text)
        host, port = parts.hostname, 6379 if parts.port is None else parts.port
        db = int(parts.path.strip("/") or 0)
        (host or "").encode("idna")
    except ValueError:
        raise malformed from None
    # An @ after the host means that a password was cut short, and that what looks like the host is not one.
    if not host or db < 0 or parts.fragment or "@" in parts.query:
        raise malformed
    pairs = (pair.partition("=") for pair in parts.query.split("&") if pair)
    query = {name: unquote(value) for name, _, value in pairs}
    if not query.keys() <= set(_OPTIONS):
        raise ConfigError(f"the registry's address has an unknown option; the options are {', '.join(_OPTIONS)}")
    timeout = _timeout(query.get("socket_timeout"))
    options: dict[str, Any] = {
        "host": host,
        "port": port,
        "db": db,
        "username": unquote(parts.username or "") or query.get("username"),
        "password": unquote(parts.password or "") or query.get("password") or _password(query.get("password_file")),
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "socket_keepalive": True,
    }
    files = {name: query[name] for name in _TLS_FILES if name in query}
    for name, path in files.items():
        if not tls:
            raise ConfigError(f"{name} is given, but redis:// does not encrypt; use rediss://")
        if not os.path.isfile(path):
            raise ConfigError(f"{name} is {path!r:.200}, which is not a file; give the path of a PEM file")
    if tls:
        options |= {"ssl": True, "ssl_cert_reqs": "required", "ssl_check_hostname": True, **files}
    shown = f"[{host}]" if ":" in host else host
    return ServerAddress(f"{'rediss' if tls else 'redis'}://{shown}:{port}/{db}", options)


def _timeout(text: str | None) -> float:
    try:
        seconds = DEFAULT_SOCKET_TIMEOUT if text is None else float(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds <= 3600:
        raise ConfigError("socket_timeout in the registry's address must be a number of seconds, over 0 and up to 3600")
    return seconds


def _password(path: str | None) -> str | None:
    if path is None:
        return None
    try:
        with open(path, encoding="utf-8-sig") as file:
            return file.readline(4096).rstrip("\r\n")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ConfigError(f"password_file in the registry's address cannot be read: {reason}") from None
