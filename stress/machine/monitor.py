"""What an agent reads of its host for the length of a run: NIC counters and Xids."""

import contextlib
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pynvml

from stress.machine.affinity import nearest_ports
from stress.machine.counters import NicReader, NicSample
from stress.machine.gpus import ask, nvlink_bytes, nvml_session, read_gpus
from stress.machine.inventory import kubernetes_node
from stress.machine.nics import interfaces, rdma_ports
from stress.machine.processes import has_host_pids
from stress.machine.sysfs import ROOT, exists
from stress.machine.xids import Xid, XidWatcher


@dataclass(frozen=True)
class Reading:
    nics: list[NicSample]
    xids: list[Xid]
    """Those since the last reading. Their times count from this one, so they are negative."""


@dataclass(frozen=True)
class Site:
    """What does not change during a run."""

    kubernetes_node: str | None
    gpu_nics: dict[str, str]
    """By GPU UUID."""
    nvlink_domain: str | None
    xid_sources: tuple[str, ...]
    gpu_uuids: dict[str | None, str] = field(default_factory=dict)
    """By PCI address. A container has only some of the GPUs that the kernel's log tells of."""
    has_host_pids: bool = False


class Monitor:
    def __init__(self, root: Path = ROOT) -> None:
        self._resources = contextlib.ExitStack()
        self._xids = self._resources.enter_context(contextlib.closing(XidWatcher(root)))
        self._nics = NicReader(root)
        # A host has a bare virtual interface for each of its pods, and they are not its NICs.
        self._interfaces = {
            one.name
            for one in interfaces(root)
            if one.address or exists(root / "sys/class/net" / one.name / "device")
        }
        gpus = [gpu for gpu in read_gpus().devices if gpu.uuid]
        near = nearest_ports([gpu.pci for gpu in gpus], rdma_ports(root), root)
        self.site = Site(
            kubernetes_node=kubernetes_node(),
            gpu_nics={str(g.uuid): port.nic for g, port in zip(gpus, near, strict=True) if port},
            nvlink_domain=next(filter(None, (gpu.nvlink_domain for gpu in gpus)), None),
            xid_sources=self._xids.sources,
            gpu_uuids={gpu.pci: str(gpu.uuid) for gpu in gpus if gpu.pci},
            has_host_pids=has_host_pids(root),
        )
        self._handles: dict[str, Any] = {}
        with contextlib.suppress(pynvml.NVMLError):
            self._resources.enter_context(nvml_session())
            for gpu in (gpu for gpu in gpus if gpu.nvlinks_up):
                if (handle := ask("nvmlDeviceGetHandleByIndex", gpu.index)) is not None:
                    self._handles[str(gpu.uuid)] = handle

    def read(self) -> Reading:
        nics = [
            sample
            for sample in self._nics.sample()
            if sample.kind != "socket" or sample.nic in self._interfaces
        ]
        for uuid, handle in self._handles.items():
            if counters := nvlink_bytes(handle):
                nics.append(NicSample(uuid, "nvlink", counters, {}))
        xids, now_s = self._xids.poll(), time.time()
        return Reading(nics, [replace(xid, time_s=xid.time_s - now_s) for xid in xids])

    def close(self) -> None:
        self._resources.close()


# The driver calls the functions below in an agent's process, which keeps the monitor between them.
_lock = threading.Lock()
_monitors: list[Monitor] = []


def begin() -> tuple[Site, Reading]:
    with _lock:
        # The new one comes first, so that NVML stays loaded.
        _monitors.append(Monitor())
        while len(_monitors) > 1:
            _monitors.pop(0).close()
        return _monitors[0].site, _monitors[0].read()


def read() -> Reading:
    with _lock:
        return _monitors[0].read()
