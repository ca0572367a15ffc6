"""Timeouts and assertions of the libraries that exchange tokens between experts.

These are DeepEP, HybridEP, NCCL EP, NIXL-EP, UCCL-EP, the one-sided all-to-all of FlashInfer and
TensorRT-LLM, and DeepGEMM's fused MoE. Their transports' errors are in `transport.py`.
"""

from stress.kinds import FailureKind as Kind
from stress.kinds import Phase
from stress.triage.decode.signatures.model import LogSignature as Signature
from stress.triage.decode.signatures.model import MessageRole as Role

KERNEL_TIMEOUT = "ep_kernel_timeout"

# The same macros exist in DeepGEMM and FlashMLA, whose assertions are not about the exchange.
_OTHER_KERNELS = (
    r"(?:deep_?gemm | flash_?mla | flashinfer | cutlass | jit_kernels | apis/ | utils/layout\.hpp)"
    r"(?! [\w./-]{0,80} /deep_?ep)"
)
_OWN_SOURCE = r"""(?:deep_?ep[\w.-]{0,40}/(?:csrc|include) | hybrid_ep | nccl_ep | uccl/ep
    | mooncake[_-]ep | moe_?all_?to_?all | one_sided_alltoall | dispatch_combine)
    [\w./-]{0,120} \.(?:cc|cpp|cu|cuh|h|hpp)"""


def _kernel_timeout(cues: tuple[str, ...], needs: str = "") -> Signature:
    """A line that a kernel prints as it gives up. `ep_timeouts.parse` reads its ranks."""
    return Signature(KERNEL_TIMEOUT, Kind.EP_TIMEOUT, Role.WAIT, cues, needs)


# fmt: off
# Tried before CUDA's rows, since C's `assert` looks the same in every kernel.
C_ASSERTIONS = (
    Signature("ep_c_assertion", Kind.EP_ASSERTION, Role.FAULT, ("Assertion `",),
              needs=rf"(?:{_OWN_SOURCE} :\d | hybridep) .{{0,600}} assertion`"),
)

TIMEOUTS = (
    Signature("ep_host_timeout", Kind.EP_TIMEOUT, Role.WAIT,
              ("DeepEP error: CPU recv timeout", "DeepEP error: timeout",
               "Dispatch CPU wait exception", "CPU side received count"),
              needs=r"deepep error | wait exception", phase=Phase.DISPATCH),
    # DeepEP prints its counters just before it raises its host's timeout, on another stream.
    Signature("ep_host_counters", Kind.EP_TIMEOUT, Role.WARNING, (", num_rdma_recv_tokens:",),
              r"global rank: \d", phase=Phase.DISPATCH),
    _kernel_timeout(
        ("DeepEP timeout", "DeepEP dispatch", "DeepEP combine", "DeepEP RDMA",
         "DeepEP NVLink barrier", "DeepEP Gin", "DeepEP notify", "DeepEP hybrid", "DeepEP PP",
         "DeepEP zcopy", "DeepEP ll dispatch", "DeepEP counted", "DeepEP direct", "DeepEP Engram",
         "NIXL-EP timeout for", "NCCL EP timeout"),
        r"""(?:deepep|nixl-ep|ncclep) timeout
              (?:for (?:nccl (?:gin)?)? (?:dispatch|combine|barrier) | check failed)
            | deepep pp (?:send|recv) timeout
            | deepep [a-z()_-]{5,60} timeout (?:\([a-z]{1,12}\))? [,:]
              (?:channel|tag|rank|scale|rdma|nvl|src_rank|peer)
            | deepep (?:dispatch|combine) (?:nvl|rdma|forwarder) [a-z()]{0,20} timeout"""),
    _kernel_timeout(("NCCL EP clean barrier timeout",)),
    _kernel_timeout(("Hybrid all_reduce",), r"all_reduce (?:ag|rs|credit) timeout r="),
    # UCCL-EP prints DeepEP's lines, and these.
    _kernel_timeout(("EP sender head-wait timeout", "EP sender window spin timeout",
                     "EP sender coordinator timeout", "EP forwarder RDMA timeout",
                     "EP epoch timeout", "EP NVL full timeout")),
    _kernel_timeout(("timed out waiting for completion flag", "timed out recv_counters from rank",
                     "timed out data from rank", "timed out counter=", "tag wait timed out",
                     "placement vote wait timed out")),
    _kernel_timeout(("timed out waiting for rank",), r"(?:dispatch|combine): rank \d"),
    # DeepGEMM follows each of its lines with a failed assertion.
    _kernel_timeout(("DeepGEMM NVLink barrier timeout", "DeepGEMM grid sync timeout",
                     'and "NVLink barrier timeout"', 'and "Grid sync timeout"')),
    _kernel_timeout(("HYBRID-EP ALLGATHER TIMEOUT",)),
    Signature("ep_other_timeout", Kind.EP_TIMEOUT, Role.WAIT,
              ("Fault detected in EP all2all communication",
               "received timeout signal from GPU thread")),
    # UCCL-EP's kernel goes on waiting for its proxy after this line.
    Signature("ep_proxy_behind", Kind.EP_TIMEOUT, Role.WARNING, ("] stuck waiting, inflight=",)),
)

ASSERTIONS = (
    Signature("ep_capacity", Kind.EP_ASSERTION, Role.FAULT,
              ("exceeds the per-rank buffer capacity", "exceeds num_max_dispatch_tokens_per_rank",
               "exceeds SGLANG_DEEPEP", "token geometry exceeds its fixed workspace",
               "per-rank token budget exceeds", "exceeds max_tokens_per_rank",
               "max_tokens_per_rank exceeds max_num_tokens",
               "ValueError: runtime_max_tokens_per_rank=", "exceeds cap SGLANG_",
               "exceeds the supported maximum number of",
               "Local token count exceeds the runtime capacity"),
              unless=r"^ (?!.{0,600} (?:error|exception)) .{0,300} (?:warn|info)"),
    Signature("ep_capacity", Kind.EP_ASSERTION, Role.FAULT, ("apis/mega.hpp",),
              needs=r"assertion error .{0,300} <= num_max_tokens_per_rank"),
    Signature("ep_host_assertion", Kind.EP_ASSERTION, Role.FAULT,
              ("Failed: Assertion error", "Assertion exception ("),
              unless=rf"{_OTHER_KERNELS} | graph failed: assertion error (?! .{{0,200}} deep_?ep)"),
    Signature("ep_quoted_assertion", Kind.EP_ASSERTION, Role.FAULT,
              ("Assertion error /", "Assertion failed", "Check failed:", "Assertion '"),
              needs=rf"deep_?ep/csrc | {_OWN_SOURCE}", unless=r", condition:"),
    Signature("ep_quoted_assertion", Kind.EP_ASSERTION, Role.FAULT, ("->num_rc_per_pe",),
              needs=r"fail | condition", unless=r", condition:"),
    Signature("ep_python_assertion", Kind.EP_ASSERTION, Role.FAULT,
              ("Unsupported number of EP ranks", "Allocated QPs are not enough",
               "The SM count must be even", "PCIe GPUs only have pairwise NVLink")),
    Signature("ep_configuration", Kind.EP_ASSERTION, Role.FAULT,
              ("[Error] Invalid BufferConfig", "[Error] Invalid HybridEpConfigInstance",
               "[Error] Fuse mode requires", "[Error] Configurer: invalid",
               "[Error] adjust_template: smem", "NCCL EP requires max_num_sms",
               "NCCL EP requires at least", "NCCL EP: num_topk exceeds",
               "NCCL EP: Failed to create group", "[HT GIN] Error: rail team size",
               "[HT GIN] Error: num_qp_per_rank")),
    Signature("ep_configuration", Kind.EP_ASSERTION, Role.FAULT, ("[nccl_ep]",),
              needs=r"\[nccl_ep\] (?!\[) .{0,80} (?:invalid|exceeds|requires|cannot|does not supp)",
              unless=r"; using | ignored"),
    Signature("ep_proxy_check", Kind.EP_ASSERTION, Role.FAULT,
              ("-bit limit (max", "Remote write OOB: addr=", "is smaller than received counter",
               "[ERROR] Local command!", "[ERROR] Intra-node command!"),
              needs=r"error\]"),
    Signature("ep_device_assertion", Kind.EP_ASSERTION, Role.FAULT, ("Assertion failed:",),
              needs=r", condition:", unless=_OTHER_KERNELS),
    Signature("kernel_library_assertion", Kind.DEVICE_ASSERT, Role.FAULT, ("Assertion failed:",),
              needs=r", condition: | failed: [\w./-]{1,300} \.cuh: \d{1,6} ,$"),
    Signature("launch_refused", Kind.LAUNCH_FAILURE, Role.RELAY,
              ("JIT launch failure for", "] kernel launch error:")),
)
# fmt: on
