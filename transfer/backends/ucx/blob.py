"""The blobs that processes hand each other: how to reach an engine, and a layout that it exported.

NIXL sees no byte of either. Its own metadata comes from the live peer, once that has proved to be the one named here.
"""

from __future__ import annotations

import ipaddress
import re
import struct
import zlib
from functools import lru_cache
from typing import Any, NamedTuple

import msgpack
import numpy as np

from blockmgr.errors import FormatError
from blockmgr.layouts.config import LayoutConfig, decode_config, encode_config
from blockmgr.layouts.geometry import Geometry
from blockmgr.layouts.storage import Kind

VERSION = 2
MAX_BLOB_BYTES = 256 << 10  # The geometry of the deepest layout takes 192 KiB.

_HEADER = struct.Struct("<8sII")
_CONTACT, _LAYOUT = b"BLKMPEER", b"BLKMEXPT"
_NAME = re.compile("blockmgr-[0-9a-f]{32}")
_CONTACT_TYPES = (str, str, int, str, str)
_ADDRESS_LIMIT = 2.0**62
_KINDS = {kind.value: kind for kind in Kind if kind is not Kind.REMOTE}


class Contact(NamedTuple):
    """One run of one engine. A process that restarts has a new `name`.

    Engines have the same `loopback` if they share one, and it is empty where that cannot be told.
    """

    name: str
    host: str
    port: int
    hostname: str
    loopback: str

    @property
    def endpoint(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Offer(NamedTuple):
    """An exported layout. Exports of one layout have one `memory`. `notices` asks to be told of each transfer."""

    owner: Contact
    export: int
    memory: int
    kind: Kind
    geometry: Geometry
    writable: bool
    leased: bool
    notices: bool


def encode_contact(contact: Contact) -> bytes:
    return _frame(_CONTACT, list(contact))


def decode_contact(blob: bytes) -> Contact:
    return _contact(*_fields(blob, _CONTACT, "an engine's peers.metadata", _CONTACT_TYPES))


def encode_offer(offer: Offer) -> bytes:
    geometry = offer.geometry
    table = np.column_stack([geometry.starts, geometry.strides]).astype("<i8").tobytes()
    layout = [offer.export, offer.memory, offer.kind.value, msgpack.packb(encode_config(geometry.config)), table]
    return _frame(_LAYOUT, [*offer.owner, *layout, offer.writable, offer.leased, offer.notices])


def decode_offer(blob: bytes) -> Offer:
    fields = _fields(blob, _LAYOUT, "engine.export", (*_CONTACT_TYPES, int, int, str, bytes, bytes, bool, bool, bool))
    export, memory, kind, config, table, *flags = fields[len(_CONTACT_TYPES) :]
    if kind not in _KINDS or min(export, memory) < 0:
        raise FormatError(f"the blob offers export {export} of {kind!r:.40} memory {memory}, which cannot be")
    owner = _contact(*fields[: len(_CONTACT_TYPES)])
    return Offer(owner, export, memory, _KINDS[kind], _geometry(owner.name, config, table), *flags)


def _frame(magic: bytes, fields: list[Any]) -> bytes:
    body: bytes = msgpack.packb(fields)
    return _HEADER.pack(magic, VERSION, zlib.crc32(body)) + body


def _fields(blob: bytes, magic: bytes, source: str, types: tuple[type, ...]) -> list[Any]:
    way_out = f"pass the bytes of {source} unchanged"
    if not isinstance(blob, bytes | bytearray | memoryview):
        raise FormatError(f"the blob is a {type(blob).__name__}; {way_out}")
    if (size := memoryview(blob).nbytes) > MAX_BLOB_BYTES:
        raise FormatError(f"the blob has {size:,} bytes, and none has over {MAX_BLOB_BYTES:,}; {way_out}")
    blob = bytes(blob)
    if size < _HEADER.size or not blob.startswith(magic):
        raise FormatError(f"the blob starts with {blob[:8]!r}, not {magic!r}; {way_out}")
    _, version, crc = _HEADER.unpack_from(blob)
    if version != VERSION:
        raise FormatError(f"the blob has version {version} and this release reads {VERSION}; run one release on both")
    if zlib.crc32(blob[_HEADER.size :]) != crc:
        raise FormatError(f"the blob is damaged or cut short; {way_out}")
    fields = _unpack(blob[_HEADER.size :])
    if not isinstance(fields, list) or tuple(map(type, fields)) != types:
        raise FormatError(f"the blob does not have the fields of its version; {way_out}")
    return fields


def _unpack(body: bytes) -> Any:
    try:
        return msgpack.unpackb(body, max_array_len=16, max_map_len=16, max_str_len=256, max_ext_len=0)
    except (ValueError, TypeError, OverflowError) as error:
        raise FormatError(f"the blob cannot be parsed: {error!s:.80}") from error


def _contact(name: str, host: str, port: int, *machine: str) -> Contact:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        address = None
    if address is None or address.is_unspecified or address.is_multicast or not 0 < port < 65536:
        raise FormatError(f"the blob's endpoint is {host!r:.80} port {port}; it must be one IP address and a port")
    if not _NAME.fullmatch(name):
        raise FormatError(f"the blob's {name!r:.80} is not an engine's name")
    return Contact(name, host, port, *machine)


@lru_cache(maxsize=256)
def _geometry(owner: str, packed_config: bytes, table: bytes) -> Geometry:
    """Plans and routes are cached by a geometry's identity, so all leases on one owner's layout get one object."""
    config: LayoutConfig = decode_config(_unpack(packed_config))
    if len(table) != config.num_layers * 6 * 8:
        raise FormatError(f"the blob has {len(table)} bytes of addresses for {config.num_layers} layers")
    rows = np.frombuffer(table, "<i8").reshape(-1, 6)
    geometry = Geometry(config, rows[:, 0].astype(np.int64), rows[:, 1:].astype(np.int64))
    if rows.min() < 0 or (rows @ np.array([1, *geometry.shape], np.float64)).max() > _ADDRESS_LIMIT:
        raise FormatError("the blob's addresses are out of range")
    return geometry
