"""The stored form of an entry, the same in a file and in Redis."""

from __future__ import annotations

import logging
import struct
import zlib
from typing import NamedTuple

from blockmgr.errors import ConfigError, FormatError

log = logging.getLogger(__name__)

VERSION = 1
MAX_NAME_BYTES = 64 << 10
MAX_VALUE_BYTES = 256 << 20
_MAGIC = b"BMRG"
_HEADER = struct.Struct("<4sI8sQQII")
HEADER_BYTES = _HEADER.size
MAX_ENTRY_BYTES = HEADER_BYTES + MAX_NAME_BYTES + MAX_VALUE_BYTES + 4


class Header(NamedTuple):
    """The fields before an entry's name."""

    writer: bytes  # random for each Registry object
    serial: int  # orders the writes to a name: nanoseconds since 1970, or more where clocks disagree
    ttl_ms: int  # 0 never expires
    name_bytes: int
    value_bytes: int


class Entry(NamedTuple):
    """An entry that is ready to be written."""

    name: str
    header: Header
    data: bytes  # the whole stored form


def name_to_bytes(name: str) -> bytes:
    return name.encode("utf-8", "surrogatepass")


def name_from_bytes(raw: bytes) -> str | None:
    try:
        return raw.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:
        return None


def check_name(name: str) -> str:
    if not isinstance(name, str) or not name:
        raise ConfigError(f"a registry name is a non-empty str, not {name!r:.80}")
    if len(name_to_bytes(name)) > MAX_NAME_BYTES:
        raise ConfigError(f"the name {name[:40]!r}... is longer than {MAX_NAME_BYTES} bytes; shorten or hash it")
    return name


def encode(name: str, value: bytes, writer: bytes, serial: int, ttl_ms: int) -> Entry:
    raw_name = name_to_bytes(check_name(name))
    if not isinstance(value, bytes | bytearray | memoryview):
        raise ConfigError(f"the value for {name!r:.80} is a {type(value).__name__}; encode it to bytes")
    value = bytes(value)
    if len(value) > MAX_VALUE_BYTES:
        raise ConfigError(f"the value for {name!r:.80} has {len(value)} bytes, over {MAX_VALUE_BYTES}; split it")
    header = Header(writer, serial, ttl_ms, len(raw_name), len(value))
    front = _HEADER.pack(_MAGIC, VERSION, *header) + raw_name
    checksum = zlib.crc32(value, zlib.crc32(front))
    return Entry(name, header, b"".join((front, value, checksum.to_bytes(4, "little"))))


def decode_header(data: bytes) -> Header | None:
    """The header at the start of `data`, or None if there is none that this release can read."""
    if len(data) < HEADER_BYTES:
        return None
    magic, version, *fields = _HEADER.unpack_from(data)
    header = Header(*fields)
    fits = header.name_bytes <= MAX_NAME_BYTES and header.value_bytes <= MAX_VALUE_BYTES
    return header if magic == _MAGIC and version == VERSION and fits else None


def decode_value(name: str, data: bytes) -> bytes | None:
    """The value. A damaged entry counts as absent, so that it can be written again and hides no other."""
    header = decode_header(data)
    intact = zlib.crc32(memoryview(data)[:-4]).to_bytes(4, "little") == data[-4:]
    if intact and header is not None:
        start = HEADER_BYTES + header.name_bytes
        if data[HEADER_BYTES:start] == name_to_bytes(name) and len(data) == start + header.value_bytes + 4:
            return data[start:-4]
    version = int.from_bytes(data[4:8], "little")
    if intact and data.startswith(_MAGIC) and version > VERSION:
        raise FormatError(f"registry entry {name!r:.80} has format {version}, newer than {VERSION}; upgrade blockmgr")
    log.warning("registry entry %.80r is damaged and counts as absent", name)
    return None
