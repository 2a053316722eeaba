import random
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from blockmgr import BlockManager, BlockPool, LayoutConfig, PhysicalLayout
from blockmgr.cache.groups import LayerGroup
from blockmgr.errors import BlockIdError, CapacityError, ConfigError, TransferTimeoutError
from blockmgr.runtime.handle import Completion, TransferHandle
from tests.blockmgr.cache.rig import lose_blocks

BLOCKS = 6
CONFIG = LayoutConfig(num_blocks=BLOCKS, num_layers=2, outer_dim=2, page_size=1, inner_dim=4, dtype=torch.float32)


class SlowManager(BlockManager):
    """While `slow`, a store reads the engine's blocks only at `catch_up`, as one behind a long queue would."""

    slow, waiting = False, ()

    def store(self, keys, block_ids, **options):
        if not self.slow:
            handle = super().store(keys, block_ids, **options)
            handle.wait_released()
            return handle
        self.waiting = (*self.waiting, (keys, block_ids, completion := Completion()))
        return TransferHandle(completion)

    def catch_up(self):
        waiting, self.waiting, self.slow = self.waiting, (), False
        for keys, block_ids, completion in waiting:
            completion.end(self.store(keys, block_ids).wait())


class Engine:
    """Its forward pass fills a block with a number that depends on the weights and the whole prefix."""

    def __init__(self, host_blocks=64, **options):
        self.kv = PhysicalLayout.builder(CONFIG).fully_contiguous().allocate_system().build()
        self.cache = SlowManager(self.kv, model="m", host_bytes=host_blocks * CONFIG.block_bytes, **options)
        self.pool = BlockPool(self.cache)
        self.weights = None

    def values(self, tokens):
        return [zlib.crc32(repr((self.weights, tokens[: n + 1])).encode()) % 2**24 for n in range(len(tokens))]

    def write(self, ids, values):
        for block, value in zip(ids, values, strict=True):
            for layer in range(2):
                self.kv.view(layer)[block] = value

    def holds(self, ids, values):
        views = [self.kv.view(layer) for layer in range(2)]
        return all(
            bool((view[block] == value).all()) for view in views for block, value in zip(ids, values, strict=True)
        )

    def serve(self, tokens):
        """Run a request to its end, and return how many of its blocks were found."""
        keys, values = self.cache.keys(tokens), self.values(tokens)
        ids = self.pool.onboard(keys)
        found = len(ids)
        try:
            ids += self.pool.allocate(len(tokens) - found)
            self.write(ids[found:], values[found:])
            self.pool.commit(keys, ids)
            assert self.holds(ids, values)
        finally:
            self.pool.release(ids)
        return found


@pytest.fixture
def served():
    engine = Engine()
    with engine.cache:
        yield engine


class PoolAgainstItsRequests(RuleBasedStateMachine):
    engine = None

    @initialize(host_blocks=st.sampled_from([0, 3, 64]))
    def start(self, host_blocks):
        self.engine = Engine(host_blocks)
        self.pool, self.cache, self.requests = self.engine.pool, self.engine.cache, []

    def teardown(self):
        if self.engine:
            self.cache.close()

    def references(self):
        return Counter(block for _, ids, _ in self.requests for block in ids)

    @rule(tokens=st.lists(st.integers(0, 1), min_size=1, max_size=4), tiers=st.booleans(), finish=st.booleans())
    def arrive(self, tokens, tiers, finish):
        keys, values = self.cache.keys(tokens), self.engine.values(tokens)
        ids = self.pool.onboard(keys, timeout=0 if self.cache.slow else 60) if tiers else self.pool.share(keys)
        assert self.engine.holds(ids, values[: len(ids)])
        taken, needed = {*self.references(), *ids}, len(keys) - len(ids)
        try:
            new = self.pool.allocate(needed, timeout=0 if self.cache.slow else 60)
        except (CapacityError, TransferTimeoutError) as error:
            assert needed > BLOCKS - len(taken) if isinstance(error, CapacityError) else self.cache.waiting
            self.pool.release(ids)
            return
        being_read = {block for _, blocks, _ in self.cache.waiting for block in blocks}
        assert len(set(new)) == needed and not set(new) & (taken | being_read)
        self.engine.write(new, values[len(ids) :])
        self.requests.append((keys, ids + new, values))
        if finish:
            self.commit(-1, len(keys))
            self.leave(-1)

    @precondition(lambda self: self.requests)
    @rule(which=st.integers(0, 5), blocks=st.integers(0, 4))
    def commit(self, which, blocks):
        keys, ids, _ = self.requests[which % len(self.requests)]
        self.pool.commit(keys[:blocks], ids[:blocks])
        shared = self.pool.share(keys[:blocks])
        assert len(shared) == len(keys[:blocks]) * self.cache.is_current(keys)
        self.pool.release(shared)

    @precondition(lambda self: self.requests)
    @rule(which=st.integers(0, 5))
    def fork(self, which):
        self.requests.append(self.requests[which % len(self.requests)])
        self.pool.retain(self.requests[-1][1])

    @precondition(lambda self: self.requests)
    @rule(which=st.integers(0, 5))
    def leave(self, which):
        self.pool.release(self.requests.pop(which % len(self.requests))[1])

    @rule()
    def stall_or_catch_up(self):
        if self.cache.slow:
            self.cache.catch_up()
        else:
            self.cache.slow = True

    @rule(version=st.sampled_from([1, 2, None]))
    def update_or_reset(self, version):
        if version is None:
            self.pool.clear()
        else:
            self.cache.set_weight_version(version)
            self.engine.weights = version

    @invariant()
    def every_request_has_its_own_bytes(self):
        self.pool.check_integrity()
        assert self.pool.available == BLOCKS - len(self.references())
        assert all(self.engine.holds(ids, values) for _, ids, values in self.requests)


TestPool = PoolAgainstItsRequests.TestCase
TestPool.settings = settings(max_examples=40, stateful_step_count=40)


def test_an_evicted_prefix_comes_back_from_the_tiers(served):
    assert [served.serve(tokens) for tokens in ([1, 2, 3, 4], [1, 2, 5], [9] * 6)] == [0, 2, 0]
    assert served.pool.share(served.cache.keys([1])) == []
    assert served.serve([1, 2, 3, 4, 7]) == 4


def test_a_block_that_the_tiers_lost_is_stored_again_when_it_is_evicted(served):
    served.serve([1, 2, 3])
    served.serve([1, 4])
    lose_blocks(served.cache)
    served.serve([9] * 6)
    assert [served.serve(tokens) for tokens in ([1, 2, 3], [1, 4])] == [3, 2]


def test_clearing_the_manager_clears_its_pool_too(served):
    served.serve([1, 2, 3])
    served.cache.clear()
    assert served.serve([1, 2, 3]) == 0


def test_allocation_waits_for_the_store_that_reads_a_released_block(served):
    served.cache.slow = True
    served.serve([1] * 6)
    with pytest.raises(TransferTimeoutError, match="still being copied"):
        served.pool.allocate(1, timeout=0.01)
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(served.serve, [2] * 6)
        served.cache.catch_up()
        assert waiting.result() == 0
    assert served.serve([1] * 6) == 6


def test_threads_share_a_pool_over_host_and_disk(tmp_path):
    engine = Engine(4, disk_dir=tmp_path, disk_bytes="1MiB")

    def work(seed):
        choose = random.Random(seed).choices
        return sum(engine.serve(choose(range(4), k=2)) for _ in range(40))

    with engine.cache, ThreadPoolExecutor(3) as threads:
        assert sum(threads.map(work, range(3))) > 0
        engine.pool.check_integrity()
        assert engine.pool.available == BLOCKS


def test_misuse_is_refused_and_changes_nothing(served):
    pool, keys = served.pool, served.cache.keys([1, 2])
    pool.commit(keys, ids := pool.allocate(2))
    for kind, message, call in [
        (CapacityError, "4 of 6", lambda: pool.allocate(5)),
        (ConfigError, "count is -1", lambda: pool.allocate(-1)),
        (BlockIdError, "released already", lambda: pool.release(ids * 2)),
        (BlockIdError, "0 references", lambda: pool.retain([5])),
        (BlockIdError, "whole numbers", lambda: pool.release([0.5])),
        (BlockIdError, "as many different", lambda: pool.commit(keys, ids[:1])),
        (BlockIdError, "another key", lambda: pool.commit(served.cache.keys([3, 4]), ids)),
    ]:
        with pytest.raises(kind, match=message):
            call()
        pool.check_integrity()
        assert pool.available == 4
    with (
        BlockManager([LayerGroup(served.kv, window=2)], model="m") as cache,
        pytest.raises(ConfigError, match="window"),
    ):
        BlockPool(cache)
