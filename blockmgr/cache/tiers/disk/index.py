"""The index file: which key is in which slot. docs/formats.md gives the format.

Every record checks itself and carries a serial number, and a slot's highest number wins. So records can be torn, lost
or written in any order, and the rest still count. Changes go to a journal, which is folded into a table when full.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from blockmgr.cache.keys import unpack_keys
from blockmgr.cache.tiers.disk.files import open_private, read_at, read_start, write_at
from blockmgr.errors import StorageError
from blockmgr.layouts.file import NO_CELL, storage_error
from blockmgr.layouts.framing import HEADER_BYTES, allocate, frame, unframe
from blockmgr.transfer.seal import splitmix64

VERSION = 2
MAGIC = b"blockmgr-index\n\0"

_LEAST_JOURNAL = 64
_MAX_SERIAL = 1 << 62
_HALF = np.uint64(32)
_LOW = np.uint64(0xFFFFFFFF)

# A record is two words of the key (zero for an empty slot), the serial number, the words that its version adds, and
# the slot below a 32-bit check. Version 2 adds the block's cell plus one.
Records: TypeAlias = NDArray[np.uint64]
_WORDS = {1: 4, 2: 5}
_CELL = 3


class Change(NamedTuple):
    """These slots have these keys and cells now, or are empty."""

    slots: Sequence[int]
    keys: Sequence[bytes] | None = None
    cells: NDArray[np.int64] | int = NO_CELL


class Entries(NamedTuple):
    """Different keys [n, 2] in different slots [n], with their cells [n], the least recently used first."""

    keys: NDArray[np.uint64]
    slots: NDArray[np.int64]
    cells: NDArray[np.int64]

    def where(self, chosen: NDArray[Any] | slice) -> Entries:
        return Entries(self.keys[chosen], self.slots[chosen], self.cells[chosen])

    def tags(self) -> NDArray[np.uint64]:
        """Each key's last three bytes, which name its weights."""
        return self.keys[:, 1] >> np.uint64(40)

    def key_list(self) -> list[bytes]:
        return unpack_keys(np.ascontiguousarray(self.keys))


class Scan(NamedTuple):
    entries: Entries
    damaged: int
    last_serial: int
    last_in_journal: int


def journal_records(capacity: int) -> int:
    return capacity // 4 + _LEAST_JOURNAL


def version_for(packed: object) -> int:
    """An index without cells stays at version 1, so that a budget holds as many blocks as it did."""
    return VERSION if packed else 1


def index_bytes(capacity: int, version: int = 1) -> int:
    return HEADER_BYTES + (capacity + journal_records(capacity)) * _WORDS[version] * 8


def indexed_slots(path: str) -> int:
    """A bound that no header can inflate."""
    return os.path.getsize(path) // (_WORDS[1] * 8) if os.path.exists(path) else 0


def encode_header(fields: Mapping[str, object]) -> bytes:
    return frame(MAGIC, version_for(fields.get("packed")), json.dumps(fields).encode())


def decode_header(header: bytes, path: str) -> dict[str, Any] | None:
    """The header's fields, or None if it is damaged."""
    if (body := unframe(header, MAGIC, VERSION, path)) is None:
        return None
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) and isinstance(fields.get("identity"), str) else None


def scan_file(path: str, fields: Mapping[str, Any], capacity: int) -> Scan:
    """Reads only. A missing file has no entries."""
    capacity, version = min(capacity, max(indexed_slots(path), 1)), version_for(fields.get("packed"))
    return scan(read_start(path, index_bytes(capacity, version))[HEADER_BYTES:], fields["identity"], capacity, version)


def scan(body: bytes | bytearray, identity: str, capacity: int, version: int = 1) -> Scan:
    """What the bytes after the header say of slots below `capacity`, whatever they are."""
    records = _as_records(body, version)
    sound = _sound(records, _salt(identity), capacity)
    latest = _latest(records, sound, capacity)
    latest = latest[(latest[:, 0] | latest[:, 1]) != 0]
    cells = latest[:, _CELL].astype(np.int64) - 1 if version > 1 else np.full(len(latest), NO_CELL)
    entries = Entries(latest[:, :2], (latest[:, -1] & _LOW).astype(np.int64), cells)
    if not np.diff(np.sort(latest[:, 0])).all():  # The record that emptied a key's earlier slot may have been lost.
        rows = dict(zip(entries.key_list(), range(len(latest)), strict=True))
        entries = entries.where(np.sort(np.fromiter(rows.values(), np.int64)))
    serials = np.where(sound, records[:, 2], 0)
    in_journal = int(serials[capacity:].argmax()) if serials[capacity:].any() else -1
    return Scan(entries, int(records[~sound].any(axis=1).sum()), int(serials.max(initial=0)), in_journal)


class IndexFile:
    """An index that is open for writing, by one thread. `capacity` is how many slots its block file has now."""

    def __init__(self, path: str, fields: Mapping[str, Any], capacity: int) -> None:
        self.path = path
        self._header = encode_header(fields)
        self._identity: str = fields["identity"]
        self._capacity, self._version = capacity, version_for(fields.get("packed"))
        self._words = _WORDS[self._version]
        self._file = open_private(path)
        self._serial = 1
        self._position = 0
        self._promised = True  # The journal may hold records that a flush made durable.

    def read(self) -> Entries:
        """The entries. A file that is damaged, or of another size, is written anew."""
        fd, size = self._file.fileno(), index_bytes(self._capacity, self._version)
        found = scan(read_at(fd, size - HEADER_BYTES, HEADER_BYTES), self._identity, self._capacity, self._version)
        self._serial, self._position = found.last_serial + 1, found.last_in_journal + 1
        if found.damaged or os.fstat(fd).st_size != size or os.pread(fd, HEADER_BYTES, 0) != self._header:
            self.rewrite(found.entries, self._capacity)
        return found.entries

    def rewrite(self, entries: Entries, capacity: int) -> None:
        """Make the file say exactly this. Every slot gets a new record, which overrules whatever a crash leaves."""
        empty = np.ones(capacity, np.bool_)
        empty[entries.slots] = False
        slots = np.concatenate([np.flatnonzero(empty), entries.slots])
        keys = np.concatenate([np.zeros((int(empty.sum()), 2), np.uint64), entries.keys])
        cells = np.concatenate([np.full(int(empty.sum()), NO_CELL), entries.cells])
        fd, size = self._file.fileno(), index_bytes(capacity, self._version)
        end = HEADER_BYTES + capacity * self._words * 8
        allocate(fd, size)
        self._capacity, self._promised = capacity, True
        self._write_table(self._records(Entries(keys, slots, cells)))
        write_at(fd, bytes(size - end), end)
        os.ftruncate(fd, size)
        os.fdatasync(fd)

    def append(self, changes: Sequence[Change]) -> None:
        """Record changes, in order, with one write."""
        if not changes:
            return
        slots = np.concatenate([np.array(listed, np.int64) for listed, _, _ in changes])
        joined = b"".join(bytes(16 * len(listed)) if keys is None else b"".join(keys) for listed, keys, _ in changes)
        cells = np.concatenate([np.full(len(listed), own) for listed, _, own in changes])
        records = self._records(Entries(np.frombuffer(joined, np.uint64).reshape(-1, 2), slots, cells))
        fd, capacity = self._file.fileno(), self._capacity
        try:
            if self._position + len(records) <= journal_records(capacity):
                write_at(fd, records, HEADER_BYTES + (capacity + self._position) * self._words * 8)
                self._position += len(records)
            else:
                body = read_at(fd, index_bytes(capacity, self._version) - HEADER_BYTES, HEADER_BYTES)
                every = np.concatenate([_as_records(body, self._version), records])
                self._write_table(_latest(every, _sound(every, _salt(self._identity), capacity), capacity))
        except OSError as error:
            raise storage_error(error, f"write {self.path!r}") from error

    def sync(self) -> None:
        if not os.fstat(self._file.fileno()).st_nlink:
            raise StorageError(f"{self.path!r} was deleted while in use, so a restart will find no blocks")
        os.fdatasync(self._file.fileno())
        self._promised = True

    def close(self) -> None:
        self._file.close()

    def _records(self, entries: Entries) -> Records:
        keys, slots, cells = entries
        records = np.empty((len(slots), self._words), np.uint64)
        records[:, :2], records[:, -1] = keys, slots
        if self._version > 1:
            records[:, _CELL] = cells + 1
        records[:, 2] = np.arange(self._serial, self._serial + len(slots))
        records[:, -1] |= _checks(records, _salt(self._identity)) << _HALF
        self._serial += len(slots)
        return records

    def _write_table(self, records: Records) -> None:
        fd, table = self._file.fileno(), np.zeros((self._capacity, self._words), np.uint64)
        table[(records[:, -1] & _LOW).astype(np.int64)] = records
        write_at(fd, self._header, 0)
        write_at(fd, table, HEADER_BYTES)
        # Flushed records must be safe in the table before the journal is overwritten. Others were never promised,
        # and a sync would hold up every store while the device empties its cache.
        if self._promised:
            os.fdatasync(fd)
        self._position, self._promised = 0, False


def _as_records(body: bytes | bytearray, version: int) -> Records:
    words = _WORDS[version]
    return np.frombuffer(body, "<u8", len(body) // (8 * words) * words).reshape(-1, words)


def _salt(identity: str) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.sha256(identity.encode("utf-8", "replace")).digest()[:8], "little"))


def _checks(records: Records, salt: np.uint64) -> NDArray[np.uint64]:
    checks = np.empty(len(records), np.uint64)
    for start in range(0, len(records), 1 << 14):  # Pieces that stay in the cache are several times faster.
        piece = records[start : start + (1 << 14)]
        state = splitmix64((piece[:, -1] & _LOW) ^ salt)
        for word in range(piece.shape[1] - 1):
            state = splitmix64(state ^ piece[:, word])
        checks[start : start + len(piece)] = state >> _HALF
    return checks


def _sound(records: Records, salt: np.uint64, capacity: int) -> NDArray[np.bool_]:
    serials, last = records[:, 2], records[:, -1]
    in_range = (serials > 0) & (serials < _MAX_SERIAL) & ((last & _LOW) < capacity)
    return np.asarray(in_range & (_checks(records, salt) == last >> _HALF))


def _latest(records: Records, sound: NDArray[np.bool_], capacity: int) -> Records:
    """Each slot's last sound record, in the order of their serial numbers."""
    rows = np.flatnonzero(sound)
    rows = rows[np.argsort(records[rows, 2])]
    slots, ranks = (records[rows, -1] & _LOW).astype(np.int64), np.arange(len(rows))
    last = np.full(capacity, -1)
    np.maximum.at(last, slots, ranks)
    latest: Records = records.take(rows[last[slots] == ranks], axis=0)
    return latest
