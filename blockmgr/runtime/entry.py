"""The decorator of public entry points. It deals with forks, signals and shortages, so the code inside need not."""

from __future__ import annotations

import errno
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, overload

from blockmgr.errors import BlockmgrError, CapacityError
from blockmgr.runtime.forks import check_process
from blockmgr.runtime.signals import run_deferring

F = TypeVar("F", bound=Callable[..., Any])
Undo: TypeAlias = Callable[[Any], object] | str | None

_SHORT_OF = {
    errno.EMFILE: "file descriptors; raise `ulimit -n`",
    errno.ENFILE: "file descriptors; raise fs.file-max",
    errno.ENOMEM: "memory; free some, or lower the budgets",
    errno.ENOBUFS: "memory for sockets; free some",
}


@overload
def entry_point(work: F, /) -> F: ...
@overload
def entry_point(*, undo: Undo = None, closes: bool = False, pure: bool = False) -> Callable[[F], F]: ...
def entry_point(work: Any = None, /, *, undo: Undo = None, closes: bool = False, pure: bool = False) -> Any:
    """Marks a function or method that users call.

    - Ctrl-C takes effect only where it waits (see `signals.interruptible`) or as it returns. In the second case the
      caller never sees the result, so `undo`, or the method of that name, gets it. An object whose `__init__` has
      returned is closed.
    - In a forked child, a method raises ClosedError, or does nothing if it `closes`. The object's process is `_pid`,
      which a decorated `__init__` sets.
    - Running out of memory or descriptors is a CapacityError. That is all it does for a `pure` call, which takes no
      lock and changes nothing.
    """
    if work is None:
        return functools.partial(entry_point, undo=undo, closes=closes, pure=pure)
    constructs = work.__name__ == "__init__"
    checks = not (constructs or pure) and "self" in inspect.signature(work).parameters

    @functools.wraps(work)
    def enter(*args: Any, **kwargs: Any) -> Any:
        if checks and args[0]._pid != os.getpid():
            return None if closes else check_process(args[0]._pid, type(args[0]).__name__)
        try:
            if pure:
                return work(*args, **kwargs)
            if constructs:
                args[0]._pid = os.getpid()
                return run_deferring(work, args, kwargs, lambda _: getattr(args[0], "close", int)())
            return run_deferring(work, args, kwargs, getattr(args[0], undo) if isinstance(undo, str) else undo)
        except (MemoryError, OSError, RuntimeError) as error:
            if (typed := shortage(error)) is None:
                raise
            raise typed from error

    return enter


def shortage(error: BaseException) -> CapacityError | None:
    """The typed form of an error that says that the process has run out of something, or None for any other."""
    if isinstance(error, BlockmgrError):
        return None
    # torch reports a failed allocation as a plain RuntimeError.
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "can't allocate memory" in str(error)):
        return CapacityError(f"the process is out of {_SHORT_OF[errno.ENOMEM]}")
    if isinstance(error, OSError) and error.errno in _SHORT_OF:
        return CapacityError(f"the process is out of {_SHORT_OF[error.errno]}")
    return None
