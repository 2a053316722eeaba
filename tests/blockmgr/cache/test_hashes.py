"""An engine that passes its own hashes, across weight updates."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockmgr.cache import hashes
from tests.blockmgr.cache.rig import make_cache, make_kv


def chain(word):
    return [word[: end + 1] for end in range(len(word))]


def store(cache, word):
    return cache.store(chain(word), range(len(word))).wait()


def test_requests_that_begin_after_an_update_are_cached_and_those_that_span_it_are_not():
    with make_cache(make_kv(), host=16) as cache:
        for version in "123":
            cache.match(chain(f"ss{version}old")), cache.set_weight_version(version)
            assert cache.match(chain(new := f"ss{version}new")) == 0
            assert [store(cache, f"ss{version}{rest}") for rest in ("ol", "old", "old+")] == [0, 0, 0]
            assert store(cache, new + "+") == cache.match(chain(new + "+")) == 7


@pytest.mark.parametrize("later", ["o", "old", "old+"])
@pytest.mark.parametrize("lookup", ["load", "prefetch", "contains"])
def test_a_request_that_began_without_a_match_is_not_taken_for_a_later_one(lookup, later):
    with make_cache(make_kv(), host=16) as cache:
        look_up = (lambda keys: cache.load(keys, range(len(keys)))) if lookup == "load" else getattr(cache, lookup)
        look_up(chain("old"))
        cache.match(chain("ssa")), look_up(chain("ss"))
        cache.set_weight_version(1)
        cache.match(chain(later))
        assert store(cache, "old+") == 0
        look_up(chain("ssb")), cache.match(chain("ssb"))
        assert store(cache, "ssb") == 3


def test_nothing_is_stored_once_there_are_too_many_prompts_to_remember(monkeypatch):
    monkeypatch.setattr(hashes, "MAX_PROMPTS", 2)
    with make_cache(make_kv(), host=16) as cache:
        assert [cache.match(chain(word)) or store(cache, word) for word in "abc"] == [1, 1, 1]
        cache.set_weight_version(1)
        assert cache.match(chain("ab")) == store(cache, "ab") == 0


words = st.text("ab", max_size=3)


@settings(max_examples=300)
@given(st.lists(st.none() | words, max_size=8), words, st.integers(0, 6))
def test_no_part_of_a_request_from_before_an_update_is_ever_stored(history, output, cut):
    """`history` has a prompt for each match, and None for each update."""
    known, running, stale = hashes.HashHistory(), [], []
    for prompt in history:
        if prompt is None:
            known.weights_changed()
            running, stale = [], stale + running
        else:
            known.matched(chain(prompt)), running.append(prompt)
        assert not any(known.may_store(chain((old + output)[: cut + 1])) for old in stale)
