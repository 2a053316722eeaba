"""What the scheduler and the workers tell each other, through vLLM's own channels. Plain data, never shared."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from blockmgr.cache.deletions import Deletion
from blockmgr.cache.tiers.peer.handoff import BlockSpan
from blockmgr.cache.tiers.peer.messages import ManagerId
from blockmgr.integrations.terms import RequestTerms


@dataclass
class HandshakeMetadata(KVConnectorHandshakeMetadata):
    """Where a worker's manager answers the scheduler's lookups, and its name among its peers if it has any."""

    address: str
    manager: ManagerId | None


@dataclass
class HandOffJob:
    """A prompt's blocks, to lend or to read from a prefiller's `ranks`. `weights` is as in a `StoreJob`."""

    ticket: bytes
    name: bytes
    ranks: list[ManagerId]
    weights: bytes
    runs: dict[int, BlockSpan]


@dataclass
class LoadJob:
    """One request's hit, and the blocks that vLLM has allocated for it."""

    request: str
    keys: list[bytes]
    block_ids: dict[int, list[int | None]]
    """For each of vLLM's groups, the blocks that the keys span."""
    zeroed_ids: dict[int, list[int]]
    """Blocks below a window that are not loaded. vLLM zeroes none that it allocates for a load."""
    after: list[bytes] = field(default_factory=list)
    """The request's earlier keys, if there is a shared store."""
    handoff: HandOffJob | None = None
    """It is tried before the keys."""


@dataclass
class StoreJob:
    """Blocks that one step fills for one request. The scheduler keeps them until every worker releases `number`."""

    number: int
    request: str
    weights: bytes
    """A key made when the request began. It goes stale at a weight update."""
    first: int
    """How many of the request's hashes the workers have already."""
    hashes: list[bytes]
    block_ids: dict[int, dict[int, int]]
    """For each of vLLM's groups, block ids by their place in the request."""
    descriptions: list[Any]
    """For each hash, the event that says it was stored. Empty when nobody listens."""
    terms: RequestTerms


@dataclass
class StepMetadata(KVConnectorMetadata):
    """One step's work, from the scheduler to every worker."""

    loads: list[LoadJob] = field(default_factory=list)
    stores: list[StoreJob] = field(default_factory=list)
    released_leases: list[tuple[str, bool]] = field(default_factory=list)
    deletions: dict[str, int] = field(default_factory=dict)
    """For each worker's address, how many of its deletions the scheduler had followed when it ordered the stores."""
    loans: list[HandOffJob] = field(default_factory=list)
    recalled: list[bytes] = field(default_factory=list)
    """The tickets of this engine's loans that are to end."""
    given_back: list[tuple[bytes, list[ManagerId]]] = field(default_factory=list)
    """Those of prefillers' loans, with their ranks."""
    idle: bool = False
    """The model does not run in this step."""
    awaited: bool = False
    """The step ends only when the stores have, since another instance or this one's caller relies on that."""


@dataclass
class WorkerMetadata(KVConnectorWorkerMetadata):
    """What has ended since the last step, from the workers to the scheduler."""

    released: Counter[int]
    """For each store's number, how many workers have let go of its blocks."""
    events: list[Any]
    deletions: list[tuple[str, Deletion]]
    """Each with its worker's address."""
    loans_ended: Counter[bytes]
    """For each loan's ticket, how many workers have let go of its blocks."""

    def aggregate(self, other: WorkerMetadata) -> WorkerMetadata:
        return WorkerMetadata(
            self.released + other.released,
            self.events + other.events,
            self.deletions + other.deletions,
            self.loans_ended + other.loans_ended,
        )
