"""Which network devices an engine uses, and whether a peer's memory can be READ safely."""

from __future__ import annotations

import ctypes
import ipaddress
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from blockmgr import env
from blockmgr.errors import ConfigError

RDMA_DEVICES = Path("/sys/class/infiniband")
_SAME_MACHINE = {"cma", "sm", "shm"}
_RDMA = {"ib", "rc", "rc_x", "rc_v", "rc_mlx5", "rc_verbs", "dc", "dc_x", "dc_mlx5"}


@dataclass(frozen=True)
class Network:
    """`devices` carry the bytes. Control messages use the address `host`."""

    devices: tuple[str, ...]
    host: str
    rdma: bool

    @classmethod
    def choose(cls, net_device: str | None, rdma_devices: Path = RDMA_DEVICES) -> Network:
        text = (env.NET_DEVICE.text() or "lo") if net_device is None else net_device
        names = text.replace(",", " ").split() if isinstance(text, str) else []
        interfaces = psutil.net_if_addrs()
        adapters = sorted(path.name for path in rdma_devices.glob("*"))
        rdma = [name if ":" in name else f"{name}:1" for name in names if name.partition(":")[0] in adapters]
        plain = [name for name in names if name.partition(":")[0] not in adapters]
        if not names or not set(plain) <= set(interfaces):
            raise ConfigError(
                f"net_device (or {env.NET_DEVICE.name}) is {text!r:.80}; choose from "
                f"{', '.join([*interfaces, *adapters])}, with commas between several"
            )
        behind = [path.name for name in rdma for path in (rdma_devices / name.partition(":")[0]).glob("device/net/*")]
        up = {name for name, state in psutil.net_if_stats().items() if state.isup}
        hosts = [
            entry.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for name in (*plain, *behind)
            for entry in interfaces.get(name, ())
            if name in up and entry.family == family and not _is_link_local(entry.address)
        ]
        if not hosts:
            raise ConfigError(
                f"net_device is {text!r:.80}, which is down or has no IP address; control messages need one, so "
                "add an interface that has, as in 'mlx5_0,eth0'"
            )
        # With no TCP device in its list, UCX cannot fall back to a READ over TCP.
        return cls(tuple(rdma or plain), hosts[0], bool(rdma) and _ucx_may_use(_RDMA))


def _is_link_local(address: str) -> bool:
    return ":" in address and ipaddress.ip_address(address).is_link_local


def _ucx_may_use(transports: set[str]) -> bool:
    listed = os.environ.get("UCX_TLS", "").strip() or "all"
    named = not transports.isdisjoint(listed.lstrip("^").split(","))
    return not named if listed.startswith("^") else named or listed == "all"


class Whereabouts(NamedTuple):
    """What an engine says of where it runs. Whoever can read the `token` at its `address` can read its memory."""

    rdma: bool
    machine: str
    pid: int
    address: int
    token: bytes


class Locality:
    """Finds out whether UCX will reach a peer without TCP, over which a reader that dies can crash the owner.

    It owns the token that peers read to find that out about this engine. Any thread may use it.
    """

    def __init__(self, network: Network) -> None:
        self._rdma = network.rdma
        self._token = ctypes.create_string_buffer(os.urandom(16), 16)
        try:
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            self._machine = boot + "".join(os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "ipc", "user"))
        except OSError:
            self._machine = ""
        modules = os.environ.get("UCX_MODULES", "all")
        if not _ucx_may_use(_SAME_MACHINE) or (modules != "all" and modules.startswith("^") == ("cma" in modules)):
            self._machine = ""

    def describe(self) -> Whereabouts:
        return Whereabouts(self._rdma, self._machine, os.getpid(), ctypes.addressof(self._token), self._token.raw)

    def reach(self, described: Whereabouts) -> str:
        """How the peer that described itself so is reached: "RDMA", "CMA" or "TCP"."""
        rdma, machine, pid, address, token = described
        if rdma and self._rdma:
            return "RDMA"
        # A container or a ptrace policy can forbid the call that CMA is made of, so it is tried on the peer's token.
        return "CMA" if machine and machine == self._machine and _peek(pid, address) == token else "TCP"

    def can_share(self, reach: str) -> bool:
        """Whether both ends may map one file. An adapter would go on using the pages that the file replaces."""
        return reach == "CMA" and not self._rdma


def _peek(pid: int, address: int) -> bytes:
    into = ctypes.create_string_buffer(16)
    local, remote = ((ctypes.c_size_t * 2)(start, 16) for start in (ctypes.addressof(into), address))
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    return into.raw if ctypes.CDLL(None).process_vm_readv(pid, local, one, remote, one, no_flags) == 16 else b""
