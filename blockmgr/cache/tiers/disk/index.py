"""The index file: which key is in which slot. docs/formats.md gives the format.

Every record checks itself and carries a serial number, and a slot's highest number wins. So records can be torn, lost
or written in any order, and the rest still count. Changes go to a journal, which is folded into a table when full.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from blockmgr.cache.keys import unpack_keys
from blockmgr.cache.labels import LABEL, Labels, Terms
from blockmgr.cache.tiers.disk.files import open_private, read_at, read_start, write_at, zero_from
from blockmgr.errors import StorageError
from blockmgr.layouts.file import NO_CELL, storage_error, sync_directory
from blockmgr.layouts.framing import HEADER_BYTES, allocate, frame, unframe
from blockmgr.transfer.seal import splitmix64

VERSION = 2
MAGIC = b"blockmgr-index\n\0"
UPGRADE = ".upgrade"

_MAX_SERIAL = 1 << 62
_HALF = np.uint64(32)
_LOW = np.uint64(0xFFFFFFFF)
_KEPT = np.uint64(1 << 63)
_NEVER = 0xFFFFFFFF
_V1_WORDS = 4

# A record is two words of the key (zero for an empty slot), the serial number below the mark of a kept block, the
# tenant below the expiry, in a packed directory the cell plus one, and a 32-bit check below the slot.
Records: TypeAlias = NDArray[np.uint64]
_SERIAL, _LABEL, _CELL = 2, 3, 4


class Change(NamedTuple):
    """These slots have these keys, cells and labels now, or are empty."""

    slots: Sequence[int]
    keys: Sequence[bytes] | None = None
    cells: NDArray[np.int64] | int = NO_CELL
    labels: Labels | None = None


class Entries(NamedTuple):
    """Different keys [n, 2] in different slots [n], with their cells and labels [n], the least recently used first."""

    keys: NDArray[np.uint64]
    slots: NDArray[np.int64]
    cells: NDArray[np.int64]
    labels: Labels

    @classmethod
    def empty(cls, slots: NDArray[np.int64]) -> Entries:
        return cls(np.zeros((len(slots), 2), np.uint64), slots, np.full(len(slots), NO_CELL), _unlabelled(len(slots)))

    def where(self, chosen: NDArray[Any] | slice) -> Entries:
        return Entries(self.keys[chosen], self.slots[chosen], self.cells[chosen], self.labels[chosen])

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
    version: int = VERSION
    source: object = None  # All that it depends on.


def index_bytes(capacity: int, packed: bool = False) -> int:
    """Unpacked, it is as large as in version 1, so that a budget holds as many blocks as it did."""
    return HEADER_BYTES + (56 * capacity + 3072 if packed else 32 * (capacity + capacity // 4 + 64))


def indexed_slots(path: str) -> int:
    """A bound that no header can inflate."""
    return os.path.getsize(path) // (_V1_WORDS * 8) if os.path.exists(path) else 0


def encode_header(fields: Mapping[str, object]) -> bytes:
    return frame(MAGIC, VERSION, json.dumps(fields).encode())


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
    capacity = min(capacity, max(indexed_slots(path), 1))
    return scan(read_start(path, index_bytes(capacity, bool(fields.get("packed")))), fields, capacity)


def scan(data: bytes | bytearray, fields: Mapping[str, Any], capacity: int) -> Scan:
    """What a file's bytes say of slots below `capacity`, whatever they are. Its header may be damaged."""
    salt, body, packed = _salt(fields["identity"]), memoryview(data)[HEADER_BYTES:], bool(fields.get("packed"))
    source = capacity, salt, packed, data
    current = packed or data[len(MAGIC) : len(MAGIC) + 4] == VERSION.to_bytes(4, "little")
    if not current and (found := _scan(_version_1(body), salt, capacity)).last_serial:
        return found._replace(version=1, source=source)
    return _scan(_records_in(body, capacity, packed), salt, capacity)._replace(source=source)


class IndexFile:
    """An index that is open for writing, by one thread. `capacity` is how many slots its block file has now."""

    def __init__(self, path: str, fields: Mapping[str, Any], capacity: int) -> None:
        self.path = path
        self._fields, self._header, self._salt = fields, encode_header(fields), _salt(fields["identity"])
        self._capacity, self._packed = capacity, bool(fields.get("packed"))
        self._words = _words(self._packed)
        self._file = open_private(path)
        self._serial = 1
        self._position = 0
        self._promised = True  # The journal may hold records that a flush made durable.

    def read(self, known: Scan | None = None) -> Entries:
        """The entries, from `known` if that still holds. A file that is old, damaged or resized is written anew."""
        fd, size = self._file.fileno(), index_bytes(self._capacity, self._packed)
        data = read_at(fd, size, 0)
        unchanged = known is not None and known.source == (self._capacity, self._salt, self._packed, data)
        found = known if known and unchanged else scan(data, self._fields, self._capacity)
        self._serial, self._position = found.last_serial + 1, found.last_in_journal + 1
        if found.version < VERSION:
            self._upgrade(found.entries)
        elif found.damaged or os.fstat(fd).st_size != size or os.pread(fd, HEADER_BYTES, 0) != self._header:
            self.rewrite(found.entries, self._capacity)
        return found.entries

    def rewrite(self, entries: Entries, capacity: int) -> None:
        """Make the file say exactly this. Every slot gets a new record, which overrules whatever a crash leaves."""
        empty = np.ones(capacity, np.bool_)
        empty[entries.slots] = False
        records = np.concatenate([self._records(Entries.empty(np.flatnonzero(empty))), self._records(entries)])
        fd, size = self._file.fileno(), index_bytes(capacity, self._packed)
        allocate(fd, size)
        self._capacity, self._promised = capacity, True
        self._write_table(records)
        write_at(fd, bytes(size - self._journal_start), self._journal_start)
        os.ftruncate(fd, size)
        os.fdatasync(fd)

    def append(self, changes: Sequence[Change]) -> None:
        """Record changes, in order, with one write."""
        if not changes:
            return
        slots = np.concatenate([np.array(each.slots, np.int64) for each in changes])
        keys = b"".join(bytes(16 * len(each.slots)) if each.keys is None else b"".join(each.keys) for each in changes)
        cells = np.concatenate([np.full(len(each.slots), each.cells) for each in changes])
        labels = b"".join((_unlabelled(len(own)) if given is None else given).tobytes() for own, _, _, given in changes)
        entries = Entries(np.frombuffer(keys, np.uint64).reshape(-1, 2), slots, cells, np.frombuffer(labels, LABEL))
        records, fd, size = self._records(entries), self._file.fileno(), index_bytes(self._capacity, self._packed)
        try:
            if (offset := self._journal_start + self._position * self._words * 8) + records.nbytes <= size:
                write_at(fd, records, offset)
                self._position += len(records)
            else:
                body = memoryview(read_at(fd, size - HEADER_BYTES, HEADER_BYTES))
                every = np.concatenate([_records_in(body, self._capacity, self._packed), records])
                self._write_table(_latest(every, _sound(every, self._salt, self._capacity), self._capacity))
        except OSError as error:
            raise storage_error(error, f"write {self.path!r}") from error

    def erase(self) -> None:
        """Zero every record."""
        zero_from(fd := self._file.fileno(), HEADER_BYTES)
        allocate(fd, index_bytes(self._capacity, self._packed))
        self._position = 0

    def sync(self) -> None:
        if not os.fstat(self._file.fileno()).st_nlink:
            raise StorageError(f"{self.path!r} was deleted while in use, so a restart will find no blocks")
        os.fdatasync(self._file.fileno())
        self._promised = True

    def close(self) -> None:
        self._file.close()

    @property
    def _journal_start(self) -> int:
        return HEADER_BYTES + self._capacity * (self._words * 8 - 4)

    def _upgrade(self, entries: Entries) -> None:
        """A new file takes the old one's place, so that a kill leaves one or the other."""
        self._file.close()
        self._file = open_private(self.path + UPGRADE)
        self.rewrite(entries, self._capacity)
        os.replace(self.path + UPGRADE, self.path)
        sync_directory(os.path.dirname(self.path))

    def _records(self, entries: Entries) -> Records:
        keys, slots, cells, labels = entries
        records = np.empty((len(slots), self._words), np.uint64)
        records[:, :2], records[:, -1] = keys, slots.astype(np.uint64) << _HALF
        records[:, _SERIAL] = np.arange(self._serial, self._serial + len(slots), dtype=np.uint64)
        records[:, _SERIAL] |= labels["keep"] * _KEPT
        records[:, _LABEL] = np.minimum(labels["expires"], _NEVER).astype(np.uint64) << _HALF | labels["tenant"]
        if self._packed:
            records[:, _CELL] = cells + 1
        records[:, -1] |= _checks(records, self._salt)
        self._serial += len(slots)
        return records

    def _write_table(self, records: Records) -> None:
        fd, table = self._file.fileno(), np.zeros((self._capacity, 2 * self._words - 1), np.uint32)
        table[(records[:, -1] >> _HALF).astype(np.int64)] = records.view(np.uint32)[:, :-1]
        write_at(fd, self._header, 0)
        write_at(fd, table, HEADER_BYTES)
        # Flushed records must be safe in the table before the journal is overwritten. Others were never promised,
        # and a sync would hold up every store while the device empties its cache.
        if self._promised:
            os.fdatasync(fd)
        self._position, self._promised = 0, False


def _unlabelled(count: int) -> Labels:
    return Terms(expires=math.inf).labels(count)


def _words(packed: bool) -> int:
    return _CELL + 1 + packed


def _rows(body: memoryview, halves: int) -> NDArray[np.uint32]:
    return np.frombuffer(body, "<u4", len(body) // (4 * halves) * halves).reshape(-1, halves)


def _records_in(body: memoryview, capacity: int, packed: bool) -> Records:
    """The table's records leave out their slot, which is their position."""
    end = capacity * 4 * ((halves := 2 * _words(packed)) - 1)
    table, journal = _rows(body[:end], halves - 1), _rows(body[end:], halves)
    records = np.empty((len(table) + len(journal), halves), np.uint32)
    records[: len(table), :-1], records[len(table) :] = table, journal
    records[: len(table), -1] = np.arange(len(table))
    return records.view(np.uint64)


def _version_1(body: memoryview) -> Records:
    """Its records have no labels, and the slot below the check."""
    return _rows(body, 2 * _V1_WORDS).take([0, 1, 2, 3, 4, 5, 7, 6], axis=1).view(np.uint64)


def _scan(records: Records, salt: np.uint64, capacity: int) -> Scan:
    sound = _sound(records, salt, capacity)
    latest = _latest(records, sound, capacity)
    if not (filled := (latest[:, 0] | latest[:, 1]) != 0).all():
        latest = latest.compress(filled, axis=0)
    entries = Entries.empty((latest[:, -1] >> _HALF).astype(np.int64))._replace(keys=latest[:, :2])
    if records.shape[1] > _V1_WORDS:
        expires, labels = latest[:, _LABEL] >> _HALF, entries.labels
        labels["tenant"], labels["keep"] = latest[:, _LABEL] & _LOW, latest[:, _SERIAL] >= _KEPT
        labels["expires"] = np.where(expires == _NEVER, math.inf, expires)
    if records.shape[1] == _words(packed=True):
        entries.cells[:] = latest[:, _CELL].astype(np.int64) - 1
    if not np.diff(np.sort(latest[:, 0])).all():  # The record that emptied a key's earlier slot may have been lost.
        rows = dict(zip(entries.key_list(), range(len(latest)), strict=True))
        entries = entries.where(np.sort(np.fromiter(rows.values(), np.int64)))
    serials = np.where(sound, records[:, _SERIAL] & ~_KEPT, 0)
    in_journal = int(serials[capacity:].argmax()) if serials[capacity:].any() else -1
    damaged = records.compress(~sound, axis=0).view(np.uint32)[:, :-1].any(axis=1)
    return Scan(entries, int(damaged.sum()), int(serials.max(initial=0)), in_journal)


def _salt(identity: str) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.sha256(identity.encode("utf-8", "replace")).digest()[:8], "little"))


def _checks(records: Records, salt: np.uint64) -> NDArray[np.uint64]:
    checks = np.empty(len(records), np.uint64)
    for start in range(0, len(records), 1 << 14):  # Pieces that stay in the cache are several times faster.
        piece = records[start : start + (1 << 14)]
        state = splitmix64((piece[:, -1] >> _HALF) ^ salt)
        for word in range(piece.shape[1] - 1):
            state = splitmix64(state ^ piece[:, word])
        checks[start : start + len(piece)] = state >> _HALF
    return checks


def _sound(records: Records, salt: np.uint64, capacity: int) -> NDArray[np.bool_]:
    serials, last = records[:, _SERIAL] & ~_KEPT, records[:, -1]
    in_range = (serials > 0) & (serials < _MAX_SERIAL) & (last >> _HALF < capacity)
    return np.asarray(in_range & (_checks(records, salt) == last & _LOW))


def _latest(records: Records, sound: NDArray[np.bool_], capacity: int) -> Records:
    """Each slot's last sound record, in the order of their serial numbers."""
    rows = np.flatnonzero(sound)
    rows = rows[np.argsort(records[rows, _SERIAL] & ~_KEPT)]
    slots, ranks = (records[rows, -1] >> _HALF).astype(np.int64), np.arange(len(rows))
    last = np.full(capacity, -1)
    np.maximum.at(last, slots, ranks)
    latest: Records = records.take(rows[last[slots] == ranks], axis=0)
    return latest
