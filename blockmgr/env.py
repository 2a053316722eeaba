"""The one registry of environment variables. Each is read at every use, never cached."""

from __future__ import annotations

import os
from dataclasses import dataclass

from blockmgr.errors import ConfigError

_SWITCHES = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Variable:
    name: str
    meaning: str

    def text(self) -> str | None:
        """The value without surrounding space, or None when it is unset or blank."""
        return os.environ.get(self.name, "").strip() or None

    def switch(self, default: bool) -> bool:
        value = self.text()
        if value is None:
            return default
        if value.lower() not in _SWITCHES:
            raise ConfigError(f"{self.name} is {value!r}; set it to 1 or 0")
        return _SWITCHES[value.lower()]


DEVICE_MASK = Variable("BLOCKMGR_DEVICE_MASK", "Device classes to leave unused, such as `gpu_discrete, cpu`.")
HOST_KERNEL = Variable("BLOCKMGR_HOST_KERNEL", "The host kernel to use in place of the fastest one that the CPU runs.")
NET_DEVICE = Variable("BLOCKMGR_NET_DEVICE", "`auto`, or the network devices that peers use. Loopback by default.")
WEIGHT_DIGESTS = Variable("BLOCKMGR_WEIGHT_DIGESTS", "0 publishes weights without digests. On by default.")
COPY_SMS = Variable("BLOCKMGR_COPY_SMS", "How many of a GPU's SMs one copy may take, whatever warm-up measures.")
STREAM_FLAGS = Variable("BLOCKMGR_STREAM_FLAGS", "1 lets `stream_wait` park a stream on a staged copy, not the host.")
