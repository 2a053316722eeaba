"""Planning the way down: the engine's blocks to the host tier, and from there to disk. Each needs the ledger's lock."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from blockmgr.cache.groups import Chain, Offers
from blockmgr.cache.ledger import Ledger, Pins, Request, locate, missing, pick
from blockmgr.cache.tier import DISK, HOST, Move, Shelf


class StorePlan(NamedTuple):
    """`moves` read the engine's blocks, `joined` are equal stores in flight, and `later` do not concern the engine."""

    moves: list[Move]
    joined: set[Move]
    later: list[Move]
    dropped: int


def plan_store(ledger: Ledger, request: Request, ids: list[Offers], queue_bytes: int) -> StorePlan:
    """Blocks go to the host tier. If they do not all fit there, they also go straight to disk."""
    moves: list[Move] = []
    joined: set[Move] = set()
    later: list[Move] = []
    dropped, room = 0, ledger.counts["queued_bytes"] < queue_bytes
    for group, (chain, offered) in enumerate(zip(request.chains, ids, strict=True)):
        rows: Sequence[int] = range(len(chain))
        if None in offered:
            rows = [row for row in rows if offered[row] is not None]
        homeless, copying = rows, False
        for shelf in ledger.usable(group):
            lacking, others = missing(shelf, chain, rows)
            if not copying:
                ledger.counts["merged_blocks"] += len(others)
            joined.update(others)
            placed = ledger.place(shelf, chain, lacking, None, pick(offered, lacking), True) if room else []
            if not placed:
                shelf.insert(chain, (), [])
            moves += placed
            copying |= bool(placed or others)
            left = lacking[len(placed[0].rows) if placed else 0 :]
            homeless = list(set(left).intersection(homeless)) if left else []
            if not homeless:
                if not placed and shelf.tier.name == HOST:
                    later += plan_write_through(ledger, group, chain)
                break
        dropped += len(homeless)
    ledger.counts["dropped_blocks"] += dropped
    return StorePlan(moves, joined, later, dropped)


def accepted(ledger: Ledger, request: Request, ids: list[Offers], keys: int) -> int:
    """How many leading keys have all their offered blocks held."""
    for mask, offered, rule in zip(ledger.held(request), ids, ledger.groups.rules, strict=True):
        lost = (row for row, block in enumerate(offered) if block is not None and not mask[row])
        keys = min(keys, next(lost, keys) * rule.stride)
    return keys


def plan_write_through(ledger: Ledger, group: int, chain: Chain) -> list[Move]:
    """Copy to disk what the host tier holds of a chain."""
    host, disk = ledger.shelf(group, HOST), ledger.shelf(group, DISK)
    if host is None or disk is None:
        return []
    moves = []
    for _, rows, slots in locate([host], chain, missing(disk, chain, range(len(chain)))[0]):
        moves += ledger.place(disk, chain, rows, host, slots, True)
    if not moves:
        disk.insert(chain, (), [])
    return moves


def plan_flush(ledger: Ledger) -> list[Move]:
    """Copy to disk what only the host tier holds: blocks that the disk evicted, or missed while it was set aside."""
    moves = []
    for shelves in ledger.shelves:
        if len(shelves) == 2:
            moves += _plan_catch_up(ledger, *shelves)
    return moves


def _plan_catch_up(ledger: Ledger, host: Shelf, disk: Shelf) -> list[Move]:
    held = list(host.index)
    keys = [held[row] for row in missing(disk, held, range(len(held)))[0]]
    if not keys:
        return []
    both: Pins = [(disk, disk.held(held))]
    disk.index.pin(both[0][1])
    # These blocks are no chain, so an empty key stands between each two.
    apart = [item for key in keys for item in (key, b"")]
    moves = ledger.place(disk, apart, range(0, len(apart), 2), host, host.held(keys), True)
    ledger.unpin(both)
    return moves
