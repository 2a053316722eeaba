"""The earlier name of the worker pool."""

from blockmgr.runtime.threads import WorkerPool


class Lane(WorkerPool):
    put = WorkerPool.submit
