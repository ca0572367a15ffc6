"""Messages of DeepEP, NVSHMEM, NCCL, Gloo, UCX and PyTorch's c10d."""

from stress.kinds import FailureKind as Kind
from stress.kinds import Phase
from stress.triage.signatures.model import Role, Signature

# The same macros exist in DeepGEMM and FlashMLA, whose assertions are not about the exchange.
_OTHER_KERNELS = (
    r"(?:deep_?gemm | flash_?mla | flashinfer | cutlass | jit_kernels | apis/)"
    r"(?! [\w./-]{0,80} /deep_?ep)"
)
_OF_A_TRANSPORT = r"gloo | nccl warn | socket[a-z]{0,20}connect | ucx error | read error | writev"
_OF_A_STORE = r"(?<![a-z]) runtimeerror: (?:broken pipe | connection reset)"
_COMPLETION = ("Got completion from peer", "Got completion with error", "Got CQE with error")

# fmt: off
DEEPEP = (
    Signature("ep_host_timeout", Kind.EP_TIMEOUT, Role.WAIT,
              ("DeepEP error: CPU recv timeout", "DeepEP error: timeout",
               "Dispatch CPU wait exception", "CPU side received count"),
              needs=r"deepep error | wait exception", phase=Phase.DISPATCH),
    Signature("ep_kernel_timeout", Kind.EP_TIMEOUT, Role.WAIT,
              ("DeepEP timeout", "DeepEP dispatch", "DeepEP combine", "DeepEP RDMA sender",
               "DeepEP NVLink barrier", "DeepEP Gin barrier", "DeepEP notify", "DeepEP hybrid",
               "DeepEP PP", "DeepEP RDMA receiver", "DeepEP zcopy", "DeepEP ll dispatch",
               "DeepEP counted", "DeepEP direct", "NIXL-EP timeout for"),
              needs=r"""(?:deepep|nixl-ep) timeout
                        (?:for (?:nccl (?:gin)?)? (?:dispatch|combine|barrier) | check failed)
                      | deepep pp (?:send|recv) timeout
                      | deepep [a-z()_-]{5,60} timeout (?:\([a-z]{1,12}\))? ,
                        (?:channel|tag|rank|scale|rdma|nvl|src_rank)
                      | deepep (?:dispatch|combine) (?:nvl|rdma|forwarder)
                        [a-z()]{0,20} timeout"""),
    Signature("ep_other_timeout", Kind.EP_TIMEOUT, Role.WAIT,
              ("HYBRID-EP ALLGATHER TIMEOUT", "Fault detected in EP all2all communication",
               "received timeout signal from GPU thread")),
    Signature("ep_capacity", Kind.EP_ASSERTION, Role.FAULT,
              ("exceeds the per-rank buffer capacity", "exceeds num_max_dispatch_tokens_per_rank",
               "exceeds SGLANG_DEEPEP", "token geometry exceeds its fixed workspace",
               "per-rank token budget exceeds")),
    Signature("ep_host_assertion", Kind.EP_ASSERTION, Role.FAULT,
              ("Failed: Assertion error", "Assertion exception ("), unless=_OTHER_KERNELS),
    Signature("ep_quoted_assertion", Kind.EP_ASSERTION, Role.FAULT, ("Assertion error /",),
              needs=r"deep_?ep/csrc"),
    Signature("ep_python_assertion", Kind.EP_ASSERTION, Role.FAULT,
              ("Unsupported number of EP ranks", "Allocated QPs are not enough",
               "The SM count must be even", "PCIe GPUs only have pairwise NVLink")),
    Signature("ep_device_assertion", Kind.EP_ASSERTION, Role.FAULT, ("Assertion failed:",),
              needs=r", condition:", unless=_OTHER_KERNELS),
    Signature("kernel_library_assertion", Kind.DEVICE_ASSERT, Role.FAULT, ("Assertion failed:",),
              needs=r", condition:"),
)

COLLECTIVES = (
    Signature("size_mismatch", Kind.DP_BATCH_MISMATCH, Role.FAULT,
              ("op.preamble.length <= op.nbytes", "Received data size doesn't match expected size",
               "Detected mismatch between collectives")),
    Signature("nccl_truncated", Kind.DP_BATCH_MISMATCH, Role.FAULT,
              ("collective mismatch error", "message truncated : receiving")),
    Signature("nccl_watchdog", Kind.COLLECTIVE_TIMEOUT, Role.WAIT,
              ("Watchdog caught collective operation timeout", "WorkNCCL(SeqNum"),
              needs=r"caught collective | before timing out | timed out"),
    Signature("nccl_timeout_notice", Kind.COLLECTIVE_TIMEOUT, Role.WAIT,
              ("Timeout at NCCL work", "timeout detected by watchdog at work",
               "NCCL operation timed out", "NCCL timeout in"),
              unless=r"timeout in (?:sec|min|ms|milli)"),
    Signature("nccl_dump_signal", Kind.COLLECTIVE_TIMEOUT, Role.AFTERMATH,
              ("dump signal due to a collective timeout", "flight recorder dump signal from",
               "Some NCCL operations have failed or timed out")),
    Signature("gloo_timeout", Kind.COLLECTIVE_TIMEOUT, Role.WAIT,
              ("ms for recv operation to complete", "ms for send operation to complete",
               "failed to pass monitoredBarrier", "timed out in monitoredBarrier",
               "Application timeout caused pair closure")),
    Signature("gloo_io_timeout", Kind.COLLECTIVE_TIMEOUT, Role.WAIT,
              ("Read timeout [", "Write timeout [", "Operation timed out!")),
    Signature("nccl_watchdog_stuck", Kind.STALL, Role.WAIT,
              ("watchdog got stuck for", "Heartbeat monitor timed out")),
)

START = (
    Signature("nvshmem_heap", Kind.OUT_OF_MEMORY, Role.FAULT, ("cuMemCreate failed",),
              needs=r"status: 2 (?!\d)", phase=Phase.INIT),
    Signature("nvshmem_init", Kind.TRANSPORT_INIT, Role.FAULT,
              ("Unable to initialize any transports", "nvshmem detect topo failed",
               "nvshmem initialization failed", "building transport map failed",
               "nvshmem setup connections failed", "connect EPS failed", "bootstrap_init failed",
               "nvshmem common init failed", "Peer GPU is not accessible",
               "transport connect failed", "Unable to create ah.", "ibgda_rc_init2rtr failed",
               "nvshmem register static heaps failed", "nvshmem reserve static heaps failed",
               "aborting due to error in nvshmemi_init_thread", "nvshmem_bootstrap failed",
               "Bootstrap unable to load", "NVSHMEM API called before NVSHMEM initialization",
               "NVSHMEM device library version does not match", "nvshmem_malloc failed"),
              phase=Phase.INIT),
    Signature("nvshmem_status", Kind.TRANSPORT_INIT, Role.FAULT, ("non-zero status:",),
              needs=r"ibgda | ibrc | ibdevx | bootstrap | init | topo | transport | heap | team",
              unless=r"progress | poll_cq | finalize | skipping", phase=Phase.INIT),
    Signature("nvshmem_null", Kind.TRANSPORT_INIT, Role.FAULT, (": NULL value",),
              needs=r"modules/(?:transport|bootstrap) | src/host/",
              unless=r"get_device_list | skipping", phase=Phase.INIT),
    # CUDA's calls that map a peer's memory, as DeepEP, NCCL and the custom all-reduces make them.
    Signature("peer_mapping", Kind.TRANSPORT_INIT, Role.FAULT,
              ("invalid resource handle", "peer access is not supported", "Cuda failure",
               "mapping of buffer object failed", "invalid device context"),
              needs=r"""(?:deep_ep\.cpp | buffer\.hpp | custom_all_reduce\.cuh) : \d{1,5} \W{1,3}
                        (?:invalid | peer | mapping)
                      | transport/(?:nvls|p2p|shm)\.cc : \d{1,5} nccl warn""",
              phase=Phase.INIT),
    Signature("nccl_setup", Kind.TRANSPORT_INIT, Role.FAULT,
              ("no socket interface found", "No usable listening interface found",
               "Duplicate GPU detected", "Failed to initialize any NET plugin",
               "NCCL WARN Error: network", "Call to ibv_modify_qp failed", "Call to ibv_reg_mr",
               "Call to ibv_create_qp failed", "Call to ibv_create_cq failed",
               "Call to ibv_reg_dmabuf_mr failed", "Mismatched NCCL version detected",
               "No IP interface found", "NET/Socket : no interface found",
               "Attempted to connect incompatible devices", "is incompatible with the local [",
               "ranks has already checked in", "failed to peer with device",
               "has no transport for", "Multiple Ranks are using the same GPU",
               "is available but not working on this system", "No GIN-capable devices",
               "Unable to use GIN", "cudaIpcGetMemHandle failed", "mlx5dv_create_qp failed",
               "Detected mixed local Net device counts",
               "shared memory segment /dev/shm/nccl", "failed to extend /dev/shm/nccl",
               "Failed to bind NVLink SHARP", "system not yet initialized",
               "NCCL GIN is unavailable", "Bootstrap Root : mismatch",
               "Duplicate NCCL runtime found"),
              unless=r"nccl info", phase=Phase.INIT),
    Signature("gloo_setup", Kind.TRANSPORT_INIT, Role.FAULT,
              ("Gloo connectFullMesh failed", "Unable to find address for:",
               "Unable to find interface for:"),
              phase=Phase.INIT),
    Signature("kv_transfer_setup", Kind.TRANSPORT_INIT, Role.FAULT,
              ("Transfer Engine initialization failed", "TransferEngine failed to start",
               "Failed to register memory", "Mooncake memory registration failed",
               "nixlBackendError", "Failed to create UCX backend"),
              phase=Phase.INIT),
    Signature("port_in_use", Kind.TRANSPORT_INIT, Role.FAULT,
              ("ZMQError: Address already in use", "ZMQError: Cannot assign requested address"),
              phase=Phase.INIT),
    Signature("store_listen", Kind.TRANSPORT_INIT, Role.FAULT,
              ("server socket has failed to listen",), unless=r"listen on \[", phase=Phase.INIT),
    Signature("store_timeout", Kind.TRANSPORT_INIT, Role.WAIT,
              ("client socket has timed out after", "seconds waiting for clients",
               "Timed out initializing process group", "RendezvousTimeoutError",
               "RendezvousConnectionError", "wait timeout after", "Error: Socket Timeout",
               "and retrieving ncclUniqueId from", "TCP client failed to connect/validate",
               "Did not receive response from front-end process",
               "client socket has failed to connect to any network address",
               "Failed to receive worker ports from node", "Timeout waiting for worker ports",
               "DP Coordinator process failed to report"),
              unless=r"retrying | connection (?:reset|closed) | failed to recv | broken pipe",
              phase=Phase.INIT),
    Signature("ucx_setup", Kind.TRANSPORT_INIT, Role.FAULT, ("UCX ERROR",),
              needs=r"""no \w{0,30} transport | destination is unreachable | ibv_(?:create|reg|open)
                      | failed to (?:register|create|open|allocate) | no such device
                      | create [a-z_/()]{0,12} failed""",
              phase=Phase.INIT),
)

NETWORK = (
    Signature("ib_flush", Kind.NETWORK_ERROR, Role.PEER_LOST, _COMPLETION,
              needs=r"(?:status=|error) 5 (?:opcode|,) | wr_flush_err"),
    Signature("ib_completion", Kind.NETWORK_ERROR, Role.LINK,
              (*_COMPLETION, "transport retry counter exceeded", "Transport retry count exceeded",
               "RNR retry counter exceeded", "IBV_WC_RETRY_EXC_ERR", "ibv_poll_cq failed",
               "got completion with error", "NET/OFI Request", "(synd 0x",
               "Process failed for slice", "ibgda_poll_cq timeout", "GIN Error detected"),
              unless=r"nccl info net/ofi"),
    Signature("efa_completion", Kind.NETWORK_ERROR, Role.LINK, ("::efa:cq:",),
              needs=r"<warn> .{0,80} err"),
    Signature("ib_event", Kind.NETWORK_ERROR, Role.LINK,
              ("async fatal event", "communicator encountered a fatal error",
               "NET/IB: The error is fatal", "NET/IB: Fatal error")),
    Signature("ib_port", Kind.NETWORK_ERROR, Role.LINK,
              ("Got async event", "non-fatal async event"), needs=r"port error | catastrophic"),
    Signature("unreachable", Kind.NETWORK_ERROR, Role.LINK,
              ("No route to host", "Network is unreachable", "Connection timed out"),
              needs=_OF_A_TRANSPORT),
    Signature("nvshmem_proxy", Kind.NETWORK_ERROR, Role.LINK,
              ("non-zero status:", "aborting due to error in pro"),
              needs=r"progress | poll_cq | proxy"),
    Signature("store_lost", Kind.NETWORK_ERROR, Role.PEER_LOST,
              ("recvValue failed", "sendBytes failed", "recvVector failed", "DistNetworkError",
               "DistStoreError", "failed to recv, got 0 bytes", "Connection was likely closed",
               'Failed to check the "should dump" flag', "and retrieving ncclUniqueId from")),
    Signature("peer_closed", Kind.NETWORK_ERROR, Role.PEER_LOST,
              ("Connection closed by peer", "Connection closed by remote peer", "ncclRemoteError",
               "remote process exited or there was a network error", "gloo::IoException",
               "Socket closed [", "Socket unexpectedly closed", "socket progress error"),
              unless=r"nccl info | redis | ssh | eoferror"),
    Signature("kv_transfer", Kind.NETWORK_ERROR, Role.PEER_LOST,
              ("Failed to get kvcache from prefill", "Failed to send kv chunk",
               "Mooncake transfer failed", "NIXL transfer fail", "RDMA transfer failed",
               "Decode transfer failed", "Prefill transfer failed", "Prefill bootstrap failed",
               "Decode handshake failed", "Losing connection with prefill"),
              unless=r"aborted by | abortreq"),
    Signature("peer_reset", Kind.NETWORK_ERROR, Role.PEER_LOST,
              ("Connection reset by", "Broken pipe", "Connection refused",
               "Software caused connection abort", "exceeded error retry count"),
              needs=f"{_OF_A_TRANSPORT} | {_OF_A_STORE}",
              unless=r"retrying | willretry=1"),
    Signature("ucx", Kind.NETWORK_ERROR, Role.LINK,
              ("UCX ERROR", "NIXL_ERR_REMOTE_DISCONNECT", "Endpoint timeout"),
              needs=r"ucx | nixl"),
    Signature("nccl_system", Kind.NETWORK_ERROR, Role.PEER_LOST,
              ("ncclSystemError", "unhandled system error", "NCCL communicator was aborted")),
    Signature("nccl_error", Kind.UNKNOWN, Role.AFTERMATH,
              ("ncclInternalError", "ncclInvalidUsage", "ncclInvalidArgument", "NCCL error in:",
               "Error: NCCL error", "Failed, NCCL error", "NCCL exception (", "Test NCCL failure"),
              unless=r"unhandled cuda | cuda graph failed"),
)

# NCCL and its plugins have hundreds of warnings. These rows take those that say something failed.
_FAILED = r"fail | error | could ?n[o']t | cannot | unable | invalid | mismatch | timed ?out"
_FALLS_BACK = r"""falling back | plugin | libibverbs | accept failed | unable to open device | path
    | net/ofi (?:failed to initialize | unable to find a protocol | aws-ofi-nccl init | only efa)"""
WARNINGS = (
    Signature("transport_warning", Kind.TRANSPORT_INIT, Role.WARNING,
              ("NCCL WARN NET/", "NCCL WARN Bootstrap", "NCCL WARN Call to",
               "NCCL WARN socket", "NET/OFI Couldn't", "WARN: IB:"),
              needs=_FAILED, unless=_FALLS_BACK),
)

HINTS = (
    Signature("transport_skipped", Kind.TRANSPORT_INIT, Role.HINT,
              ("init failed for transport", "init failed for remote transport",
               "cannot allocate buffer on the specified memory type",
               "neither nv_peer_mem, or nvidia_peermem detected", "NET/IB : No device found",
               "Call to ibv_open_device failed", "NULL value get_device_list failed"),
              phase=Phase.INIT),
    Signature("link_down", Kind.NETWORK_ERROR, Role.HINT, (": Link down",), needs=r"mlx5_core"),
)
# fmt: on
