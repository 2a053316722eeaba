"""An engine that passes its own hashes, across weight updates."""

import pytest

from tests.blockmgr.cache.rig import make_cache, make_kv


def chain(word):
    return [word[: end + 1] for end in range(len(word))]


@pytest.mark.parametrize("later", ["o", "old", "old+"])
@pytest.mark.parametrize("matched", [False, True])
def test_a_request_from_before_an_update_is_not_taken_for_a_later_one(matched, later):
    with make_cache(make_kv(), host=16) as cache:
        cache.match(chain("old" if matched else "another"))
        cache.set_weight_version(1)
        keys = cache.bind(chain(later))
        assert cache.match(chain(later)) == cache.store(chain("old+"), range(4)).wait() == cache.match(keys) == 0
        assert cache.store(keys, range(len(later))).wait() == cache.match(chain(later)) == len(later)
