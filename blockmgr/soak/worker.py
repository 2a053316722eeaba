"""The inside of a worker process: its threads, its counts, and what counts as a failure."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import itertools
import logging
import select
import signal
import sys
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from random import Random
from types import FrameType
from typing import Any, Protocol

from blockmgr.soak.cast import Role, Stage
from blockmgr.soak.oracle import Violation, require
from blockmgr.soak.wire import Wire

_REPORT_SECONDS = 0.2
_REPORTS_A_TRIM = 10


class SoakWorkload(Protocol):
    """Each of `steps` is repeated by a thread of its own. The first is the main thread's, and meets Ctrl-C."""

    @property
    def steps(self) -> Sequence[Callable[[Random], object]]: ...


class Worker(logging.Handler):
    """`life` counts this role's restarts. What the workload leaves in `resources` is closed at the end."""

    def __init__(self, stage: Stage, role: Role, life: int, wire: Wire) -> None:
        super().__init__(logging.WARNING)
        self.stage, self.role, self.life = stage, role, life
        self.resources = contextlib.ExitStack()
        self.stopping = False
        self.on_flip: Callable[[Random], object] | None = None
        self._wire = wire
        self._counts: deque[tuple[str, int]] = deque()
        self._warnings: deque[str] = deque(maxlen=10)
        self._busy: dict[str, float] = {}

    def count(self, name: str, number: int = 1) -> None:
        if number:
            self._counts.append((name, number))

    def pause(self, rng: Random) -> None:
        """Work comes in bursts, which overlap, and still leaves the machine idle at times."""
        self.rest(rng.choice((0, 0, rng.uniform(0, 0.3))))

    def rest(self, seconds: float) -> None:
        """Sleep, and start this thread's time for the watchdog anew."""
        self._busy[threading.current_thread().name] = time.monotonic()
        time.sleep(seconds)

    @contextlib.contextmanager
    def tolerating(self, *kinds: type[Exception]) -> Iterator[None]:
        """These errors are what the product promises under faults. Any other fails the run."""
        try:
            yield
        except kinds as error:
            self.count(f"raised {type(error).__name__}")
            self._warnings.append(f"raised {error!r}")

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Fail the run at any exception, even in a callback whose caller would swallow it."""
        try:
            yield
        except Exception as error:
            self._fail(error)

    def emit(self, record: logging.LogRecord) -> None:
        self._warnings.append(f"{record.name}: {record.getMessage()}")
        if record.levelno >= logging.ERROR:
            self._fail((record.exc_info and record.exc_info[1]) or Violation(f"logged: {record.getMessage()}"))

    def run(self, make: Callable[[Worker], SoakWorkload]) -> None:
        self._take_over()
        reporter = threading.Thread(target=self._talk, name="soak-reporter", daemon=True)
        reporter.start()
        with self.checking():
            workload = make(self)
            self._wire.send(ready=True)
            first, *others = enumerate(workload.steps)
            threads = [threading.Thread(target=self._repeat, args=each, name=f"soak-{each[0]}") for each in others]
            for thread in threads:
                thread.start()
            try:
                self._repeat(*first)
            except KeyboardInterrupt:
                self.count("interrupt noticed")
            self.stopping = True
            for thread in threads:
                thread.join()
            self._busy = {"closing": time.monotonic()}
            self.resources.close()
            self._await_threads(reporter)
        self._report()

    def _take_over(self) -> None:
        faulthandler.enable(2)
        faulthandler.register(signal.SIGUSR1, 2)
        logging.getLogger().handlers = [self]
        threading.excepthook = self._fail_unraised
        sys.unraisablehook = self._fail_unraised
        sys.setswitchinterval(2e-4)  # Threads then meet in many more places.
        for number in (signal.SIGINT, signal.SIGALRM):
            signal.signal(number, self._interrupt)

    def _repeat(self, thread: int, step: Callable[[Random], object]) -> None:
        with self.checking():
            for number in itertools.takewhile(lambda _: not self.stopping, itertools.count()):
                # A generator for each step, so that what one step met does not change the later ones.
                rng = Random(f"{self.stage.seed} {self.role.name} {self.life} {thread} {number}")
                self.pause(rng)
                step(rng)
        self._busy.pop(threading.current_thread().name, None)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        """Ctrl-C is meant for the product, so it is held back until the main thread is in there."""
        if self.stopping:
            return
        modules = (str(each.f_globals.get("__name__")) for each, _ in traceback.walk_stack(frame))
        if next((name for name in modules if name.startswith("blockmgr.")), __name__).startswith("blockmgr.soak"):
            signal.setitimer(signal.ITIMER_REAL, 3e-4)
        else:
            self.stopping = True
            raise KeyboardInterrupt

    def _await_threads(self, reporter: threading.Thread) -> None:
        """One that outlives `close` shows as a hang."""
        for thread in threading.enumerate():
            if thread not in (reporter, threading.current_thread()) and thread.name.startswith("blockmgr"):
                self._busy = {f"waiting for {thread.name} to end after close": time.monotonic()}
                thread.join()

    def _talk(self) -> None:
        for turn in itertools.count():
            self._report()
            if not turn % _REPORTS_A_TRIM:
                _give_back_free_memory()
            if select.select([self._wire], [], [], _REPORT_SECONDS)[0]:
                orders = self._wire.receive()
                require(orders is not None, "the supervisor has gone")
                for order in orders or ():
                    self.stopping |= "stop" in order
                    if "stacks" in order:
                        faulthandler.dump_traceback(2)
                    if "flip" in order and self.on_flip is not None and not self.stopping:
                        self.on_flip(Random(order["flip"]))

    def _report(self) -> None:
        counts: Counter[str] = Counter()
        with contextlib.suppress(IndexError):
            while True:
                name, number = self._counts.popleft()
                counts[name] += number
        self._wire.send(counts=counts, busy=self._busy.copy())

    def _fail_unraised(self, details: Any) -> None:
        if isinstance(details.exc_value, Exception):
            self._fail(details.exc_value)

    def _fail(self, error: BaseException) -> None:
        what = str(error) if isinstance(error, Violation) else f"unexpected {error!r}"
        detail = "".join(traceback.format_exception(error)) + "\n".join(["Before that:", *self._warnings.copy()])
        self._wire.send(failure=what, detail=detail)
        self.stopping = True


def _give_back_free_memory() -> None:
    """The allocator keeps the most that each thread ever had, which creeps up like a leak and would hide one."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
