import itertools
from random import Random

import numpy as np
import pytest

from blockmgr.soak import oracle
from blockmgr.soak.cast import CAST
from blockmgr.soak.faults import KINDS, schedule
from blockmgr.soak.leaks import UsageHistory

MIB = 1 << 20


def is_flat(seconds, resource, amount):
    history, now = UsageHistory(), 0.0
    while now < seconds:
        history.add(now, "process", {resource: int(amount(now))})
        now += history.interval
    (trend,) = history.trends()
    return trend.flat


@pytest.mark.parametrize("seconds", [20, 120, 1800, 7200])
def test_warming_up_and_passing_peaks_are_not_leaks(seconds):
    rng = Random(1)
    assert is_flat(seconds, "memory", lambda at: (200 + min(at, 40) * 3 + 64 * (rng.random() < 0.2)) * MIB)
    assert is_flat(seconds, "threads", lambda at: 10 + min(at, 15))


@pytest.mark.parametrize(
    ("seconds", "resource", "a_second"),
    [
        (20, "memory", 12 * MIB),
        (20, "descriptors", 6),
        (1800, "memory", MIB / 60),
        (1800, "/dev/shm", MIB / 60),
        (1800, "threads", 1 / 240),
        (1800, "descriptors", 1 / 90),
    ],
)
def test_a_longer_run_sees_a_slower_leak(seconds, resource, a_second):
    assert not is_flat(seconds, resource, lambda at: 50 + at * a_second)


def test_the_seed_fixes_the_faults_and_steady_processes_live():
    first, again, other = (list(itertools.islice(schedule(seed, CAST), 500)) for seed in (1, 1, 2))
    assert first == again != other
    assert {fault.kind for fault in first[:15]} == set(KINDS)
    ended = {fault.target for fault in first if fault.kind in ("kill", "interrupt")}
    assert {role.workload for role in ended} == {role.workload for role in CAST if role not in ended}
    assert {role for role in CAST if role.steady} == set(CAST) - ended


def test_the_oracle_sees_one_bit_in_a_block_that_was_not_named():
    shape = (2, 2, 4, 2, 8)
    blocks, words = oracle.OracleBlocks(4, shape, "layer outer block head page dim"), oracle.noise(shape, "key")
    assert not np.array_equal(words, oracle.noise(shape, "other key"))
    blocks.live[1] = words
    blocks.arrived([1], [words], "a load")
    blocks.untouched(range(4), "a load")
    oracle.flip(blocks.live[3], Random(1))
    with pytest.raises(oracle.Violation, match="left alone: 1 of 1,024 words differ"):
        blocks.untouched(range(4), "a load")
