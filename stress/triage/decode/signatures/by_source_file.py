"""Errors that no other row knows, classified by their format and the source file in them.

A library has hundreds of errors and rewords them often, but it prints them all in one format (its
frame), and an error from its start-up code is a start-up error. Each library's rows go from the
harmless to the catch-all.

None of these rows may give a kind that ends a live run, since a format is not proof enough.
"""

from stress.kinds import FailureKind as Kind
from stress.kinds import Phase
from stress.triage.decode.signatures.model import LogSignature as Signature
from stress.triage.decode.signatures.model import MessageRole as Role


def _start(
    name: str, cues: tuple[str, ...], needs: str = "", unless: str = "", role: Role = Role.FRAMED
) -> Signature:
    return Signature(name, Kind.TRANSPORT_INIT, role, cues, needs, unless, Phase.INIT)


def _traffic(name: str, cues: tuple[str, ...], needs: str = "", unless: str = "") -> Signature:
    # An error in moving data is as often the other end's death as the path's fault.
    return Signature(name, Kind.NETWORK_ERROR, Role.PEER_LOST, cues, needs, unless)


def _harmless(name: str, cues: tuple[str, ...], needs: str) -> Signature:
    return Signature(name, Kind.TRANSPORT_INIT, Role.HINT, cues, needs)


_FAILED = r"""fail | error | could ?n[o']t | cannot | can't | unable | invalid | mismatch
    | timed ?out | exception | insufficient | requires | not (?:supported|found|available)"""
_GOES_ON = r"""ignor(?:ed|ing) | fall(?:ing|s)? back | defaulting | setting to | skipping | retrying
    | disabling (?!.{0,30} failed) | continu(?:e|ing) | non-fatal | assuming | deprecated
    | may (?:be limited|impact)"""
_TEARDOWN = r"destroy | dereg | dealloc | reclaim | cleanup | finaliz | unlink | close_?(?:f|dev)"

# `host:pid:tid [gpu] file:line NCCL WARN text`. NCCL has no level above WARN, and nearly every WARN
# comes just before an error is returned. A plugin puts its function in place of the file.
_NCCL = ("NCCL WARN",)
_NCCL_AT = r"(?:\.(?:cc|cu|h|cpp|c))? : \d{1,5} (?:\(\w{1,60}\))? nccl warn"
_NCCL_MISUSED = r"already been destroyed | corrupted comm object | attempt to use communicator"
_NCCL_START = rf"""(?:init | bootstrap | mnnvl | transport | net | net_ib | net_socket | coll_net
    | nvls | p2p | shm | topo | xml | paths | search | connect | rings | \w{{0,8}}wrap | shmutils
    | ipcsocket | alloc | allocator | proxy | channel | dev_runtime | gin\w{{0,20}}) {_NCCL_AT}"""
# The words are for PyTorch's copy of a warning, which has no file.
_NCCL_CALL = rf"""(?:enqueue|argcheck|group|collectives|strongstream|sched|ce_coll|manager)
      {_NCCL_AT}
    | not a valid pointer | argument is null | invalid (?:root | type | reduction) | allocated on
    | no algorithm | not in a group | {_NCCL_MISUSED}"""
_NCCL_CONNECTS = r"(?:operation =? | failed \() (?:connect | setup)"
_NCCL_TRAFFIC = r"""post_(?:send|recv) | poll_cq | completion | cqe | cq (?:read|err) | fi_cq_read
    | nccl warn .{0,40} (?:isend | irecv | iflush | socketprogress | progressing | proxy progress)
    | call to (?:recv|send|read|write) | could not receive | resiliency | net_ib/p2p | (?<!\w) ras/
    | commprogress | unable to (?:post|send|receive) | connection (?:closed|reset)"""
_OFI_FALLS_BACK = r"""net/ofi (?:failed to initialize | unable to find a protocol | only efa
    | aws-ofi-nccl init | gdrcopy | cuda flush | no eligible)"""
_NCCL_GOES_ON = rf"""{_GOES_ON} | {_TEARDOWN} | {_OFI_FALLS_BACK} | async event | event type
    | gid table | plugin (?:load|name) | libibverbs | dlvsym | thread\] accept failed | wrong magic
    | optimal provider | operation close from | receive type .{{0,40}} res=3
    | unable to (?:open device | query port) | real path | nccl warn warning | unknown value
    | userbuff | find cuda library | incoming cpu | maximum retry reached"""
_OFI = ("NET/OFI",)

# `file:line: non-zero status: N text`, the same with `NULL value` or `error status`, and
# `file:function:line: text`. Its `WARN:` lines go to standard output, and the program goes on.
_NVSHMEM = ("src/host/", "src/device/", "src/modules/", "src/comm/transports/")
_NVSHMEM_ERROR = r"""\.(?:cpp|cu|c|h|hpp) (?: :[a-z_]\w{1,80} :\d{1,5}:
    | :\d{1,5}: (?:non-zero status | error status | null value) | :\d{1,5} \] nvml failed )"""
_NVSHMEM_START = r"src/(?:(?:host|device)/(?:init|topo|team|mem|transport|bootstrap)|modules|comm)/"
_NVSHMEM_TRAFFIC = r"progress | poll_cq | proxy | quiet | _(?:rma|amo|put_signal) :"

# `[file:line] text` in an exception, or `[enforce fail at file:line] condition`.
_GLOO = ("gloo/transport/", "gloo/rendezvous/", "gloo/common/", "gloo/context.cc", "gloo/mpi/")
_GLOO_ERROR = r"gloo/ [\w/]{1,60} \.(?:cc|h) : \d{1,5} \]"
_GLOO_START = r"""(?:device|context|listener|socket|address|helpers|store|linux|debug_logger)
      \.(?:cc|h) :
    | \d\] .{0,30} (?:connect (?!ion) | bind | listen | ss_family | family | handshake)"""

# `[time] [host:pid:tid] file:line UCX ERROR text`, and `[host:pid:n:tid] file:line Fatal: text`.
_UCX = ("UCX ERROR", "Fatal:")
_UCX_LEVEL = r"\.(?:c|cc|h|inl) : \d{1,5} (?:ucx error | fatal:)"
_UCX_START = rf"""(?:_context | _md | _iface | _device | _dv | _devx | _listener | _mm | _posix
    | _sysv | _verbs | _cm | _cache | _rkey | ib_mlx5 | select | wireup | address | sys | parser
    | module | mpool | gdaki) {_UCX_LEVEL} | (?:connect|bind|listen) \(fd"""
_UCX_LOST = r"timeout | timed out | reset by | unhandled | completion | flush"

# `libfabric:pid:time::provider:subsystem:function():line<warn> text`. Probing prints many.
_FABRIC = ("libfabric:",)

# `Emmdd time thread file:line] text`, as Mooncake and NIXL log through glog and Abseil.
_GLOG_ERROR = r"(?:[ef] \d{6,10} :\d\d:\d\d \. \d{1,24} | ^ [ef] \d{4})"
_KV = (
    *("rdma_context.cpp", "rdma_endpoint.cpp", "_transport.cpp", "worker_pool.cpp", "topology.cpp"),
    *("transfer_metadata", "transfer_engine", "nixl_agent.cpp", "nixl_plugin_manager.cpp"),
    *("master_client.cpp", "store_py.cpp", "transfer_task.cpp", "real_client.cpp"),
    *(
        "nixl_listener.cpp",
        "ucx_backend.cpp",
        "ucx_utils.cpp",
        "libfabric_backend",
        "libfabric_rail",
    ),
)
_KV_START = r"""rdma_context | topology | plugin_manager | regist | creat | init | install | listen
    | bind | modify qp | no (?:available|matched) | not found | open | mount"""

# fmt: off
# Tried before the row for any CUDA error, which has no kind.
CUDA_CALLS = (
    _start("start_cuda_call", ("NCCL WARN Cuda failure", "] cuda failed with"),
           rf"{_NCCL_START} | {_NVSHMEM_START}", _TEARDOWN, Role.RELAY),
    _start("start_cuda_call", ("CUDA runtime exception (", "CUDA driver exception ("),
           r"csrc/(?:kernels/backend/ | utils/shared_memory)", role=Role.RELAY),
    _start("start_cuda_call", ("error encountered at: file=",), r"hybrid_ep/allocator/",
           role=Role.RELAY),
)

ROWS = (
    Signature("nccl_call", Kind.UNKNOWN, Role.FRAMED, _NCCL, _NCCL_MISUSED),
    _harmless("nccl_notice", _NCCL, _NCCL_GOES_ON),
    _start("nccl_connect", _NCCL, rf"{_NCCL_CONNECTS} .{{0,40}} (?:res=|retcode) 6",
           role=Role.PEER_LOST),
    _start("nccl_connect", _NCCL, _NCCL_CONNECTS),
    _traffic("nccl_traffic", _NCCL, _NCCL_TRAFFIC),
    Signature("nccl_call", Kind.UNKNOWN, Role.FRAMED, _NCCL, _NCCL_CALL),
    _start("ofi_start", _OFI, rf"warn .{{0,80}} net/ofi .{{0,200}} (?:{_FAILED})", _NCCL_GOES_ON),
    _start("nccl_start", _NCCL, _NCCL_AT, r"net/ofi"),
    _start("transport_warning", _NCCL, rf"net/ofi | {_FAILED}", role=Role.WARNING),
    # NCCL logs each caller that an error returns through. These are the callers that connect.
    _start("nccl_connect", ("NCCL INFO bootstrap.cc:", "NCCL INFO transport.cc:", "[Async thread]"),
           r"nccl info .{1,80} -> [1-6]", role=Role.WARNING),
    # PyTorch repeats NCCL's last warning without its frame.
    _start("verbs_call", ("Call to ibv_", "Call to mlx5dv_"), "failed",
           rf"nccl info | {_NCCL_TRAFFIC} | {_NCCL_GOES_ON}"),

    _harmless("nvshmem_notice", _NVSHMEM,
              rf"(?:{_NVSHMEM_ERROR}) .{{0,200}} (?:{_GOES_ON} | {_TEARDOWN} | not implemented)"),
    # The bootstrap's debugging lines have the frame of its errors.
    _harmless("nvshmem_notice", _NVSHMEM,
              rf"^ (?!.{{0,600}} (?:{_FAILED} | status | null | exceeded)) .{{0,300}} /bootstrap/"),
    _traffic("nvshmem_traffic", _NVSHMEM,
             rf"(?:{_NVSHMEM_TRAFFIC}) .{{0,60}} \d: (?!\d)",
             r"nvshmem info | : (?:warning|note):"),
    _start("nvshmem_start", _NVSHMEM, rf"{_NVSHMEM_START} [\w/]{{1,80}} (?:{_NVSHMEM_ERROR})",
           r"nvshmem info"),
    Signature("nvshmem_call", Kind.UNKNOWN, Role.FRAMED, _NVSHMEM, _NVSHMEM_ERROR, "nvshmem info"),
    _start("transport_warning", ("WARN: IB:",), _FAILED, role=Role.WARNING),

    _harmless("gloo_notice", _GLOO, r"willretry=1 | \d\] (?:warn|info|debug)"),
    _start("gloo_start", _GLOO, rf"(?={_GLOO_ERROR}) .{{0,80}}? (?:{_GLOO_START})"),
    _traffic("gloo_traffic", _GLOO, _GLOO_ERROR),

    # c10d logs each address that it tries as a warning, and an error only when it gives up.
    _start("store_start", ("[c10d]",), r"\[e [\d:.]{0,40} (?:socket|tcpstore\w{0,20})\.cpp",
           r"retrying"),
    _start("store_start", ("DistNetworkError:", "DistStoreError:", "api.Rendezvous"),
           r"error:", r"closederror | gracefulexit"),
    _start("mpi_start", ("error occurred in MPI_Init", "MPI_INIT failed", "error in PMPI_Init",
                         "ORTE was unable to reliably start", "reach each other for MPI")),

    _start("ucx_start", _UCX, _UCX_START, _UCX_LOST),
    Signature("ucx", Kind.NETWORK_ERROR, Role.LINK, _UCX, rf"ucx error | {_UCX_LEVEL}"),
    _harmless("ucx_notice", ("UCX WARN",), r"not available | failed to"),

    _traffic("fabric_traffic", _FABRIC, r":(?:cq|ep_data|eq): .{0,80} <warn> .{0,80} (?:err|fail)"),
    _start("transport_warning", _FABRIC, rf"<warn> .{{0,120}} (?:{_FAILED})",
           rf":core: | hmem | {_GOES_ON}", Role.WARNING),

    _start("kv_start", _KV, rf"{_GLOG_ERROR} .{{0,120}} (?:{_KV_START})", _TEARDOWN),
    _traffic("kv_traffic", _KV, rf"{_GLOG_ERROR} \w{{1,40}} \.cpp", _TEARDOWN),

    # A failed check, or any other line at glog's fatal level, is followed by `abort`.
    Signature("fatal_check", Kind.UNKNOWN, Role.CRASH, ("] Check failed:", ": F tensorflow/"),
              r"f \d{3,10} :\d\d:\d\d | :f tensorflow/"),
    Signature("c_assertion", Kind.UNKNOWN, Role.CRASH, ("Assertion `",),
              r"\.(?:c|cc|cpp|cu|h|hpp) :\d{1,6}: .{0,600} assertion` .{0,600} failed"),
    # What is left of a failed comparison when its first words are cut off.
    Signature("fatal_check", Kind.UNKNOWN, Role.STRAY, (" vs. ",),
              r"[=<>] .{0,200} \(\d{1,20} vs\. \d{1,20}\) :", r"(?:error|exception):"),
    # TensorRT-LLM words any exception at start-up so. The traceback below it may say more.
    Signature("executor_failed", Kind.UNKNOWN, Role.STRAY,
              ("Failed to initialize executor on rank",), phase=Phase.INIT),
    # Any other program's error level. An exception on such a line is read with its traceback.
    Signature("logged_error", Kind.UNKNOWN, Role.WARNING, ("] [E] ", "[ERROR]"),
              r"\] \[e\] | \[error\]",
              rf"(?:error|exception): | what\(\) | traceback | file\" | {_GOES_ON}"),
)
# fmt: on
