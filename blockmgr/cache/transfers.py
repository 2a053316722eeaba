"""The tasks that the chain runs on a tier, and a load's view of their layers."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from blockmgr.cache.labels import Labels
from blockmgr.cache.tasks import Task, TaskOptions
from blockmgr.cache.tiers.base import Blocks, Copy, Epoch, Rows, Tier
from blockmgr.errors import (
    CapacityError,
    IntegrityError,
    StorageError,
    TransferCancelledError,
    TransferError,
    TransferTimeoutError,
)
from blockmgr.layouts.layout import PhysicalLayout
from blockmgr.runtime.handle import Completion, TransferHandle, completion_of, seconds
from blockmgr.transfer.job import TransferResult
from blockmgr.transfer.region import Region

BASE_SECONDS = 30.0
# A stopped copy lets go within moments. Waiting for that means that, as a rule, `done` implies `released`.
_GRACE_SECONDS = 0.25


class TierTransfer(Task[Rows]):
    """One tier's part in a store or load of `keys`. It owns the deadline, which the timer's thread enforces.

    Its result has one row for each key that arrived. `tier` answers for a failure or a delay.
    """

    def __init__(self, options: TaskOptions, tier: Tier, group: int, keys: list[bytes]) -> None:
        super().__init__(tier.context.lock, tier.context.timer, options)
        self.tier, self.group, self.keys, self.epoch = tier, group, keys, tier.context.epoch
        self.labels: Labels | None = None  # Those of a write.
        self._suspect = False

    @property
    def whole(self) -> bool:
        return len(self.state.result or ()) == len(self.keys)

    def record(self, tier: Tier, kind: str, rows: Rows) -> None:
        if rows:
            tier.stats.record(kind, len(rows) * tier.context.groups.block_bytes[self.group], self.options.began)

    def start(self) -> None:
        super().start()
        if not self.state.released:
            self._call_later(self.options.remaining, self._expire, self.state)

    def _expire(self) -> None:
        # Only a caller's short deadline excuses the tier, and only if its copy then lets go.
        self._suspect = True
        if self.options.timeout >= BASE_SECONDS or self.state.ended:
            self._blame()
        self.stop()

    def _end_unreleased(self) -> None:
        self._call_later(_GRACE_SECONDS, self._give_up, self.state)

    def _give_up(self) -> None:
        self._blame()
        super()._end_unreleased()

    def _blame(self) -> None:
        if self._suspect:
            self._suspect = False
            why = f"a transfer is stuck, after its deadline of {self.options.timeout:g} s"
            self.tier.context.report_failure(self.tier, why)


class LoadHandle(TransferHandle[int]):
    """A load's handle, for any thread. One that falls short has a result, but waiting for one of its layers raises.

    It owns the list of the copies into the engine's blocks. Whichever thread starts a copy adds it.
    """

    def __init__(self, completion: Completion[int], layers: range, epoch: Epoch) -> None:
        super().__init__(completion)
        completion.layers = layers
        self._epoch, self._parts = epoch, 0
        self._copies: list[tuple[int, Copy]] = []  # With its group. A block from another split takes several.
        self._all_started: Completion[bool] = Completion()

    def expect(self, needed: Sequence[range], keys: Sequence[list[bytes]], layouts: Sequence[PhysicalLayout]) -> None:
        self._parts = sum(len(rows) * Region.of(each.config).parts for rows, each in zip(needed, layouts, strict=True))
        whole = all(rows.stop == len(listed) for rows, listed in zip(needed, keys, strict=True))
        if not (self._parts and whole):
            self._all_started.end(whole)

    def add(self, group: int, copy: Copy) -> None:
        self._copies.append((group, copy))
        if sum(len(ids) * region.parts for _, (ids, region, _) in self._copies) >= self._parts:
            self._all_started.end(True)

    def delivered(self, group: int, blocks: Blocks) -> Blocks:
        """A group's blocks in the engine, with the digests that they arrived with."""
        config, rows = blocks.layout.config, {block: row for row, block in enumerate(blocks.ids)}
        digests = np.zeros((len(blocks.ids), config.num_layers, config.num_heads, 2), np.uint64)
        for own, (ids, region, copy) in self._copies:
            if own == group and (result := completion_of(copy).result) is not None:
                digests[([rows[block] for block in ids], *region.within(Region.of(config)))] = result.digests._parts
        return blocks._replace(digests=digests)

    def wait_layer(self, layer: int, timeout: float | None = None) -> None:
        self._index(layer)
        deadline = None if timeout is None else time.monotonic() + seconds(timeout)

        def wait(copy: TransferHandle[TransferResult], last: int) -> None:
            copy.wait_layer(last, None if deadline is None else max(deadline - time.monotonic(), 0))

        self._for_each_copy(layer, timeout, wait)

    def stream_wait(self, stream: Any = None, layer: int | None = None) -> None:
        if layer is not None:
            self._index(layer)
        last = self._completion.layers[-1] if layer is None else layer
        self._for_each_copy(last, None, lambda copy, own_last: copy.stream_wait(stream, own_last))

    def _for_each_copy(
        self, layer: int, timeout: float | None, wait: Callable[[TransferHandle[TransferResult], int], None]
    ) -> None:
        """Wait on each copy that has layers up to this one, for the last of them."""
        if not self._all_started.ended:
            self.add_done_callback(lambda _: self._all_started.end(False))
        if not TransferHandle(self._all_started).wait(timeout):
            raise TransferError("some blocks of the load cannot be had; wait() says how many leading ones arrived")
        try:
            for _, (_, _, copy) in self._copies:
                if (layers := completion_of(copy).layers).start <= layer:
                    wait(copy, min(layer, layers[-1]))
        except TransferCancelledError:
            if self._completion.error is not None:
                raise
            raise TransferTimeoutError("the load passed its deadline; wait() says how much arrived") from None
        except (StorageError, CapacityError) as error:
            raise TransferError(f"the load failed ({error}); wait() says how much arrived") from error
        except IntegrityError:
            self._check_void()
            raise
        self._check_void()

    def _check_void(self) -> None:
        if self._copies and not self._completion.result and self._epoch.over:
            raise TransferError("the weights changed or the cache was cleared during the load; recompute its blocks")
