"""What the workers do. Each uses the product as its manual says, and holds the results to the oracle."""

from __future__ import annotations

from collections.abc import Callable

from blockmgr.soak.worker import SoakWorkload, Worker
from blockmgr.soak.workloads.cache import CacheUser
from blockmgr.soak.workloads.peers import PeerUser
from blockmgr.soak.workloads.refit import Engine, Trainer

WORKLOADS: dict[str, Callable[[Worker], SoakWorkload]] = {
    "cache": CacheUser,
    "peer": PeerUser,
    "trainer": Trainer,
    "receiver": Engine,
}
