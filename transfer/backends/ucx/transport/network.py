"""Which network devices an engine uses, and how UCX is held to them."""

from __future__ import annotations

import ipaddress
import os
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from blockmgr import env
from blockmgr.errors import ConfigError, UnavailableError
from blockmgr.runtime import limits
from blockmgr.transfer.capabilities.adapters import fabric, nearest_ports, rdma_ports
from blockmgr.transfer.capabilities.machine import Port
from blockmgr.transfer.capabilities.read import read_machine
from blockmgr.transfer.capabilities.rules import RDMA_LOCKED_BYTES, locked_memory_problem
from blockmgr.transfer.capabilities.sysfs import text

# Transports, each with all the names that UCX_TLS has for it.
CMA = [{"cma", "sm", "shm"}]
CUDA_IPC = [{"cuda_ipc", "cuda"}]
_VERBS = [
    {"rc_verbs", "rc_v", "rc", "ib"},
    {"rc_mlx5", "rc_x", "rc", "ib"},
    {"dc_mlx5", "dc_x", "dc", "ib"},
    {"srd", "ib"},
]
_NO_ADAPTER = ("sm", "shm", "mm", "cma", "knem", "xpmem", "posix", "sysv", "self", "tcp")
# Nothing cancels a READ, so its blocks are held until UCX gives up on the peer. A try takes a second, and soft-RoCE
# takes UCX's count of 7 to mean for ever. UD opens the endpoints.
_PATIENCE = {"UCX_RC_RETRY_COUNT": "6", "UCX_UD_TIMEOUT": "8s"}


@dataclass(frozen=True)
class Network:
    """`devices` carry the bytes. Control messages use the address `host`."""

    devices: tuple[str, ...]
    host: str
    rdma: bool

    @classmethod
    def choose(cls, net_device: str | None, gpu: str | None = None, root: Path = Path("/")) -> Network:
        """`gpu` is the bus id of the GPU that the process works on."""
        given = (env.NET_DEVICE.text() or "lo") if net_device is None else net_device
        names, where = _words(given), f"net_device (or {env.NET_DEVICE.name}) is {given!r:.80}"
        interfaces = psutil.net_if_addrs()
        ports, spare = [] if names == ["lo"] else rdma_ports(root), []
        if "auto" in names:
            # UCX_NET_DEVICES is the engine's own choice, as vLLM makes one for each rank.
            listed = os.environ.get("UCX_NET_DEVICES", "").strip()
            theirs = [] if listed == "all" else _words(listed.removeprefix("^"))
            names.remove("auto")
            if theirs and not listed.startswith("^"):
                names, where = names + theirs, f"UCX_NET_DEVICES is {listed!r:.80}"
                theirs = []
            else:
                names += _nearest([port for port in ports if not _named(port, theirs)], gpu, root)
            spare = [name for name in (*_routed(root), *interfaces) if name != "lo" and name not in theirs] + ["lo"]
        chosen, plain = _sort(names, ports)
        if not (names or spare) or not set(plain) <= set(interfaces):
            known = ["auto", *interfaces, *(port.name for port in rdma_ports(root))]
            raise ConfigError(f"{where}; choose from {', '.join(known)}, with commas between several")
        for port in chosen:
            if port.problem is not None:
                raise ConfigError(f"{where}, but {port.name} cannot be used: {port.problem}")
        behind = [name for port in chosen for name in port.interfaces]
        found = _first_address([*plain, *behind, *(() if plain else spare)])
        if found is None:
            raise ConfigError(
                f"{where}, which is down or has no IP address; control messages need one, so add an interface that "
                "has, as in 'mlx5_0,eth0'"
            )
        if chosen and ucx_may_use(_VERBS):
            return cls(tuple(port.name for port in chosen), found[1], rdma=True)
        return cls(tuple(dict.fromkeys(plain or found[:1])), found[1], rdma=False)

    def check_locked_memory(self, nbytes: int = RDMA_LOCKED_BYTES) -> None:
        """Before an adapter pins this much more. UCX would fill the log, and NIXL's error would not say why."""
        if self.rdma and (problem := locked_memory_problem(limits.locked_bytes(), limits.pinned_bytes() + nbytes)):
            raise UnavailableError(f"{problem.why}; {problem.fix}")

    def variables(self) -> dict[str, str]:
        """These leave UCX one way to a peer's host memory, and none to a GPU's but the hardware's own.

        So a route can say how the bytes went, which UCX tells nobody.
        """
        variables = dict.fromkeys(("UCX_PROTO_EMULATION_ENABLE", "UCX_RMA_PPLN_ENABLE"), "n")
        variables["UCX_NET_DEVICES"] = ",".join(self.devices)
        if self.rdma:
            variables |= {name: os.environ.get(name, value) for name, value in _PATIENCE.items()}
            excludes, names = _transports()
            if excludes:
                variables["UCX_TLS"] = "^" + ",".join(dict.fromkeys([*names, "sm", "self", "tcp"]))
            else:
                variables["UCX_TLS"] = ",".join(name for name in names if _bare(name) not in _NO_ADAPTER)
        return variables


def ucx_may_use(transports: list[set[str]]) -> bool:
    """Whether UCX_TLS leaves any of them."""
    excludes, names = _transports()
    return any(aliases.isdisjoint(map(_bare, names)) == excludes for aliases in transports)


def _transports() -> tuple[bool, list[str]]:
    """Whether UCX_TLS lists those to leave out, and its list."""
    listed = os.environ.get("UCX_TLS", "").strip()
    return (True, []) if listed in ("", "all") else (listed.startswith("^"), _words(listed.removeprefix("^")))


def _bare(transport: str) -> str:
    return transport.removeprefix("\\").partition(":")[0]


def _words(listed: object) -> list[str]:
    return listed.replace(",", " ").split() if isinstance(listed, str) else []


def _named(port: Port, names: list[str]) -> bool:
    return port.name in names or port.name.partition(":")[0] in names


def _sort(names: list[str], ports: list[Port]) -> tuple[list[Port], list[str]]:
    """The ports that these name, where an adapter stands for its first that works, and the other names."""
    chosen, plain = [], []
    for name in names:
        if found := [port for port in ports if _named(port, [name])]:
            chosen.append(min(found, key=lambda port: port.problem is not None))
        else:
            plain.append(name)
    return chosen, plain


def _nearest(ports: list[Port], gpu: str | None, root: Path) -> list[str]:
    if not (ports := fabric(ports)):
        return []
    return [nearest_ports(read_machine(root), ports).get(gpu or "", ports[0]).name]


def _routed(root: Path) -> list[str]:
    """The interfaces that have a default route."""
    return [words[0] for words in map(str.split, text(root / "proc/net/route").splitlines()) if words[1:2] == ["0" * 8]]


def _first_address(names: Iterable[str]) -> tuple[str, str] | None:
    """The first interface that is up and has one, and its address."""
    interfaces, up = psutil.net_if_addrs(), {name for name, state in psutil.net_if_stats().items() if state.isup}
    for name in names:
        for entry in sorted(interfaces.get(name, ()), key=lambda entry: entry.family) if name in up else ():
            is_routable = entry.family == socket.AF_INET6 and not ipaddress.ip_address(entry.address).is_link_local
            if entry.family == socket.AF_INET or is_routable:
                return name, entry.address
    return None
