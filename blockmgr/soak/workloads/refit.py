"""Trainers that publish, whole or in shards, and engines that follow both."""

from __future__ import annotations

import time
from collections.abc import Callable
from random import Random
from typing import Any

import numpy as np
from torch.distributed import FileStore, ProcessGroup  # type: ignore[attr-defined]

from blockmgr import IntegrityError, PeerError, Publisher, Receiver, RefitError, RegistryError, TransferEngine
from blockmgr import TransferTimeoutError as Late
from blockmgr.soak import oracle
from blockmgr.soak.oracle import Violation, Words, require
from blockmgr.soak.worker import Worker
from blockmgr.soak.workloads.memory import small_engine, tensor
from blockmgr.weights import LocalShard, Source

# Each tensor's shape, and the axis that an engine's ranks cut. Trainers cut the first, unevenly where it is odd.
_TENSORS = {"embedding": ((1001, 512), 0), "up": ((1024, 384), 0), "down": ((384, 1024), 1), "norm": ((1, 514), 1)}
_MODELS = ("one rank", "shards")
_STEPS_A_LIFE = 1 << 32
_TIMEOUT = 3.0
_GUARD = 64
_FAULTS = (Late, PeerError, RefitError, RegistryError)


class RankGroup:
    """A process group, and the barrier that a real loop's collectives would be. Threads use one `lane` each."""

    def __init__(self, worker: Worker, lane: int) -> None:
        self._worker, self._lane = worker, lane
        self._names = [role.name for role in worker.stage.gang(worker.role)]
        self.rank, self.size, self.step = self._names.index(worker.role.name), len(self._names), 0
        self.group = None
        if self.size > 1:
            path = worker.stage.directory / f"{worker.role.gang}-{lane}-{worker.life}.store"
            self.group = ProcessGroup(FileStore(str(path), self.size), self.rank, self.size)

    def meet(self) -> bool:
        """False if the process is to stop first."""
        self.step += 1
        self.post("step", self.step)
        while min(self.posted("step")) < self.step and not self._worker.stopping:
            self._worker.rest(0.01)  # If a rank hangs, it is the one to report.
        return not self._worker.stopping

    def post(self, field: str, number: int) -> None:
        self._worker.stage.board[self._worker.role.name, f"{field} {self._lane}"] = number

    def posted(self, field: str) -> list[int]:
        return [self._worker.stage.board[name, f"{field} {self._lane}"] for name in self._names]


def _chunk(size: int, rank: int, ranks: int) -> slice:
    each = -(-size // ranks)
    return slice(rank * each, (rank + 1) * each)


def _weight(worker: Worker, model: str, name: str, version: object) -> Words:
    return oracle.weight(_TENSORS[name][0], (worker.stage.seed, model, name), version)


class Trainer:
    """Sharded ones serve in place in every other life, and then move on whether or not their readers have finished."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._ranks = worker, RankGroup(worker, 0)
        self._model = _MODELS[self._ranks.size > 1]
        self._in_place = self._ranks.size > 1 and worker.life % 2 == 0
        self._rows = {
            name: _chunk(shape[0], self._ranks.rank, self._ranks.size) for name, (shape, _) in _TENSORS.items()
        }
        self._words = {name: _weight(worker, self._model, name, None)[rows].copy() for name, rows in self._rows.items()}
        self._state = {
            name: LocalShard(tensor(words), (self._rows[name].start, 0), _TENSORS[name][0])
            for name, words in self._words.items()
        }
        engine = small_engine(worker)
        worker.resources.enter_context(worker.tolerating(RefitError))  # One rank may be told to stop before the other.
        self._publisher = Publisher(
            worker.stage.registry,
            model=self._model,
            staging="in_place" if self._in_place else "host",
            payload="delta",
            group=self._ranks.group,
            engine=engine,
            timeout=_TIMEOUT,
        )
        worker.resources.enter_context(self._publisher)
        self.steps: list[Callable[[Random], object]] = [self._train]

    def _train(self, rng: Random) -> None:
        time.sleep(rng.choice((0, 0.1, 0.3)))
        if not self._ranks.meet():
            return
        version = self._worker.life * _STEPS_A_LIFE + self._ranks.step
        for name, words in self._words.items():
            words[:] = _weight(self._worker, self._model, name, version)[self._rows[name]]
        with self._worker.tolerating(Late, RefitError, RegistryError):
            self._publisher.publish(self._state, version=version)
            self._worker.count("versions published")
            if self._in_place or rng.random() < 0.5:
                self._publisher.wait_for_readers(timeout=rng.choice((0.02, 0.5, 1)))


class Engine:
    """A rank that follows both trainers, each on a thread of its own."""

    def __init__(self, worker: Worker) -> None:
        engine = small_engine(worker)
        self._followers = [Follower(worker, engine, lane) for lane in range(len(_MODELS))]
        self.steps: list[Callable[[Random], object]] = [follower.follow for follower in self._followers]
        worker.on_flip = self._flip

    def _flip(self, rng: Random) -> None:
        rng.choice(self._followers).damage = rng


class Follower:
    """A lone one takes the boxes of the engine's first rank, so that the two relay, or else reads in place."""

    def __init__(self, worker: Worker, engine: TransferEngine, lane: int) -> None:
        self._worker, self._model, self._ranks = worker, _MODELS[lane], RankGroup(worker, lane)
        self._in_place = self._ranks.size == 1 and (worker.life + lane) % 2 == 1
        self.damage: Random | None = None
        self._boxes: dict[str, Any] = {}
        self._padded: dict[str, Words] = {}
        self._live: dict[str, Words] = {}
        for name, (shape, axis) in _TENSORS.items():
            box = self._boxes[name] = (slice(None),) * axis + (_chunk(shape[axis], self._ranks.rank, 2),)
            part = np.empty(shape, np.int16)[box]
            self._padded[name] = np.zeros(part.size + 2 * _GUARD, np.int16)
            self._live[name] = self._padded[name][_GUARD:-_GUARD].reshape(part.shape)
        self._receiver = Receiver(
            worker.stage.registry,
            model=self._model,
            tensors={name: tensor(words) for name, words in self._live.items()},
            mapping={name: Source(name).shard(axis, self._ranks.rank, 2) for name, (_, axis) in _TENSORS.items()},
            staging="in_place" if self._in_place else "host",
            group=self._ranks.group,
            engine=engine,
            timeout=_TIMEOUT,
        )
        worker.resources.enter_context(self._receiver)

    def follow(self, rng: Random) -> None:
        receiver, count = self._receiver, self._worker.count
        if not self._ranks.meet():
            return
        # Only the sharded trainer ever changes weights under its readers.
        with self._worker.tolerating(*_FAULTS, *[IntegrityError] * (self._model == "shards")):
            receiver.prepare(timeout=rng.choice((0.05, 1, 1)))
            self._check("after prepare")
            update = receiver.commit()
            require(update.verified and receiver.usable, f"{update} left the weights unverified or unusable")
            require(update.version == receiver.version, f"{update} left the version at {receiver.version}")
            count(f"refits from {self._model}")
            count("refits by delta", update.origin == "delta")
            count("refits by relay", update.origin == "receiver")
            count("refits in place", self._in_place)
        self._check("after an update")
        self._ranks.post("holds", int(receiver.version or 0) if receiver.usable else 0)
        if self._ranks.meet():
            held = set(self._ranks.posted("holds")) - {0}
            require(len(held) < 2, f"the ranks of one engine serve the versions {sorted(held)}")
        if self.damage is not None and receiver.usable and receiver.version is not None:
            self._suffer(self.damage)

    def _check(self, when: str) -> None:
        version = self._receiver.version
        for name, live in self._live.items():
            guards = self._padded[name][:_GUARD], self._padded[name][-_GUARD:]
            require(not np.any(guards), f"wrong bytes beside {name!r} {when}")
            if self._receiver.usable:
                due = _weight(self._worker, self._model, name, version)[self._boxes[name]]
                due = np.zeros_like(due) if version is None else due
                oracle.compare(live, due, f"{name!r} of {self._model}, version {version}, {when}")

    def _suffer(self, rng: Random) -> None:
        self.damage = None
        oracle.flip(self._live[rng.choice(sorted(self._live))], rng)
        try:
            self._receiver.verify()
        except IntegrityError:
            self._worker.count("weight flip noticed")
        else:
            raise Violation("verify() passed weights with a flipped bit")
