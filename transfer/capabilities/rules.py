"""From facts to capabilities: a pure function, so that any machine can be judged without having it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

from blockmgr import env
from blockmgr.errors import ConfigError
from blockmgr.transfer.backends.registry import BACKENDS
from blockmgr.transfer.capabilities.adapters import fabric, nearest_ports
from blockmgr.transfer.capabilities.machine import Accelerator, Machine
from blockmgr.transfer.capabilities.record import Capabilities, Device, DeviceClass, Row, Status

R = TypeVar("R", bound=Row)

HOST_POOL = "host"
RDMA_LOCKED_BYTES = 512 << 20  # For the windows of both directions, and UCX's own buffers.

# The first and last compute capability on which serving engines have kernels for each format.
_CUDA_FORMATS = {"int8": (75, 99), "fp8": (89, 999), "nvfp4": (100, 999), "gptq": (60, 999)}
_CPU_FORMATS = {"x86_64": ("int8", "gptq"), "aarch64": ("int8",)}
_KERNEL_DRIVERS = {
    ("amd", DeviceClass.GPU_INTEGRATED): "amdgpu",
    ("amd", DeviceClass.NPU): "amdxdna",
    ("intel", DeviceClass.GPU_INTEGRATED): "i915 or xe",
    ("intel", DeviceClass.NPU): "intel_vpu",
}
_SHARED_ROUTE = "host memory, which it shares"
_PORT_FIX = "check the adapter with `ibv_devinfo`, and the UCX_* variables"
_GPUDIRECT_FIX = "load nvidia-peermem or NVIDIA's open driver, and turn PCI ACS off; until then bytes go by the host"


class _Runnable(NamedTuple):
    """A verdict: what drives a device or backend, and what it connects."""

    driver: str
    route: str
    exported_graphs_only: bool = False


class _Blocked(NamedTuple):
    """A verdict: what stops a device or backend, and the way out."""

    status: Status
    why: str
    fix: str


def parse_mask(mask: str | Iterable[str] | None) -> frozenset[DeviceClass]:
    source = "the mask"
    if mask is None:
        mask, source = env.DEVICE_MASK.text() or "", env.DEVICE_MASK.name
    if not isinstance(mask, Iterable):
        raise ConfigError(f"the mask is {mask!r}; give device classes as text, such as 'gpu_discrete, cpu'")
    words = (mask if isinstance(mask, str) else ",".join(map(str, mask))).replace(",", " ").lower().split()
    known = [str(member) for member in DeviceClass]
    if unknown := [word for word in words if word not in known]:
        raise ConfigError(f"{source} names {unknown[0]!r}, which is not a device class; choose from {', '.join(known)}")
    return frozenset(map(DeviceClass, words))


def judge(machine: Machine, mask: frozenset[DeviceClass] = frozenset()) -> Capabilities:
    devices = [_cpu(machine, mask)]
    seen: Counter[str] = Counter()
    nearest = nearest_ports(machine, fabric(machine.ports))
    for card in machine.accelerators:
        if card.cuda_index is None:
            # "nvidia" is a GPU that has no CUDA number in this process.
            stem = "npu" if card.device_class == DeviceClass.NPU else "nvidia" if card.vendor == "nvidia" else "gpu"
            name = f"{stem}:{seen[stem]}"
            seen[stem] += 1
        else:
            name = f"cuda:{card.cuda_index}"
        port = nearest.get(card.bus_id or "")
        devices.append(replace(_accelerator(name, card, machine, mask), adapter=None if port is None else port.name))
    backends = tuple(
        _settle(Row(name=name, status=Status.RUNNABLE), _backend(name, machine, devices), machine)
        for name, backend in BACKENDS.items()
        if backend.connects
    )
    rdma = tuple(_rdma(machine, devices))
    return Capabilities(devices=tuple(devices), backends=backends, mask=mask, rdma=rdma, limits=machine.limits)


def locked_memory_problem(limit: int | None, needed: int = RDMA_LOCKED_BYTES) -> _Blocked | None:
    if limit is None or limit >= needed:
        return None
    why = f"RDMA must pin {needed >> 20:,} MiB, and the locked-memory limit is {limit >> 20:,} MiB"
    return _missing(why, "raise it with `ulimit -l unlimited`, or a container's `--ulimit memlock=-1` or IPC_LOCK")


def _rdma(machine: Machine, devices: list[Device]) -> Iterator[Row]:
    rows, ucx = {}, _backend("UCX", machine, devices)
    for port in machine.ports:
        verdict: _Runnable | _Blocked = _Runnable("verbs, through UCX", f"{port.link} at {port.gbps:g} Gb/s")
        if port.problem is not None:
            verdict = _missing(*port.problem.split("; "))
        elif isinstance(ucx, _Blocked):
            verdict = ucx
        elif problem := locked_memory_problem(machine.limits.locked_bytes):
            verdict = problem
        rows[port.name] = _settle(Row(name=port.name, status=Status.RUNNABLE), verdict, machine, _PORT_FIX)
        yield rows[port.name]
    for gpu in devices:
        if gpu.adapter is not None and gpu.name.startswith("cuda:"):
            verdict = _Runnable("GPUDirect RDMA", f"{gpu.name} ↔ {gpu.adapter}")
            for needed in (rows[gpu.adapter], gpu):
                if not needed.runnable:
                    verdict = _missing(f"it needs {needed.name}, which cannot run: {needed.why}", str(needed.fix))
            row = Row(name=gpu.name.replace("cuda", "GPUDirect"), status=Status.RUNNABLE)
            yield _settle(row, verdict, machine, _GPUDIRECT_FIX)


def _settle(row: R, verdict: _Runnable | _Blocked, machine: Machine, fix: str = "check its driver") -> R:
    if isinstance(verdict, _Blocked):
        return replace(row, status=verdict.status, why=verdict.why, fix=verdict.fix)
    row = replace(row, driver=verdict.driver, route=verdict.route)
    if (failure := machine.trials.get(row.name)) is None:
        return replace(row, tried=row.name in machine.trials)
    fix = backend.fix if (backend := BACKENDS.get(row.name.partition(":")[0])) else fix
    return replace(row, status=Status.FAILED, tried=True, driver=None, route=None, why=failure, fix=fix)


def _masked(device_class: DeviceClass, mask: frozenset[DeviceClass]) -> _Blocked | None:
    if device_class not in mask:
        return None
    fix = f"take {device_class} out of the mask (the argument, or else {env.DEVICE_MASK.name})"
    return _Blocked(Status.MASKED, f"the device class {device_class} is masked", fix)


def _missing(why: str, fix: str) -> _Blocked:
    return _Blocked(Status.MISSING_RUNTIME, why, fix)


def _cpu(machine: Machine, mask: frozenset[DeviceClass]) -> Device:
    row = Device(
        name="cpu",
        status=Status.RUNNABLE,
        device_class=DeviceClass.CPU,
        model=machine.cpu_model,
        pool=HOST_POOL,
        memory_bytes=machine.memory_bytes,
        formats=("dense", *_CPU_FORMATS.get(machine.arch, ())),
    )
    runs = _Runnable("blockmgr's C kernel", "host memory ↔ host memory")
    return _settle(row, _masked(DeviceClass.CPU, mask) or runs, machine)


def _accelerator(name: str, card: Accelerator, machine: Machine, mask: frozenset[DeviceClass]) -> Device:
    device_class = DeviceClass(card.device_class)
    discrete = device_class is DeviceClass.GPU_DISCRETE
    verdict = _nvidia(card, machine) if card.vendor == "nvidia" else _other(card, machine)
    quantised = [kind for kind, (first, last) in _CUDA_FORMATS.items() if first <= (card.sm or 0) <= last]
    row = Device(
        name=name,
        status=Status.RUNNABLE,
        device_class=device_class,
        model=f"{card.model} (sm_{card.sm})" if card.sm else card.model,
        pool=name if discrete else HOST_POOL,
        memory_bytes=card.memory_bytes if discrete else 0,
        formats=("dense", *quantised),
        exported_graphs_only=device_class is DeviceClass.NPU
        or (isinstance(verdict, _Runnable) and verdict.exported_graphs_only),
    )
    return _settle(row, _masked(device_class, mask) or verdict, machine)


def _nvidia(card: Accelerator, machine: Machine) -> _Runnable | _Blocked:
    if card.kernel_driver != "nvidia":
        held = f"it is bound to {card.kernel_driver}" if card.kernel_driver else "no driver is bound to it"
        return _missing(f"NVIDIA's kernel driver does not run this GPU: {held}", "install the NVIDIA driver")
    if card.cuda_index is None:
        hider = card.hidden_by or "CUDA_VISIBLE_DEVICES"
        return _Blocked(Status.MASKED, f"the GPU is hidden by {hider}", f"change {hider} to include it")
    if machine.torch_build != "cuda":
        build = {"cpu": "a CPU", "rocm": "a ROCm", "xpu": "an XPU"}.get(machine.torch_build, "not a CUDA")
        return _missing(f"torch is {build} build", "install a CUDA build of torch (https://pytorch.org/get-started)")
    if "cuda.bindings" not in machine.packages:
        return _missing("cuda-bindings is not installed", "install it with `pip install cuda-bindings`")
    return _Runnable("CUDA, through cuda-bindings", "GPU memory ↔ GPU or pinned host memory")


def _other(card: Accelerator, machine: Machine) -> _Runnable | _Blocked:
    if card.device_class == DeviceClass.GPU_DISCRETE:
        why = "blockmgr reaches a discrete GPU's memory through CUDA only"
        return _Blocked(Status.UNSUPPORTED, why, "no package adds this GPU: keep the layouts in host memory")
    npu = card.device_class == DeviceClass.NPU
    wanted = _KERNEL_DRIVERS.get((card.vendor, card.device_class))
    if wanted is None:
        why = f"blockmgr knows no runtime for {card.model}"
        return _Blocked(Status.UNSUPPORTED, why, "no package is needed to share host layouts with its own runtime")
    if card.kernel_driver not in wanted.split(" or "):
        return _missing("its kernel driver is not bound to it", f"install and load {wanted}")
    if card.vendor == "intel":
        if not npu and machine.torch_build == "xpu":
            return _Runnable("torch (XPU)", _SHARED_ROUTE)
        if "openvino" in machine.packages:
            return _Runnable("OpenVINO", _SHARED_ROUTE, exported_graphs_only=True)
        if npu:
            return _missing("OpenVINO is not installed", "install it with `pip install openvino`")
        return _missing("torch is not an XPU build", "install an XPU build of torch, or `pip install openvino`")
    if npu:
        if {"onnxruntime", "voe"} <= machine.packages:
            return _Runnable("ONNX Runtime (Vitis AI)", _SHARED_ROUTE, exported_graphs_only=True)
        return _missing("ONNX Runtime's Vitis AI provider is not installed", "install AMD's Ryzen AI software")
    if machine.torch_build == "rocm":
        return _Runnable("torch (ROCm)", _SHARED_ROUTE)
    return _missing("torch is not a ROCm build", "install a ROCm build of torch")


def _backend(name: str, machine: Machine, devices: list[Device]) -> _Runnable | _Blocked:
    needs = BACKENDS[name].needs
    if "gpu" in needs:
        gpus = [device for device in devices if device.name.startswith(("cuda:", "nvidia:"))]
        if not gpus:
            why = "it needs an NVIDIA GPU, and this machine has none"
            return _Blocked(Status.UNSUPPORTED, why, "nothing to install: disk transfers use POSIX")
        if not any(gpu.runnable for gpu in gpus):
            gpu = gpus[0]
            status = Status.MISSING_RUNTIME if gpu.status is Status.FAILED else gpu.status
            return _Blocked(status, f"it needs a runnable GPU, and {gpu.name} is not: {gpu.why}", str(gpu.fix))
    if "nixl" in needs and "nixl" not in machine.packages:
        return _missing("NIXL is not installed", "install it with `pip install nixl`")
    if "nvidia-fs" in needs and not (machine.nvidia_fs or machine.p2pdma):
        fix = "install nvidia-gds and run `modprobe nvidia-fs`, or for NVMe set CUFILE_USE_PCIP2PDMA=true"
        return _missing("the nvidia-fs module is not loaded", fix)
    return _Runnable(f"NIXL's {name} plugin" if "nixl" in needs else name, str(BACKENDS[name].connects))
