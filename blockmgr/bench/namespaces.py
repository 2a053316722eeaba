"""Two network namespaces joined by one virtual cable, which stand in for two machines."""

from __future__ import annotations

import contextlib
import ctypes
import os
import subprocess
import time
import uuid
from collections.abc import Iterator

from blockmgr.errors import UnavailableError

DEVICE = "cable"
ADDRESSES = ("10.77.0.1", "10.77.0.2")

_CLONE_NEWNET = 0x40000000


def ip(*arguments: str) -> str:
    try:
        return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True, timeout=60).stdout
    except FileNotFoundError:
        raise UnavailableError("network namespaces need the `ip` command of iproute2") from None
    except subprocess.CalledProcessError as error:
        raise UnavailableError(f"network namespaces are not permitted here: {error.stderr.strip()}") from None


@contextlib.contextmanager
def joined_namespaces() -> Iterator[tuple[str, str]]:
    """Their names. Each has loopback and its end of `DEVICE`, and no way to any other network."""
    one, other = (f"blockmgr-{uuid.uuid4().hex[:12]}" for _ in ADDRESSES)
    with contextlib.ExitStack() as stack:
        for name in (one, other):
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", one, "link", "add", DEVICE, "type", "veth", "peer", "name", DEVICE, "netns", other)
        for name, address in zip((one, other), ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/30", "dev", DEVICE)
            for device in ("lo", DEVICE):
                ip("-n", name, "link", "set", device, "up")
        ip("netns", "exec", one, "true")  # It mounts as `enter` does, which a container may forbid.
        deadline = time.monotonic() + 30
        while not all("state UP" in ip("-n", name, "link", "show", DEVICE) for name in (one, other)):
            if time.monotonic() > deadline:
                raise UnavailableError("the link between two network namespaces did not come up")
            time.sleep(0.05)
        yield one, other


def enter(name: str) -> None:
    """Move this thread, and those that it starts later, into a namespace. Call it in a process of its own."""
    libc = ctypes.CDLL(None, use_errno=True)
    clone_newns, recursive_slave = 0x20000, ctypes.c_ulong(0x4000 | 0x80000)
    with open(f"/run/netns/{name}", "rb") as file:
        # UCX finds its devices in /sys, which shows those of the namespace that mounted it.
        if (
            libc.setns(file.fileno(), _CLONE_NEWNET)
            or libc.unshare(clone_newns)
            or libc.mount(b"none", b"/", None, recursive_slave, None)
            or libc.mount(b"sysfs", b"/sys", b"sysfs", ctypes.c_ulong(0), None)
        ):
            raise UnavailableError(f"cannot enter a network namespace: {os.strerror(ctypes.get_errno())}")
