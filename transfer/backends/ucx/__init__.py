"""Other processes' memory, over NIXL's UCX backend. Users come in by `engine.peers`, and we by `service_of`."""

from blockmgr.transfer.backends.ucx.client.peer import Peer
from blockmgr.transfer.backends.ucx.client.slices import TensorRead
from blockmgr.transfer.backends.ucx.public import Export, Peers, service_of
from blockmgr.transfer.backends.ucx.server.leases import Lease
from blockmgr.transfer.backends.ucx.server.memory import Notice
from blockmgr.transfer.backends.ucx.service import PeerService

__all__ = ["Export", "Lease", "Notice", "Peer", "PeerService", "Peers", "TensorRead", "service_of"]
