"""Each library's wording, with invented values, through both the live and the pasted path."""

import textwrap

import pytest
from stress.kinds import FailureKind
from stress.triage.decode.rank_output import classify_line, classify_text

# fmt: off
MESSAGES = {
    "stall": [
        "ray.exceptions.GetTimeoutError: Get timed out: some object(s) not ready.",
        "Scheduler watchdog timeout (self.watchdog_timeout=300, self.soft=False)",
        "Watchdog timeout (self.watchdog_timeout=300)",
        "TimeoutError: RPC call to execute_model timed out.",
        "ray.exceptions.RayChannelTimeoutError: System error: Timed out waiting for object available to read.",
        "[PG ID 0 PG GUID 0 Rank 1] ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress",
    ],
    "ep_timeout": [
        "DeepEP zcopy dispatch forwarding wait timeout, channel: 1, RDMA: 0, nvl: 2, src NVL: 3",
        "DeepEP ll dispatch recv data timeout,src_rank:3, dst_rank: 1",
        "DeepEP combine_pcie receiver timeout, channel: 1, rank: 2, src: 3, tail: 0, expect: 1",
        "Warning: DeepEP timeout for NCCL GIN barrier, rank 1, dst_rank 4, barrier_idx 0",
        "HYBRID-EP ALLGATHER TIMEOUT:SM 0 [0]:expecting 8 got 7",
        "RuntimeError: Fault detected in EP all2all communication: one or more ranks timed out during dispatch/combine.",
        "RuntimeError: DeepEP error: CPU recv timeout",
        "RuntimeError: Dispatch CPU wait exception (/src/csrc/elastic/buffer.hpp:1063): CPU side received count (scaleup: 1): 0 0 # 0 0",
        "DeepEP NVLink barrier timeout, tag: 2, nvl: 3, thread: 0, status: 0, signal: 3, phase: 0, target: 4, counter: 9",
    ],
    "collective_timeout": [
        "[Rank 2] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran for 600001 milliseconds before timing out.",
        "RuntimeError: [/src/gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 3000ms for recv operation to complete",
    ],
    "ep_assertion": [
        "Assertion error /src/DeepEP/csrc/deep_ep.cpp:48 'num_ranks > 0'",
        "ValueError: DeepEP v2 dispatch input exceeds the per-rank buffer capacity 128, got 256.",
        "RuntimeError: Failed: Assertion error /flashinfer-build/DeepEP/csrc/deep_ep.cpp:10 'x'",
        "RuntimeError: Failed: Assertion error /src/csrc/deep_ep.cpp:1105 'x.size(0) <= num_max_dispatch_tokens_per_rank'",
        "RuntimeError: Assertion exception (/src/csrc/legacy/buffer.hpp:1481): x.size(0) <= num_max_dispatch_tokens_per_rank",
        "RuntimeError: Assertion exception (csrc/elastic/buffer.hpp:702): num_tokens <= num_max_tokens_per_rank",
        "Assertion failed: /src/csrc/kernels/internode.cu:391, condition: ibgda_get_state()->num_rc_per_pe >= num_channels",
        "AssertionError: Unsupported number of EP ranks: 40",
    ],
    "transport_init": [
        "RuntimeError: Failed: CUDA error /src/csrc/deep_ep.cpp:200 'peer access is not supported between these two devices'",
        "/src/modules/transport/ibrc/ibrc.cpp:349: NULL value qp creation failed",
        "host:1:2 [0] transport/p2p.cc:9 NCCL WARN Cuda failure 1 'invalid argument'",
        "[1.5] [host:9:0] ib_mlx5_dv.c:4 UCX  ERROR mlx5dv_devx_obj_create(QP) failed on mlx5_0",
        "host:1:2 [0] init.cc:9 NCCL WARN Mismatched NCCL version detected : rank 0 version 1 rank 8 version 2",
        "host:1:2 [0] init.cc:9 NCCL WARN NET/IB : Attempted to connect incompatible devices: [0]mlx5_0:1/IB and [1]mlx5_1:1/RoCE",
        "RuntimeError: port: 29500, code: -98, name: EADDRINUSE",
        "RuntimeError: Mooncake Transfer Engine initialization failed.",
        "RuntimeError: Failed to receive worker ports from node 0 within timeout",
        "torch.distributed.DistNetworkError: The client socket has failed to connect to any network address of (a, 29500).",
        "zmq.error.ZMQError: Address already in use (addr='tcp://192.0.2.1:5757')",
        "/src/modules/transport/ibrc/ibrc.cpp:418: non-zero status: 110 ibv_modify_qp failed",
        "node-a:11:12 [0] misc/ibvwrap.cc:190 NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory",
        "torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 8/16 clients joined.",
        "[1700000000.123456] [node-a:11 :0] select.c:630  UCX  ERROR   no active messages transport to <no debug data>",
    ],
    "network_error": [
        "libfabric:9:17::efa:cq:efa_rdm_txe_handle_error():7<warn> err: 5, message: Unresponsive receiver",
        "host:1:2 [0] init.cc:9 NCCL WARN GIN Error detected",
        "RuntimeError: NIXL transfer failed with state=ERR",
        "Decode transfer failed for request rank=0 with exception KVTransferError(bootstrap_room=1): Losing connection with prefill instance",
        "RuntimeError: Broken pipe",
        "Put operation failed with error: TRANSFER_FAIL",
        "RuntimeError: [/src/gloo/transport/tcp/pair.cc:547] Connection closed by peer [192.0.2.1]:4000",
        "node-a:11:12 [0] NCCL WARN NET/IB: Got completion from peer 192.0.2.1<4000> with status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0)",
        "[node-a:11:0:11] ib_mlx5_log.c:177  Remote access error on mlx5_0:1/IB (synd 0x13 vend 0x88 hw_synd 0/0)",
    ],
    "launch_failure": [
        "/src/host/init/init.cu:1051: non-zero status: 719 cudaDeviceSynchronize failed",
        "torch.AcceleratorError: CUDA error: unspecified launch failure",
        "RuntimeError: Triton Error [CUDA]: unspecified launch failure",
        "RuntimeError: CUDA runtime exception (csrc/legacy/buffer.hpp:211): 719 (cudaErrorLaunchFailure, unspecified launch failure)",
        "RuntimeError: Failed: CUDA runtime error csrc/jit/kernel_runtime.hpp:50 '209'",
        "RuntimeError: CUDA error: invalid program counter",
        "RuntimeError: CUDA error: named symbol not found",
        "RuntimeError: CUDA error: no kernel image is available for execution on the device",
    ],
    "illegal_address": [
        "Error: Failed to initialize the TMA descriptor 700",
        "torch.AcceleratorError: CUDA error: an illegal memory access was encountered",
        "RuntimeError: Triton Error [CUDA]: an illegal memory access was encountered",
        "RuntimeError: CUDA driver error (csrc/jit/handle.hpp:719): 700",
        "NVRM: Xid (PCI:0000:1b:00): 31, pid=7, name=python, Ch 00000008, intr 00000000. MMU Fault: ENGINE GRAPHICS",
    ],
    "device_assert": [
        "RuntimeError: CUDA error: device-side assert triggered",
        "/src/IndexKernel.hip:9: operator(): Device-side assertion `index < size' failed.",
        "/src/Indexing.cu:1500: indexSelectLargeIndex: block: [3,0,0], thread: [9,0,0] Assertion `srcIndex < srcSelectDimSize` failed.",
        "Assertion failed: /src/deep_gemm/include/impls/sm90_fp8_gemm.cuh:40, condition: shape_k % 128 == 0",
    ],
    "cublas_failure": ["RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx(handle)`"],
    "tma_descriptor": [
        "Error: Failed to initialize the TMA descriptor 1",
        "RuntimeError: CUDA driver error (csrc/impls/runtime_utils.hpp:700): 1 (CUDA_ERROR_INVALID_VALUE, invalid argument)",
        "RuntimeError: cuTensorMapEncodeTiled returned CUDA_ERROR_INVALID_VALUE",
        "RuntimeError: cuTensorMapEncodeTiled: <CUresult.CUDA_ERROR_INVALID_VALUE: 1>",
    ],
    "graph_capture": [
        "Exception: Capture cuda graph failed: NCCL exception (/src/csrc/nccl.cu:9): 3",
        "torch.AcceleratorError: CUDA error: operation not permitted when stream is capturing",
        "RuntimeError: Triton Error [CUDA]: operation not permitted when stream is capturing",
        "RuntimeError: CUDA error: operation failed due to a previous error during capture",
    ],
    "dp_batch_mismatch": [
        "RuntimeError: output tensor size must be equal to world_size times input tensor size",
        "AssertionError: Do not capture num_reqs > max_num_reqs for uniform batch",
        "  what():  [enforce fail at /src/gloo/transport/tcp/pair.cc:456] op.preamble.length <= op.nbytes. 8000 vs 16",
    ],
    "out_of_memory": [
        "ValueError: The memory capacity is unbalanced. Some GPUs may be occupied by other processes.",
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.19 GiB",
        "torch.AcceleratorError: CUDA error: out of memory",
        "RuntimeError: Triton Error [CUDA]: out of memory",
        "RuntimeError: Failed to allocate memory for tmp_v with size 4096 and alignment 16",
        "RuntimeError: cudaMalloc failed: out of memory",
        "kernel: Memory cgroup out of memory: Killed process 77 (python3) total-vm:1kB",
    ],
    "hardware": [
        "RuntimeError: CUDA error: 214",
        "NVRM: Xid (PCI:0000:1b:00): 79, pid=7, GPU has fallen off the bus.",
        "RuntimeError: CUDA error: uncorrectable ECC error encountered",
    ],
    "process_died": [
        "Scheduler or DataParallelController 12 terminated with -9",
        "RuntimeError: Process ApiServer_0 (PID: 12) died with exit code 1",
        "Worker proc VllmWorker-2 died unexpectedly, shutting down executor.",
        "Fatal Python error: Segmentation fault",
        "serve.sh: line 9:  4242 Killed                  python3 serve.py",
    ],
    "wrong_result": ["AssertionError: Tensor-likes are not close!"],
    "unknown": ["RuntimeError: CUDA error: invalid device ordinal", "serve: error: unrecognized arguments: --x"],
}
HEALTHY = [
    "host:1:2 [0] nccl_net_ofi_init:9 NCCL WARN NET/OFI aws-ofi-nccl initialization failed",
    "host:1:2 [0] graph/search.cc:9 NCCL WARN Could not find a path for pattern 4, falling back to simple order",
    "host:1:2 [0] net_ib.cc:9 NCCL WARN NET/IB : mlx5_0:1 GID table changed",
    "/src/modules/transport/ibgda/ibgda.cpp:9: NULL value get_device_list failed",
    "Scheduler watchdog timeout (self.watchdog_timeout=30, self.soft=True)",
    "[W203 04:05:06.1 socket.cpp:464] [c10d] The server socket has failed to listen on [::]:29500 (errno: 97).",
    "UCX_ERROR_SIGNALS=SIGILL,SIGSEGV,SIGBUS,SIGFPE",
    "INFO 02-03 04:05:06 [a.py:1] Setting the NCCL timeout in seconds to 600",
    "WARNING 02-03 04:05:06 [a.py:1] CUDA out of memory during autotuning, retrying with a smaller config",
    "Failed to set up the workspace: CUDA driver error: invalid device ordinal. Disabling allreduce fusion.",
    "Prompt: 'Hello', Generated text: ' my GPU says CUDA error: out of memory'",
    "{\"id\":\"c-1\",\"choices\":[{\"message\":{\"content\":\"RuntimeError: CUDA error: an illegal memory access was encountered\"}}]}",
    "host:1:2 [0] init.cc:9 NCCL WARN Call to ibv_open_device failed",
    "# HELP DCGM_FI_DEV_ECC_DBE_VOL_TOTAL Total number of uncorrectable ECC errors",
    "tests/test_x.py::test_recovers[CUDA out of memory] PASSED [ 50%]",
    "[2026-02-03 04:05:06] Watchdog timeout (s): 300",
    "2026-02-03 04:05:06,1 INFO elastic.py:3 -- will restart on RayActorError",
    "Decode transfer failed for request rank=0 with exception KVTransferError(bootstrap_room=1): Aborted by AbortReq.",
    "node-a:11:12 [0] NCCL INFO NCCL_IB_TIMEOUT set by environment to 20.",
    "/src/host/transport/transport.cpp:nvshmemi_transport_init:282: init failed for transport: IBGDA",
    "[2026-02-03 04:05:06 TP0] Decode out of memory happened. #retracted_reqs: 1",
    "[2026-02-03 04:05:06] server_args=ServerArgs(watchdog_timeout=300, dist_timeout=None)",
    "INFO 02-03 04:05:06 [runner.py:9] If you are running out of memory, consider decreasing `gpu_memory_utilization`.",
    "INFO 02-03 04:05:06 [runner.py:9] Lowering the batch to avoid CUDA out of memory errors",
    "INFO 02-03 04:05:06 [logger.py:9] Received request 7: prompt: 'why does CUDA error: an illegal memory access happen?'",
    "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
    "    except torch.OutOfMemoryError:",
    "$ dmesg | grep 'fallen off the bus'",
    "We saw no illegal memory access in this run.",
    "Volatile uncorrectable ECC errors: 0",
    "# Out of bounds values : 0 OK",
    "Installed the handler for SIGSEGV",
    "WARNING 02-03 04:05:06 [utils.py:9] ImportError: No module named 'pplx_kernels'",
]
# fmt: on
CASES = [(kind, text) for kind, texts in MESSAGES.items() for text in texts]


def test_every_kind_has_a_message():
    assert set(MESSAGES) == set(FailureKind) - {FailureKind.REQUEST_FAILED}


@pytest.mark.parametrize(("kind", "text"), CASES)
def test_a_message_has_one_kind_live_and_pasted(diagnose, kind, text):
    assert classify_line(text) == kind
    found = diagnose("starting", text, "stopping")
    assert (found.failure.kind, found.failure.line) == (kind, 2)
    assert not any("prose" in caveat for caveat in found.caveats)
    assert found.causes


@pytest.mark.parametrize(("kind", "text"), CASES)
def test_a_message_survives_any_wrap(diagnose, kind, text):
    text = f"[2026-02-03 04:05:06 TP1] {text}"
    for width in range(60, 130, 3):
        cut = [text[at : at + width] for at in range(0, len(text), width)]
        for lines in (cut, textwrap.wrap(text, width)):
            failure = diagnose(*lines).failure
            assert failure and failure.kind == kind, lines


@pytest.mark.parametrize("text", HEALTHY)
def test_what_a_healthy_run_prints_is_no_failure(diagnose, text):
    assert diagnose(text).failure is None


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        (MESSAGES["graph_capture"][::2], "graph_capture"),
        ([MESSAGES["launch_failure"][0], MESSAGES["ep_timeout"][2]], "ep_timeout"),
        ([MESSAGES["launch_failure"][0], MESSAGES["network_error"][0]], "launch_failure"),
        ([MESSAGES["ep_timeout"][0], MESSAGES["launch_failure"][0]], "ep_timeout"),
        ([MESSAGES["cublas_failure"][0], MESSAGES["device_assert"][1]], "device_assert"),
        (["ValueError: nothing that we know"], None),
    ],
)
def test_the_first_cause_in_one_live_ranks_text(lines, kind):
    assert classify_text("\n".join(lines)) == kind
