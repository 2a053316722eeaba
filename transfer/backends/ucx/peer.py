"""Another engine, as the rest of blockmgr sees it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

import numpy as np

from blockmgr.errors import ConfigError, PeerError
from blockmgr.layouts import device as gpu
from blockmgr.runtime.handle import TransferHandle
from blockmgr.transfer.backends.ucx import boxes
from blockmgr.transfer.backends.ucx.blob import Contact
from blockmgr.transfer.backends.ucx.boxes import TensorRead
from blockmgr.transfer.backends.ucx.channel import pack, unpack
from blockmgr.transfer.backends.ucx.link import Link, new_socket
from blockmgr.transfer.backends.ucx.loop import Crew
from blockmgr.transfer.backends.ucx.node import Node
from blockmgr.transfer.plan import Parts


class Peer:
    """One run of another engine. The connection opens when it is needed, and again after it was lost."""

    def __init__(self, node: Node, contact: Contact) -> None:
        self.name = contact.name
        self.endpoint = contact.endpoint
        self.node = node
        self._contact = contact
        self._link: tuple[Link, asyncio.Task[None]] | None = None
        self._removed = False
        self._owed: set[asyncio.Task[Any]] = set()

    def call(self, topic: str, message: Any = None, *, timeout: float = 10) -> TransferHandle[Any]:
        """The reply of the handler that the peer serves under `topic`."""
        request = pack([topic, message])

        async def work(crew: Crew) -> Any:
            link = await self.connected(crew)
            with crew.waiting():
                return unpack(await link.channel.call("call", request))

        return self._start(work, timeout, f"the call {topic!r:.80} to")

    def read(
        self,
        export: int,
        read: TensorRead,
        *,
        expect: Parts | None = None,
        device: int | None = None,
        keep: object = None,
        timeout: float = 60,
    ) -> TransferHandle[Parts]:
        """Copy boxes of the peer's shared tensors. The result is the digest of each move as it landed, [move, 2].

        They are checked against `expect`, or else against the owner's. `device` is the destination's GPU, which is
        written after the work on its current stream. `keep` stays alive while the destination may be touched.
        """
        if expect is not None and np.shape(expect) != (read.num_moves, 2):
            raise ConfigError(f"expect has shape {np.shape(expect)}; pass [{read.num_moves}, 2]")
        target = boxes.Target(expect, device, None if device is None else gpu.current_stream(device), keep)

        async def work(crew: Crew) -> Parts:
            return await boxes.fetch(await self.connected(crew), crew, export, read, target)

        return self._start(work, timeout, f"reading {read.nbytes:,} bytes from")

    def _start(self, work: Callable[[Crew], Any], timeout: float, what: str) -> TransferHandle[Any]:
        self.node.resources.check_open()
        return self.node.loop.handle(work, timeout, f"{what} the peer at {self.endpoint}")

    async def connected(self, crew: Crew) -> Link:
        link, opening = self._connect()
        if not opening.done():
            with crew.waiting():
                await asyncio.wait([opening])
        opening.result()
        return link

    def _connect(self) -> tuple[Link, asyncio.Task[None]]:
        if self._removed:
            raise PeerError(f"the peer at {self.endpoint} was removed; attach or connect again")
        if self._link is None:
            self.node.check_open()
            sock = new_socket(self._contact.host)
            link = Link(self.node, sock, self._contact, self._forget)
            self._link = link, self.node.loop.spawn(link.open(sock, self._contact))
        return self._link

    def _forget(self, link: Link) -> None:
        self._link = None

    def owe_news(self) -> None:
        """The running task will tell the peer something, so removing the peer waits for it a little."""
        if (task := asyncio.current_task()) is not None:
            self._owed.add(task)
            task.add_done_callback(self._owed.discard)

    async def remove(self, patience: float) -> None:
        self._removed = True
        if self._owed:
            await asyncio.wait(self._owed, timeout=patience)
        if self._link is not None:
            self._link[0].close("was removed")

    def __repr__(self) -> str:
        return f"<Peer {self.name} at {self.endpoint}>"
