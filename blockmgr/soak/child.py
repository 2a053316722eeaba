"""The outside of a worker process: starting it, signalling it, and hearing from it."""

from __future__ import annotations

import ctypes
import os
import signal
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from blockmgr.soak.cast import Role, Stage
from blockmgr.soak.report import Failure
from blockmgr.soak.wire import Wire, fork
from blockmgr.soak.worker import SoakWorkload, Worker

_SET_DEATH_SIGNAL = 1
_LOG_TAIL = 12_000


class Child:
    """One role, through all its lives. `state` goes round "down", "starting", "up", "interrupted" and "ending"."""

    def __init__(self, stage: Stage, role: Role, make: Callable[[Worker], SoakWorkload]) -> None:
        self.role, self.state, self.pid = role, "down", 0
        self.wire: Wire | None = None
        self.counts: Counter[str] = Counter()
        self.risen: dict[str, float] = {}
        self.failures: list[Failure] = []
        self._stage, self._make = stage, make
        self._log = stage.directory / f"{role.name}.log"
        self.life = -1
        self._busy: dict[str, float] = {}
        self._since = self._heard = 0.0

    @property
    def frozen(self) -> bool:
        return bool(self._stage.board[self.role.name, "frozen"])

    def start(self) -> None:
        self.life += 1
        self._stage.board.reset(self.role.name)
        self.pid, self.wire = fork(partial(self._main, os.getpid()))
        self._enter("starting")
        self._busy, self._heard = {}, time.monotonic()

    def tell(self, **order: object) -> None:
        assert self.wire is not None
        self.wire.send(**order)

    def freeze(self) -> None:
        self._stage.board[self.role.name, "frozen"] = 1
        os.kill(self.pid, signal.SIGSTOP)

    def thaw(self) -> None:
        if self.frozen and self.state != "down":
            os.kill(self.pid, signal.SIGCONT)
        self._stage.board[self.role.name, "frozen"] = 0

    def interrupt(self) -> None:
        self._enter("interrupted")
        os.kill(self.pid, signal.SIGINT)

    def stop(self) -> None:
        if self.state in ("starting", "up", "interrupted"):
            self._enter("ending")
            self.tell(stop=True)

    def kill(self) -> None:
        if self.state != "down":
            self._stage.board[self.role.name, "killed"] = 1
            self._enter("ending")
            os.kill(self.pid, signal.SIGKILL)

    def listen(self) -> None:
        assert self.wire is not None
        if (messages := self.wire.receive()) is None:
            return self.reap()
        self._heard = time.monotonic()
        for message in messages:
            self._busy = message.get("busy", self._busy)
            self.counts.update(message.get("counts", {}))
            self.risen.update(dict.fromkeys(message.get("counts", ()), self._heard))
            if "ready" in message and self.state == "starting":
                self._enter("up")
            if "failure" in message:
                self.failures.append(Failure(self.role.name, message["failure"], message["detail"]))

    def reap(self) -> None:
        if self.wire is None:
            return
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        due = (0, -signal.SIGKILL) if self._stage.board[self.role.name, "killed"] else (0,)
        if (code not in due or self.state not in ("ending", "interrupted")) and not self.failures:
            how = f"of {signal.Signals(-code).name}" if code < 0 else f"with exit status {code}"
            self.failures.append(Failure(self.role.name, f"died {how}", self._output()))
        self.wire.socket.close()
        self.wire = None
        self._enter("down")
        self.thaw()

    def watch(self, step_seconds: float, start_seconds: float) -> None:
        """Fail if it has been at one thing for too long."""
        if self.state == "down" or self.failures:
            return
        waits = [("not answering", self._heard, start_seconds)]
        waits += [(what, since, step_seconds) for what, since in self._busy.items()]
        waits += [(self.state, self._since, start_seconds)] if self.state != "up" else []
        for what, since, limit in waits:
            if time.monotonic() - since > limit:
                self.failures.append(Failure(self.role.name, f"hang: {what}, for over {limit:g} s", self.stacks()))
                return

    def stacks(self) -> str:
        if self.state == "down":
            return self._output()
        self.thaw()
        before = self._log.stat().st_size
        self.tell(stacks=True)
        if not self._prints(before):
            # Only where no thread gets the GIL: the handler reads stacks without it, and crashes on one that changes.
            os.kill(self.pid, signal.SIGUSR1)
            self._prints(before)
        return self._output()

    def _prints(self, before: int) -> bool:
        """Wait until the log has grown and then stopped growing."""
        size = before
        for _ in range(25):
            time.sleep(0.2)
            if before < size == self._log.stat().st_size:
                break
            size = self._log.stat().st_size
        return before < size

    def _output(self) -> str:
        return self._log.read_text(errors="replace")[-_LOG_TAIL:]

    def _enter(self, state: str) -> None:
        self.state, self._since = state, time.monotonic()

    def _main(self, parent: int, wire: Wire) -> None:
        ctypes.CDLL(None).prctl(_SET_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            return
        log = os.open(self._log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
        for output in (1, 2):
            os.dup2(log, output)
        if self.role.tcp != (self.life % 3 == 2):
            os.environ["UCX_TLS"] = "tcp"
        Worker(self._stage, self.role, self.life, wire).run(self._make)
