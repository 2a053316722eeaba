import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from blockmgr.cache.tiers.peer.directory import DirectoryView, KeyDirectory
from blockmgr.cache.tiers.peer.messages import Announce, Locate

runs = st.builds(range, st.integers(0, 1500), st.integers(0, 1500), st.sampled_from([1, 7, 400]))
announcements = st.tuples(st.sampled_from("ab"), st.sampled_from([b"1", b"1", b"2"]), runs, st.booleans())


def packed(numbers):
    return np.array(numbers, np.uint32).tobytes()


@settings(max_examples=150)
@given(st.lists(announcements, max_size=8), runs)
def test_a_manager_is_excluded_only_if_all_its_keys_are_known_and_none_is_wanted(steps, wanted):
    directory, known = KeyDirectory(), {}
    for owner, view, numbers, complete in steps:
        before, held = known.get(owner, (None, set()))
        known[owner] = (view, {*numbers}) if complete else (view, {*held, *numbers}) if view == before else (None, ())
        whole = directory.announce(Announce(owner, b"", view, packed(numbers), complete), None)
        assert whole == (known[owner][0] is not None)
    located = directory.locate(Locate(b"1", packed(wanted)))
    excluded = {owner for owner, (view, held) in known.items() if view == b"1" and held.isdisjoint(wanted)}
    assert (set(located.excluded), dict(located.possible).keys()) == (excluded, known.keys() - excluded)


def test_a_node_keeps_half_a_megabyte_for_a_peer_with_a_million_blocks():
    view = DirectoryView(f"{age:03}" for age in range(200))
    shares = view.by_node(np.random.default_rng(0).bytes(16 * 10**6))
    assert sorted(shares) == [f"{age:03}" for age in range(16)]
    assert sum(map(len, shares.values())) == 8 * 10**6 and max(map(len, shares.values())) < 510_000
