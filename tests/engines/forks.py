"""Servers and engines are forked from a process that has imported vLLM, which is most of a start's time."""

import tests.processes  # noqa: F401 - A process has one fork server, and the last list to preload wins.
from blockmgr.bench.suites.engines.server import FORKS

FORKS.set_forkserver_preload(["tests.engines.preload"])
