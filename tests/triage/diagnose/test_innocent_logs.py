"""Logs that look like a failure or point at a rank, beside the like ones that really do."""

from pathlib import Path

import pytest
from stress.triage.terminal import render

CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.5]:4431"
START = (
    "[2026-10-01 09:00:00] server_args=ServerArgs(tp_size=4, dp_size=4, enable_dp_attention=True)"
)
BATCH = "[2026-10-01 09:59:00 DP0 TP0] Decode batch, #running-req: 4"
DRAINING = "[2026-10-01 10:00:00] SIGTERM received. Draining requests and shutting down..."
CANCELLED = "slurmstepd: error: *** STEP 4411.0 ON gpu-01 CANCELLED AT 2026-10-01T10:00:00{} ***"
V1 = "DeepEP dispatch forwarder timeout (RDMA meta), channel: 4, RDMA: 0, nvl: 3, src RDMA lane: 1, dst NVL: 5, meta: 0, 0, 0, 0"
NCCL_EP = "Warning: NCCL EP timeout for combine receive, rank 0, local_expert_idx 2, src_rank 9"
BAD_PAIR = ("deep_ep==1.2.1+73b6ea4", "nvidia-nvshmem-cu12==3.5.19")


def closed(*ranks, at="10:00:05", pod="", host="10.0.0.5"):
    message = CLOSED.replace("10.0.0.5", host)
    return [f"{pod}[2026-10-01 {at} DP{rank} TP{rank}] {message}" for rank in ranks]


def accused(diagnosis):
    return [rank for suspect in diagnosis.suspects for rank in suspect.ranks]


@pytest.mark.parametrize(
    ("lines", "ranks"),
    [
        (closed(0, 1, 3), []),
        ([START, *closed(0, 1), *closed(3, host="10.0.0.6")], [2]),
        ([START, *closed(0, 1, 2, 4)], []),
        ([START, *closed(0, 1), START, *closed(3)], []),
        ([START, *closed(0, 1), *closed(3, at="12:30:00")], []),
        ([START, *closed(0, 1, pod="[pod/prefill-0/a] "), *closed(3, pod="[pod/decode-0/a] ")], []),
        ([START, CANCELLED.format(" DUE TO TIME LIMIT"), *closed(0, 1, 3)], []),
    ],
)
def test_a_silent_rank_is_named_only_in_one_whole_job(diagnose, lines, ranks):
    found = diagnose(*lines, "[2026-10-01 12:31:00] Received sigquit from a child process.")
    assert found.failure and accused(found) == ranks


@pytest.mark.parametrize(
    ("stop", "asked"),
    [
        (CANCELLED.format(""), True),
        (CANCELLED.format(" DUE to SIGNAL Terminated"), True),
        (CANCELLED.format(" DUE TO NODE FAILURE"), False),
        ("srun: sending Ctrl-C to StepId=4411.0", True),
        ("Received 2 death signal, shutting down workers", True),
        ("Oct 01 10:00:00 gpu-01 systemd[1]: Stopping sglang.service...", True),
        ("Oct 01 10:00:00 gpu-01 systemd[1]: Stopping User Manager for UID 0...", False),
        ("^C[2026-10-01 10:00:00] INFO:     Shutting down", True),
        ("[2026-10-01 10:00:00] INFO:     Shutting down", False),
    ],
)
def test_peers_lost_after_a_requested_stop_are_no_failure(diagnose, stop, asked):
    assert (diagnose(START, stop, *closed(1, 2, 3)).failure is None) == asked


@pytest.mark.parametrize(
    "line",
    [
        "command terminated with exit code 137",
        "Subprocess scheduler_0 (pid=411) crashed with exit code -9.",
        'Traceback (most recent call last):\n  File "a.py", line 7, in recv\n'
        "zmq.error.ContextTerminated: Context was terminated",
        "  what():  CUDA error: driver shutting down",
    ],
)
def test_teardown_is_a_failure_only_without_a_stop(diagnose, line):
    assert diagnose(DRAINING, line).failure is None
    assert diagnose(line).failure


def test_a_kill_is_not_excused_by_the_stop_that_it_caused(diagnose):
    found = diagnose("[rank0]: got signal: 15", "failed (exitcode: -9) local_rank: 1 (pid: 9)")
    assert found.failure.kind == "process_died"


@pytest.mark.parametrize("timeout", [V1, NCCL_EP])
def test_a_timeout_in_a_prompt_is_no_wait(diagnose, timeout):
    request = f"INFO 10-01 10:00:00 [logger.py:43] Received request 1: prompt: 'what is {timeout}"
    assert diagnose(request + "', params: none").failure is None
    assert diagnose(request + "', params: none", *closed(0)).waits == []
    assert diagnose(request).waits  # a kernel cut into the line


@pytest.mark.parametrize(
    ("lines", "advised"),
    [([V1], True), ([NCCL_EP], False), (["Registered proxies for device 2", V1], False)],
)
def test_deepeps_versions_matter_only_if_it_is_used(case_of, lines, advised):
    assert bool(case_of("\n".join([*BAD_PAIR, *lines])).bad_versions) == advised


def test_dumps_between_batches_are_no_stall(diagnose):
    dumps = (Path(__file__).parents[1] / "logs/pyspy-sglang-one-rank-compiles.log").read_text()
    assert diagnose(BATCH, dumps, BATCH).failure is None
    assert diagnose(BATCH, dumps).awaited == diagnose(dumps, BATCH).awaited == [2]


def test_pasted_dumps_accuse_a_rank_only_beside_a_timeout(diagnose):
    dumps = (Path(__file__).parents[1] / "logs/pyspy-sglang-one-rank-compiles.log").read_text()
    for found in (diagnose(dumps), diagnose(dumps, dumps), diagnose("# It hangs", dumps)):
        assert accused(found) == []
        assert render(found).startswith("First cause, if the job hangs: stall")
    assert accused(diagnose(dumps, "Watchdog timeout (self.watchdog_timeout=300)")) == [2]


def test_a_failed_capture_does_not_make_an_assertion_deepeps(diagnose):
    failed = "Capture cuda graph failed:"
    other = diagnose(f"{failed} Assertion error", "(/deepgemm/csrc/utils/layout.hpp:57): a == 10")
    own = diagnose(f"{failed} Failed: Assertion error /build/csrc/kernels/intranode.cu:9 'a == 1'")
    assert (other.failure.kind, own.failure.kind) == ("unknown", "ep_assertion")
