"""Read a machine's facts from sysfs, /proc and the installed packages, importing none of them."""

from __future__ import annotations

import importlib.util
import os
import platform
import re
import resource
from pathlib import Path

from blockmgr.runtime import limits
from blockmgr.transfer.capabilities.adapters import rdma_ports
from blockmgr.transfer.capabilities.machine import Accelerator, Machine
from blockmgr.transfer.capabilities.nvidia import nvidia_gpus
from blockmgr.transfer.capabilities.record import DeviceClass, Limits
from blockmgr.transfer.capabilities.sysfs import PciDevice, bound_driver, entries, fields, pci_devices, text

_PACKAGES = ("nixl", "cuda.bindings", "openvino", "onnxruntime", "voe")
_AMD_GRAPHICS, _AMD, _INTEL = 0x1002, 0x1022, 0x8086
_AMD_NPUS = (0x1502, 0x17F0)
# Devices that are part of a system on a chip, and so not on PCI, by kernel driver.
_SOC_DEVICES = {
    "panfrost": ("arm", "Arm Mali GPU", DeviceClass.GPU_INTEGRATED),
    "panthor": ("arm", "Arm Mali GPU", DeviceClass.GPU_INTEGRATED),
    "adreno": ("qualcomm", "Qualcomm Adreno GPU", DeviceClass.GPU_INTEGRATED),
    "asahi": ("apple", "Apple GPU", DeviceClass.GPU_INTEGRATED),
    "v3d": ("broadcom", "Broadcom VideoCore GPU", DeviceClass.GPU_INTEGRATED),
    "rocket": ("rockchip", "Rockchip NPU", DeviceClass.NPU),
    "RKNPU": ("rockchip", "Rockchip NPU", DeviceClass.NPU),
}


def read_machine(root: Path = Path("/"), *, ask_driver: bool = False) -> Machine:
    """`ask_driver` also runs nvidia-smi, which alone knows an NVIDIA GPU's memory size and compute capability."""
    pci = pci_devices(root)
    others = (_pci_accelerator(device, pci) for device in pci)
    kibibytes = fields(root / "proc/meminfo").get("MemTotal", "").removesuffix(" kB")
    return Machine(
        arch=platform.machine(),
        cpu_model=fields(root / "proc/cpuinfo").get("model name", f"{platform.machine()} CPU"),
        memory_bytes=int(kibibytes) << 10 if kibibytes.isdecimal() else None,
        accelerators=(*nvidia_gpus(root, pci, ask_driver=ask_driver), *filter(None, others), *_soc_devices(root)),
        torch_build=_torch_build(),
        packages=frozenset(name for name in _PACKAGES if _origin(name) is not None),
        nvidia_fs=(root / "sys/module/nvidia_fs").exists() or (root / "proc/driver/nvidia-fs").exists(),
        p2pdma=_uses_p2pdma(root),
        ports=tuple(rdma_ports(root)),
        limits=Limits(
            cores=limits.cores(),
            memory_bytes=limits.memory_bytes(),
            locked_bytes=limits.locked_bytes(),
            open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        ),
    )


def _uses_p2pdma(root: Path) -> bool:
    """Whether cuFile is set to reach NVMe through the kernel's own P2PDMA, which needs no nvidia-fs."""
    if (switch := os.environ.get("CUFILE_USE_PCIP2PDMA")) is not None:
        return switch.lower() == "true"
    settings = text(Path(os.environ.get("CUFILE_ENV_PATH_JSON", root / "etc/cufile.json")))
    return bool(re.search(r'(?m)^[^/\n]*"use_pci_p2pdma"\s*:\s*true', settings))  # It has comments, so it is not JSON.


def _pci_accelerator(device: PciDevice, pci: list[PciDevice]) -> Accelerator | None:
    """An AMD or Intel GPU or NPU. A server's management chip also calls itself a display; it gets no row."""
    if device.vendor == _AMD_GRAPHICS and (device.displays or device.accelerates):
        # An APU's graphics share a slot with the processor's other functions; a card's do not.
        slot = device.address.rpartition(".")[0]
        vendor, shared = "AMD", any(other.vendor == _AMD and other.address.startswith(slot) for other in pci)
    elif device.vendor == _INTEL and device.displays:
        vendor, shared = "Intel", device.address.startswith("0000:00:02.")
    elif (device.vendor == _INTEL and device.accelerates) or (device.vendor == _AMD and device.product in _AMD_NPUS):
        vendor = "Intel" if device.vendor == _INTEL else "AMD"
        return Accelerator(vendor.lower(), f"{vendor} NPU {device.ids}", DeviceClass.NPU, kernel_driver=device.driver)
    else:
        return None
    size = text(device.path / "mem_info_vram_total")
    return Accelerator(
        vendor.lower(),
        text(device.path / "product_name") or f"{vendor} GPU {device.ids}",
        DeviceClass.GPU_INTEGRATED if shared else DeviceClass.GPU_DISCRETE,
        memory_bytes=int(size) if size.isdecimal() else None,
        kernel_driver=device.driver,
    )


def _soc_devices(root: Path) -> list[Accelerator]:
    found = []
    for driver, (vendor, model, device_class) in _SOC_DEVICES.items():
        # A driver's directory links to each device that it is bound to.
        if any(bound_driver(entry) == driver for entry in entries(root / "sys/bus/platform/drivers" / driver)):
            found.append(Accelerator(vendor, model, device_class, kernel_driver=driver))
    return found


def _origin(package: str) -> str | None:
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return None
    return None if spec is None else spec.origin or ""


def _torch_build() -> str:
    source = text(Path(_origin("torch") or "torch/__init__.py").with_name("version.py"))
    for variable, build in (("hip", "rocm"), ("cuda", "cuda"), ("xpu", "xpu")):
        if re.search(rf"^{variable}\b[^=\n]*= *['\"]\w", source, re.MULTILINE):
            return build
    return "cpu"
