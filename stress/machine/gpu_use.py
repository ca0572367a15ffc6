"""How busy a host's GPUs are, and which processes use them."""

from collections.abc import Sequence
from dataclasses import dataclass

from stress.machine.gpus import ask

# A kernel that spins keeps a GPU at 100%, and one with no kernel is at 0%.
_BUSY_PERCENT = 50


@dataclass(frozen=True)
class GpuUse:
    """What NVML would not say is None."""

    index: int
    utilization_percent: int | None
    memory_used_bytes: int | None
    power_w: int | None
    pids: tuple[int, ...]
    """As the host numbers them. A container may have other ids for the same processes."""


def read_gpu_use() -> list[GpuUse]:
    """Empty outside an `nvml_session`."""
    found = []
    for index in range(ask("nvmlDeviceGetCount") or 0):
        if (handle := ask("nvmlDeviceGetHandleByIndex", index)) is None:
            found.append(GpuUse(index, None, None, None, ()))
            continue
        rates = ask("nvmlDeviceGetUtilizationRates", handle)
        memory = ask("nvmlDeviceGetMemoryInfo", handle)
        power_mw = ask("nvmlDeviceGetPowerUsage", handle)
        processes = ask("nvmlDeviceGetComputeRunningProcesses", handle) or ()
        found.append(
            GpuUse(
                index=index,
                utilization_percent=None if rates is None else rates.gpu,
                memory_used_bytes=None if memory is None else memory.used,
                power_w=None if power_mw is None else power_mw // 1000,
                pids=tuple(process.pid for process in processes),
            )
        )
    return found


def is_gpu_busy(pid: int, gpus: Sequence[GpuUse]) -> bool | None:
    """Whether a process's GPU runs a kernel. If that GPU is unknown, all of them must agree."""
    its = [gpu for gpu in gpus if pid in gpu.pids] or gpus
    percents = [gpu.utilization_percent for gpu in its]
    answers = {None if percent is None else percent >= _BUSY_PERCENT for percent in percents}
    return answers.pop() if len(answers) == 1 else None
