"""The interface of a backend. docs/architecture.md says how to add one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from blockmgr.layouts.geometry import Ints
from blockmgr.layouts.layout import NeedsMemory, PhysicalLayout
from blockmgr.transfer.job import Job
from blockmgr.transfer.plan import Parts
from blockmgr.transfer.resources import Resources
from blockmgr.transfer.route import Route, route
from blockmgr.transfer.sides import MemorySide, Side


class Backend(ABC):
    """Moves blocks to and from one kind of storage, for one engine, whose `resources` it shares with the others.

    The engine makes it at the first copy that needs it. Any thread may call it, and only `warmup` and `close` may wait
    for long. tests/transfer/backends/test_contract.py holds every backend to what is promised here.
    """

    def __init__(self, resources: Resources) -> None:
        self.resources = resources

    @abstractmethod
    def probe(self, shaped: NeedsMemory, device: int) -> tuple[PhysicalLayout, PhysicalLayout]:
        """A layout in memory and one that this backend reaches. The probe sends bytes there and back.

        Files go in the working directory, and GPU memory on `device`.
        """

    def route(self, src: PhysicalLayout, dst: PhysicalLayout) -> Route | None:
        """The way of copies between two layouts, of which one or both are on its storage. None asks the next backend.

        The engine keeps the answer. It raises UnavailableError if the way cannot run here.
        """
        return route(src, dst, self.resources.capabilities)

    @abstractmethod
    def submit(self, job: Job) -> None:
        """Start a copy that it has routed, on the caller's thread. What it raises fails the job.

        Touch the job's memory only under `job.hold` or `job.run`, and `job.deliver` each chunk once.
        """

    @staticmethod
    def side(layout: PhysicalLayout, ids: Ints, tags: Parts | None) -> Side:
        """Its storage as one end of a copy, which another backend may be running."""
        return MemorySide(layout, ids)

    def warmup(self, layouts: Sequence[PhysicalLayout]) -> None:  # noqa: B027
        """Do now what the first copy between these layouts would wait for, or raise if the backend cannot start."""

    def close(self, deadline: float) -> None:  # noqa: B027
        """Every job has been stopped. End the threads of its own by this `time.monotonic()`."""
