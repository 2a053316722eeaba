"""Find out who offers a version: its trainer, receivers that hold it, or nobody any more."""

from __future__ import annotations

import random
from collections.abc import Collection
from typing import NamedTuple

from blockmgr.errors import RefitError
from blockmgr.weights.discovery import Head, Holder, ModelDirectory, RunHistory, Version


class VersionOffer(NamedTuple):
    """A version with its `head` if the trainer offers it, and else with the `holders` that do."""

    key: str
    version: Version
    head: Head | None
    holders: list[Holder]

    @property
    def source(self) -> tuple[str, bool]:
        return self.key, self.head is None

    @property
    def run(self) -> str:
        return _place(self.key)[0]

    def engines(self) -> list[list[Holder]]:
        """The holders, with the ranks of each engine together."""
        ranks: dict[str, list[Holder]] = {}
        for holder in self.holders:
            ranks.setdefault(holder.engine, []).append(holder)
        return list(ranks.values())


def newest(directory: ModelDirectory, after: str | None = None, lost: Collection[object] = ()) -> VersionOffer | None:
    """The last run's newest version on offer, if it came later than the key `after`. The sources in `lost` failed."""
    if (head := directory.head()) is not None:
        if head.key == after:
            return None
        if (offer := VersionOffer(head.key, head.version, head, [])).source not in lost:
            return offer
    holders = [holder for holder in directory.holders() if holder.ready]
    if head is not None:
        return _held_by([holder for holder in holders if holder.key == head.key], lost)
    run = directory.last_run() if holders else None
    floor = _place(after or ".0")
    places = ((holder, _place(holder.key)) for holder in holders)
    return _held_by([it for it, at in places if run in (None, at[0]) and (at[0] != floor[0] or at > floor)], lost)


def named(
    directory: ModelDirectory, version: Version, lost: Collection[object] = (), past: RunHistory | None = None
) -> VersionOffer | None:
    """None if this version may yet come, and RefitError if it is gone.

    `past` is the history of a run that had ended before the caller began. The next run may use its labels again.
    """
    history, head = directory.history(), directory.head()  # In this order, a version is never in the history early.
    is_head = head is not None and str(head.version) == str(version)
    if head is not None and is_head and (offer := VersionOffer(head.key, head.version, head, [])).source not in lost:
        return offer
    if history is None or (head is not None and head.run != history.run) or not history.has_passed(version):
        return None
    holders = [holder for holder in directory.holders() if _place(holder.key)[0] == history.run]
    having = [it for it in holders if (it.key == head.key if head and is_head else str(it.version) == str(version))]
    if having or is_head or (history == past and head is None and not holders):
        return _held_by([holder for holder in having if holder.ready], lost)
    trainer = "its trainer has left" if head is None else f"the trainer is at {head.version!r}"
    raise gone(directory, version, f"{trainer}, and no receiver has it")


def gone(directory: ModelDirectory, version: Version, why: str) -> RefitError:
    return RefitError(
        f"version {version!r} of {directory.model!r} is gone: {why}; publish it again, or take the newest"
    )


def _held_by(holders: list[Holder], lost: Collection[object]) -> VersionOffer | None:
    """The latest version that these have. They come in a random order, which spreads the reads."""
    if (last := max(holders, key=lambda holder: _place(holder.key), default=None)) is None:
        return None
    holders = [holder for holder in holders if holder.key == last.key]
    random.SystemRandom().shuffle(holders)
    offer = VersionOffer(last.key, last.version, None, holders)
    return None if offer.source in lost else offer


def _place(key: str) -> tuple[str, int]:
    run, _, serial = key.partition(".")
    return run, int(serial)
