"""What one stack says of its process: whether it waits, for what, and in which phase."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from stress.analysis.stacks_text import Frame, ProcessSample
from stress.kinds import Phase, Word


class Activity(Word):
    COLLECTIVE = "collective"
    # It waits for its GPU, whose kernels may in turn wait for other ranks.
    DEVICE = "device"
    # A vLLM engine core waits for its workers' answer.
    WORKERS = "workers"
    IDLE = "idle"
    COMPILING = "compiling"
    OWN_CODE = "own_code"
    STOPPED = "stopped"
    ENDED = "ended"
    UNSEEN = "unseen"


@dataclass(frozen=True)
class Place:
    """Two ranks in the same call have equal places, though one came by a dummy batch."""

    activity: Activity
    call: str = ""
    """The innermost function."""
    caller: str = ""
    """For a collective, the first function outside the communication layers."""
    phase: Phase = Phase.UNKNOWN
    frames: tuple[Frame, ...] = field(default=(), compare=False)

    @property
    def is_wait(self) -> bool:
        return self.activity in (Activity.COLLECTIVE, Activity.DEVICE, Activity.WORKERS)

    def is_inside(self, functions: re.Pattern[str]) -> bool:
        return any(functions.fullmatch(frame.name) for frame in self.frames)


# vLLM's engine cores agree here, after a step's forward pass, on whether to go on.
STEP_END_SYNC = re.compile(r"_has_global_unfinished_reqs|sync_dp_state|has_unfinished_dp")
# The first collective of a forward pass, in which the DP ranks exchange their batch sizes.
BATCH_SYNC = re.compile(
    r"_run_ar|coordinate_batch_across_dp|sync_cudagraph_and_dp_padding|num_tokens_across_dp"
    r"|(maybe_)?prepare_(mlp_sync|dp_attn)_batch(_raw)?"
)
# An idle SGLang scheduler does not sleep: it goes round these, with a broadcast each time.
REQUEST_LOOP = re.compile(r"recv_requests|on_idle|self_check_during_idle|maybe_sleep\w*")
RUNS_A_BATCH = re.compile(r"run_batch|process_batch_result|process_input_requests")
TENSOR_PARALLEL = re.compile(r"tensor_model_parallel_\w+")

_FORWARD = re.compile(r"execute_model|execute_dummy_batch|forward_batch_generation")
_COLLECTIVE = re.compile(
    r"all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|all2all|^broadcast|barrier"
    r"|_p2p_|point_to_point|^(send|recv)_(object|tensor_dict)",
    re.IGNORECASE,
)
_LIBRARY = re.compile(
    r"distributed_c10d|_functional_collectives|distributed/rendezvous|pynccl|all_?reduce|all2all"
    r"|alltoall|(^|/)(deep_ep\w*|hybrid_ep\w*|nccl_ep|nixl_ep|uccl|pplx\w*|mori|flashinfer/comm)/"
)
_LAYERS = re.compile(r"device_communicators/|parallel_state|communication_op|distributed/utils")
_WRAPPERS = re.compile(r"(^|/)(torch/(_ops|utils/_\w+|distributed/c10d_logger)|contextlib)\.py")
_NATIVE_COLLECTIVE = re.compile(r"gloo::|c10d::|^nccl|deep_ep")
_DEVICE = re.compile(r"_?(stream_|event_)?synchronize|_?replay|_to_list")
_COMPILER = re.compile(r"compile_utils|/jit/|_inductor/|_dynamo/convert|cpp_extension|/compiler/")
_EXCHANGE = re.compile(r"_?(?:low_latency_|internode_)?(dispatch|combine)(?:_[ab]|_core|_into\w+)?")
_MOE = re.compile(r"moe|deep_?ep|all2all|communicator|token_dispatcher")


def place_of(sample: ProcessSample) -> Place:
    stacks = [thread.frames for thread in sample.threads if thread.frames]
    if not stacks:
        return Place(Activity.UNSEEN)
    main = _place(sample.main.frames if sample.main else stacks[0])
    others = [_place(frames) for frames in stacks]
    # Ray's actors, and SGLang's older overlap scheduler, run the model in a thread of its own.
    forward = next((place for place in (main, *others) if place.is_inside(_FORWARD)), None)
    # With asynchronous scheduling, a second thread waits for the GPU while the first looks idle.
    device = next((place for place in others if place.activity is Activity.DEVICE), None)
    return forward or (device if main.activity is Activity.IDLE else None) or main


def _place(stack: Sequence[Frame]) -> Place:
    frames = tuple(frame for frame in stack if not frame.is_native)
    own = [frame for frame in frames if not _WRAPPERS.search(frame.file)]
    if not own:
        return Place(Activity.UNSEEN)
    activity = _activity(own, native=stack[: stack.index(frames[0])])
    if activity is Activity.IDLE:
        return Place(activity, frames=frames)
    caller = ""
    if activity is Activity.COLLECTIVE:
        caller = next((frame.name for frame in own if not _is_communication(frame)), "")
    return Place(activity, own[0].name, caller, _phase(own), frames)


def _activity(frames: Sequence[Frame], native: Sequence[Frame]) -> Activity:
    """Only the innermost frame makes a wait: a rank that hangs just short of one is not in it."""
    inner, names = frames[0], {frame.name for frame in frames}
    if any(_COMPILER.search(frame.file) for frame in frames[:6]) and not _runs_compiled(frames):
        return Activity.COMPILING
    if _COLLECTIVE.search(inner.name) or _LIBRARY.search(inner.file):
        return Activity.COLLECTIVE
    if _EXCHANGE.fullmatch(inner.name) and _MOE.search(inner.file):
        return Activity.COLLECTIVE
    if any(_NATIVE_COLLECTIVE.search(frame.function) for frame in native):
        return Activity.COLLECTIVE
    if _DEVICE.fullmatch(inner.name) or any("libcuda" in frame.file for frame in native):
        return Activity.DEVICE
    if "dequeue" in names and "get_response" in names:
        return Activity.WORKERS
    if {"dequeue", "worker_busy_loop"} <= names and not any(map(_FORWARD.fullmatch, names)):
        return Activity.IDLE
    if "_process_input_queue" in names and "_handle_client_request" not in names:
        return Activity.IDLE
    return Activity.IDLE if any(map(REQUEST_LOOP.fullmatch, names)) else Activity.OWN_CODE


def _runs_compiled(frames: Sequence[Frame]) -> bool:
    """A compiler's files are also on the stack while the code that it made is launched."""
    return not any(re.search("compile|build|load|warmup", frame.name) for frame in frames[:12])


def _is_communication(frame: Frame) -> bool:
    in_layer = _LIBRARY.search(frame.file) or _LAYERS.search(frame.file)
    is_nested = "<locals>" in frame.function or frame.name in ("wrapper", "<listcomp>")
    return bool(in_layer or is_nested or _COLLECTIVE.search(frame.name))


def _phase(frames: Sequence[Frame]) -> Phase:
    for frame in frames:
        if BATCH_SYNC.fullmatch(frame.name) or STEP_END_SYNC.fullmatch(frame.name):
            return Phase.SYNC
        if (found := _EXCHANGE.fullmatch(frame.name)) and _MOE.search(frame.file):
            return Phase(found[1])
    return Phase.UNKNOWN
