"""The manager against a plain model: what was stored and until when, and what each key's bytes must be."""

import math
import shutil
import tempfile

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from blockmgr import TransferEngine
from tests.blockmgr.cache.rig import BLOCK_BYTES, PAGE, Clock, compute, get, host_memory, in_files, make_cache, make_kv

# Two letters give a binary tree of prompts, so that prefixes are shared all the time. Each half is one tenant's.
prompts = st.text("ab", min_size=1, max_size=4)
ROOMY = 30  # The whole tree fits, so nothing is evicted and the model is exact.


def leading(held, word):
    return next((length for length in range(len(word)) if word[: length + 1] not in held), len(word))


class Cache(RuleBasedStateMachine):
    @initialize(
        host=st.sampled_from([0, 3, ROOMY]),
        disk=st.sampled_from([0, 5, ROOMY]),
        eviction=st.sampled_from(["adaptive", "lru"]),
        share=st.sampled_from([1, 0.5]),
    )
    def open(self, host, disk, eviction, share):
        self.path, self.kv = tempfile.mkdtemp(), make_kv()
        self.options = {"host": host, "disk": disk, "eviction": eviction, "engine": self.engine, "tenant_share": share}
        self.version, self.exact = 0, ROOMY in (host, disk)
        self.stored, self.pins, self.stale, self.running = {}, {}, [], []
        self.cache = make_cache(self.kv, path=self.path, weight_version=0, **self.options)

    def teardown(self):
        if hasattr(self, "cache"):
            self.cache.close()
            shutil.rmtree(self.path)

    def keys(self, word):
        return self.cache.keys([ord(letter) for letter in word for _ in range(PAGE)], salt=word[:1])

    def begin_store(self, word, ttl=None, keep=False):
        keys, ids = self.keys(word), range(4 * len(self.running), 4 * len(self.running) + len(word))
        compute(self.kv, keys, ids)
        self.running.append((word, self.clock.now + (ttl or math.inf), self.cache.store(keys, ids, ttl=ttl, keep=keep)))

    def settle(self):
        for word, expires, handle in self.running:
            accepted = handle.wait()
            assert accepted == len(word) or not self.exact
            for prefix in (word[: length + 1] for length in range(len(word))):
                self.stored[prefix] = max(self.stored.get(prefix, 0), expires)
        self.running = []

    def forget(self):
        for _, _, handle in self.running:
            handle.wait()
        self.stored, self.running, self.pins = {}, [], dict.fromkeys(self.pins, "")

    def lose(self, gone):
        self.stored = {word: expires for word, expires in self.stored.items() if not gone(word)}
        self.pins = {name: word[: leading(self.stored, word)] for name, word in self.pins.items()}

    @rule(stores=st.lists(st.tuples(prompts, st.sampled_from([None, 100, 300]), st.booleans()), min_size=1, max_size=3))
    def store(self, stores):
        for store in stores:
            self.begin_store(*store)
        self.settle()

    @precondition(lambda self: self.exact or not self.pins)
    @rule()
    def let_time_pass(self):
        self.cache.flush()
        self.clock.now += 150
        self.lose(lambda word: self.stored[word] <= self.clock.now)

    @rule(word=prompts, other=prompts)
    def forget_during_stores(self, word, other):
        for name in self.pins:
            self.cache.unpin(name)
        self.pins = {}
        self.begin_store(word), self.begin_store(other)
        self.cache.forget(salt=word[0])
        for own, _, handle in self.running:
            if own[0] == word[0]:
                handle.wait()
        self.running = [store for store in self.running if store[0][0] != word[0]]
        self.settle()
        gone = [key for own in {word, *self.stored} if own[0] == word[0] for key in self.keys(own)]
        assert not in_files(self.path, self.kv, gone)
        self.lose(lambda own: own[0] == word[0])

    @rule()
    def unkeep(self):
        self.cache.unkeep()
        assert not any(value for name, value in self.cache.stats().items() if name.endswith("kept_bytes"))

    @rule(word=prompts)
    def load(self, word):
        keys = self.keys(word)
        hit = self.cache.match(keys, pin="load")
        assert get(self.cache, keys[:hit], pin="load") == hit

    @rule(word=prompts)
    def prefetch(self, word):
        assert self.cache.prefetch(self.keys(word)).wait() <= leading(self.stored, word)

    @rule(word=prompts, name=st.sampled_from("xy"))
    def pin(self, word, name):
        self.pins[name] = word[: self.cache.match(self.keys(word), pin=name)]

    @rule(name=st.sampled_from("xy"), abort=st.booleans())
    def finish(self, name, abort):
        word = self.pins.pop(name, "")
        if abort:
            self.cache.unpin(name)
        else:
            assert get(self.cache, self.keys(word), pin=name) == len(word)

    @rule(word=prompts)
    def cancel_a_load(self, word):
        handle = self.cache.load(self.keys(word), range(len(word)))
        handle.cancel(), handle.wait_released()

    @rule(word=prompts, update=st.booleans())
    def reset_during_a_store(self, word, update):
        for name in self.pins:
            self.cache.unpin(name)
        self.begin_store(word)
        if update:
            self.stale.append(self.keys(word))
            self.version += 1
            self.cache.set_weight_version(self.version)
        else:
            self.cache.clear()
        self.forget()
        self.cache.flush()

    @precondition(lambda self: self.stale)
    @rule()
    def finish_a_request_from_before_an_update(self):
        keys = self.stale.pop()
        assert self.cache.store(keys, range(len(keys))).wait() == self.cache.match(keys) == 0

    @precondition(lambda self: self.options["host"] and self.options["disk"] == ROOMY and not self.pins)
    @rule(word=prompts)
    def damage_host_memory(self, word):
        self.cache.flush()
        host_memory(self.cache)[:, 0, 0, 0, 0] += 1
        for held in [word, *self.stored]:
            assert get(self.cache, self.keys(held)) <= leading(self.stored, held)
        self.restart()

    @rule()
    def restart(self):
        self.cache.close()
        self.cache = make_cache(self.kv, path=self.path, weight_version=self.version, **self.options)
        self.pins = {}
        if self.options["disk"] != ROOMY:
            self.lose(lambda word: not self.cache.contains(self.keys(word))[-1])
            for word in sorted(self.stored) if self.exact else ():  # Or the small disk would evict their only copy.
                assert self.cache.prefetch(self.keys(word)[-1:]).wait() == 1

    @invariant()
    def agrees_with_the_model(self):
        self.cache.check_integrity()
        for word in ("aaaa", "abab", "abba", "baab", "bbbb", *self.stored):
            hit, expected = self.cache.match(self.keys(word)), leading(self.stored, word)
            assert hit == expected if self.exact else hit <= expected
        for word in self.pins.values():
            assert self.cache.match(self.keys(word)) == len(word)
        stats = self.cache.stats()
        for tier in ("host", "disk"):
            assert stats.get(f"{tier}_used_bytes", 0) <= self.options[tier] * BLOCK_BYTES
            assert stats.get(f"{tier}_kept_bytes", 0) <= self.options[tier] // 4 * BLOCK_BYTES


def test_the_manager_agrees_with_a_plain_model(monkeypatch):
    Cache.clock = Clock(monkeypatch)
    with TransferEngine() as Cache.engine:
        run_state_machine_as_test(Cache, settings=settings(max_examples=40, stateful_step_count=25))
