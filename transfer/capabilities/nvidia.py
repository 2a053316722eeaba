"""Find NVIDIA GPUs and the numbers that CUDA gives them, without starting CUDA."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from blockmgr.transfer.capabilities.adapters import pci_place
from blockmgr.transfer.capabilities.machine import Accelerator
from blockmgr.transfer.capabilities.record import DeviceClass
from blockmgr.transfer.capabilities.sysfs import PciDevice, entries, fields

SMI_TIMEOUT = 10.0
_VENDOR = 0x10DE
_INTEGRATED = re.compile(r"\b(Tegra|Xavier|Orin|Thor|GB10)\b")
_CONTAINER = "the container's device list"

_answers: dict[str, dict[str, Accelerator]] = {}


def nvidia_gpus(root: Path, pci: list[PciDevice], *, ask_driver: bool) -> list[Accelerator]:
    cards = _from_files(root, pci)
    # Sandboxes and WSL offer CUDA without showing the driver's files; there, only nvidia-smi knows.
    if (ask_driver or not any(map(_in_reach, cards.values()))) and (listed := _listed(fresh=ask_driver)):
        cards = {key: _out_of_reach(card) for key, card in cards.items() if ":" in key} | listed
    for key in [key for key in cards if ":" in key]:
        cards[key] = replace(cards[key], bus_id=key, place=pci_place(root / "sys/bus/pci/devices" / key))
    return _numbered([card for _, card in sorted(cards.items())], os.environ.get("CUDA_VISIBLE_DEVICES"))


def _gpu(model: str, uuid: str | None = None) -> Accelerator:
    device_class = DeviceClass.GPU_INTEGRATED if _INTEGRATED.search(model) else DeviceClass.GPU_DISCRETE
    return Accelerator("nvidia", model, device_class, kernel_driver="nvidia", uuid=uuid)


def _in_reach(card: Accelerator) -> bool:
    return card.kernel_driver == "nvidia" and card.hidden_by is None


def _out_of_reach(card: Accelerator) -> Accelerator:
    return replace(card, hidden_by=_CONTAINER)


def _from_files(root: Path, pci: list[PciDevice]) -> dict[str, Accelerator]:
    """GPUs by PCI address. A container sees every GPU of its host in sysfs, but has device nodes only for its own."""
    nodes = {path.name for path in entries(root / "dev") if re.fullmatch(r"nvidia\d+", path.name)}
    cards = {
        device.address: replace(_gpu(f"NVIDIA GPU {device.ids}"), kernel_driver=device.driver, hidden_by=_CONTAINER)
        for device in pci
        if device.vendor == _VENDOR and device.displays
    }
    described = entries(root / "proc/driver/nvidia/gpus")
    for path in described:
        about = fields(path / "information")
        card = _gpu(about.get("Model", "NVIDIA GPU"), about.get("GPU UUID"))
        cards[path.name] = card if f"nvidia{about.get('Device Minor')}" in nodes else _out_of_reach(card)
    if not described:
        addresses = [address for address, card in cards.items() if card.kernel_driver == "nvidia"]
        for n, node in enumerate(sorted(nodes)):
            cards[addresses[n] if n < len(addresses) else node] = _gpu("NVIDIA GPU")
    if not any(map(_in_reach, cards.values())) and (root / "etc/nv_tegra_release").exists():
        cards["tegra"] = _gpu("NVIDIA Tegra GPU")
    return cards


def _listed(*, fresh: bool) -> dict[str, Accelerator]:
    """nvidia-smi can take seconds, and every engine and allocation asks."""
    if (program := shutil.which("nvidia-smi")) is None:
        return {}
    if fresh or not _answers.get(program):
        _answers[program] = _from_smi(program)
    return _answers[program]


def _from_smi(program: str) -> dict[str, Accelerator]:
    command = [program, "--query-gpu=pci.bus_id,uuid,memory.total,compute_cap,name", "--format=csv,noheader,nounits"]
    try:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, errors="replace")
    except OSError:
        return {}
    try:
        output = process.communicate(timeout=SMI_TIMEOUT)[0]
    except subprocess.TimeoutExpired:
        # Not subprocess.run, which would wait for ever on a process that is stuck in the driver.
        process.kill()
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=1)
        return {}
    cards = {}
    for n, line in enumerate(output.splitlines() if process.returncode == 0 else ()):
        if len(parts := [part.strip() for part in line.split(",", 4)]) < 5:
            continue
        bus, uuid, mebibytes, capability, model = parts
        sm = capability.replace(".", "")
        cards[bus.lower()[-12:] if ":" in bus else f"smi{n:04}"] = replace(
            _gpu(model, uuid),
            memory_bytes=int(mebibytes) << 20 if mebibytes.isdecimal() else None,
            sm=int(sm) if sm.isdecimal() else None,
        )
    return cards


def _numbered(cards: list[Accelerator], visible: str | None) -> list[Accelerator]:
    """Number the cards as CUDA does: by CUDA_VISIBLE_DEVICES, which ends at its first entry that names nothing."""
    reachable = [n for n, card in enumerate(cards) if _in_reach(card)]
    order = reachable if visible is None else []
    for entry in (word.strip() for word in visible.split(",")) if visible else ():
        if entry.isdecimal():
            matches = reachable[int(entry) :][:1]
        elif entry.startswith(("GPU-", "MIG-")):
            # A MIG instance's name does not tell its GPU, and a GPU's own name may be unreadable.
            free = [n for n in reachable if n not in order]
            named = [n for n in free if (cards[n].uuid or "").startswith(entry)]
            matches = named or [n for n in free if entry.startswith("MIG-") or cards[n].uuid is None]
        else:
            matches = []
        if not matches or matches[0] in order:
            break
        order.append(matches[0])
    hidden = [
        replace(card, hidden_by=card.hidden_by or "CUDA_VISIBLE_DEVICES")
        for n, card in enumerate(cards)
        if n not in order
    ]
    return [replace(cards[n], cuda_index=index) for index, n in enumerate(order)] + hidden
