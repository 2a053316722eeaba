"""Machines with GPUs and RDMA adapters, as the files in which Linux describes them, and this machine's own adapter."""

import os
from pathlib import Path

_NAMED = os.environ.get("BLOCKMGR_NET_DEVICE", "").replace(":", ",").partition(",")[0]
ADAPTER = _NAMED if _NAMED and Path("/sys/class/infiniband", _NAMED).exists() else None
"""Under `scripts/test --rdma`."""


class Node:
    def __init__(self, root):
        self.root, self._count = root, 0

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def _link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).symlink_to(self.root / target)

    def _pci(self, path, numa, event):
        self.write(f"sys/devices/{path}/uevent", event)
        self.write(f"sys/devices/{path}/numa_node", numa)
        self._link(f"sys/bus/pci/devices/{Path(path).name}", f"sys/devices/{path}")

    def gpu(self, path, numa=0):
        self._count += 1
        self._pci(path, numa, "DRIVER=nvidia\nPCI_CLASS=30200\nPCI_ID=10DE:2330")
        self.write(
            f"proc/driver/nvidia/gpus/{Path(path).name}/information", f"Model: H100\nDevice Minor: {self._count}"
        )
        self.write(f"dev/nvidia{self._count}")
        return Path(path).name

    def adapter(self, name, path, numa=0, *, gbps=400, link="InfiniBand", state="4: ACTIVE", interface="", node=True):
        self._count += 1
        own = f"sys/class/infiniband/{name}"
        for file, text in {"state": state, "rate": f"{gbps} Gb/sec (4X NDR)", "link_layer": link}.items():
            self.write(f"{own}/ports/1/{file}", text)
        if path is not None:
            self._pci(path, numa, "DRIVER=mlx5_core\nPCI_CLASS=20700\nPCI_ID=15B3:1021")
            self._link(f"{own}/device", f"sys/devices/{path}")
        if interface:
            roce, infiniband = f"{own}/ports/1/gid_attrs/ndevs/0", f"{own}/device/net/{interface}/type"
            self.write(roce if link == "Ethernet" else infiniband, interface)
        self.write(f"sys/class/infiniband_verbs/uverbs{self._count}/ibdev", name)
        if node:
            self.write(f"dev/infiniband/uverbs{self._count}")
        return f"{name}:1"

    def eight_gpus(self):
        """As in a DGX A100: each PCI switch has two GPUs and two adapters. Returns each GPU's own port."""
        own = {}
        for n in range(8):
            bus, numa = f"0000:{n // 2 + 1}", n // 4
            below = f"pci{bus}0/{bus}0:01.1/{bus}1:00.0/{bus}2:"
            gpu = self.gpu(f"{below}0{n % 2}.0/{bus}{3 + n % 2}:00.0", numa)
            own[gpu] = self.adapter(f"mlx5_{n}", f"{below}1{n % 2}.0/{bus}{5 + n % 2}:00.0", numa)
        self.adapter("mlx5_00", "pci0000:10/0000:10:01.1/0000:11:00.0/0000:12:00.0/0000:19:00.0", link="Ethernet")
        return own
