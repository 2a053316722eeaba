"""The kernel's pseudo-files. Containers hide or refuse any of them, so an unreadable one counts as empty.

Not so when the process is out of descriptors: an engine would keep the wrong answer for as long as it lives.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from blockmgr.runtime.entry import shortage

# /proc/cpuinfo is generated a processor at a time, and only the first is wanted.
_MAX_CHARACTERS = 16384


@dataclass(frozen=True)
class PciDevice:
    """What sysfs says of one PCI function."""

    path: Path
    vendor: int
    product: int
    base_class: int
    driver: str | None

    @property
    def address(self) -> str:
        return self.path.name

    @property
    def ids(self) -> str:
        return f"[{self.vendor:04x}:{self.product:04x}]"

    @property
    def displays(self) -> bool:
        return self.base_class == 0x03

    @property
    def accelerates(self) -> bool:
        return self.base_class == 0x12


def text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            return file.read(_MAX_CHARACTERS).strip()
    except OSError as error:
        if shortage(error):
            raise
        return ""


def fields(path: Path, separator: str = ":") -> dict[str, str]:
    """The `key: value` lines of a file."""
    pairs = (line.partition(separator) for line in text(path).splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def entries(directory: Path) -> list[Path]:
    try:
        return sorted(directory.iterdir())
    except OSError as error:
        if shortage(error):
            raise
        return []


def bound_driver(device: Path) -> str | None:
    try:
        return os.path.basename(os.readlink(device / "driver"))
    except OSError:
        return None


def pci_devices(root: Path) -> list[PciDevice]:
    devices = []
    for path in entries(root / "sys/bus/pci/devices"):
        # One file holds everything, which matters on servers with hundreds of devices.
        event = fields(path / "uevent", "=")
        try:
            vendor, product = (int(part, 16) for part in event["PCI_ID"].split(":"))
            devices.append(PciDevice(path, vendor, product, int(event["PCI_CLASS"], 16) >> 16, event.get("DRIVER")))
        except (KeyError, ValueError):
            continue
    return devices
