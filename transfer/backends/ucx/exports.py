"""What an engine offers its peers, and for how long."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from blockmgr.errors import BlockmgrError, LayoutError, PeerError
from blockmgr.layouts.geometry import Ints
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.runtime.handle import Completion, TransferHandle
from blockmgr.runtime.signals import uninterrupted
from blockmgr.transfer.digests import BlockDigests


@dataclass(frozen=True)
class Notice:
    """A peer's copy has ended, and touches these blocks of ours no more.

    `peer` is the `peers.name` of the engine that copied. `blocks` are our block ids, in the copy's order. `written` is
    true for a push and false for a read. `digests` has one digest a block, fit for `expect=`; it is empty after
    `verify=False`, after a failure, and where the digests would take over 32 MiB. `error` is None, or says what failed.
    """

    peer: str
    blocks: list[int]
    written: bool
    digests: BlockDigests
    error: str | None


class SharedBlocks(NamedTuple):
    """`allowed` is sorted, or None for all blocks."""

    layout: PhysicalLayout
    allowed: Ints | None
    writable: bool
    on_transfer: Callable[[Notice], object] | None

    def check_usable(self) -> None:
        self.layout._check_usable()


class SharedTensors(NamedTuple):
    tensors: tuple[Tensor, ...]
    addresses: list[int]
    starts: Ints
    ends: Ints
    device: int | None

    def check_usable(self) -> None:
        if list(map(Tensor.data_ptr, self.tensors)) != self.addresses:
            raise LayoutError("a tensor's memory was moved or freed, as by share_memory_ or resize_; share it again")


class Grant:
    """Blocks or tensors that peers may use. `blob` attaches blocks; `id` names tensors in `Peer.read`.

    `ended` gives the reason once no peer's request touches the memory any more.
    """

    def __init__(self, id: int, shared: SharedBlocks | SharedTensors, blob: bytes, forget: Callable[[int], object]):
        self.id = id
        self.blob = blob
        self._completion: Completion[str] = Completion(on_cancel=self.revoke)
        self.ended = TransferHandle(self._completion)
        self.shared: SharedBlocks | SharedTensors | None = shared
        self._forget = forget
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._users = 0
        self._why: str | None = None

    @uninterrupted
    def revoke(self) -> None:
        if self._pid == os.getpid():  # A forked child cannot know when its parent's peers have let go.
            self.end("revoked")

    def end(self, why: str) -> None:
        with self._lock:
            self._why, self.shared = self._why or why, None
            idle = not self._users
        self._forget(self.id)
        if idle:
            self._completion.end(self._why)

    def peek(self) -> SharedBlocks | SharedTensors:
        if (shared := self.shared) is None:
            raise gone(self.id)
        return shared

    def usable(self) -> SharedBlocks | SharedTensors:
        shared = self.peek()
        try:
            shared.check_usable()
        except BlockmgrError as error:
            raise PeerError(f"export {self.id} can no longer be used: {error}") from None
        return shared

    @contextlib.contextmanager
    def in_use(self) -> Iterator[SharedBlocks | SharedTensors]:
        with self._lock:
            shared = self.usable()
            self._users += 1
        try:
            yield shared
        finally:
            with self._lock:
                self._users -= 1
            if self._why is not None:
                self.end(self._why)

    def __repr__(self) -> str:
        return f"<Export {self.id}: {self._why or 'live'}>"


def gone(export: int) -> PeerError:
    return PeerError(f"export {export} was revoked, or its lease has ended; ask its owner for a new blob")
