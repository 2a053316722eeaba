"""The one lease: what an engine has promised its peers, and for how long."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from blockmgr.errors import BlockmgrError, ConfigError, PeerError
from blockmgr.runtime import rpc
from blockmgr.runtime.entry import entry_point
from blockmgr.runtime.handle import Completion, TransferHandle
from blockmgr.transfer.backends.ucx.server.memory import SharedMemory


class Lease:
    """Keeps blocks or tensors in place for peers, or stands for a promise about other memory. Any thread may use it.

    It is in the table `live` until it is "released", "expired", "holder lost" or "revoked". `ended` gives that reason
    once no peer's request touches the memory any more. `blob` attaches blocks, and `id` names it in calls.
    """

    @entry_point
    def __init__(self, id: int, memory: SharedMemory | None, blob: bytes, live: dict[int, Lease]) -> None:
        self.id = id
        self.blob = blob
        self.memory = memory
        self.completion: Completion[str] = Completion(on_cancel=self.revoke)
        self.ended = TransferHandle(self.completion)
        self._live = live
        self._lock = threading.Lock()
        self._users = 0
        self._why: str | None = None
        live[id] = self

    @entry_point(closes=True)  # A forked child cannot know when its parent's peers have let go.
    def revoke(self) -> None:
        self.end("revoked")

    def end(self, why: str) -> bool:
        """Whether it was live until now."""
        with self._lock:
            was_live = self._why is None
            self._why, self.memory = self._why or why, None
            idle = not self._users
        self._live.pop(self.id, None)
        if idle:
            self.completion.end(self._why)
        return was_live

    def hold(self, holder: rpc.Connection) -> None:
        """End with this connection."""
        self.completion.when(self.ended.done, holder.on_close(lambda: self.end("holder lost")))

    def peek(self) -> SharedMemory:
        if (memory := self.memory) is None:
            raise gone(self.id) if self._why else ConfigError(f"lease {self.id} has no memory of its own")
        return memory

    @contextlib.contextmanager
    def in_use(self) -> Iterator[SharedMemory]:
        with self._lock:
            memory = self.peek()
            try:
                memory.check_usable()
            except BlockmgrError as error:
                raise PeerError(f"export {self.id} can no longer be used: {error}") from None
            self._users += 1
        try:
            yield memory
        finally:
            with self._lock:
                self._users -= 1
            if self._why is not None:
                self.end(self._why)

    def __repr__(self) -> str:
        return f"<Export {self.id}: {self._why or 'live'}>"


def gone(lease: int) -> PeerError:
    return PeerError(f"export {lease} was revoked, or its lease has ended; ask its owner for a new blob")
