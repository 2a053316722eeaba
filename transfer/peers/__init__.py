"""Other processes' memory, over NIXL's UCX backend. `engine.peers` is the way in."""

from blockmgr.transfer.peers.boxes import TensorRead
from blockmgr.transfer.peers.exports import Export, Notice
from blockmgr.transfer.peers.hub import Peers
from blockmgr.transfer.peers.owner import Caller
from blockmgr.transfer.peers.peer import Peer

__all__ = ["Caller", "Export", "Notice", "Peer", "Peers", "TensorRead"]
