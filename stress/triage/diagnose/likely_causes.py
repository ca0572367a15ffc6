"""The likely causes of each kind of failure, each with an experiment that confirms it."""

from stress.kinds import FailureKind as Kind
from stress.kinds import Phase
from stress.triage.decode.evidence import LogEvent
from stress.triage.diagnose.ep_assertions import failed_condition
from stress.triage.diagnose.findings import Cause

_BLOCKING = "Rerun with CUDA_LAUNCH_BLOCKING=1 and no CUDA graphs"
_LATE = Cause(
    "A rank was alive but late: compiling kernels, loading weights or stuck on the host.",
    "Run `epstress snapshot` during the wait. It names the rank whose stack differs.",
)
_DEAD = Cause(
    "A peer had already failed, and its error is in a log that is not here.",
    "Triage the logs of all nodes together, with `dmesg -T` of each.",
)
_PATH = Cause(
    "A NIC, cable or switch port loses traffic.",
    "Run `epstress isolate`. If this is the cause, the failure stays with the same hosts "
    "when the ranks move.",
)
_DIVERGED = Cause(
    "The ranks made different calls: an idle rank skipped one, or the sizes differ.",
    "Send equal load to every DP rank. If the failure goes away, the hardware is not at fault.",
)
_EARLIER = Cause(
    "An earlier kernel faulted, and this call only reports it.",
    f"{_BLOCKING}. The error then comes from the kernel at fault.",
)
_BAD_GPU = Cause(
    "A GPU is faulty.",
    "Look for Xids in `dmesg`. Move the rank, and see if the failure stays with the same GPU UUID.",
)
_NEVER_STARTED = Cause(
    "A rank never started, or started after the others had given up.",
    "Compare the times of the first lines in each node's log.",
)
_UNREACHABLE = Cause(
    "The nodes disagree on the head's address or the job's size, or a port is closed.",
    "Compare the nodes' commands, and connect to the head's port from each node.",
)
_OUTGROWN = Cause(
    "One batch outgrew the buffer: a prefill or speculative tokens on a decode path.",
    "Lower the batch limit below the buffer's capacity. If this is the cause, the job "
    "fails only under load.",
)
_BAD_PADDING = Cause(
    "Padding for an idle or nearly idle DP rank is wrong.",
    "Send one long request to an idle server, then equal load to all ranks. If this is "
    "the cause, only the long request fails.",
)
# These are tested by sending load, which a server that never started cannot take.
_NEED_REQUESTS = (_DIVERGED, _OUTGROWN, _BAD_PADDING)

_BY_KIND: dict[Kind, tuple[Cause, ...]] = {
    Kind.STALL: (_LATE, _DIVERGED, _DEAD, _PATH),
    Kind.EP_TIMEOUT: (_LATE, _DEAD, _DIVERGED, _PATH),
    Kind.COLLECTIVE_TIMEOUT: (
        _LATE,
        Cause(
            _DIVERGED.cause,
            "Set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1, and compare "
            "the ranks' last collectives.",
        ),
        _DEAD,
        _PATH,
    ),
    Kind.EP_ASSERTION: (
        Cause(
            "This DeepEP version does not support the shape or the buffer size.",
            "Run `epstress check` on the scenario. If this is the cause, every start fails the "
            "same way.",
        ),
        _OUTGROWN,
    ),
    Kind.TRANSPORT_INIT: (
        Cause(
            "The wrong interface, HCA or GID was chosen, or a port is closed or in use.",
            "Rerun with NCCL_DEBUG=INFO and NVSHMEM_DEBUG=INFO, and try the devices that they "
            "name with `ib_write_bw`.",
        ),
        Cause(
            "The container lacks RDMA devices, locked or shared memory, or GPUDirect support.",
            "Run `epstress doctor` in the container and on the host, and compare.",
        ),
        _NEVER_STARTED,
    ),
    Kind.NETWORK_ERROR: (_DEAD, _PATH),
    Kind.LAUNCH_FAILURE: (
        Cause(
            "A kernel executed `trap`, as DeepEP's do on a timeout, and its message was lost.",
            "Search the standard output of all ranks for `timeout` and `timed out`. Look for a "
            "pause of 100 s before the error, or of 1,000 s with SGLang's build of DeepEP V1.",
        ),
        _EARLIER,
        _BAD_GPU,
    ),
    Kind.ILLEGAL_ADDRESS: (
        Cause(
            "A kernel indexes out of range at this shape: an empty batch, or an int32 overflow.",
            f"{_BLOCKING}, or under compute-sanitizer. If this is the cause, the same kernel "
            "fails on any GPU.",
        ),
        Cause(
            "A CUDA graph or a second stream uses memory that was freed.",
            "Turn off CUDA graphs, then overlap, and see if either stops the failure.",
        ),
        _BAD_GPU,
    ),
    Kind.DEVICE_ASSERT: (
        Cause(
            "An index is out of range: a token, a position, or an expert of a padding row.",
            f"{_BLOCKING}, and see if the same request fails every time.",
        ),
        Cause(
            "NaN or stale data reached routing or sampling.",
            "Run the scenario, which checks every exchanged row. If this is the cause, the same "
            "request passes when it is sent alone.",
        ),
    ),
    Kind.CUBLAS_FAILURE: (
        _EARLIER,
        Cause(
            "cuBLAS could not get its workspace.",
            "Lower the engine's memory fraction by 0.05, and see if the failure stops.",
        ),
        Cause(
            "The cuBLAS that is loaded does not match torch, or does not take this call.",
            "Make the same call in a new process, and see if it fails there too.",
        ),
    ),
    Kind.TMA_DESCRIPTOR: (
        Cause(
            "A size or stride overflowed on a long context.",
            "Halve the context or the prefill chunk. If this is the cause, only lengths above a "
            "fixed limit fail.",
        ),
        Cause(
            "The tensor is empty or misaligned.",
            "Print its shape, strides and address, and see if it fails only on an idle rank or "
            "at an odd size.",
        ),
        _EARLIER,
    ),
    Kind.GRAPH_CAPTURE: (
        Cause(
            "The captured code waits for the GPU: `.item()`, or DeepEP's normal dispatch.",
            "Run eagerly with `torch.cuda.set_sync_debug_mode('error')`, which names the call.",
        ),
        Cause(
            "A library compiles, allocates or connects at its first use, inside the capture.",
            "Run each batch size once before capturing, and see if the failure stops.",
        ),
    ),
    Kind.DP_BATCH_MISMATCH: (
        _BAD_PADDING,
        Cause(
            "The ranks chose different graph sizes or modes.",
            "Turn off CUDA graphs and speculative decoding, and see if the failure stops.",
        ),
    ),
    Kind.OUT_OF_MEMORY: (
        Cause(
            "Too little is left beside weights and KV cache for activations, graphs and buffers.",
            "Lower the memory fraction or the prefill chunk. If this is the cause, all ranks "
            "were about equally full.",
        ),
        Cause(
            "Skewed routing sent one rank far more tokens than the others.",
            "Run the scenario with `workload.routing` set to `hot_rank`, and see if only that "
            "rank fails.",
        ),
        Cause(
            "Another process holds memory on the GPU.",
            "Run `nvidia-smi` before the start, and see if the GPU is empty.",
        ),
    ),
    Kind.HARDWARE: (
        Cause(
            "The GPU, its NVLink or its slot is faulty.",
            "Drain the node and run `dcgmi diag -r 3`. If this is the cause, the error returns "
            "after a reset.",
        ),
        Cause(
            "An NVLink peer, the driver or the fabric manager failed, and this GPU saw it.",
            "Compare `dmesg -T` across the NVLink domain, and see which part has the earliest "
            "error.",
        ),
    ),
    Kind.PROCESS_DIED: (
        Cause(
            "The process failed by itself, and only its supervisor's summary is here.",
            "Triage that worker's own log. For a native crash, set PYTHONFAULTHANDLER=1.",
        ),
        Cause(
            "The kernel killed it for lack of host memory.",
            "Look for `oom-kill` in `dmesg`, or OOMKilled in the pod's status.",
        ),
        Cause(
            "A liveness probe, an eviction or the scheduler ended it.",
            "Read the pod's events, or `sacct` for the job.",
        ),
    ),
    Kind.WRONG_RESULT: (
        Cause(
            "The exchange delivered stale or altered rows.",
            "Run the scenario, which compares every received byte and names the sender.",
        ),
        Cause(
            "A kernel overflows or rounds too much in this precision.",
            "Run the same input in BF16 on one GPU. If this is the cause, the error is the same "
            "on every run.",
        ),
        _BAD_GPU,
    ),
    Kind.UNKNOWN: (
        Cause(
            "The program or its settings have an error that is unrelated to communication.",
            "Run the same model on one rank, or with no expert parallelism, and see if it fails "
            "there too.",
        ),
        _DEAD,
    ),
}
_BY_SIGNATURE = {
    "ep_kernel_timeout": (
        Cause(
            "The RDMA path of an awaited rank loses writes: its NIC, or the GPU-to-NIC mapping.",
            _PATH.experiment,
        ),
        _LATE,
        _DEAD,
        _DIVERGED,
    ),
    "kernel_library_assertion": (
        Cause(
            "The kernel got a layout, a scale format or a value that its condition forbids.",
            "Read the condition in that source file, and print those inputs at the call.",
        ),
        Cause(
            "This version of the kernel library does not fit the engine or the GPU.",
            "Install the version that the engine pins, or choose another kernel.",
        ),
    ),
    "launch_refused": (
        Cause(
            "The kernel was not built for this GPU or this driver.",
            "Compare `torch.cuda.get_device_capability()` with the build's architectures.",
        ),
        Cause(
            "The launch asks for no blocks, or for more SMs or shared memory than are free.",
            "Change the batch size or the SM count, turn off MPS and MIG, and see if the failure "
            "stops.",
        ),
    ),
    "host_memory": (
        Cause(
            "The container's limit is too low for loading, pinned buffers or offloading.",
            "Watch the cgroup's `memory.current`, and see if it peaks at the same point of every "
            "start.",
        ),
        Cause(
            "A process leaks host memory.",
            "Watch each process's RSS under steady load, and see if one keeps growing.",
        ),
    ),
}


def likely_causes(first: LogEvent, phase: Phase, crosses_nodes: bool) -> list[Cause]:
    if first.kind is Kind.EP_ASSERTION and (condition := failed_condition(first.message)):
        return [condition.cause]
    if first.kind is Kind.STALL and phase is Phase.INIT:
        return [_LATE, _NEVER_STARTED, _UNREACHABLE, _DEAD]
    causes = _BY_SIGNATURE.get(first.signature.name) or _BY_KIND[first.kind]
    if first.signature.name == "ep_kernel_timeout" and not crosses_nodes:
        causes = _BY_KIND[first.kind]
    is_starting = phase in (Phase.INIT, Phase.WARMUP, Phase.GRAPH_CAPTURE)
    return [cause for cause in causes if not (is_starting and cause in _NEED_REQUESTS)]
