"""What a Python exception means when its words alone do not say: its frames decide."""

import re
from dataclasses import replace

from stress.kinds import FailureKind as Kind
from stress.kinds import Phase
from stress.triage.frames import EXCEPTION, Traceback
from stress.triage.lines import Line
from stress.triage.pages import Page
from stress.triage.signatures import Role, Signature, match

CUES = ("Error:", "Exception:", "what():", "AssertionError", "Traceback (most recent")

UNCAUGHT = Signature("uncaught_exception", Kind.UNKNOWN, Role.CRASH, ())
STRAY = Signature("exception", Kind.UNKNOWN, Role.STRAY, ())
_OF_A_REQUEST = Signature("request_exception", Kind.UNKNOWN, Role.STRAY, ())
_OF_DEEPEP = Signature("ep_python_assertion", Kind.EP_ASSERTION, Role.FAULT, ())
_OF_DP = Signature("dp_shapes", Kind.DP_BATCH_MISMATCH, Role.FAULT, ())
_OF_A_CHECK = Signature("result_check", Kind.WRONG_RESULT, Role.FAULT, ())
_OF_MEMORY = Signature("host_memory", Kind.OUT_OF_MEMORY, Role.FAULT, ())
_OF_A_START = Signature("start_exception", Kind.TRANSPORT_INIT, Role.CRASH, (), phase=Phase.INIT)
_OF_A_WARMUP = Signature("warmup_timeout", Kind.STALL, Role.AFTERMATH, (), phase=Phase.WARMUP)
_OF_A_CHILD = Signature("aborted", Kind.PROCESS_DIED, Role.AFTERMATH, ())
SECONDARY = Signature("secondary_exception", Kind.UNKNOWN, Role.AFTERMATH, ())

# What is raised in the processes around one that failed.
_ECHO = re.compile(
    r"Cancelled|Timeout|EOF|Connect|BrokenPipe|ZMQ|Protocol|Disconnected|Payload|HTTP|URLError"
    r"|MaxRetry|InternalServer|APIError|EngineGenerate|TransferEncoding|ProcessLookup"
    r"|ProcessRaised|RayTaskError"
)
_ECHO_TEXT = re.compile(
    r"RuntimeError: (?:cancelled|Event loop|Executor failed|Worker failed|reentrant call)"
    r"|\w{1,40}: (?:Server (?:process|failed to start|is not ready)|Initialization failed|res=<)"
)
_AWAITS_A_CHILD = re.compile(
    r"distribute\w{0,2}/launch\.py|accelerate/commands/|multiprocessing/connection\.py:_recv"
)
_WARMS_UP = re.compile(r":_(?:wait_and|execute_server)_warmup")
_ENDS_A_WORKER = re.compile(
    r":(?:run_scheduler_process|run_engine_core|worker_busy_loop|worker_main|forward_thread_func"
    r"|_bootstrap|_wrap|<module>|execute_method|_run_worker_process|run_mp_engine|execute_model)$",
    re.MULTILINE,
)
_ONE_REQUEST = re.compile(r"starlette|fastapi|serving_\w{1,30}\.py|openai_api/adapter")
_HARMLESS = re.compile(r"resource_tracker\.py:main|logging/__init__\.py:emit")
_NO_FAILURE = re.compile(r"Interrupt|SystemExit|Exception ignored|Logging error")
_DP_CODE = re.compile(
    r"dp_attention\.py|dp_utils\.py|dp_attn_mixin\.py|:\w*(?:_dp_|across_dp|mlp_sync)"
    r"|:(?:all_gatherv|reduce_scatterv|naive_multicast)|forward_context\.py:make"
)
_ABOUT_SIZES = re.compile(r"AssertionError|size|shape|length", re.IGNORECASE)
# Names that only DeepEP's own `assert` statements have, for a traceback whose path does not tell.
_ASSERTED_BY_DEEPEP = re.compile(
    r"\bassert .{0,80}(?:nvshmem_qp_depth|num_qps_per_rank > 0|is_token_in_rank is not None"
    r"|self\.runtime\.is_available\(\)|self\.explicitly_destroy|self\.num_allocated_qps)"
)
_COMPARES_RESULTS = re.compile(r"calc_diff|\bdiff <|allclose|torch\.equal|isnan|check_x|hash_value")
_MAKES_A_GROUP = re.compile(
    r"ncclCommInitRank|init_process_group|new_group|init_distributed_environment|NCCLUtils"
    r"|init_model_parallel_group|initialize_model_parallel|pynccl\.py:__init__|eager_connect"
    r"|deep_ep/\S{1,30}\.py:__init__|_create_c10d_store"
    r"|_verify_param\w{0,10}_across_processes|nn/parallel/distributed\.py:__init__|:init_distrib"
    # PyTorch makes a communicator in its first collective, and these are trainers' first.
    r"|:(?:_broadcast_model|_zero_init_param|_sync_module_states|_distributed_broadcast_coalesced)"
)
_RETURNED_BY_A_CALL = re.compile(r"NCCL error in\b|NCCL Error 2:|ncclCommInit")
# The innermost frame of an exception that a transport raised as it started.
_STARTS_A_TRANSPORT = re.compile(
    r"distributed/(?:elastic/)?rendezvous|:(?:init_process_group|_new_process_group_helper)$"
    r"|:(?:_create_\w{0,10}store|_store_based_barrier|ncclCommInitRank|ncclGetUniqueId)$"
    r"|(?:deep_ep/\S{1,30}|nixl\w{0,10}/_api|transfer_engine|pynccl|all_reduce)\.py:__init__$"
    r"|nixl\w{0,10}/_api\.py:(?:create_backend|register_memory|add_remote_agent)$"
    r"|transfer_engine\.py:(?:initialize|\w{0,10}register)$|_symmetric_memory/\S{1,30}:rendezvous$"
)
_A_SLIP = re.compile(r"(?:Import|ModuleNotFound|Attribute|Type|Name|Key|Index)Error")
_QUOTED = re.compile(r"(?a)(?<![\w.])(?:[\w.]{1,100}Error|[\w.]{0,100}Exception): \S")
_AFTER_A_PREFIX = re.compile(r"[\]|:>\d] {1,4}(?=[\w.]{1,100}(?:Error|Exception): )")
AMBIGUOUS = (
    *("nccl_system", "nccl_error", "nccl_cuda_error"),
    *("unreachable", "peer_reset", "store_lost", "peer_closed", "gloo_traffic"),
)


def is_exception(line: Line) -> bool:
    return bool(EXCEPTION.match(line.body)) or line.body.startswith("what():")


def behind_a_prefix(line: Line) -> Line | None:
    """The line as an exception behind a prefix that `lines.py` does not know, if it may be one."""
    found = _AFTER_A_PREFIX.search(line.body, 0, 300)
    return replace(line, body=line.body[found.end() :]) if found else None


def quoted_at(line: Line) -> int | None:
    """Where a sentence or a title quotes an exception."""
    found = None if line.logged else _QUOTED.search(line.text)
    return found.start() if found else None


def classify(line: Line, traceback: Traceback) -> Signature | None:
    """An exception that no signature knows. None if the process carried on."""
    name = found[1] if (found := EXCEPTION.match(line.body)) else ""
    stack = "\n".join(traceback.frames)
    if _HARMLESS.search(stack):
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
        return _OF_A_START
    if name.endswith(("CalledProcessError", "EOFError")) and _AWAITS_A_CHILD.search(stack):
        return _OF_A_CHILD
    if "Timeout" in name and "Connect" not in name and _WARMS_UP.search(stack):
        return _OF_A_WARMUP
    if _ECHO.search(name) or _ECHO_TEXT.match(line.body):
        return SECONDARY if (stack or not line.logged) and not _ONE_REQUEST.search(stack) else None
    if name == "MemoryError":
        return _OF_MEMORY
    if name == "AssertionError":
        innermost = traceback.frames[0] if traceback.frames else ""
        if is_of_deepep(innermost, traceback.statement):
            return _OF_DEEPEP
        if "test" in innermost and _COMPARES_RESULTS.search(traceback.statement):
            return _OF_A_CHECK
    own = [frame for frame in traceback.frames if "/torch/" not in frame][:2]
    about_sizes = _ABOUT_SIZES.search(line.body) and not _A_SLIP.match(line.body)
    if about_sizes and _DP_CODE.search("\n".join(own)):
        return _OF_DP
    if _ENDS_A_WORKER.search(stack) or line.rank is not None:
        return UNCAUGHT
    return _OF_A_REQUEST if _ONE_REQUEST.search(stack) else STRAY


def is_of_deepep(path: str, statement: str) -> bool:
    """Whether a failed `assert` is DeepEP's. Either argument may be empty."""
    return "/deep_ep/" in f"/{path}" or bool(_ASSERTED_BY_DEEPEP.search(statement))


def with_statement(line: Line, signature: Signature, traceback: Traceback) -> Line:
    """DeepEP's bare `assert` has no words, so its source line says what failed."""
    _, keyword, condition = traceback.statement.rpartition("assert ")
    if signature is not _OF_DEEPEP or not keyword or not line.body.rstrip().endswith("Error"):
        return line
    said = f": {keyword}{condition.strip()}"
    return replace(line, text=line.text.rstrip() + said, body=line.body.rstrip() + said)


def cut_off(page: Page, index: int) -> Signature | None:
    """The traceback at `index`, which no exception ends, if it is still that of a failure."""
    lines = [page[at] for at in range(max(index - 2, 0), min(index + 100, len(page)))]
    text = "\n".join(line.body for line in lines)
    if page[index].quiet or 'File "' not in text or _NO_FAILURE.search(text):
        return None
    return STRAY if "hit an exception" in page[index].body and _says_nothing(lines) else SECONDARY


def _says_nothing(lines: list[Line]) -> bool:
    """Whether no known cause is among the lines. A damaged traceback's may read as prose."""
    found = (match(line.text) for line in lines)
    return all(known is None or known.role in (Role.AFTERMATH, Role.HINT) for known in found)


def in_context(signature: Signature, line: Line, traceback: Traceback) -> Signature:
    """A failure to make a group is worded like the failure of one that worked."""
    texts = (line.body, *traceback.frames)
    ambiguous = signature.name in AMBIGUOUS
    if signature.name == "cuda_error":
        if _starts_a_transport(line, traceback):
            return replace(signature, kind=Kind.TRANSPORT_INIT, phase=Phase.INIT)
        ambiguous = "NCCL error" in line.body
    # A call only enqueues its transfers, so a system error that it returns is from connecting.
    returned = signature.name == "nccl_system" and _RETURNED_BY_A_CALL.search(line.body)
    if not (returned or (ambiguous and any(map(_MAKES_A_GROUP.search, texts)))):
        return signature
    # With this much known of it, NCCL's bare code says more than the crash that follows.
    role = Role.FRAMED if signature.role is Role.AFTERMATH else signature.role
    return replace(signature, kind=Kind.TRANSPORT_INIT, phase=Phase.INIT, role=role)


def _starts_a_transport(line: Line, traceback: Traceback) -> bool:
    innermost = traceback.frames[0] if traceback.frames else ""
    return bool(_STARTS_A_TRANSPORT.search(innermost)) and not _A_SLIP.match(line.body)
