"""Replay requests through the real eviction code, and through the best policy that knows the future."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from hashlib import blake2b

from blockmgr.cache.eviction import BlockIndex

Requests = Sequence[Sequence[int]]


class Replay:
    """Owns one trace; one thread calls it. A request's leading cached blocks are hits, and then all are stored.

    Blocks are numbered from 0 without gaps, and each number stands for a block with everything before it. `times` has
    any unit. Without it, or if it stands still, the requests come at a steady rate.
    """

    def __init__(self, requests: Requests, times: Sequence[float] = ()) -> None:
        self._requests = requests
        self._times = times if len(set(times)) > 1 else range(len(requests))
        self.accesses = sum(map(len, requests))
        self.blocks = max((max(request, default=-1) for request in requests), default=-1) + 1
        self._keys = [blake2b(b"%d" % block, digest_size=16).digest() for block in range(self.blocks)]

    def hits(self, capacity: int, policy: str) -> int:
        now = 0.0
        index = BlockIndex(min(capacity, self.blocks), policy, lambda: now)
        held, hits = index.slots, 0
        for request, time in zip(self._requests, self._times, strict=True):
            now = time
            keys = [self._keys[block] for block in request]
            found = index.match(keys)
            hits += found
            index.touch(keys[:found])
            pinned = [held[key] for key in keys if key in held]
            index.pin(pinned)
            missing = [key for key in keys[found:] if key not in held]
            reserved, _ = index.reserve(len(missing))
            offers = dict(zip(missing, reserved, strict=False))
            index.insert(keys, [offers.get(key) for key in keys])
            index.unpin(pinned + reserved)
        return hits

    def optimal_hits(self, capacity: int) -> int:
        """Belady's rule: keep the blocks that are needed soonest. A parent is always needed before its child."""
        flat = [block for request in self._requests for block in request]
        never = len(flat)
        next_use, upcoming = [never] * never, [never] * self.blocks
        for at in reversed(range(never)):
            next_use[at], upcoming[flat[at]] = upcoming[flat[at]], at
        # A held block is known by the position of its next use. Those that have passed sink in the heap, unseen.
        held: set[int] = set()
        farthest: list[int] = []
        start = hits = 0
        for request in self._requests:
            uses = range(start, start + len(request))
            hits += next((at for at in uses if at not in held), uses.stop) - start
            held.difference_update(uses)
            for at in uses:
                if next_use[at] != never:
                    held.add(next_use[at])
                    heapq.heappush(farthest, -next_use[at])
            while len(held) > capacity:
                held.remove(-heapq.heappop(farthest))
            start = uses.stop
        return hits
