"""Objects that live in child processes, which a test can call, freeze and kill.

Children are forked from a server that has imported torch, so each starts in milliseconds.
"""

import functools
import multiprocessing
import os
import signal
import traceback

import psutil

from blockmgr.bench import namespaces

_CONTEXT = multiprocessing.get_context("forkserver")
_OURS = ("transfer.engine", "transfer.backends.ucx", "transfer.testing", "registry")
_CONTEXT.set_forkserver_preload(["torch", "numpy.random", "pytest", "hypothesis", *(f"blockmgr.{m}" for m in _OURS)])
_SECONDS = 120


class Child:
    """`factory(*args, **kwargs)` in a new process. Its methods are called as this object's own."""

    def __init__(self, factory, *args, env=None, namespace=None, **kwargs):
        self._pipe, theirs = _CONTEXT.Pipe()
        environment = {**os.environ, **(env or {})}
        self._process = _CONTEXT.Process(target=_serve, args=(theirs, environment, namespace), daemon=True)
        self._process.start()
        theirs.close()
        self.pid = self._process.pid
        self._killed = False
        self._pipe.send((factory, args, kwargs))

    def __getattr__(self, method):
        if method.startswith("_"):
            raise AttributeError(method)
        return functools.partial(self._call, method)

    def _call(self, method, /, *args, **kwargs):
        return self.start(method, *args, **kwargs).result()

    def start(self, method, /, *args, **kwargs):
        """Call without waiting. Take its `result()` before the next call."""
        self._pipe.send((method, args, kwargs))
        return self

    def result(self, timeout=_SECONDS):
        assert self._pipe.poll(timeout), f"process {self.pid} did not answer in {timeout} s"
        try:
            value, error, trace = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(_SECONDS)
            raise AssertionError(f"process {self.pid} died with exit code {self._process.exitcode}") from None
        if error is not None:
            raise error from RuntimeError(f"in process {self.pid}:\n{trace}")
        return value

    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)
        process = psutil.Process(self.pid)
        while process.status() != psutil.STATUS_STOPPED:
            os.sched_yield()

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        self._killed = True
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def stop(self):
        """Let the object close, and check that its process ends well."""
        if self._killed:
            return
        self._pipe.close()
        if self._process.is_alive():
            self.thaw()
        self._process.join(_SECONDS)
        code = self._process.exitcode
        self.kill()
        assert code == 0, f"process {self.pid} ended with exit code {code}"

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        self.stop() if error_type is None else self.kill()


def _serve(pipe, environment, namespace):
    os.environ.clear()
    os.environ.update(environment)
    if namespace is not None:
        namespaces.enter(namespace)
    target = failure = None
    try:
        factory, args, kwargs = pipe.recv()
        target = factory(*args, **kwargs)
    except Exception as error:
        failure = None, error, traceback.format_exc()
    while True:
        try:
            method, args, kwargs = pipe.recv()
        except (EOFError, ConnectionError):
            break
        try:
            answer = failure or (getattr(target, method)(*args, **kwargs), None, None)
        except Exception as error:
            answer = None, error, traceback.format_exc()
        try:
            pipe.send(answer)
        except ConnectionError:
            break
    if hasattr(target, "close"):
        target.close()
