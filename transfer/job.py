"""One accepted copy: what has arrived, whether it verified, and who still touches its memory."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from blockmgr.errors import BlockmgrError, IntegrityError, TransferCancelledError, TransferError
from blockmgr.runtime.entry import shortage
from blockmgr.runtime.handle import Completion
from blockmgr.transfer.digests import BlockDigests, same_parts
from blockmgr.transfer.plan import Mode, Parts
from blockmgr.transfer.region import Region, within
from blockmgr.transfer.request import Request
from blockmgr.transfer.route import Route

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class TransferResult:
    """`digests` has one digest a block, or none after `verify=False`. `verified` means that they were compared."""

    digests: BlockDigests
    verified: bool
    nbytes: int
    route: Route


class Chunk(NamedTuple):
    """Some of a request's block pairs, by position, and some of its layers."""

    rows: slice
    region: Region

    @property
    def blocks(self) -> int:
        return int(self.rows.stop - self.rows.start)

    def shaped(self, parts: Parts) -> Parts:
        return parts.reshape(-1, len(self.region.layers), len(self.region.heads), 2)


class Work(Generic[T]):
    """Owns the outcome of a job, and the holds on the memory that it touches. Any thread may call it.

    It ends when the last hold is let go, after everything was delivered or something failed. Only `abort` ends it
    sooner; its memory is then released later, with the last hold.
    """

    def __init__(self, layers: range = range(0)) -> None:
        self.stop = bytearray(1)
        self.completion: Completion[T] = Completion(layers, self._halt)
        self._lock = threading.Lock()
        self._holds = self._readers = 0
        self._on_stop: list[Callable[[], object]] = []
        self._error: BaseException | None = None

    @property
    def stopped(self) -> bool:
        return bool(self.stop[0])

    def hold(self) -> bool:
        """Start touching the job's memory. False, with no hold taken, if the job has stopped."""
        with self._lock:
            if self.stopped:
                return False
            self._holds += 1
            return True

    def let_go(self) -> None:
        with self._lock:
            self._holds -= 1
        self._settle()

    def run(self, work: Callable[..., object], *args: object) -> None:
        """Do some work under a hold, unless the job has stopped. What it raises fails the job."""
        if self.hold():
            try:
                work(*args)
            except Exception as error:
                self.fail(error)
            except BaseException:
                self.completion.cancel()
                raise
            finally:
                self.let_go()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Under a hold: wait for storage to fill staging, and touch none of the job's memory meanwhile."""
        with self._lock:
            self._readers += 1
        try:
            yield
        finally:
            with self._lock:
                self._readers -= 1
        if self.stopped:
            raise TransferCancelledError("the transfer was stopped")

    def is_only_reading(self) -> bool:
        with self._lock:
            return self._holds <= self._readers

    def on_stop(self, callback: Callable[[], object]) -> None:
        """Under a hold: call back if the job fails or is stopped, or has been."""
        with self._lock:
            if not (stopped := self.stopped):
                self._on_stop.append(callback)
        if stopped:
            callback()

    def release(self) -> None:
        """The job has stopped, and those who still hold it will not touch its memory."""
        self.completion.end(error=self._error or TransferError("the transfer was stopped"))

    def fail(self, error: BaseException) -> None:
        """Stop the rest, and end with this error once every hold is let go."""
        if not isinstance(cause := error, BlockmgrError):
            error = shortage(cause) or TransferError(f"the transfer failed: {type(cause).__name__}: {cause}")
            error.__cause__ = cause
        with self._lock:
            self._error = self._error or error
        self._halt()

    def abort(self, error: BaseException) -> None:
        """Stop the rest and end now, though hardware may still touch the memory."""
        self.completion.end(error=self._error or error, released=False)
        self._halt()

    def _halt(self) -> None:
        with self._lock:
            self.stop[0] = 1
            callbacks, self._on_stop = self._on_stop, []
        for callback in callbacks:
            callback()
        self._settle()

    def _settle(self) -> None:
        if self.stopped and not self._holds:  # Once it has stopped, no hold is taken.
            self.release()


class Job(Work[TransferResult]):
    """Owns one copy's digests. Backends `hold` it while they may touch its memory, and `deliver` each chunk once."""

    def __init__(self, request: Request, route: Route) -> None:
        super().__init__(request.region.layers)
        self.request = request
        self.route = route
        self.whole = Chunk(slice(0, len(request.src_ids)), request.region)
        self.mode = Mode.COPY_AND_DIGEST if request.verify else Mode.COPY
        self.device_state: Any = None  # The CUDA backend's.
        layers, heads = request.region
        # Where every part is expected, a copy that succeeds has found exactly those.
        known = request.expect if request.expect is not None and request.expect.ndim == 4 else None
        self._parts = np.empty((0, len(layers), len(heads), 2), np.uint64) if known is None else known.view()
        self._collects = request.verify and known is None
        self._missing = np.full(len(layers), self.whole.blocks)
        self._bad = np.frombuffer(bytearray(self.whole.blocks), np.bool_)
        self._first_bad_layer = len(layers)
        self._all_checked = True

    def mismatches(self, chunk: Chunk, parts: Parts) -> NDArray[np.bool_]:
        """Which of the chunk's blocks are known to differ from `expect`."""
        expect, region = self.request.expect, self.request.region
        if expect is not None and expect.ndim == 4:
            wanted = expect[chunk.rows, within(chunk.region.layers, region.layers)]
            if not same_parts(wanted, parts):
                return np.asarray((chunk.shaped(parts) != wanted).any(axis=(1, 2, 3)))
        elif expect is not None and chunk.region == region:
            return np.asarray((chunk.shaped(parts).sum(axis=(1, 2)) != expect[chunk.rows]).any(axis=1))
        return np.frombuffer(bytearray(chunk.blocks), np.bool_)

    def deliver(self, chunk: Chunk, parts: Parts, bad: NDArray[np.bool_] | None = None) -> None:
        """The chunk has landed, with these digest parts. Call it under a hold.

        `bad` is the backend's own comparison, with a disk's seals or a peer's digests, if it made one.
        """
        request = self.request
        layers = within(chunk.region.layers, request.region.layers)
        wrong = self.mismatches(chunk, parts)
        if self._collects:
            with self._lock:
                if not len(self._parts):
                    self._parts = np.empty((self.whole.blocks, *self._parts.shape[1:]), np.uint64)
            place, found = self._parts[chunk.rows, layers], chunk.shaped(parts)
            if place.size and place.flags.c_contiguous and found.flags.c_contiguous:  # This way keeps the GIL.
                place.data.cast("B")[:] = found.data.cast("B")
            else:
                place[:] = found
        if request.verify and bad is not None and 1 in bad.tobytes():
            wrong |= bad
        with self._lock:
            self._all_checked &= bad is not None
            self._missing[layers] -= chunk.blocks
            if 1 in wrong.tobytes():
                self._bad[chunk.rows] |= wrong
                self._first_bad_layer = min(self._first_bad_layer, layers.start)
            waiting = np.flatnonzero(self._missing)
            ready = min(int(waiting[0]), self._first_bad_layer) if len(waiting) else 0
        self.release_layers(ready)

    def deliver_whole(self, parts: Parts, bad: bytearray, *, checked: bool) -> None:
        """As `deliver`, for a backend that has compared the parts with `expect` itself, and perhaps `checked` seals."""
        if self._collects:
            self._parts = self.whole.shaped(parts)
        with self._lock:
            self._bad, self._all_checked = np.frombuffer(bad, np.bool_), checked
            self._missing[:] = 0

    def release_layers(self, ready: int) -> None:
        # Sums can only be compared at the end, so until then no layer is known to be right.
        if ready > self.completion.layers_ready and (self.request.expect is None or self.request.expect.ndim == 4):
            self.completion.reach(ready)

    def _settle(self) -> None:
        with self._lock:
            if self._holds or (not self.stopped and self._missing.any()):
                return
            stopped, self.stop[0] = self.stopped, 1
            self._holds = 1  # For good, so that only one thread gets here.
            self._on_stop = []
        if stopped:
            self.release()
            return
        request = self.request
        if request.expect is not None and request.expect.ndim == 2:
            self._bad |= self.mismatches(self.whole, self._parts)
        if 1 in self._bad.tobytes():  # numpy would let go of the GIL.
            self.completion.end(error=integrity_error(request, self._bad, self.route))
            return
        verified = request.verify and self.whole.blocks > 0 and (request.expect is not None or self._all_checked)
        self._parts.flags.writeable = False
        self.completion.end(
            TransferResult(BlockDigests(self._parts, request.region), verified, request.nbytes, self.route)
        )


def integrity_error(request: Request, bad: NDArray[np.bool_], route: Route) -> IntegrityError:
    sources, blocks = request.src_ids[bad].tolist(), request.dst_ids[bad].tolist()
    shown = ", ".join(f"{src} → {dst}" for src, dst in zip(sources[:8], blocks, strict=False))
    hint = ""
    if request.expect is not None and request.expect.ndim == 2 and request.region != Region.of(request.src.config):
        hint = f". A plain Digest must be that of exactly {request.region}; a result's .digests can check any part"
    return IntegrityError(
        f"{len(blocks)} of {len(bad)} blocks differ from their digests ({shown}{', …' * (len(blocks) > 8)}) on "
        f"{' → '.join(route.hops)}: their source is damaged, was changed or was never written. The other blocks "
        f"arrived; recompute these{hint}",
        blocks,
    )
