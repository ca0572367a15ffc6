"""The EP libraries besides DeepEP V1 and V2, in their sources' formats with invented values."""

import pytest
from stress.triage.decode.rank_output import awaited_ranks, classify_line

UCCL = "ch:4 rdma:1 nvl:3"  # printed by rank 11
SIGNAL = "DeepEP Gin signal timeout, rank: {}, signal_idx: {}, signal: 6, target: 7"
TRAP = "[rank{}]: RuntimeError: CUDA error: unspecified launch failure"

# fmt: off
TIMEOUTS = [
    ("Warning: NCCL EP timeout for combine receive, rank 5, local_expert_idx 1, src_rank 9", [5], [9]),
    ("Warning: NCCL EP clean barrier timeout (P2P), myRank 5, peer 2", [5], [2]),
    ("Warning: NCCL EP clean barrier timeout (GIN), myRank 5", [5], []),
    ("[rank9]: NCCL EP timeout check failed: rank = 1, thread = 3, value = 1024)", [9], [11]),
    (f"EP sender head-wait timeout: {UCCL} lane:2 cached_head:1 live_head:1 tail_idx:9 recv_cap:8", [11], [19]),
    (f"EP sender window spin timeout: {UCCL} lane:2 rdma_tail_idx:40 latest_tail:1 offset:39", [11], []),
    (f"EP sender coordinator timeout: {UCCL} lane:0 issued_tail:4 remaining:2 sender_prepared:4", [11], [3]),
    (f"EP sender coordinator timeout: {UCCL} lane:0 issued_tail:4 remaining:0 sender_prepared:4", [11], []),
    (f"EP forwarder RDMA timeout: {UCCL} dst_nvl:1 src_lane:0 head:3 tail:3 remaining:0 nvl_h:7 nvl_t:7", [11], []),
    (f"EP NVL full timeout: {UCCL} dst:6 h:1 t:9", [11], [14]),
    ("EP epoch timeout: ch:4 rdma:1 src:0 token:7 slot:7 raw:0x100 expect:0x200", [], []),
    ("combine: ---Rank 70 timed out waiting for completion flag from rank 3", [70], [3]),
    ("combine: rank 2 timed out waiting for rank 12 flag=1 expected=2", [2], [12]),
    ("dispatch: ---Rank 2 timed out recv_counters from rank 1 parity=0 observed=-1", [2], [1]),
    ("dispatch(counted): ---Rank 2 timed out data from rank 1 counter=0 expected=8", [2], [1]),
    ("combine(cft): ---Rank 2 tok 1 k 0 slot 3 timed out counter=0 base=0 target=8", [2], []),
    ("dispatch: ---Rank 2 timed out waiting for completion flag from rank 345%|####", [], []),
    ("sm90_push: tag wait timed out (addr 0x7f00 want 2 have tag 1 value 0)", [], []),
    ("DeepGEMM grid sync timeout: sm=4, thread=0, grid_sync_idx=0, old=7, current=9, expected_tag=8", [], []),
    ("DeepEP PP recv timeout, rank 1, peer 0, context 0, arrival 3, target 4", [], []),
    ("DeepEP RDMA all-reduce send timeout: rank 1, peer 0, chunk 2, head target 4, head 3", [], []),
    ("DeepEP hybrid reduce-scatter receive timeout: RDMA rank 1, NVL rank 2, peer 0, chunk 1, tail target 2, tail 1", [], []),
    ("DeepEP Engram issue barrier timeout, peer: 1, gin context: 0, layer: 2", [], []),
    ("Hybrid all_reduce credit timeout r=1 n=2 owner=0 chunk=1 slot=1 round=2 head=1", [], []),
]
ERRORS = [
    ("ep_assertion", "a: /src/contrib/nccl_ep/nccl_ep.cc:90: ncclResult_t f(): Assertion `x->ndim == 2' failed."),
    ("ep_assertion", "/src/csrc/hybrid_ep/backend/a.cuh:9: f: block: [1,0,0], thread: [0,0,0] Assertion `n > 0` failed."),
    ("ep_assertion", "RuntimeError: Check failed: (a <= b) is false at /src/csrc/trtllm_moe_alltoall.cu:120"),
    ("ep_assertion", "MoEEpConfigError: token count exceeds max_tokens_per_rank"),
    ("ep_assertion", "RuntimeError: Check failed: (a <= b) is false: Local token count exceeds the runtime capacity"),
    ("ep_assertion", "RuntimeError: Check failed: (a) is false at /src/csrc/nvlink_one_sided_alltoall.cu:90"),
    ("transport_init", "RuntimeError: [MNNVL] allocating memory shared through FABRIC handles failed:"),
    ("transport_init", "RuntimeError: [MNNVL] memory shared across hosts needs FABRIC handles within one NVLink domain:"),
    ("ep_assertion", "[Error] Invalid BufferConfig: hidden_dim=100, num_of_experts_per_rank=3"),
    ("ep_assertion", "[nccl_ep] invalid dispatch config: stages=3, pipelines=2"),
    ("ep_assertion", "[RDMA ERROR] num_tokens=5000 exceeds 12-bit limit (max 4095)"),
    ("ep_assertion", "RuntimeError: Assertion error (csrc/apis/mega.hpp:9): num_tokens <= num_max_tokens_per_rank"),
    ("ep_assertion", "AssertionError: mega MoE: num_tokens=9 exceeds cap SGLANG_OPT_DEEPGEMM_MEGA_MOE_NUM_MAX_TOKENS_PER_RANK=8"),
    ("transport_init", "CU error encountered at: file=/src/csrc/hybrid_ep/allocator/allocator.cu line=9, call='cuMemMap(a)' Reason=invalid argument."),
    ("unknown", "CUDA error encountered at: file=/src/csrc/hybrid_ep/a.cu, line=9, call='f()', Reason=cudaErrorUnknown:unknown error"),
    ("stall", "[TRT-LLM] [RANK 3] [E] Hang detected after 300 seconds."),
    ("device_assert", "After an hour it crashes with a device-side assert."),
    ("stall", "TimeoutError: Timed out waiting for engines to send initial message on input socket."),
    ("unknown", "ids.size(1) == top_k (1 vs. 6) : the sizes must match"),
    ("unknown", "NCCL Error at /src/exchange.cpp:9 value 5"),
    ("unknown", "a: /src/other/lib.cc:90: void f(): Assertion `x' failed."),
    ("launch_failure", "[nccl_ep jit] fatal dispatch JIT launch failure for k: no image"),
    ("transport_init", "Failed to create QP: Cannot allocate memory"),
    ("transport_init", "Failed to create 3th QP with status 6"),
    ("transport_init", "[LL] Error: NCCL EP requires GIN, but GIN is not supported"),
    ("transport_init", "RuntimeError: pidfd_getfd(pidfd=9, fd=8) failed with errno 1"),
    ("transport_init", "Failed: Cuda error /src/csrc/custom_all_reduce.cuh:400 'invalid argument'"),
    ("network_error", "CQE ERROR wr_id=3 status=2(local QP operation error) opcode=1"),
    ("network_error", "[Native RDMA] ibv_post_send(atomic) failed: 12 (Cannot allocate memory)"),
    ("dp_batch_mismatch", "AssertionError: reusing a DP sync taken over a different batch"),
]
HEALTHY = [
    "  rank 0: creating or exporting the allocation failed: CUDA error code=800(b'CUDA_ERROR_NOT_PERMITTED')",
    "NCCL EP: using timeout=100000ms (env=unset, config.timeout_ns=0, source=default)",
    "[nccl_ep] NCCL_EP_X=99 out of range (must be in [1, 8]); using 8",
    "[RDMA] ibv_reg_dmabuf_mr failed (errno=22: Invalid argument), will try chunked registration",
    "h:1:2 [0] proxy.cc:9 NCCL WARN [Proxy Service 0] Failed to execute operation Close from rank 0, retcode 3",
    "step forwarder timeout: 30",
]
# fmt: on


@pytest.mark.parametrize(("line", "reporters", "awaited"), TIMEOUTS)
def test_a_timeout_names_its_ranks(diagnose, line, reporters, awaited):
    found = diagnose(line, "RuntimeError: CUDA error: unspecified launch failure")
    assert (found.failure.kind, found.consequences) == ("ep_timeout", ["launch_failure"])
    assert (found.reporters, found.awaited) == (reporters, awaited)
    assert classify_line(line) == "ep_timeout"


@pytest.mark.parametrize(("kind", "line"), ERRORS)
def test_an_error_has_its_kind(diagnose, kind, line):
    assert diagnose(line).failure.kind == kind


@pytest.mark.parametrize("line", HEALTHY)
def test_what_a_healthy_run_prints_is_no_failure(diagnose, line):
    assert diagnose(line).failure is None


@pytest.mark.parametrize(
    "line",
    [
        "dispatch: rank 0 timed out waiting for rank {} flag=1 expected=2",
        "dispatch: ---Rank 0 timed out waiting for completion flag from rank {}",
        "Warning: NCCL EP timeout for dispatch receive, rank 0, local_expert_idx 1, src_rank {}",
    ],
)
def test_a_flood_hides_no_peer(diagnose, line):
    assert diagnose(*(line.format(peer) for peer in range(1, 72))).awaited == list(range(1, 72))


@pytest.mark.parametrize(
    ("context", "awaited"),
    [
        ([], []),
        ([TRAP.format(1), TRAP.format(2)], [3]),
        ([TRAP.format(9), TRAP.format(17)], []),
        (["sglang serve a/b --tp 16"], [3]),
        (["sglang serve a/b --tp 32"], []),
    ],
)
def test_a_gin_signal_names_a_rank_only_if_it_cannot_be_a_node(diagnose, context, awaited):
    found = diagnose(*context, SIGNAL.format(1, 3), SIGNAL.format(2, 3))
    assert (found.failure.kind, found.awaited) == ("ep_timeout", awaited)
    assert any("hybrid mode" in caveat for caveat in found.caveats) == (not awaited)


@pytest.mark.parametrize(
    ("printer", "numbers", "awaited"),
    [(13, (13, 2), [2]), (13, (1, 2), [21]), (5, (0, 1), [13]), (0, (0, 1), []), (0, (0, 9), [9])],
)
def test_a_gin_signal_in_a_known_ranks_output(printer, numbers, awaited):
    assert awaited_ranks(SIGNAL.format(*numbers), printer, 8, num_ranks=32) == awaited


@pytest.mark.parametrize(
    ("statement", "kind"),
    [
        ("assert num_tokens_across_dp_cpu[dp_rank] == batchsize", "dp_batch_mismatch"),
        ("assert sizes[group.rank_in_group] == hidden_states.shape[0]", "dp_batch_mismatch"),
        ("assert num_tokens_across_dp is not None", "unknown"),
    ],
)
def test_an_engines_assert_about_padding(diagnose, statement, kind):
    frame = '  File "/app/vllm/runner.py", line 9, in execute_model'
    found = diagnose("Traceback (most recent call last):", frame, statement, "AssertionError")
    assert found.failure.kind == kind


def test_a_quoted_error_explains_a_traceback_that_was_cut_short(diagnose):
    found = diagnose(
        "When I serve, I get `CUDA error: an illegal memory access was encountered`.",
        "[2026-02-03 04:05:06 TP0] Scheduler hit an exception: Traceback (most recent call last):",
        '  File "/app/scheduler.py", line 9, in run',
    )
    assert found.failure.kind == "illegal_address"
