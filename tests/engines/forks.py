"""Servers and engines that are forked from a process that has imported vLLM, which is most of a start's time."""

import multiprocessing
import os
import runpy
import sys

import tests.processes  # noqa: F401 - A process has one fork server, and the last list to preload wins.
from blockmgr.bench.suites.engines import server

# Not from this process, which may have threads by now.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.engines.preload"])


class ForkedProcess(FORKS.Process):
    """With the two methods of `Popen` that a `Daemon` misses."""

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)


class ForkedDaemon(server.Daemon):
    def __init__(self, arguments, port, log, env=None):
        self.port, self.log = port, log
        log.touch()
        env = server._ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"} | (env or {})
        self._process = ForkedProcess(target=_run, args=(arguments, log, env))
        self._process.start()


class ForkedServer(server.VllmServer, ForkedDaemon):
    """It has the processes of any server."""


def _run(arguments, log, env):
    from vllm import envs

    os.environ.update(env)
    os.chdir(log.parent)
    with log.open("wb") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    # This is vLLM's default. Its CPU platform overrides the variable, only to preload faster libraries.
    envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__")
