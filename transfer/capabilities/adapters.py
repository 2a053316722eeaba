"""Find RDMA adapters, and give each GPU the nearest."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from blockmgr.transfer.capabilities.machine import Machine, PciPlace, Port
from blockmgr.transfer.capabilities.sysfs import entries, text


def pci_place(device: Path) -> PciPlace:
    parts = Path(os.path.realpath(device)).parts
    first = next((at for at, part in enumerate(parts) if part.startswith("pci") and ":" in part), len(parts))
    node = text(device / "numa_node")
    return PciPlace(parts[first:], int(node) if node.isdecimal() else None)


def rdma_ports(root: Path) -> list[Port]:
    """A container sees every adapter of its host in sysfs, but has device nodes only for its own."""
    verbs = entries(root / "sys/class/infiniband_verbs")
    reachable = {text(path / "ibdev") for path in verbs if (root / "dev/infiniband" / path.name).exists()}
    ports = []
    for adapter in entries(root / "sys/class/infiniband"):
        for port in entries(adapter / "ports"):
            # A RoCE port names its interface. That of an InfiniBand port belongs to the same PCI function.
            named = [text(path) for path in entries(port / "gid_attrs/ndevs")]
            interfaces = dict.fromkeys([*filter(None, named), *(path.name for path in entries(adapter / "device/net"))])
            rate, problem = text(port / "rate").partition(" ")[0], None
            if adapter.name not in reachable:
                problem = "it has no device under /dev/infiniband; load ib_uverbs, or give the container that folder"
            elif not text(port / "state").endswith(" ACTIVE"):
                problem = "its link is down; check its cable and the subnet manager"
            facts = text(port / "link_layer"), float(rate or 0), tuple(interfaces), pci_place(adapter / "device")
            ports.append(Port(f"{adapter.name}:{port.name}", *facts, problem))
    return ports


def fabric(ports: Sequence[Port]) -> list[Port]:
    """The fastest ports of the kind with most bandwidth. Others are for storage or management."""
    usable = [port for port in ports if port.problem is None]
    link = max(usable, key=lambda port: sum(it.gbps for it in usable if it.link == port.link)).link if usable else ""
    alike = [port for port in usable if port.link == link]
    return [port for port in alike if port.gbps == max(it.gbps for it in alike)]


def nearest_ports(machine: Machine, ports: Sequence[Port]) -> dict[str, Port]:
    """By the GPU's bus id. GPUs that are hidden count too, so that each process of a machine comes to one answer."""
    chosen: dict[str, Port] = {}
    users: Counter[Port] = Counter()
    gpus = {card.bus_id: card.place for card in machine.accelerators if card.vendor == "nvidia" and card.bus_id}
    for bus_id in sorted(gpus) if ports else ():
        chosen[bus_id] = port = min(ports, key=lambda port: (_distance(gpus[bus_id], port.place), users[port]))
        users[port] += 1
    return chosen


def _distance(one: PciPlace, other: PciPlace) -> tuple[int, bool, bool]:
    """Best is a PCI switch in common, the lower the better. Next is one socket, and then one root complex."""
    common = len(set(one.path) & set(other.path))
    return -common if common > 1 else 0, one.numa_node != other.numa_node, not common
