"""Read a shared store's address. No error here quotes the text: a mistyped address can hold a secret anywhere."""

from __future__ import annotations

import os
import re

from blockmgr.cache.tiers.shared.client import StoreClient
from blockmgr.cache.tiers.shared.directory import DirectoryClient
from blockmgr.cache.tiers.shared.s3 import S3Client
from blockmgr.errors import ConfigError
from blockmgr.paths import local_path
from blockmgr.sizes import parse_size

_S3_URL = re.compile(r"(?i:s3)://([A-Za-z0-9][\w.-]{0,254})((?:/(?!\.\.?(?:/|$))[\w!.*'()=+,-]+)*)/?", re.ASCII)
_MAX_LENGTH = 700  # S3 allows a key 1,024 bytes.


def parse_url(url: object) -> StoreClient:
    """The client of a store. Nothing is opened or sent yet."""
    if isinstance(url, os.PathLike):
        url = os.fspath(url)
        url = url if not isinstance(url, str) or ":/" in url else os.path.abspath(os.path.expanduser(url))
    if isinstance(url, str) and "\0" not in (url := url.strip()):
        if url.lower().startswith(("/", "./", "../", "~", "file:/")):
            return DirectoryClient(local_path(url, "shared"))
        if len(url) <= _MAX_LENGTH and (match := _S3_URL.fullmatch(url)):
            return S3Client(match[1], match[2][1:])
    raise ConfigError(
        "shared is not the address of a store; give file:///absolute/path or s3://bucket/prefix. Credentials and the "
        "endpoint go in AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"
    )


def checked_store(url: object, nbytes: int | str) -> int:
    """The budget in bytes, if the two options make a store or leave it out."""
    budget = parse_size(nbytes, "shared_bytes")
    if url is not None:
        parse_url(url)
    if (url is None) != (not budget):
        raise ConfigError(
            f"{'shared_bytes' if budget else 'shared'} is given alone; give shared and shared_bytes, or neither"
        )
    return budget
