"""`engine.peers`: the part of the peer service that users are promised."""

from __future__ import annotations

from collections.abc import Callable

from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.runtime.entry import entry_point
from blockmgr.runtime.handle import TransferHandle
from blockmgr.transfer.backends.ucx.server.leases import Lease
from blockmgr.transfer.backends.ucx.server.memory import Notice
from blockmgr.transfer.backends.ucx.service import PeerService
from blockmgr.transfer.request import BlockIds


class Export:
    """Blocks that peers may use, from `Peers.share` or `Peers.lease`. Dropping this object does not end that.

    Any thread may use it.
    """

    def __init__(self, lease: Lease) -> None:
        self._lease = lease

    @property
    def blob(self) -> bytes:
        """What a peer passes to `engine.attach`."""
        return self._lease.blob

    @property
    def ended(self) -> TransferHandle[str]:
        """Done once no peer can write the blocks or get a result from them, so that they can be reused.

        Its result is "released", "expired", "holder lost" or "revoked".
        """
        return self._lease.ended

    def revoke(self) -> None:
        """Refuse every request from now on, without waiting. Copies in flight fail with `PeerError`."""
        self._lease.revoke()

    def __repr__(self) -> str:
        return repr(self._lease)


class Peers:
    """An engine's exports and connections, as `engine.peers`. Thread-safe, and no call waits for a peer."""

    @entry_point
    def __init__(self, service: PeerService) -> None:
        self._service = service

    @property
    def name(self) -> str:
        """This engine's name in its peers' notices. Every engine has a new one."""
        return self._service.name

    @entry_point(undo=Export.revoke)
    def share(
        self, layout: PhysicalLayout, *, writable: bool = True, on_transfer: Callable[[Notice], object] | None = None
    ) -> Export:
        """Export a whole layout to any number of peers, until it is revoked.

        `writable=False` refuses pushes. `on_transfer` is called, on a worker thread, as each peer's copy ends.
        """
        return Export(self._service.share(layout, writable=writable, on_transfer=on_transfer))

    @entry_point(undo=Export.revoke)
    def lease(
        self,
        layout: PhysicalLayout,
        blocks: BlockIds,
        *,
        seconds: float = 30,
        writable: bool = False,
        on_transfer: Callable[[Notice], object] | None = None,
    ) -> Export:
        """Lend some blocks to the one peer that attaches the blob, until it releases them, dies, or `seconds` pass.

        `writable=True` allows pushes. `on_transfer` is called, on a worker thread, as each of its copies ends.
        """
        return Export(self._service.lease(layout, blocks, seconds=seconds, writable=writable, on_transfer=on_transfer))

    @entry_point(closes=True)
    def revoke(self, layout: PhysicalLayout) -> None:
        """End every export and lease of a layout of this process. Until then, the engine keeps the layout alive."""
        self._service.revoke(layout)

    @entry_point(closes=True)
    def release(self, remote: PhysicalLayout) -> None:
        """Give back the lease that `remote` was attached from, once the copies that were started on it have ended."""
        self._service.release(remote)

    @entry_point(closes=True)
    def remove(self, remote: PhysicalLayout) -> None:
        """Disconnect from the owner of `remote`. Its copies and layouts fail from now on; attach again to reconnect."""
        self._service.remove(remote)

    def __repr__(self) -> str:
        return f"<Peers of {self.name} at {self._service.endpoint}>"


def service_of(peers: Peers) -> PeerService:
    """For the parts of blockmgr that call peers, or read their tensors."""
    return peers._service
