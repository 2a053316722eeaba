"""Copies with a GPU at one end or both."""

from blockmgr.transfer.backends.cuda.backend import CudaBackend
from blockmgr.transfer.backends.cuda.blocking import run_now

__all__ = ["CudaBackend", "run_now"]
