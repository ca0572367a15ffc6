"""Gives a rank its device and its back end, and notes what it loaded to get there."""

import ctypes
import functools
import importlib.util
import platform
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from stress.backends.protocol import Exchange, Setup
from stress.backends.registry import exchange_class
from stress.errors import CannotStart
from stress.machine.environment import effective_environment, loaded_libraries, without_secrets
from stress.markers.board import Board
from stress.scenario.schema import Scenario
from stress.softnic.port import soft_port
from stress.targets.synthetic.rank.job import Job

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HEAP_BLOCK_BYTES = 16 * 2**20


def connect(
    job: Job,
    rank: int,
    board: Board,
    listener_fd: int | None,
    drops: Sequence[tuple[int, int, Callable[[], bool]]],
    note: Callable[[dict[str, Any]], None],
) -> Exchange:
    """`note` is told what is known before the rendezvous, which may never end."""
    scenario = job.scenario
    backend = exchange_class(scenario.backend_info, scenario.route)
    device = _take_gpu(job, rank) if backend.needs_gpu else _stay_on_cpu(scenario)
    note(_facts(device, {}))
    setup = Setup(
        rank=rank,
        num_ranks=scenario.topology.ranks,
        ranks_per_node=scenario.topology.ranks_per_node,
        num_hosts=job.num_hosts,
        device=device,
        hidden=scenario.model.hidden,
        num_experts=scenario.model.physical_experts,
        experts_per_rank=scenario.experts_per_rank,
        num_topk=scenario.model.num_topk,
        max_tokens=scenario.capacity,
        fp8=scenario.model.is_fp8,
        ue8m0=scenario.model.has_ue8m0_scales,
        microbatches=scenario.workload.microbatches,
        cuda_graph=scenario.workload.cuda_graph,
        share_gpus=job.nic_socket is not None
        or (backend.needs_gpu and job.ranks_on_host > torch.cuda.device_count()),
        options=scenario.options.model_dump(),
        timeout_s=scenario.library_timeout_s or _longer_than_any_deadline_s(scenario),
        join=lambda library: _join(job, rank, device, library, listener_fd),
        peer_counters=board.peers,
        drops=drops,
        soft_nic=job.nic_socket is not None,
    )
    if job.nic_socket is None:
        return backend(setup)
    with soft_port(scenario, rank, job.nic_socket, board.fd):
        return backend(setup)


def facts_of(exchange: Exchange, versions: Mapping[str, str] | None = None) -> dict[str, Any]:
    return _facts(exchange.setup.device, {**exchange.versions(), **(versions or {})})


def group_timeout_s(scenario: Scenario) -> float:
    return scenario.backend_info.group_timeout_s(scenario) or _longer_than_any_deadline_s(scenario)


def _facts(device: torch.device, versions: dict[str, str]) -> dict[str, Any]:
    """Fields of the `ranks` table."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), **versions}
    facts: dict[str, Any] = {"versions": versions, "libraries": loaded_libraries()}
    if device.type == "cuda":
        import triton

        properties = torch.cuda.get_device_properties(device)
        versions |= {"cuda": str(torch.version.cuda), "triton": triton.__version__}
        facts |= {"gpu_uuid": f"GPU-{properties.uuid}", "gpu_name": properties.name}
    return {**facts, "env": without_secrets(effective_environment())}


def _stay_on_cpu(scenario: Scenario) -> torch.device:
    for fault in scenario.faults:
        if fault.needs_gpu:
            raise CannotStart(f"fault {fault.kind} needs a GPU, and {scenario.backend} uses none")
    if scenario.workload.cuda_graph:
        raise CannotStart(f"cuda_graph needs a GPU, and {scenario.backend} uses none")
    if scenario.guard_pages or scenario.compute.libraries:
        raise CannotStart(f"guard pages and providers need a GPU, and {scenario.backend} uses none")
    _keep_freed_memory()
    return torch.device("cpu")


def _keep_freed_memory() -> None:
    """glibc would hand each step's buffers back to the kernel, to fault them in at the next."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _HEAP_BLOCK_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _HEAP_BLOCK_BYTES)


def _take_gpu(job: Job, rank: int) -> torch.device:
    scenario = job.scenario
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    missing = []
    if not count:
        cpu_build = f" (torch {torch.__version__} is built without CUDA)"
        missing.append(f"a CUDA GPU{'' if torch.version.cuda else cpu_build}")
    packages = ("triton", *scenario.backend_info.packages)
    missing += [f"the {name} package" for name in packages if not importlib.util.find_spec(name)]
    if missing:
        raise CannotStart(
            f"{scenario.backend} needs {' and '.join(missing)}, which this host lacks"
        )
    if job.ranks_on_host > count and not scenario.topology.share_gpus:
        raise CannotStart(
            f"{job.ranks_on_host} ranks on one host need as many GPUs, and it has {count}. "
            "topology.share_gpus: true lets them share."
        )
    local_rank = rank % scenario.topology.ranks_per_node
    index = 0 if scenario.topology.has_soft_nic else (job.ranks_before + local_rank) % count
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    return device


def _longer_than_any_deadline_s(scenario: Scenario) -> float:
    deadlines = scenario.deadlines
    return max(deadlines.startup, deadlines.warmup, deadlines.step_s) + 60


def _join(
    job: Job, rank: int, device: torch.device, library: str, listener_fd: int | None
) -> dist.ProcessGroup:
    scenario, ranks = job.scenario, job.scenario.topology.ranks
    patient = timedelta(seconds=_longer_than_any_deadline_s(scenario))
    open_store = functools.partial(
        dist.TCPStore,  # type: ignore[attr-defined]
        *job.master,
        world_size=ranks,
        is_master=rank == 0,
        timeout=patient,
        wait_for_workers=False,
        master_listen_fd=listener_fd,
    )
    try:
        store = open_store()
    except NotImplementedError:
        # In older releases of torch, only the other server takes a socket that already listens.
        store = open_store(use_libuv=False)
    dist.init_process_group(
        library,
        store=store,
        rank=rank,
        world_size=ranks,
        timeout=timedelta(seconds=group_timeout_s(scenario)),
        device_id=device if library == "nccl" else None,
    )
    assert dist.group.WORLD is not None
    return dist.group.WORLD
