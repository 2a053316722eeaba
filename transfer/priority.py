"""Background copies step aside for urgent ones."""

from __future__ import annotations

import threading

from blockmgr.transfer.job import Job

_LONGEST_SECONDS = 0.02  # For each chunk, so that background work is slowed but never starved.


class PriorityGate:
    """Counts an engine's urgent disk copies. Callers `claim` it, and background workers `give_way`."""

    def __init__(self) -> None:
        self._urgent = 0
        self._changed = threading.Condition(threading.Lock())

    def claim(self, job: Job) -> None:
        """Until the job ends."""
        with self._changed:
            self._urgent += 1
        completion = job.completion
        completion.when(lambda: completion.ended, self._leave)

    def _leave(self) -> None:
        with self._changed:
            self._urgent -= 1
            if not self._urgent:
                self._changed.notify_all()

    def give_way(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._urgent, _LONGEST_SECONDS)
