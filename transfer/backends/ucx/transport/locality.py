"""Where a peer runs, and so how its bytes can come."""

from __future__ import annotations

import ctypes
import hashlib
import ipaddress
import os
import socket
from pathlib import Path
from typing import NamedTuple

from blockmgr import env
from blockmgr.transfer.backends.ucx.blob import Contact
from blockmgr.transfer.backends.ucx.transport.network import CMA, CUDA_IPC, Network, ucx_may_use

_ASK = f'net_device="auto", or set {env.NET_DEVICE.name}=auto'
_IMEX_CHANNELS = Path("/dev/nvidia-caps-imex-channels")  # With one, CUDA IPC reaches other machines by NVLink.


class Whereabouts(NamedTuple):
    """What an engine says of where it runs. Whoever can read the `token` at its `address` can read its memory."""

    rdma: bool
    kernel: str
    namespaces: str
    pid: int
    address: int
    token: bytes


class Locality:
    """Finds out how a peer is reached. Over TCP, a reader that dies can crash the owner, so nothing is READ there.

    It owns the token that peers read to find that out about this engine. Any thread may use it.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        self._token = ctypes.create_string_buffer(os.urandom(16), 16)
        self._kernel = self._namespaces = self._loopback = ""
        self._has_cuda_ipc = ucx_may_use(CUDA_IPC)
        self._nvlink_goes_further = network.rdma and any(_IMEX_CHANNELS.glob("channel*"))
        try:
            self._kernel = Path("/proc/sys/kernel/random/boot_id").read_text()
            net, *others = (os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid", "ipc", "user"))
        except OSError:
            return
        self._loopback = hashlib.sha256(f"{self._kernel}{net}".encode()).hexdigest()[:16]
        modules = os.environ.get("UCX_MODULES", "all")
        if ucx_may_use(CMA) and (modules == "all" or modules.startswith("^") != ("cma" in modules)):
            self._namespaces = "".join(others)

    def contact(self, name: str, port: int) -> Contact:
        return Contact(name, self._network.host, port, socket.gethostname(), self._loopback)

    def describe(self) -> Whereabouts:
        token = ctypes.addressof(self._token), self._token.raw
        return Whereabouts(self._network.rdma, self._kernel, self._namespaces, os.getpid(), *token)

    def is_this_machine(self, peer: Whereabouts) -> bool:
        return bool(self._kernel) and peer.kernel == self._kernel

    def may_use_cuda_ipc(self, peer: Whereabouts) -> bool:
        return self._has_cuda_ipc and (self.is_this_machine(peer) or self._nvlink_goes_further)

    def can_share(self, peer: Whereabouts) -> bool:
        """Whether both ends may map one file."""
        return self._can_peek(peer)

    def _can_peek(self, peer: Whereabouts) -> bool:
        is_alike = self.is_this_machine(peer) and bool(self._namespaces) and peer.namespaces == self._namespaces
        # A container or a ptrace policy can forbid the call that CMA is made of, so it is tried on the peer's token.
        return is_alike and _peek(peer.pid, peer.address) == peer.token

    def reach(self, peer: Whereabouts) -> str:
        """How UCX reaches its host memory: "RDMA", "CMA" or "TCP"."""
        if peer.rdma or self._network.rdma:
            return "RDMA"
        return "CMA" if self._can_peek(peer) else "TCP"

    def why_no_connection(self, peer: Contact) -> str | None:
        """Its loopback address would lead to some other program here."""
        if not (self._is_elsewhere(peer) and ipaddress.ip_address(peer.host).is_loopback):
            return None
        return (
            f"the peer on {peer.hostname!r} listens only on its own loopback, which this machine or container does not "
            f"share; give both sides {_ASK}"
        )

    def why_no_bytes(self, contact: Contact, peer: Whereabouts) -> str | None:
        """Why UCX cannot reach a peer that answers."""
        who = f"the peer on {contact.hostname!r} at {contact.endpoint}"
        if self._is_elsewhere(contact) and self._network.devices == ("lo",):
            return f"this engine uses only loopback, and {who} is beyond it; give this engine {_ASK}"
        if peer.rdma != self._network.rdma:
            theirs, ours = ("RDMA", "TCP") if peer.rdma else ("TCP", "RDMA")
            return f"{who} uses {theirs} and this engine {ours}; give both the same kind of net_device"
        return None

    def _is_elsewhere(self, peer: Contact) -> bool:
        return bool(peer.loopback and self._loopback) and peer.loopback != self._loopback


def _peek(pid: int, address: int) -> bytes:
    into = ctypes.create_string_buffer(16)
    local, remote = ((ctypes.c_size_t * 2)(start, 16) for start in (ctypes.addressof(into), address))
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    return into.raw if ctypes.CDLL(None).process_vm_readv(pid, local, one, remote, one, no_flags) == 16 else b""
