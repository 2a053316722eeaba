"""Another engine, as this one's users see it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

import numpy as np

from blockmgr.errors import ConfigError, PeerError
from blockmgr.layouts import device as gpu
from blockmgr.transfer.handle import TransferHandle
from blockmgr.transfer.peers import boxes
from blockmgr.transfer.peers.blob import Contact
from blockmgr.transfer.peers.boxes import TensorRead
from blockmgr.transfer.peers.channel import pack, unpack
from blockmgr.transfer.peers.link import Link, new_socket
from blockmgr.transfer.peers.loop import Crew
from blockmgr.transfer.peers.node import Node
from blockmgr.transfer.plan import Parts


class Peer:
    """One run of another engine. The connection opens when it is needed, and again after it was lost."""

    def __init__(self, node: Node, contact: Contact) -> None:
        self.name = contact.name
        self.endpoint = contact.endpoint
        self._node = node
        self._contact = contact
        self._link: tuple[Link, asyncio.Task[None]] | None = None
        self._removed = False
        self._owed: set[asyncio.Task[Any]] = set()

    def call(self, topic: str, message: Any = None, *, timeout: float = 10) -> TransferHandle[Any]:
        """The reply of the handler that the peer serves under `topic`."""
        request = pack([topic, message])

        async def work(crew: Crew) -> Any:
            link = await self._connected(crew)
            with crew.waiting():
                return unpack(await link.channel.call("call", request))

        return self._start(work, timeout, f"the call {topic!r:.80} to")

    def read(
        self,
        export: int,
        read: TensorRead,
        *,
        expect: Parts | None = None,
        verify: bool = True,
        device: int | None = None,
        stream: Any = None,
        keep: object = None,
        timeout: float = 60,
    ) -> TransferHandle[Parts]:
        """Copy boxes of the peer's shared tensors. The result is the digest of each move as it landed, [move, 2].

        They are checked against `expect`, or else against the owner's. `device` is the destination's GPU, which is
        written after the work on `stream`. `keep` stays alive while the destination may be touched.
        """
        if expect is not None and (not verify or np.shape(expect) != (read.num_moves, 2)):
            raise ConfigError(f"expect has shape {np.shape(expect)}; pass [{read.num_moves}, 2], with verify=True")
        if device is not None and stream is None:
            stream = gpu.current_stream(device)
        target = boxes.Target(expect, verify, device, stream, keep)

        async def work(crew: Crew) -> Parts:
            return await boxes.fetch(await self._connected(crew), crew, export, read, target)

        return self._start(work, timeout, f"reading {read.nbytes:,} bytes from")

    def digest(self, export: int, read: TensorRead, *, timeout: float = 60) -> TransferHandle[Parts]:
        """What the owner computes for the source of each move, [move, 2]. No bytes move."""

        async def work(crew: Crew) -> Parts:
            return await boxes.ask_digests(await self._connected(crew), crew, export, read)

        return self._start(work, timeout, f"digesting {read.nbytes:,} bytes at")

    def _start(self, work: Callable[[Crew], Any], timeout: float, what: str) -> TransferHandle[Any]:
        self._node.resources.check_open()
        return self._node.loop.handle(work, timeout, f"{what} the peer at {self.endpoint}")

    async def _connected(self, crew: Crew) -> Link:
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
            self._node.check_open()
            sock = new_socket(self._contact.host)
            link = Link(self._node, sock, self._contact, self._forget)
            self._link = link, self._node.loop.spawn(link.open(sock, self._contact))
        return self._link

    def _forget(self, link: Link) -> None:
        self._link = None

    def _owe_news(self) -> None:
        """The running task will tell the peer something, so removing the peer waits for it a little."""
        if (task := asyncio.current_task()) is not None:
            self._owed.add(task)
            task.add_done_callback(self._owed.discard)

    async def _remove(self, patience: float) -> None:
        self._removed = True
        if self._owed:
            await asyncio.wait(self._owed, timeout=patience)
        if self._link is not None:
            self._link[0].close("was removed")

    def __repr__(self) -> str:
        return f"<Peer {self.name} at {self.endpoint}>"
