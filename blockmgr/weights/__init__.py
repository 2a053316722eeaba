"""Weight refit: from a sharded trainer to live inference workers, resharded, verified and all-or-nothing."""

from blockmgr.weights.discovery import discover
from blockmgr.weights.publish.publisher import Manifest, Publication, Publisher
from blockmgr.weights.receive.mapping import Source
from blockmgr.weights.receive.receiver import Receiver, Update
from blockmgr.weights.state import LocalShard
from blockmgr.weights.table import Rendezvous, Shard, ShardedTensor, ShardTable, shard_region

__all__ = [
    "LocalShard",
    "Manifest",
    "Publication",
    "Publisher",
    "Receiver",
    "Rendezvous",
    "Shard",
    "ShardTable",
    "ShardedTensor",
    "Source",
    "Update",
    "discover",
    "shard_region",
]
