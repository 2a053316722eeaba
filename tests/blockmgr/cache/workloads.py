"""Seeded request traces of unlike shapes. As a program, it writes one for `blockmgr simulate`: NAME REQUESTS > FILE."""

import heapq
import itertools
import json
import random
import sys


class Maker:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self._ids = itertools.count()

    def fresh(self, median):
        return list(itertools.islice(self._ids, min(int(median * self.random.lognormvariate(0, 0.7)) + 1, 200)))

    def sessions(self, *, first, turn, carry_on, pause):
        """Requests that extend their own history after a pause, among new arrivals."""
        systems, due = [self.fresh(3) for _ in range(4)], []
        for now in itertools.count():
            if due and due[0][0] <= now:
                request = heapq.heappop(due)[1] + self.fresh(turn)
            else:
                request = self.random.choice(systems) + self.fresh(first)
            if self.random.random() < carry_on and len(request) < 200:
                heapq.heappush(due, (now + pause(), request))
            yield request


def chat(maker):
    """Several turns, with long and uneven pauses."""
    return maker.sessions(first=6, turn=2, carry_on=0.6, pause=lambda: 150 * maker.random.lognormvariate(0, 1))


def agents(maker):
    """Many quick turns. Recency is all there is to know, so LRU is hard to beat."""
    return maker.sessions(first=8, turn=2, carry_on=0.85, pause=lambda: maker.random.expovariate(1 / 30))


def paces(maker):
    """Long conversations, each at a pace of its own: some wait for a quick tool, and some for a person."""

    def conversation(now):
        return now, maker.fresh(20), 4 * 30 ** maker.random.random()

    due = sorted(conversation(now) for now in range(60))
    while True:
        now, request, pace = heapq.heappop(due)
        yield request
        now += pace * maker.random.lognormvariate(0, 0.5)
        carry_on = maker.random.random() < 0.95
        heapq.heappush(due, (now, request + maker.fresh(1), pace) if carry_on else conversation(now))


def documents(maker):
    """A new question about one of many documents, whose popularity follows Zipf's law."""
    texts = [maker.fresh(12) for _ in range(2000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, 2001)))
    while True:
        yield maker.random.choices(texts, cum_weights=weights)[0] + maker.fresh(1)


def scans(maker):
    """Chat, with bursts of long prompts that never come back."""
    talk = chat(maker)
    while True:
        yield from itertools.islice(talk, 300)
        yield from (maker.fresh(50) for _ in range(40))


def epochs(maker):
    """The same prompts in the same order, again and again, as in an evaluation."""
    return itertools.cycle([maker.fresh(10) for _ in range(300)])


def drift(maker):
    """A popular set that is replaced whole, so that what was used often misleads."""
    while True:
        texts = [maker.fresh(10) for _ in range(100)]
        yield from (maker.random.choice(texts) + maker.fresh(1) for _ in range(800))


def phases(maker):
    """The kind of traffic itself changes."""
    for source in itertools.cycle([epochs(maker), agents(maker), documents(maker), chat(maker)]):
        yield from itertools.islice(source, 2000)


WORKLOADS = {make.__name__: make for make in (chat, agents, paces, documents, scans, epochs, drift, phases)}


def generate(name, count, seed=0):
    numbers = {}
    requests = itertools.islice(WORKLOADS[name](Maker(seed)), count)
    return [[numbers.setdefault(block, len(numbers)) for block in request] for request in requests]


if __name__ == "__main__":
    for request in generate(sys.argv[1], int(sys.argv[2])):
        print(json.dumps({"hash_ids": request}))
