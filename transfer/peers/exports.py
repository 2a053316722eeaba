"""What an engine offers its peers, and for how long."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from blockmgr.errors import BlockmgrError, LayoutError, PeerError
from blockmgr.layouts.geometry import Ints
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.transfer.digests import BlockDigests
from blockmgr.transfer.handle import Completion, TransferHandle


class Notice(NamedTuple):
    """A peer's transfer has ended, and touches these `blocks` of ours no more.

    `written` tells a push from a read. After a failure, `error` says why and `digests` is empty.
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
        self.layout.check_usable()


class SharedTensors(NamedTuple):
    tensors: tuple[Tensor, ...]
    addresses: list[int]
    starts: Ints
    ends: Ints
    device: int | None

    def check_usable(self) -> None:
        if list(map(Tensor.data_ptr, self.tensors)) != self.addresses:
            raise LayoutError("a tensor's memory was moved or freed, as by share_memory_ or resize_; share it again")


class Export:
    """Blocks or tensors that peers may use. `blob` attaches blocks; `id` names tensors in `Peer.read`.

    `ended` gives the reason, "released", "expired", "holder lost" or "revoked", once no peer's request touches the
    memory any more. From then on it is the owner's alone.
    """

    def __init__(self, id: int, shared: SharedBlocks | SharedTensors, blob: bytes, forget: Callable[[int], object]):
        self.id = id
        self.blob = blob
        self._completion: Completion[str] = Completion(on_cancel=self.revoke)
        self.ended = TransferHandle(self._completion)
        self._shared: SharedBlocks | SharedTensors | None = shared
        self._forget = forget
        self._lock = threading.Lock()
        self._users = 0
        self._why: str | None = None

    def revoke(self) -> None:
        """Refuse every request from now on. Transfers in flight fail with PeerError."""
        self._end("revoked")

    def _end(self, why: str) -> None:
        with self._lock:
            self._why, self._shared = self._why or why, None
            idle = not self._users
        self._forget(self.id)
        if idle:
            self._completion.end(self._why)

    def _peek(self) -> SharedBlocks | SharedTensors:
        if (shared := self._shared) is None:
            raise gone(self.id)
        return shared

    def _usable(self) -> SharedBlocks | SharedTensors:
        shared = self._peek()
        try:
            shared.check_usable()
        except BlockmgrError as error:
            raise PeerError(f"export {self.id} can no longer be used: {error}") from None
        return shared

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[SharedBlocks | SharedTensors]:
        with self._lock:
            shared = self._usable()
            self._users += 1
        try:
            yield shared
        finally:
            with self._lock:
                self._users -= 1
            if self._why is not None:
                self._end(self._why)

    def __repr__(self) -> str:
        return f"<Export {self.id}: {self._why or 'live'}>"


def gone(export: int) -> PeerError:
    return PeerError(f"export {export} was revoked, or its lease has ended; ask its owner for a new blob")
