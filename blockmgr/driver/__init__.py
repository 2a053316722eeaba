"""The one way to CUDA. Tests put a stand-in behind it, so nothing else may call the driver or `torch.cuda`."""

from blockmgr.driver.gpu import NO_STREAM, Driver, Event, Gpu, active, use
from blockmgr.driver.nvrtc import Program
from blockmgr.driver.runtime import Stream

__all__ = ["NO_STREAM", "Driver", "Event", "Gpu", "Program", "Stream", "active", "use"]
