"""Tools for testing code that moves blocks. `strategies` has the Hypothesis ones, and needs that package."""

from blockmgr.transfer.testing.checksums import checksum, guard_blocks
from blockmgr.transfer.testing.patterns import Constant, Seeded, Sequential, fill
from blockmgr.transfer.testing.sleep import CudaSleep, HostSleep

__all__ = ["Constant", "CudaSleep", "HostSleep", "Seeded", "Sequential", "checksum", "fill", "guard_blocks"]
