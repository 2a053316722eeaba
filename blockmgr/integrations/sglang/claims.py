"""Which pages may be stored, and on which terms.

SGLang hands over a node of its radix tree at a time of its own choosing, for all the requests that share it. So each
request claims its pages by their hashes, which no split of a node changes. A page that nobody has claimed stays out.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from blockmgr.integrations.terms import RequestTerms


class PageClaim(NamedTuple):
    """The most that a page's requests ask. The page is `due` until SGLang hands it over on these terms.

    It is `ordinary` if one of them had no time to live, even by default, so that another such request adds nothing.
    """

    salt: str = ""
    expires: float = 0.0
    keep: bool = False
    ordinary: bool = False
    due: bool = False
    local: bool = False

    def joined(self, asked: PageClaim) -> PageClaim:
        # A keep that was handed over is not repeated, or it would undo an operator's unkeep.
        keep, ordinary = asked.keep or (self.keep and self.due), self.ordinary or asked.ordinary
        due = self.due or asked.due or ordinary != self.ordinary or self == UNCLAIMED
        return PageClaim(asked.salt, max(self.expires, asked.expires), keep, ordinary, due, asked.local)


UNCLAIMED = PageClaim()
LOADED = PageClaim(ordinary=True)


class Claims:
    """Owns the claims on recent pages. The backup thread calls `writing` and `stores`, and the scheduler's the rest.

    Whether a page is due depends on no clock and no tier, so every rank hands over the same nodes.
    """

    def __init__(self, ttl: float | None) -> None:
        self._ttl = math.inf if ttl is None else ttl
        self._new: dict[str, PageClaim] = {}
        self._old: dict[str, PageClaim] = {}
        self._write = threading.local()

    def age(self, pages: int) -> None:
        """Forget the claims that so many later ones have followed. That can cost a store, but never allows one."""
        if len(self._new) >= pages:
            self._old, self._new = self._new, {}

    def reset(self, hashes: Sequence[str], claim: PageClaim) -> None:
        """For pages that have just entered the tree. Their earlier requests may have been deleted since."""
        self._new.update(dict.fromkeys(hashes, claim))

    def add(self, hashes: Sequence[str], terms: RequestTerms, kept: int, seen: int) -> None:
        """A request claims these pages, and keeps the first `kept`. It has claimed the first `seen` before."""
        expires = time.time() + (self._ttl if terms.ttl is None else terms.ttl)
        for start, stop in itertools.pairwise(sorted({0, kept, seen, len(hashes)})):
            keep, ordinary = start < kept, expires == math.inf
            asked = PageClaim(
                terms.salt, expires, keep, ordinary, start >= seen and (keep or not ordinary), terms.local
            )
            part = hashes[start:stop]
            for run, claim in _runs(self._of(part)):
                self.reset(part[run], claim.joined(asked))

    def any_due(self, hashes: Sequence[str]) -> bool:
        return any(claim.due for claim, _ in itertools.groupby(self._of(hashes)))

    def hand_over(self, hashes: Sequence[str]) -> dict[str, PageClaim]:
        claims = self._of(hashes)
        for run, claim in _runs(claims):
            if claim.due:
                self.reset(hashes[run], claim._replace(due=False))
        return dict(zip(hashes, claims, strict=True))

    @contextlib.contextmanager
    def writing(self, claims: dict[str, PageClaim]) -> Iterator[None]:
        """Around the writes of one node, with what `hand_over` gave for it."""
        outer, self._write.claims = getattr(self._write, "claims", None), claims
        try:
            yield
        finally:
            self._write.claims = outer

    def stores(self, hashes: Sequence[str]) -> Iterator[tuple[slice, dict[str, Any]]]:
        """The runs of these pages that are to be stored, each with the arguments for that."""
        if (claims := getattr(self._write, "claims", None)) is None:  # The caller is not SGLang's controller.
            yield slice(0, len(hashes)), {}
            return
        for run, claim in _runs(map(claims.get, hashes, itertools.repeat(UNCLAIMED))):
            if (left := claim.expires - time.time()) > 0:
                ttl = None if left == math.inf else left
                yield run, {"ttl": ttl, "keep": claim.keep, "tenant": claim.salt, "_local": claim.local}

    def _of(self, hashes: Sequence[str]) -> list[PageClaim]:
        return list(map(self._new.get, hashes, map(self._old.get, hashes, itertools.repeat(UNCLAIMED))))


def _runs(claims: Iterable[PageClaim]) -> Iterator[tuple[slice, PageClaim]]:
    start = 0
    for claim, run in itertools.groupby(claims):
        yield slice(start, start := start + len(list(run))), claim
