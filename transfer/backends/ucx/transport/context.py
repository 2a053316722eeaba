"""What an engine's connections share, in both directions."""

from __future__ import annotations

from blockmgr.layouts.storage import Kind
from blockmgr.runtime.rpc import EventLoop
from blockmgr.runtime.threads import WorkerPool
from blockmgr.transfer.backends.ucx.transport.agent import UcxTransport
from blockmgr.transfer.backends.ucx.transport.locality import Locality
from blockmgr.transfer.backends.ucx.transport.network import Network
from blockmgr.transfer.backends.ucx.transport.window import WindowPool
from blockmgr.transfer.resources import Resources

_READERS = 32  # A batch in flight has a thread, so that batches wait for the GIL side by side.
_WORKERS = 4


class PeerContext:
    """Owns the transport and the windows. It is used on the loop's thread, and read by workers.

    Each direction has windows of its own, so two engines that read each other never wait in a circle.
    """

    def __init__(self, resources: Resources, network: Network, loop: EventLoop) -> None:
        self.resources = resources
        self.network = network
        self.loop = loop
        self.locality = Locality(network)
        self.handlers = resources.pool("peer-handlers", _WORKERS)
        self._host = resources.pool("peer-host", max(min(resources.host.threads, _WORKERS), 2))
        self._blocking = {kind: resources.pool(f"peer-{kind}", _WORKERS) for kind in (Kind.DISK, Kind.DEVICE)}
        readers, registrar = resources.pool("peer-reads", _READERS), resources.pool("peer-memory", 1)
        self.transport = UcxTransport(network, loop, readers, registrar)
        self.client_windows, self.server_windows = (WindowPool(self.transport, network.rdma) for _ in range(2))

    def workers(self, kind: Kind = Kind.SYSTEM) -> WorkerPool:
        """Work that waits for a disk or a stream has its own threads."""
        return self._blocking.get(kind, self._host)

    def close(self, deadline: float) -> None:
        """After the last transfer has ended."""
        self.client_windows.close()
        self.server_windows.close()
        self.transport.close(deadline)
