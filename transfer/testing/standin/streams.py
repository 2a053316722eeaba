"""A stream as a thread that does what was queued, in order, while the caller goes on."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable


class ThreadStream:
    """It has the parts of `torch.cuda.Stream` that blockmgr and its tests use."""

    def __init__(self, handle: int, device: int, on_error: Callable[[Exception], None]) -> None:
        self.cuda_stream = handle
        self.device_index = device
        self.capturing = False
        self._on_error = on_error
        self._work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def put(self, work: Callable[[], object]) -> None:
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="standin-stream", daemon=True)
                self._thread.start()
            self._work.put(work)

    def mark(self) -> threading.Event:
        reached = threading.Event()
        self.put(reached.set)
        return reached

    def synchronize(self) -> None:
        self.mark().wait()

    def _run(self) -> None:
        while (work := self._work.get()) is not None:
            try:
                work()
            except Exception as error:
                self._on_error(error)
            del work

    def close(self) -> None:
        with self._lock:
            thread, self._thread = self._thread, None
            if thread is not None:
                self._work.put(None)
        if thread is not None:
            thread.join(30)
