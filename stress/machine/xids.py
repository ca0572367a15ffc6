"""Xids, the NVIDIA driver's error reports, from the kernel log and from NVML.

The kernel log has the past and the full text, but a container may rarely read it. NVML needs no
privilege, but tells only the number, and only of what happens while someone listens.
"""

import contextlib
import os
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pynvml

from stress.machine.gpus import ask, nvml_session, pci_address
from stress.machine.sysfs import ROOT

_RECORD = re.compile(
    r"^(?P<priority>\d+),\d+,(?P<uptime_us>\d+),[^;\n]*;(?P<message>NVRM: Xid "
    r"\((?:PCI:)?(?P<pci>[0-9a-fA-F]+:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})[^)\n]*\): (?P<code>\d+).*)",
    re.MULTILINE,
)
_PID = re.compile(r", pid='?(\d+)")
_MAX_READS = 200_000
MAX_XIDS_PER_POLL = 100
# Xids that a faulty, trapping or killed program causes on healthy hardware.
SOFTWARE_XIDS = frozenset({13, 31, 43, 45})
# Xids that mean broken memory, NVLink, bus or firmware. Others are reported and not judged.
HARDWARE_XIDS = frozenset({48, 62, 64, 74, 79, 95, 119, 120, 140, 143, 149})


@dataclass(frozen=True)
class Xid:
    code: int
    pci: str | None
    time_s: float
    """Unix time. The kernel's clock drifts from it, by seconds over weeks."""
    source: str
    """`kernel` or `nvml`."""
    message: str | None = None
    gpu_uuid: str | None = None


def pid_in(message: str | None) -> int | None:
    """The process that the kernel's line names, by its id on the host and not in a container."""
    found = _PID.search(message or "")
    return int(found[1]) if found else None


def parse_kernel_log(text: str, boot_time_s: float) -> list[Xid]:
    return [
        Xid(
            code=int(record["code"]),
            pci=f"{record['pci'].lower()}.0",
            time_s=boot_time_s + int(record["uptime_us"]) / 1e6,
            source="kernel",
            message=record["message"],
        )
        for record in _RECORD.finditer(text)
        # Facility 0 is the kernel's own. Programs can write to the log, but not under that one.
        if int(record["priority"]) >> 3 == 0
    ]


class XidWatcher:
    """The first poll gives what the kernel log still holds; each later one gives what is new."""

    def __init__(self, root: Path = ROOT) -> None:
        self._resources = contextlib.ExitStack()
        self._log: int | None = None
        self._events: Any = None
        self._uuids: dict[str | None, str] = {}
        with contextlib.suppress(OSError):
            self._log = os.open(root / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
            self._resources.callback(os.close, self._log)
        with contextlib.suppress(pynvml.NVMLError):
            self._resources.enter_context(nvml_session())
            self._listen()

    @property
    def sources(self) -> tuple[str, ...]:
        """Empty if Xids cannot be read here, in which case silence means nothing."""
        found = {"kernel": self._log, "nvml": self._events}
        return tuple(name for name, source in found.items() if source is not None)

    def poll(self) -> list[Xid]:
        logged = self._from_kernel()
        known = {(xid.pci, xid.code) for xid in logged}
        heard = [xid for xid in self._from_nvml() if (xid.pci, xid.code) not in known]
        # A storm repeats itself, so the latest of a GPU, number and process stands for the rest.
        latest = list({(x.pci, x.code, pid_in(x.message)): x for x in (*logged, *heard)}.values())
        return [
            replace(xid, gpu_uuid=self._uuids.get(xid.pci)) for xid in latest[:MAX_XIDS_PER_POLL]
        ]

    def close(self) -> None:
        self._log = self._events = None
        self._resources.close()

    def _listen(self) -> None:
        events = pynvml.nvmlEventSetCreate()
        self._resources.callback(ask, "nvmlEventSetFree", events)
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                self._uuids[pci_address(handle)] = ask("nvmlDeviceGetUUID", handle)
                pynvml.nvmlDeviceRegisterEvents(
                    handle, pynvml.nvmlEventTypeXidCriticalError, events
                )
                self._events = events

    def _from_kernel(self) -> list[Xid]:
        if self._log is None:
            return []
        records = []
        for _ in range(_MAX_READS):
            try:
                record = os.read(self._log, 8192)
            except BrokenPipeError:
                continue  # The ring overwrote records that we had not read. It goes on after them.
            except OSError:
                break
            if not record:
                break
            records.append(record)
        text = b"".join(records).decode(errors="replace")
        return parse_kernel_log(text, boot_time_s=time.time() - time.monotonic())

    def _from_nvml(self) -> list[Xid]:
        xids: list[Xid] = []
        while self._events is not None and len(xids) < MAX_XIDS_PER_POLL:
            event = ask("nvmlEventSetWait", self._events, 0)
            if event is None:
                break
            xids.append(Xid(event.eventData, pci_address(event.device), time.time(), "nvml"))
        return xids
