"""Classifies a Python exception that no signature matches, by its type and its traceback."""

import re
from dataclasses import replace

from stress.kinds import FailureKind as Kind
from stress.kinds import Phase
from stress.triage.decode.matching import match
from stress.triage.decode.signatures.model import LogSignature
from stress.triage.decode.signatures.model import MessageRole as Role
from stress.triage.decode.tracebacks import EXCEPTION, MAX_TRACEBACK_LINES, Traceback
from stress.triage.read.line_windows import LogWindow
from stress.triage.read.lines import LogLine

CUES = ("Error:", "Exception:", "what():", "AssertionError", "Traceback (most recent")

UNCAUGHT = LogSignature("uncaught_exception", Kind.UNKNOWN, Role.CRASH, ())
STRAY = LogSignature("exception", Kind.UNKNOWN, Role.STRAY, ())
CUT_TRACEBACK = LogSignature("exception", Kind.UNKNOWN, Role.STRAY, ("Traceback",))
_REQUEST_FAILED = LogSignature("request_exception", Kind.UNKNOWN, Role.STRAY, ())
_DEEPEP_ASSERTION = LogSignature("ep_python_assertion", Kind.EP_ASSERTION, Role.FAULT, ())
_DP_SHAPES = LogSignature("dp_shapes", Kind.DP_BATCH_MISMATCH, Role.FAULT, ())
_RESULT_CHECK = LogSignature("result_check", Kind.WRONG_RESULT, Role.FAULT, ())
_HOST_MEMORY = LogSignature("host_memory", Kind.OUT_OF_MEMORY, Role.FAULT, ())
_TRANSPORT_START = LogSignature(
    "start_exception", Kind.TRANSPORT_INIT, Role.CRASH, (), phase=Phase.INIT
)
_WARMUP_TIMEOUT = LogSignature("warmup_timeout", Kind.STALL, Role.AFTERMATH, (), phase=Phase.WARMUP)
_CHILD_DIED = LogSignature("aborted", Kind.PROCESS_DIED, Role.AFTERMATH, ())
SECONDARY = LogSignature("secondary_exception", Kind.UNKNOWN, Role.AFTERMATH, ())

# Patterns that few lines reach are left for `re` to compile, which keeps the start fast.

# Exceptions that other processes raise after one has failed.
_FOLLOW_UP = (
    r"Cancelled|Timeout|EOF|Connect|BrokenPipe|ZMQ|Protocol|Disconnected|Payload|HTTP|URLError"
    r"|MaxRetry|InternalServer|APIError|EngineGenerate|TransferEncoding|ProcessLookup"
    r"|ProcessRaised|RayTaskError"
)
_FOLLOW_UP_TEXT = (
    r"RuntimeError: (?:cancelled|Event loop|Executor failed|Worker failed|reentrant call)"
    r"|\w{1,40}: (?:Server (?:process|failed to start|is not ready)|Initialization failed|res=<)"
)
_AWAITS_A_CHILD = (
    r"distribute\w{0,2}/launch\.py|accelerate/commands/|multiprocessing/connection\.py:_recv"
)
_WARMS_UP = r":_(?:wait_and|execute_server)_warmup"
_ENDS_A_WORKER = (
    r"(?m):(?:run_scheduler_process|run_engine_core|worker_busy_loop|worker_main|forward_thread_func"
    r"|_bootstrap|_wrap|<module>|execute_method|_run_worker_process|run_mp_engine|execute_model)$"
)
_ONE_REQUEST = r"starlette|fastapi|serving_\w{1,30}\.py|openai_api/adapter"
_HARMLESS = r"resource_tracker\.py:main|logging/__init__\.py:emit"
NO_FAILURE = r"Interrupt|SystemExit|Exception ignored|Logging error"
_DP_CODE = (
    r"dp_attention\.py|dp_utils\.py|dp_attn_mixin\.py|:\w*(?:_dp_|across_dp|mlp_sync)"
    r"|:(?:all_gatherv|reduce_scatterv|naive_multicast)|forward_context\.py:make"
)
_ABOUT_SIZES = r"(?i)AssertionError|size|shape|length"
# Names that only DeepEP's own `assert` statements have, for a traceback whose path does not tell.
_ASSERTED_BY_DEEPEP = (
    r"\bassert .{0,80}(?:nvshmem_qp_depth|num_qps_per_rank > 0|is_token_in_rank is not None"
    r"|self\.runtime\.is_available\(\)|self\.explicitly_destroy|self\.num_allocated_qps"
    r"|num_max_dispatch_tokens_per_rank <= \d)"
)
_EP_PACKAGE = (
    r"/(?:deep_ep(?:_v25)?|nccl/ep|uccl|nixl_ep|flashinfer/moe_ep)/|/mooncake_ep_buffer\.py"
    r"|/trtllm_(?:moe_)?alltoall\.py"
)
# An engine's `assert` that compares a batch with the size that the DP ranks agreed on.
_ASSERTS_PADDING = (
    r"\bassert (?=.{0,200}(?:==|[<>]))(?!.{0,200} is not None).{0,160}"
    r"(?:num_tokens_padded|tokens_across_dp|global_num_tokens|dp_pad|sizes\[[\w.]{0,30}rank)"
)
_COMPARES_RESULTS = r"calc_diff|\bdiff <|allclose|torch\.equal|isnan|check_x|hash_value"
_MAKES_A_GROUP = (
    r"ncclCommInitRank|init_process_group|new_group|init_distributed_environment|NCCLUtils"
    r"|init_model_parallel_group|initialize_model_parallel|pynccl\.py:__init__|eager_connect"
    r"|deep_ep/\S{1,30}\.py:__init__|_create_c10d_store"
    r"|_verify_param\w{0,10}_across_processes|nn/parallel/distributed\.py:__init__|:init_distrib"
    # PyTorch makes a communicator in its first collective, and these are trainers' first.
    r"|:(?:_broadcast_model|_zero_init_param|_sync_module_states|_distributed_broadcast_coalesced)"
)
_RETURNED_BY_A_CALL = r"NCCL error in\b|NCCL Error 2:|ncclCommInit"
# The innermost frame of an exception that a transport raised as it started.
_STARTS_A_TRANSPORT = (
    r"distributed/(?:elastic/)?rendezvous|:(?:init_process_group|_new_process_group_helper)$"
    r"|:(?:_create_\w{0,10}store|_store_based_barrier|ncclCommInitRank|ncclGetUniqueId)$"
    r"|(?:deep_ep/\S{1,30}|nixl\w{0,10}/_api|transfer_engine|pynccl|all_reduce)\.py:__init__$"
    r"|:(?:open_ipc_memory|open_mnnvl_memory|create_shared_buffer|register_graph_buffers)$"
    r"|nixl\w{0,10}/_api\.py:(?:create_backend|register_memory|add_remote_agent)$"
    r"|transfer_engine\.py:(?:initialize|\w{0,10}register)$|_symmetric_memory/\S{1,30}:rendezvous$"
)
_PROGRAMMING_ERROR = r"(?:Import|ModuleNotFound|Attribute|Type|Name|Key|Index)Error"
_QUOTED = re.compile(r"(?a)(?<![\w.])(?:[\w.]{1,100}Error|[\w.]{0,100}Exception): \S")
_AFTER_A_PREFIX = re.compile(r"[\]|:>\d] {1,4}(?=[\w.]{1,100}(?:Error|Exception): )")
AMBIGUOUS = (
    *("nccl_system", "nccl_error", "nccl_cuda_error"),
    *("unreachable", "peer_reset", "store_lost", "peer_closed", "gloo_traffic"),
)


def is_exception(line: LogLine) -> bool:
    return bool(EXCEPTION.match(line.body)) or line.body.startswith("what():")


def behind_a_prefix(line: LogLine) -> LogLine | None:
    """The line without an unknown prefix, if what follows that prefix looks like an exception."""
    found = _AFTER_A_PREFIX.search(line.body, 0, 300)
    return replace(line, body=line.body[found.end() :]) if found else None


def quoted_at(line: LogLine) -> int | None:
    """Where a sentence or a title quotes an exception."""
    found = None if line.logged else _QUOTED.search(line.text)
    return found.start() if found else None


def classify(line: LogLine, traceback: Traceback) -> LogSignature | None:
    """A signature for an exception that matches no row, or None if the process carried on."""
    name = found[1] if (found := EXCEPTION.match(line.body)) else ""
    stack = "\n".join(traceback.frames)
    if re.search(_HARMLESS, stack):
        return None
    if line.quiet or traceback.ignored or (traceback.header and traceback.header.quiet):
        return None
    if not name:
        return UNCAUGHT
    if name in ("Error", "Exception") and not stack:
        return None
    if stack and traceback.frames[0].endswith("multiprocessing/spawn.py:join"):
        return SECONDARY  # the child's own traceback is its message
    if name != "AssertionError" and _starts_a_transport(line, traceback):
        return _TRANSPORT_START
    if name.endswith(("CalledProcessError", "EOFError")) and re.search(_AWAITS_A_CHILD, stack):
        return _CHILD_DIED
    if "Timeout" in name and "Connect" not in name and re.search(_WARMS_UP, stack):
        return _WARMUP_TIMEOUT
    if re.search(_FOLLOW_UP, name) or re.match(_FOLLOW_UP_TEXT, line.body):
        return (
            SECONDARY if (stack or not line.logged) and not re.search(_ONE_REQUEST, stack) else None
        )
    if name == "MemoryError":
        return _HOST_MEMORY
    if name == "AssertionError":
        innermost = traceback.frames[0] if traceback.frames else ""
        if is_deepep_code(innermost, traceback.statement):
            return _DEEPEP_ASSERTION
        if re.search(_ASSERTS_PADDING, traceback.statement):
            return _DP_SHAPES
        if "test" in innermost and re.search(_COMPARES_RESULTS, traceback.statement):
            return _RESULT_CHECK
    own = [frame for frame in traceback.frames if "/torch/" not in frame][:2]
    about_sizes = re.search(_ABOUT_SIZES, line.body) and not re.match(_PROGRAMMING_ERROR, line.body)
    if about_sizes and re.search(_DP_CODE, "\n".join(own)):
        return _DP_SHAPES
    if re.search(_ENDS_A_WORKER, stack) or line.rank is not None:
        return UNCAUGHT
    return _REQUEST_FAILED if re.search(_ONE_REQUEST, stack) else STRAY


def is_deepep_code(path: str, statement: str) -> bool:
    """Whether a failed `assert` is an EP library's. Either argument may be empty."""
    return bool(re.search(_EP_PACKAGE, f"/{path}") or re.search(_ASSERTED_BY_DEEPEP, statement))


def with_statement(line: LogLine, signature: LogSignature, traceback: Traceback) -> LogLine:
    """Adds the source line to a failed `assert` that has no message, if it was classified by it."""
    _, keyword, condition = traceback.statement.rpartition("assert ")
    if (
        signature not in (_DEEPEP_ASSERTION, _DP_SHAPES)
        or not keyword
        or not line.body.rstrip().endswith("Error")
    ):
        return line
    said = f": {keyword}{condition.strip()}"
    return replace(line, text=line.text.rstrip() + said, body=line.body.rstrip() + said)


def truncated_traceback(window: LogWindow, index: int) -> LogSignature | None:
    """A signature for the traceback at `index`, whose exception is missing, if it is a failure."""
    lines = [window[at] for at in range(max(index - 2, 0), min(index + 100, len(window)))]
    text = "\n".join(line.body for line in lines)
    # A sentence may quote the header too, but a log may also be cut just below it.
    is_real = 'File "' in text or window[index].logged
    if window[index].quiet or not is_real or re.search(NO_FAILURE, text):
        return None
    return (
        CUT_TRACEBACK
        if "hit an exception" in window[index].body and _has_no_known_cause(lines)
        else SECONDARY
    )


def ends_behind_a_prefix(window: LogWindow, index: int) -> bool:
    """Whether the traceback at `index` has its exception, but behind a prefix that is unknown."""
    for at in range(index + 1, min(index + MAX_TRACEBACK_LINES, len(window))):
        line = window[at]
        if "Traceback (most" in line.body:
            break
        if line.writer in (window[index].writer, "") and behind_a_prefix(line):
            return True
    return False


def _has_no_known_cause(lines: list[LogLine]) -> bool:
    """Whether none of the lines is a known cause. In a damaged traceback one may pass as prose."""
    found = (match(line.text) for line in lines)
    return all(known is None or known.role in (Role.AFTERMATH, Role.HINT) for known in found)


def in_context(signature: LogSignature, line: LogLine, traceback: Traceback) -> LogSignature:
    """Makes a network error `transport_init` if it was raised while a group was being created."""
    texts = (line.body, *traceback.frames)
    ambiguous = signature.name in AMBIGUOUS
    if signature.name == "cuda_error":
        if _starts_a_transport(line, traceback):
            return replace(signature, kind=Kind.TRANSPORT_INIT, phase=Phase.INIT)
        ambiguous = "NCCL error" in line.body
    # A call only enqueues its transfers, so a system error that it returns is from connecting.
    returned = signature.name == "nccl_system" and re.search(_RETURNED_BY_A_CALL, line.body)
    if not (returned or (ambiguous and any(re.search(_MAKES_A_GROUP, t) for t in texts))):
        return signature
    # Now that its place is known, NCCL's bare code is a better cause than the crash after it.
    role = Role.FRAMED if signature.role is Role.AFTERMATH else signature.role
    return replace(signature, kind=Kind.TRANSPORT_INIT, phase=Phase.INIT, role=role)


def _starts_a_transport(line: LogLine, traceback: Traceback) -> bool:
    innermost = traceback.frames[0] if traceback.frames else ""
    return bool(re.search(_STARTS_A_TRANSPORT, innermost)) and not re.match(
        _PROGRAMMING_ERROR, line.body
    )
