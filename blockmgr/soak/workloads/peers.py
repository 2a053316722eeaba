"""An engine that exports blocks and lends room, while it reads from its peers and pushes to them."""

from __future__ import annotations

import json
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

from blockmgr import (
    Digest,
    IntegrityError,
    PeerError,
    PhysicalLayout,
    Registry,
    RegistryError,
    TransferHandle,
    TransferResult,
)
from blockmgr import TransferCancelledError as Cancelled
from blockmgr import TransferTimeoutError as Late
from blockmgr.soak import oracle
from blockmgr.soak.oracle import OracleBlocks, Words, require
from blockmgr.soak.worker import Worker
from blockmgr.soak.workloads.memory import BLOCK_FIRST, ORDERS, small_engine, wrap

_LAYERS, _HEADS = 4, 4
_SHAPE = (_LAYERS, 2, 16, _HEADS, 128)
_LIBRARY, _FRAGILE = 32, 4  # Bits flip only in the first few blocks, which are read only with `expect=`.
_LONGEST, _ROOM = 20, 24
_SHELVES = 3


class PeerUser:
    def __init__(self, worker: Worker) -> None:
        stage, role = worker.stage, worker.role
        self._worker = worker
        self._others = [other for other in stage.cast if other.workload == role.workload and other != role]
        self._engine = engine = small_engine(worker)
        self._registry = worker.resources.enter_context(Registry(stage.registry))
        self._cards: dict[str, dict[str, Any]] = {}
        self._inbox = OracleBlocks(_SHELVES * _ROOM, _SHAPE, ORDERS[1])
        self._inbox_layout = wrap(self._inbox)
        self._free = deque(range(at * _ROOM, (at + 1) * _ROOM) for at in range(_SHELVES))
        self._lent: dict[str, range] = {}
        self._borrowed: dict[str, bytes] = {}
        self._borrowing = threading.Lock()

        self._library, everything = OracleBlocks(_LIBRARY, _SHAPE, BLOCK_FIRST), list(range(_LIBRARY))
        self._library.write(everything, self._contents(role.name, everything))
        memory = wrap(self._library)
        stage.home(role).mkdir(exist_ok=True)
        disk = PhysicalLayout.builder(memory.config).fully_contiguous().allocate_disk(stage.home(role) / "kv").build()
        digests = engine.copy(memory, everything, disk, everything).wait().digests
        blobs = {"memory": engine.export(memory), "disk": engine.export(disk)}
        card = {name: blob.hex() for name, blob in blobs.items()} | {"digests": [each.hex() for each in digests]}
        self._registry.keep(role.name, json.dumps(card).encode())

        alike, unlike = OracleBlocks(_ROOM, _SHAPE, BLOCK_FIRST), OracleBlocks(_ROOM, _SHAPE, ORDERS[0])
        half = OracleBlocks(_ROOM, (_LAYERS, 2, 16, _HEADS // 2, 128), ORDERS[1])
        self.steps: list[Callable[[Random], object]] = [
            partial(self._visit, alike, wrap(alike)),
            partial(self._visit, unlike, wrap(unlike)),
            partial(self._visit, half, wrap(half, first_head=_HEADS // 2, total_heads=_HEADS)),
            self._lend,
        ]
        worker.on_flip = self._flip

    def _flip(self, rng: Random) -> None:
        self._library.write(range(_FRAGILE), self._contents(self._worker.role.name, list(range(_FRAGILE))))
        oracle.flip(self._library.live[:_FRAGILE], rng)

    def _contents(self, name: object, ids: list[int], heads: int = _HEADS) -> list[Words]:
        return [oracle.noise(_SHAPE, self._worker.stage.seed, name, block)[..., -heads:, :] for block in ids]

    def _visit(self, blocks: OracleBlocks, layout: PhysicalLayout, rng: Random) -> None:
        owner, board = rng.choice(self._others).name, self._worker.stage.board
        # As a user would, it tries the last blob that it had when the entry is gone.
        if entry := self._registry.get(owner):
            self._cards[owner] = json.loads(entry)
        if owner not in self._cards:
            return time.sleep(0.05)
        act, ids = rng.choice((self._read, self._read, self._push)), rng.sample(range(_ROOM), rng.randint(1, _LONGEST))
        with self._worker.tolerating(PeerError, Late, Cancelled):
            try:
                act(owner, blocks, layout, ids, rng)
            except (PeerError, Late) as error:
                fault, state = ("freeze", "frozen") if isinstance(error, Late) else ("kill", "killed")
                self._worker.count(f"{fault} noticed", board[owner, state])
                raise
        blocks.scrub(ids, rng)
        blocks.untouched(range(_ROOM), "a copy with a peer")
        self._library.untouched(range(_FRAGILE, _LIBRARY), "readers")

    def _read(self, owner: str, blocks: OracleBlocks, layout: PhysicalLayout, ids: list[int], rng: Random) -> None:
        card, kind, heads = self._cards[owner], rng.choice(("memory", "memory", "disk")), layout.config.num_heads
        expected = heads == _HEADS and rng.random() < 0.6
        theirs = rng.sample(range(0 if expected else _FRAGILE, _LIBRARY), len(ids))
        expect = [Digest.fromhex(card["digests"][block]) for block in theirs] if expected else None
        remote, contents = self._engine.attach(bytes.fromhex(card[kind])), self._contents(owner, theirs, heads)
        by_layer = not expected and rng.random() < 0.5
        handle = self._engine.copy(remote, theirs, layout, ids, expect=expect, by_layer=by_layer, timeout=_limit(rng))
        if rng.random() < 0.005:
            self._engine.peers.remove(remote)
        bad: list[int] = []
        try:
            for layer in range(rng.randint(1, _LAYERS) if by_layer else 0):
                handle.wait_layer(layer)
                for block, words in zip(ids, contents, strict=True):
                    oracle.compare(blocks.live[block, layer], words[layer], f"layer {layer} of a read from {owner}")
            self._finish(handle, rng)
        except IntegrityError as error:
            bad = error.blocks
            flipped = {here for here, there in zip(ids, theirs, strict=True) if there < _FRAGILE and kind == "memory"}
            require(bad and set(bad) <= flipped, f"sound blocks of {owner} were called corrupt: {error}")
            self._worker.count("export flip noticed")
        finally:
            if not self._worker.stopping or handle.done():
                handle.wait_released()
        good = [at for at, block in enumerate(ids) if block not in bad]
        blocks.arrived([ids[at] for at in good], [contents[at] for at in good], f"a read from the {kind} of {owner}")
        self._worker.count(f"blocks read from {kind}", len(good))

    def _push(self, owner: str, blocks: OracleBlocks, layout: PhysicalLayout, ids: list[int], rng: Random) -> None:
        with self._borrowing:
            loan = self._registry.get(f"loans/{owner}/{self._worker.role.name}")
            if loan is None or loan == self._borrowed.get(owner):
                return
            self._borrowed[owner] = loan
        engine, (theirs, blob) = self._engine, json.loads(loan)
        theirs, lent = theirs[: len(ids)], engine.attach(bytes.fromhex(blob))
        contents = self._contents(rng.getrandbits(64), ids, layout.config.num_heads)
        limit = _limit(rng)  # One for both ways, or a busy machine would seldom draw two that it can keep.
        try:
            blocks.write(ids, contents)
            self._finish(engine.copy(layout, ids, lent, theirs, timeout=limit), rng)
            blocks.scrub(ids, rng)
            self._finish(engine.copy(lent, theirs, layout, ids, timeout=limit), rng)
        finally:
            engine.peers.release(lent)
        blocks.arrived(ids, contents, f"a push to {owner}, read back")
        self._worker.count("blocks pushed", len(ids))

    def _finish(self, handle: TransferHandle[TransferResult], rng: Random) -> None:
        if rng.random() < 0.1:
            time.sleep(rng.choice((0, 0.001, 0.004)))
            self._worker.count("cancels", handle.cancel())
        handle.wait_released()
        result = handle.wait()
        require(result.verified, f"a copy with a peer was not verified: {result.route}")
        self._worker.count("copies over TCP" if "TCP" in str(result.route) else "copies through shared memory")

    def _lend(self, rng: Random) -> None:
        """Each peer has one lease at a time. What it has given back must stay as it is, until that is lent again."""
        borrower = rng.choice(self._others).name
        if borrower in self._lent:
            return
        shelf = self._lent[borrower] = self._free.popleft()
        self._inbox.untouched(shelf, "peers whose leases had ended")
        ids = rng.sample(shelf, _LONGEST)
        lease = self._engine.peers.lease(self._inbox_layout, ids, seconds=rng.choice((0.2, 1, 3, 10)), writable=True)

        def take_back(ended: TransferHandle[str]) -> None:
            with self._worker.checking():
                self._worker.count(f"leases ended: {ended.wait()}")
                self._inbox.scrub(ids, rng)
                self._free.append(shelf)
                del self._lent[borrower]

        lease.ended.add_done_callback(take_back)
        with self._worker.tolerating(RegistryError):
            self._registry.put(
                f"loans/{self._worker.role.name}/{borrower}", json.dumps([ids, lease.blob.hex()]).encode()
            )


def _limit(rng: Random) -> float:
    return rng.choice((0.002, 0.02, 0.25, 0.25, 1, 5))
