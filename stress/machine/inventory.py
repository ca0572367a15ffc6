"""All that `doctor` knows about one node."""

import contextlib
import importlib.metadata
import os
import platform
import re
import resource
import shutil
import socket
from dataclasses import dataclass
from pathlib import Path

from stress import __version__
from stress.machine.affinity import Affinity, nearest_ports
from stress.machine.gpus import Gpus, read_gpus
from stress.machine.nics import Interface, RdmaPort, interfaces, rdma_ports
from stress.machine.sysfs import ROOT, children, exists, read_text
from stress.machine.xids import Xid, XidWatcher

_LIBRARIES = re.compile(
    r"torch|ray|triton|sglang|sgl-kernel|vllm|flashinfer-python|(sgl-)?deep-(ep(-v25)?|gemm)"
    r"|nvidia-(nccl|nvshmem|cuda-runtime)(-cu\d+)?"
)
# Where NVSHMEM looks for the module that lets a NIC reach GPU memory.
_PEER_MEMORY = (
    "sys/module/nvidia_peermem/version",
    "sys/kernel/mm/memory_peers/nv_mem/version",
    "sys/kernel/mm/memory_peers/nvidia-peermem/version",
)
_CAP_IPC_LOCK = 14
# A pod learns its node only through the downward API, under a name that its author chose.
_KUBERNETES_NODE = (
    "EPSTRESS_KUBERNETES_NODE",
    "KUBERNETES_NODE_NAME",
    "K8S_NODE_NAME",
    "NODE_NAME",
)


@dataclass(frozen=True)
class Prerequisites:
    """What GPUDirect RDMA, IBGDA and multi-node NVLink need of the kernel and the container."""

    memlock_bytes: int | None
    """None if unlimited."""
    ipc_lock: bool
    """Whether the process has the capability that lifts the memlock limit."""
    shm_bytes: int | None
    peer_memory: bool
    peer_mapping_override: bool | None
    stream_memory_operations: bool | None
    gdrcopy: bool
    imex_channels: tuple[str, ...]
    nvidia_device_files: bool


@dataclass(frozen=True)
class Inventory:
    host: str
    kubernetes_node: str | None
    kernel: str
    cpus: int
    libraries: dict[str, str]
    gpus: Gpus
    gpu_nics: tuple[Affinity | None, ...]
    rdma_ports: tuple[RdmaPort, ...]
    interfaces: tuple[Interface, ...]
    prerequisites: Prerequisites
    xids: tuple[Xid, ...] | None
    """None if the kernel log cannot be read."""


def take_inventory(root: Path = ROOT) -> Inventory:
    gpus, ports = read_gpus(), rdma_ports(root)
    with contextlib.closing(XidWatcher(root)) as watcher:
        xids = tuple(watcher.poll()) if "kernel" in watcher.sources else None
    return Inventory(
        host=socket.gethostname(),
        kubernetes_node=kubernetes_node(),
        kernel=platform.release(),
        cpus=len(os.sched_getaffinity(0)),
        libraries=_libraries(),
        gpus=gpus,
        gpu_nics=tuple(nearest_ports([gpu.pci for gpu in gpus.devices], ports, root)),
        rdma_ports=tuple(ports),
        interfaces=tuple(interfaces(root)),
        prerequisites=_prerequisites(root),
        xids=xids,
    )


def kubernetes_node() -> str | None:
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    names = _KUBERNETES_NODE if in_pod else _KUBERNETES_NODE[:1]
    return next((os.environ[name] for name in names if os.environ.get(name)), None)


def _libraries() -> dict[str, str]:
    """From the packages' metadata: importing them would take seconds, and might start CUDA."""
    found = {"python": platform.python_version(), "epstress": __version__}
    for distribution in importlib.metadata.distributions():
        name = re.sub(r"[-_.]+", "-", str(distribution.name)).lower()
        if _LIBRARIES.fullmatch(name):
            found.setdefault(name, distribution.version)
    return dict(sorted(found.items()))


def _fields(path: Path) -> dict[str, str]:
    lines = (line.partition(":") for line in (read_text(path) or "").splitlines())
    return {name.strip(): value.strip() for name, _, value in lines}


def _prerequisites(root: Path) -> Prerequisites:
    driver = _fields(root / "proc/driver/nvidia/params")
    override = re.search(r"PeerMappingOverride=(0x)?0*1\b", driver.get("RegistryDwords", ""))
    capabilities = int(_fields(root / "proc/self/status").get("CapEff", "0"), 16)
    memlock_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return Prerequisites(
        memlock_bytes=None if memlock_bytes == resource.RLIM_INFINITY else memlock_bytes,
        ipc_lock=bool(capabilities >> _CAP_IPC_LOCK & 1),
        shm_bytes=shutil.disk_usage(root / "dev/shm").total if exists(root / "dev/shm") else None,
        peer_memory=any(exists(root / path) for path in _PEER_MEMORY),
        peer_mapping_override=override is not None if driver else None,
        stream_memory_operations=driver.get("EnableStreamMemOPs") == "1" if driver else None,
        gdrcopy=exists(root / "dev/gdrdrv"),
        imex_channels=tuple(path.name for path in children(root / "dev/nvidia-caps-imex-channels")),
        nvidia_device_files=exists(root / "dev/nvidiactl"),
    )
