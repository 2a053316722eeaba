"""The process that starts the workers, injects the faults and judges the run. It has one thread, so it can fork."""

from __future__ import annotations

import sched
import select
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from random import Random
from typing import NamedTuple

from blockmgr.soak import leaks
from blockmgr.soak.cast import Stage
from blockmgr.soak.child import Child
from blockmgr.soak.disk import SmallDisk, damage_objects, flip_bits
from blockmgr.soak.faults import KINDS, Fault, schedule
from blockmgr.soak.report import Failure, SoakReport
from blockmgr.soak.wire import Wire
from blockmgr.soak.worker import SoakWorkload, Worker

_TICK_SECONDS = 0.05
_NEWS_SECONDS = 30.0
_DISK_FLIPS = 12


class Patience(NamedTuple):
    """Seconds for one step of a thread, for a process to start or end, and for each activity to succeed again."""

    step: float = 60.0
    start: float = 120.0
    progress: float = 180.0


class Abandoned(Exception):
    """Whoever asked for the soak has gone."""


class Supervisor:
    def __init__(
        self,
        stage: Stage,
        workloads: Mapping[str, Callable[[Worker], SoakWorkload]],
        disk: SmallDisk,
        patience: Patience,
        launcher: Wire,
    ) -> None:
        self._stage, self._disk, self._patience, self._launcher = stage, disk, patience, launcher
        self._children = {role: Child(stage, role, workloads[role.workload]) for role in stage.cast}
        self._kinds = [kind for kind in KINDS if any(kind in role.suffers for role in stage.cast)]
        self._faults = schedule(stage.seed, stage.cast)
        self._timers = sched.scheduler()
        self._history = leaks.UsageHistory()
        self._injected: Counter[str] = Counter()
        self._failures: list[Failure] = []
        self._began = self._ended = time.monotonic()
        self._overtime = False

    def run(self, seconds: float) -> SoakReport:
        """It goes on past `seconds` until everything has happened once, which a busy machine may need.

        By then only faults that are yet to be noticed come, or a slow process would be killed before it got anywhere.
        """
        children = self._children.values()
        try:
            for child in children:
                child.start()
            self._until(lambda: all(child.state == "up" for child in children))
            self._began = time.monotonic()
            self._sample()
            self._plan_fault()
            self._timers.enter(_NEWS_SECONDS, 0, self._tell_news)
            self._until(lambda: self._is_over(seconds))
            self._ended = time.monotonic()
            if not self._failed():
                self._judge()
            self._wind_down()
        finally:
            for child in children:
                child.kill()
            for child in children:
                child.reap()
        return self._report()

    def _until(self, done: Callable[[], bool]) -> None:
        while not self._failed() and not done():
            self._timers.run(blocking=False)
            wires = {child.wire: child for child in self._children.values() if child.wire is not None}
            for wire in select.select([self._launcher, *wires], [], [], _TICK_SECONDS)[0]:
                if wire is self._launcher:
                    raise Abandoned
                wires[wire].listen()
            for child in wires.values():
                child.watch(self._patience.step, self._patience.start)

    def _failed(self) -> list[Failure]:
        return [*self._failures, *(failure for child in self._children.values() for failure in child.failures)]

    def _is_over(self, seconds: float) -> bool:
        now, limit = time.monotonic(), self._patience.progress
        for child in self._children.values():
            if idle := [name for name in child.role.achieves if now - child.risen.get(name, self._began) > limit]:
                what = f"no progress for {limit:g} s: {', '.join(idle)}"
                self._failures.append(Failure(child.role.name, what, child.stacks()))
        self._overtime = now - self._began >= seconds
        return self._overtime and (now - self._began > seconds + limit or not any(self._missing()))

    def _missing(self) -> Iterator[Failure]:
        counts = self._counts()
        for child in self._children.values():
            if idle := [name for name in child.role.achieves if not child.counts[name]]:
                yield Failure(child.role.name, f"no progress: {', '.join(idle)}")
        for kind in self._kinds:
            if not (self._injected[kind] and counts[f"{kind} noticed"]):
                stage = "noticed" if self._injected[kind] else "injected"
                yield Failure("soak", f"the fault {kind!r} was never {stage}")

    def _judge(self) -> None:
        self._failures += self._missing()
        for trend in self._history.trends():
            if not trend.flat:
                early, late, allowed = map(trend.show, (trend.early, trend.late, trend.allowed))
                what = f"leak: {trend.resource} grew from {early} to {late}, by more than {allowed}"
                self._failures.append(Failure(trend.process, what))

    def _wind_down(self) -> None:
        for event in self._timers.queue:
            self._timers.cancel(event)
        self._disk.relieve()
        for child in self._children.values():
            child.thaw()
            child.stop()
        self._until(lambda: all(child.state == "down" for child in self._children.values()))

    def _plan_fault(self) -> None:
        if (fault := next(self._faults, None)) is not None:
            deadline = time.monotonic() + self._patience.start + self._patience.step
            self._timers.enter(fault.after, 0, self._inject, (fault, deadline))

    def _inject(self, fault: Fault, deadline: float) -> None:
        child, rng = self._children[fault.target], Random(fault.seed)
        if self._overtime and self._injected[fault.kind] and self._counts()[f"{fault.kind} noticed"]:
            self._plan_fault()
            return
        if not self._can_suffer(child, fault.kind):
            if time.monotonic() > deadline:
                self._failures.append(Failure(child.role.name, f"was never ready for the fault {fault.kind!r}"))
            self._timers.enter(_TICK_SECONDS, 0, self._inject, (fault, deadline))
            return
        if fault.kind in ("kill", "interrupt"):
            child.kill() if fault.kind == "kill" else child.interrupt()
            gang = [self._children[role] for role in self._stage.gang(child.role)]
            self._timers.enter(fault.seconds / 2, 0, self._restart, (gang, child.life))
        elif fault.kind == "freeze":
            child.freeze()
            self._timers.enter(fault.seconds, 0, child.thaw)
        elif fault.kind == "full disk":
            self._disk.fill(child.pid, self._stage.block_files(child.role), rng)
            self._stage.board[child.role.name, "full"] = 1
            self._timers.enter(fault.seconds, 0, self._relieve, (child,))
        elif fault.kind == "disk flip":
            flip_bits(self._stage.block_files(child.role), _DISK_FLIPS, rng)
        elif fault.kind == "store damage":
            damage_objects(self._stage.store, rng)
        else:
            child.tell(flip=fault.seed)
        self._injected[fault.kind] += 1
        self._plan_fault()

    def _relieve(self, child: Child) -> None:
        self._disk.relieve()
        self._stage.board[child.role.name, "full"] = 0

    def _can_suffer(self, child: Child, kind: str) -> bool:
        if kind in ("full disk", "disk flip") and self._disk.full:
            return False
        if kind == "full disk" and any(each.state == "starting" for each in self._children.values()):
            return False  # The registry is on that disk, and a process that cannot enter it has nothing to test.
        return child.state == "up" and not (child.frozen and kind == "freeze")

    def _restart(self, gang: list[Child], life: int) -> None:
        if gang[0].life != life:
            return  # Two ranks were hit, and the first has seen to it.
        for child in gang:
            # Ctrl-C waits for a call into the product, and a rank whose gang has gone will make none.
            if child.state != "interrupted" or any(other.state == "down" for other in gang):
                child.stop()
        if self._disk.full or any(child.state != "down" for child in gang):
            self._timers.enter(_TICK_SECONDS, 0, self._restart, (gang, life))
        else:
            for child in gang:
                child.start()

    def _sample(self) -> None:
        now = time.monotonic()
        for role, child in self._children.items():
            if role.steady:
                self._history.add(now, role.name, leaks.measure(child.pid))
        if (used := self._disk.shared_memory_bytes()) is not None:
            self._history.add(now, "all", {"/dev/shm": used})
        self._timers.enter(self._history.interval, 0, self._sample)

    def _tell_news(self) -> None:
        self._ended = time.monotonic()
        self._launcher.send(news=self._report().encode())
        self._timers.enter(_NEWS_SECONDS, 0, self._tell_news)

    def _counts(self) -> Counter[str]:
        return sum((child.counts for child in self._children.values()), Counter[str]())

    def _report(self) -> SoakReport:
        counts = self._counts()
        faults = {
            kind: {"injected": self._injected[kind], "noticed": counts.pop(f"{kind} noticed", 0)}
            for kind in self._kinds
        }
        return SoakReport(
            seed=self._stage.seed,
            seconds=round(max(self._ended - self._began, 0), 1),
            full_disk=self._disk.method,
            counts=dict(sorted(counts.items())),
            faults=faults,
            resources=list(self._history.trends()),
            failures=self._failed(),
        )
