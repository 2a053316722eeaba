"""`engine.peers`: the part of the hub that users are promised."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.runtime.handle import TransferHandle
from blockmgr.transfer.backends.ucx.exports import Grant, Notice
from blockmgr.transfer.backends.ucx.hub import Hub, granting
from blockmgr.transfer.request import BlockIds

if TYPE_CHECKING:
    from blockmgr.transfer.engine import TransferEngine


class Export:
    """Blocks that peers may use, from `Peers.share` or `Peers.lease`. Dropping this object does not end that."""

    def __init__(self, grant: Grant) -> None:
        self._grant = grant

    @property
    def blob(self) -> bytes:
        """What a peer passes to `engine.attach`."""
        return self._grant.blob

    @property
    def ended(self) -> TransferHandle[str]:
        """Done once no peer can write the blocks or get a result from them, so that they can be reused.

        Its result is "released", "expired", "holder lost" or "revoked".
        """
        return self._grant.ended

    def revoke(self) -> None:
        """Refuse every request from now on, without waiting. Copies in flight fail with `PeerError`."""
        self._grant.revoke()

    def __repr__(self) -> str:
        return repr(self._grant)


class Peers:
    """An engine's exports and connections, as `engine.peers`. Thread-safe, and no call waits for a peer."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    @property
    def name(self) -> str:
        """This engine's name in its peers' notices. Every engine has a new one."""
        return self._hub.name

    @granting
    def share(
        self, layout: PhysicalLayout, *, writable: bool = True, on_transfer: Callable[[Notice], object] | None = None
    ) -> Export:
        """Export a whole layout to any number of peers, until it is revoked.

        `writable=False` refuses pushes. `on_transfer` is called, on a worker thread, as each peer's copy ends.
        """
        return Export(self._hub.share(layout, writable=writable, on_transfer=on_transfer))

    @granting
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
        return Export(self._hub.lease(layout, blocks, seconds=seconds, writable=writable, on_transfer=on_transfer))

    def revoke(self, layout: PhysicalLayout) -> None:
        """End every export and lease of a layout of this process. Until then, the engine keeps the layout alive."""
        self._hub.revoke(layout)

    def release(self, remote: PhysicalLayout) -> None:
        """Give back the lease that `remote` was attached from, once the copies that were started on it have ended."""
        self._hub.release(remote)

    def remove(self, remote: PhysicalLayout) -> None:
        """Disconnect from the owner of `remote`. Its copies and layouts fail from now on; attach again to reconnect."""
        self._hub.remove(remote)

    def __repr__(self) -> str:
        return f"<Peers of {self.name} at {self._hub.endpoint}>"


def hub_of(engine: TransferEngine) -> Hub:
    """For the parts of blockmgr that call peers, or read their tensors."""
    return engine.peers._hub
