"""Other processes' memory, over NIXL's UCX backend. `engine.peers` is the way in."""

from blockmgr.transfer.backends.ucx.exports import Notice
from blockmgr.transfer.backends.ucx.public import Export, Peers

__all__ = ["Export", "Notice", "Peers"]
