"""Let the ranks of a trainer or an engine reach one outcome through the registry.

A collective cannot say which rank is missing, and leaves its process group broken after a timeout. Here every rank
writes a vote, and the first rank judges them and writes a verdict, which all return or raise.
"""

from __future__ import annotations

import hashlib
import os
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from blockmgr import errors
from blockmgr.errors import BlockmgrError, ConfigError, PeerError, RefitError, TransferTimeoutError
from blockmgr.runtime.entry import shortage
from blockmgr.weights.discovery import ModelDirectory, pack, unpack

_TTL = 3600.0
_LEAVING = "close"


class Vote(NamedTuple):
    round: int
    step: str
    value: Any
    error: Sequence[str] | None  # Its type's name and its message.


class RankAgreement:
    """Owns this rank's vote. The ranks are those of `group`, or else these global `ranks`, or else all that there are.

    `name` is the same on all of them, and no other launch has it. Making it waits for nobody. One thread at a time
    calls it, under the lock of its Publisher or Receiver.
    """

    def __init__(
        self,
        directory: ModelDirectory,
        role: str,
        group: dist.ProcessGroup | None,
        ranks: Sequence[int] | None,
        timeout: Callable[[], float],
    ) -> None:
        ranks, self.position = _members(group, ranks)
        self.name = secrets.token_hex(8)
        if len(ranks) > 1:
            self.name = _first_proposal(self.name, (role, directory.model, list(ranks)), group, self.position)
        self.slots = [f"{role}:global-rank:{rank}" for rank in ranks]
        self.slot = self.slots[self.position]
        self._registry, self._timeout = directory.registry, timeout
        self._prefix = f"{directory.prefix}votes/{self.name}/"
        self._round = 0

    def agree(
        self,
        step: str,
        work: Callable[[], Any],
        judge: Callable[[list[Any]], Any],
        timeout: Callable[[], float] | None = None,
    ) -> Any:
        """Run `work` on every rank and `judge` on its results. All ranks get the judgement, or the same error."""
        if len(self.slots) == 1:
            return judge([work()])
        value, cause = None, None
        try:
            value = work()
        except Exception as error:
            cause = error
        vote = self._cast(step, value, None if cause is None else _describe(cause, f"{self.slot}: "))
        verdict = self._await(vote, judge, (timeout or self._timeout)())
        if verdict is None:
            votes = zip(self.slots, self._read(range(len(self.slots))), strict=True)
            absent = [slot for slot, seen in votes if not seen or seen.round != vote.round]
            verdict = self._rule(vote, None, _late(absent or self.slots[:1], step))
        if verdict.error is not None:
            raise _rebuild(verdict.error) from cause
        return verdict.value

    def leave(self, farewell: str, linger: float) -> None:
        """Fail the others' next step with `farewell`. This fails too if one comes within `linger` seconds."""
        if len(self.slots) > 1:
            vote = self._cast(_LEAVING, None, (RefitError.__name__, farewell))
            verdict = self._await(vote, lambda _: None, linger) if linger else None
            if verdict is not None and verdict.step == _LEAVING and verdict.error is not None:
                raise _rebuild(verdict.error)

    def all_left(self) -> bool:
        return len(self.slots) == 1 or all(
            vote and vote.step == _LEAVING for vote in self._read(range(len(self.slots)))
        )

    def _cast(self, step: str, value: Any, error: Sequence[str] | None) -> Vote:
        # A rank that missed rounds, which then timed out, joins the others at their next one.
        last = self._read(["verdict"])[0]
        self._round = max(self._round, last.round if last else 0) + 1
        vote = Vote(self._round, step, value, error)
        self._write(self.position, vote)
        return vote

    def _await(self, mine: Vote, judge: Callable[[list[Any]], Any], timeout: float) -> Vote | None:
        leads = self.position == 0
        votes: dict[int, Vote] = {}

        def look() -> Vote | None:
            waited = [index for index in range(len(self.slots) if leads else 1) if index not in votes or not leads]
            *found, verdict = self._read([*waited, "verdict"])
            if verdict is not None and (verdict.round == mine.round or verdict.step == _LEAVING):
                return verdict
            if verdict is not None and verdict.round > mine.round:
                return mine._replace(error=_late([self.slot], mine.step))
            for index, vote in zip(waited, found, strict=True):
                if vote is not None and (vote.round == mine.round or vote.step == _LEAVING):
                    votes[index] = vote
            left = [vote for _, vote in sorted(votes.items()) if vote.step == _LEAVING]
            went_on = any(vote.step != _LEAVING or vote.round > mine.round for vote in (mine, *votes.values()))
            if left and went_on:
                ending = mine._replace(step=_LEAVING)
                return self._rule(ending, None, left[0].error) if leads else ending._replace(error=left[0].error)
            if not leads or len(votes) < len(self.slots):
                return None
            if left:
                return self._rule(mine, None, None)
            return self._rule(mine, *self._judge([votes[index] for index in range(len(votes))], judge))

        start = time.monotonic()
        return look() or self._registry.wait_until(
            look, prefix=self._prefix, timeout=timeout + start - time.monotonic()
        )

    def _judge(self, votes: list[Vote], judge: Callable[[list[Any]], Any]) -> tuple[Any, Sequence[str] | None]:
        try:
            self.same([vote.step for vote in votes], "the call to make")
            for vote in votes:
                if vote.error is not None:
                    return None, vote.error
            return judge([vote.value for vote in votes]), None
        except Exception as error:
            return None, _describe(error, "")

    def same(self, values: Sequence[Any], what: str) -> None:
        for slot, value in zip(self.slots, values, strict=True):
            if value != values[0]:
                raise RefitError(
                    f"ranks disagree on {what}: {self.slots[0]} has {values[0]!r} and {slot} has {value!r}; "
                    "make the same calls on every rank"
                )

    def _rule(self, vote: Vote, value: Any, error: Sequence[str] | None) -> Vote:
        verdict = self._read(["verdict"])[0]
        if verdict is not None and verdict.round == vote.round:
            return verdict
        mine = Vote(vote.round, vote.step, value, error)
        if verdict is None or verdict.round < vote.round:
            self._write("verdict", mine)
        return mine

    def _write(self, name: int | str, vote: Vote) -> None:
        self._registry.put(f"{self._prefix}{name}", pack(vote), ttl=_TTL)

    def _read(self, names: Sequence[int | str]) -> list[Vote | None]:
        found = self._registry.get_many(f"{self._prefix}{name}" for name in names)
        return [None if data is None else unpack(Vote, data) for data in found]


def _members(group: dist.ProcessGroup | None, ranks: Sequence[int] | None) -> tuple[Sequence[int], int]:
    """Global ranks, and this process's position among them."""
    if group is not None:
        if not isinstance(group, dist.ProcessGroup):
            raise ConfigError(f"group is {group!r:.80}; pass a process group that this rank belongs to")
        try:
            return dist.get_process_group_ranks(group), group.rank()
        except (KeyError, ValueError):  # A group that was not made by new_group has only its own ranks.
            return range(group.size()), group.rank()
    if not dist.is_initialized():
        return [0], 0
    if dist.get_rank() not in (ranks := ranks or range(dist.get_world_size())):
        raise ConfigError(f"rank {dist.get_rank()} is outside the device mesh of these tensors; pass group=")
    return ranks, ranks.index(dist.get_rank())


def _first_proposal(name: str, purpose: object, group: dist.ProcessGroup | None, position: int) -> str:
    """The nth call on each rank gets the name that the first of them to arrive proposed."""
    scope = repr((purpose, os.environ.get("TORCHELASTIC_RESTART_COUNT")))
    key = f"blockmgr/{hashlib.sha256(scope.encode()).hexdigest()[:16]}"
    members: Any = dist.group.WORLD if group is None else group
    store = members.get_group_store()
    try:
        return str(store.compare_set(f"{key}/{store.add(f'{key}/calls/{position}', 1)}", "", name).decode())
    except RuntimeError as error:
        raise PeerError(f"the process group's store cannot be reached; restart the group: {error}") from error


def _late(slots: Sequence[str], step: str) -> tuple[str, str]:
    named = ", ".join(slots[:8]) + (f" and {len(slots) - 8} more" if len(slots) > 8 else "")
    return (
        TransferTimeoutError.__name__,
        f"timed out in {step} waiting for {named}: dead, stuck, or not making the call; group= says which ranks must",
    )


def _describe(error: Exception, prefix: str) -> tuple[str, str]:
    error = shortage(error) or error
    kind = type(error)
    if kind is TypeError or getattr(errors, kind.__name__, None) is kind:
        return kind.__name__, f"{prefix}{error}"
    return RefitError.__name__, f"{prefix}{error}" if isinstance(error, BlockmgrError) else f"{prefix}{error!r}"


def _rebuild(described: Sequence[str]) -> Exception:
    name, message = described
    kind: type[Exception] = TypeError if name == "TypeError" else getattr(errors, name, RefitError)
    return kind(message)
