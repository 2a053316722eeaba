from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from blockmgr.cache.tiers.peer.directory import DirectoryView, KeyDirectory
from blockmgr.cache.tiers.peer.messages import Announce, Locate

runs = st.builds(range, st.integers(0, 1500), st.integers(0, 1500), st.sampled_from([1, 7, 400]))
owners, views = st.sampled_from("ab"), st.sampled_from([b"1", b"1", b"1", b"2"])
orders = st.sampled_from([["begin", "add", "end"], ["begin"], ["add"], ["end"]])
announcements = st.tuples(owners, views, st.sampled_from([0, 0, 0, 1]), runs, orders)


def packed(numbers):
    return np.array(numbers, np.uint32).tobytes()


@settings(max_examples=150)
@given(st.lists(announcements, max_size=8), runs)
def test_a_manager_is_excluded_only_if_all_its_keys_are_known_and_none_is_wanted(steps, wanted):
    directory, history = KeyDirectory(), {}
    connections = [SimpleNamespace(why_closed=None, id=id) for id in range(2)]

    def since_begin(owner):
        """What an owner has sent since its last "begin", if all of it came under one view and on one connection."""
        sent = history[owner]
        sent = sent[max((at for at, each in enumerate(sent) if each.step == "begin"), default=len(sent)) :]
        return sent if len({(each.view, each.way) for each in sent}) == 1 else []

    for owner, view, way, numbers, order in steps:
        for step in order:
            history.setdefault(owner, []).append(SimpleNamespace(view=view, way=way, numbers=numbers, step=step))
            taken = directory.announce(Announce(owner, b"", view, packed(numbers), step), connections[way])
            assert taken == bool(since_begin(owner))
    excluded = {
        owner
        for owner in history
        if any((each.step, each.view) == ("end", b"1") for each in since_begin(owner))
        and all(set(each.numbers).isdisjoint(wanted) for each in since_begin(owner))
    }
    located = directory.locate(Locate(b"1", packed(wanted)))
    assert (set(located.excluded), dict(located.possible).keys()) == (excluded, history.keys() - excluded)
    for connection in connections:
        connection.why_closed = "died"
    assert directory.locate(Locate(b"1", packed(wanted))).excluded == []


def test_a_node_keeps_half_a_megabyte_for_a_peer_with_a_million_blocks():
    view = DirectoryView(f"{age:03}" for age in range(200))
    shares = view.by_node(np.random.default_rng(0).bytes(16 * 10**6))
    assert sorted(shares) == [f"{age:03}" for age in range(16)]
    assert sum(map(len, shares.values())) == 8 * 10**6 and max(map(len, shares.values())) < 510_000
