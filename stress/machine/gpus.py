"""A node's GPUs as NVML reports them. NVML makes no CUDA context and ignores visibility masks."""

import contextlib
import ctypes
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pynvml

# Bits of NVML's clock event reasons that mean a slowdown. Idling and chosen clocks are left out.
_SLOWDOWNS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal (software)",
    0x40: "thermal (hardware)",
    0x80: "power brake",
}
_FABRIC_STATES = {1: "not started", 2: "in progress", 3: "ready"}
# NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX and _RX, which count KiB, and the scope that sums them.
_NVLINK_FIELDS = {"sent_bytes": 138, "received_bytes": 139}
_ALL_LINKS = 2**32 - 1


@dataclass(frozen=True)
class Gpu:
    """What NVML would not say is None."""

    index: int
    uuid: str | None = None
    name: str | None = None
    pci: str | None = None
    memory_bytes: int | None = None
    memory_used_bytes: int | None = None
    vbios: str | None = None
    power_limit_w: int | None = None
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    nvlinks_up: int | None = None
    nvlinks_down: int | None = None
    throttling: tuple[str, ...] | None = None
    uncorrected_ecc_errors: int | None = None
    row_remap: str | None = None
    """`none`, `pending` (until the GPU is reset) or `failed`."""
    fabric_state: str | None = None
    nvlink_domain: str | None = None
    """Cluster UUID and clique, on hardware whose NVLink spans hosts."""
    error: str | None = None
    """Why the GPU does not answer at all."""


@dataclass(frozen=True)
class Gpus:
    devices: tuple[Gpu, ...] = ()
    driver: str | None = None
    error: str | None = None
    """Why NVML did not start. On a machine with no NVIDIA driver, that is expected."""


@contextlib.contextmanager
def nvml_session() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        ask("nvmlShutdown")


def ask(function: str, *arguments: Any) -> Any:
    """NVML's answer, or None if this GPU, driver or release of the bindings has none."""
    try:
        answer = getattr(pynvml, function)(*arguments)
    except (pynvml.NVMLError, AttributeError):
        return None
    return answer.decode() if isinstance(answer, bytes) else answer


def read_gpus() -> Gpus:
    try:
        with nvml_session():
            devices = tuple(_gpu(index) for index in range(pynvml.nvmlDeviceGetCount()))
            return Gpus(devices, driver=ask("nvmlSystemGetDriverVersion"))
    except pynvml.NVMLError as error:
        return Gpus(error=str(error))


def pci_address(handle: Any) -> str | None:
    """As sysfs spells it. NVML's own string has eight digits of domain, in upper case."""
    info = ask("nvmlDeviceGetPciInfo", handle)
    return None if info is None else f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.0"


def nvlink_bytes(handle: Any) -> dict[str, int]:
    """The payload that all of a GPU's NVLinks have carried. Empty if NVML does not count it."""
    fields = [(field, _ALL_LINKS) for field in _NVLINK_FIELDS.values()]
    try:
        values = ask("nvmlDeviceGetFieldValues", handle, fields) or ()
    except TypeError:
        # Old bindings take no scope, and would count the first link alone.
        return {}
    return {
        name: value.value.ullVal * 1024
        for name, value in zip(_NVLINK_FIELDS, values, strict=False)
        if value.nvmlReturn == pynvml.NVML_SUCCESS
    }


def _gpu(index: int) -> Gpu:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        pynvml.nvmlDeviceGetUUID(handle)
    except pynvml.NVMLError as error:
        return Gpu(index, error=str(error))
    memory = ask("nvmlDeviceGetMemoryInfo", handle)
    power_limit_mw = ask("nvmlDeviceGetEnforcedPowerLimit", handle)
    links = [
        ask("nvmlDeviceGetNvLinkState", handle, n) for n in range(pynvml.NVML_NVLINK_MAX_LINKS)
    ]
    fabric_state, nvlink_domain = _fabric(handle)
    return Gpu(
        index=index,
        uuid=ask("nvmlDeviceGetUUID", handle),
        name=ask("nvmlDeviceGetName", handle),
        pci=pci_address(handle),
        memory_bytes=None if memory is None else memory.total,
        memory_used_bytes=None if memory is None else memory.used,
        vbios=ask("nvmlDeviceGetVbiosVersion", handle),
        power_limit_w=None if power_limit_mw is None else power_limit_mw // 1000,
        pcie_width=ask("nvmlDeviceGetCurrPcieLinkWidth", handle),
        pcie_max_width=ask("nvmlDeviceGetMaxPcieLinkWidth", handle),
        nvlinks_up=links.count(pynvml.NVML_FEATURE_ENABLED),
        nvlinks_down=links.count(pynvml.NVML_FEATURE_DISABLED),
        throttling=_throttling(handle),
        uncorrected_ecc_errors=ask(
            "nvmlDeviceGetTotalEccErrors",
            handle,
            pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
            pynvml.NVML_VOLATILE_ECC,
        ),
        row_remap=_row_remap(handle),
        fabric_state=fabric_state,
        nvlink_domain=nvlink_domain,
    )


def _throttling(handle: Any) -> tuple[str, ...] | None:
    for function in ("EventReasons", "ThrottleReasons"):
        if (reasons := ask(f"nvmlDeviceGetCurrentClocks{function}", handle)) is not None:
            return tuple(name for bit, name in _SLOWDOWNS.items() if reasons & bit)
    return None


def _row_remap(handle: Any) -> str | None:
    rows = ask("nvmlDeviceGetRemappedRows", handle)
    if rows is None:
        return None
    _, _, pending, failed = rows
    return "failed" if failed else "pending" if pending else "none"


def _fabric(handle: Any) -> tuple[str | None, str | None]:
    try:
        info = pynvml.c_nvmlGpuFabricInfo_t()
        pynvml.nvmlDeviceGetGpuFabricInfo(handle, ctypes.byref(info))
        cluster = uuid.UUID(bytes=ctypes.string_at(ctypes.addressof(info), 16))
        state, clique = _FABRIC_STATES.get(info.state), info.cliqueId
    except (pynvml.NVMLError, AttributeError):
        return None, None
    if state != "ready":
        return state, None
    if info.status != pynvml.NVML_SUCCESS:
        return "failed", None
    # A board whose NVSwitches serve one host registers with a cluster UUID of zero.
    return state, f"{cluster}.{clique}" if cluster.int else None
