"""What only the logs as a whole show: a requested stop, a silent rank, bad versions and stacks."""

import json
from pathlib import Path

import pytest

CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:9] Connection closed by peer [192.0.2.1]:9"
FOUR = "sglang serve a/b --tp 4"
STOP = "INFO 02-03 04:30:00 [launcher.py:9] [shutdown] API server: shutdown triggered"
DEAD = "ERROR 02-03 04:30:{:02} [a.py:9] vllm.v1.engine.exceptions.EngineDeadError: see above"
BARRIER = "DeepGEMM NVLink barrier timeout: rank={}, counter=9, signal={}, target={}, phase=0, sign=0, tag=1"
CPU_TIMEOUT = "RuntimeError: DeepEP error: timeout (dispatch CPU)"
DUMPS = (Path(__file__).parents[1] / "logs/pyspy-sglang-one-rank-compiles.log").read_text()
WATCHDOG = "[2026-02-03 04:05:06 TP0] Scheduler watchdog timeout (self.watchdog_timeout=9, self.soft={})"  # fmt: skip


def suspected(diagnosis):
    return [rank for suspect in diagnosis.suspects for rank in suspect.ranks]


def closed(*ranks):
    return [f"[rank{rank}]: {CLOSED}" for rank in ranks]


@pytest.mark.parametrize(
    ("logs", "has_failed"),
    [
        ([f"{STOP}\n{DEAD.format(1)}"], False),
        ([f"{DEAD.format(1)}\n{STOP}"], True),
        ([f"{STOP}\nINFO non-default args: {{}}\n{DEAD.format(1)}"], True),
        ([f"{STOP}\nRuntimeError: CUDA error: an illegal memory access was encountered"], True),
        ([STOP, DEAD.format(5)], False),
        ([STOP, DEAD.format(0)], True),
    ],
)
def test_a_server_that_was_told_to_stop_has_not_failed(case_of, logs, has_failed):
    assert bool(case_of(*logs).diagnosis.failure) == has_failed


@pytest.mark.parametrize(
    ("lines", "ranks"),
    [
        (closed(0, 1, 3), []),
        ([FOUR, *closed(0, 1, 2)], [3]),
        (["vllm serve a/b -dp 3", *(f"(EngineCore_DP{n} pid=9) {CLOSED}" for n in (0, 2))], [1]),
        ([f"(EngineCore_DP{n} pid=9) {CLOSED}" for n in (0, 1, 3)], []),
        (closed(0, 1, 2), []),
        (closed(0, 2), []),
        (closed(0, 1, 4), []),
        (["sglang serve a/b --tp 16", *closed(0, 1, 2, 4, 5, 6, 7)], []),
        ([FOUR, *closed(0, 1, 3), f"(Worker pid=9) {CLOSED}"], []),
        ([FOUR, *closed(0, 1, 3), "(Worker pid=9) a [repeated 2x across cluster]"], []),
    ],
)
def test_the_one_rank_that_reports_no_closed_connection(diagnose, lines, ranks):
    assert suspected(diagnose(*lines, DEAD.format(1))) == ranks


@pytest.mark.parametrize(
    ("lines", "ranks"),
    [
        ([BARRIER.format(rank, 2, 4) for rank in (0, 3)], [1, 2]),
        ([BARRIER.format(rank, 3, 4) for rank in (0, 3)], []),
        ([BARRIER.format(rank, 1, 0) for rank in (0, 1, 3)], []),
        (["sglang serve a/b --tp 4", *(BARRIER.format(rank, 1, 0) for rank in (0, 1, 3))], [2]),
        (["sglang serve a/b --tp 8", *(BARRIER.format(rank, 3, 4) for rank in (0, 1, 3))], []),
    ],
)
def test_the_ranks_that_a_counting_barrier_lacks(diagnose, lines, ranks):
    assert suspected(diagnose(*lines)) == ranks


@pytest.mark.parametrize(
    ("lines", "advice"),
    [
        (["NVSHMEM v3.5.19", CPU_TIMEOUT], "pull/564"),
        (["[pip3] nvidia-nvshmem-cu13==3.6.5", "deep_ep   2.1.0+dd758ca", CPU_TIMEOUT], "pull/696"),
        (["NVSHMEM v3.5.19", 'File "/deep_ep-1.2.1+567632d-py3.12.egg/a.py"', CPU_TIMEOUT], None),
        (["NVSHMEM v3.4.5", CPU_TIMEOUT], None),
        (["NVSHMEM v3.5.19", "deep_ep==1.2.1", "torch.OutOfMemoryError: CUDA out of memory"], None),
        (["NVSHMEM v3.5.19", "sglang serve a/b --tp 8", "deep_ep==1.2.1", CPU_TIMEOUT], None),
        (["sglang:v0.5.11 works", "sglang:v0.5.12", "CUDA_ERROR_ILLEGAL_ADDRESS"], "pull/344"),
    ],
)
def test_advice_uses_the_versions_in_the_log(diagnose, lines, advice):
    tests = [cause.experiment for cause in diagnose(*lines).causes]
    assert advice in tests[0] if advice else not any("https://" in test for test in tests)


def test_hosts_in_two_zones_with_a_timeout_of_1000_s(case_of):
    fault = "[2026-02-03 05:20:00 TP1] RuntimeError: CUDA error: an illegal memory access"
    timeout = f"[2026-02-03 04:36:45 TP9] {CPU_TIMEOUT}"  # 1,005 s later, an hour to the west
    assert case_of(fault, timeout).diagnosis.failure.kind == "illegal_address"


@pytest.mark.parametrize(
    "wrapped",
    [
        "[pod/a/b] 2026-02-03T04:05:06Z {}".format,
        "> {}".format,
        lambda line: json.dumps({"log": line + "\n"}),
    ],
)
def test_stack_dumps_in_any_wrapper(diagnose, wrapped):
    found = diagnose("first", *map(wrapped, DUMPS.splitlines()))
    assert (found.failure.kind, found.failure.line, found.awaited) == ("stall", 2, [2])


def test_stack_dumps_across_blocks(diagnose):
    filler = ["x" * 999] * 523  # the first block ends inside the dumps
    assert diagnose(*filler, DUMPS, *filler).awaited == [2]


def test_stack_dumps_beside_other_messages(diagnose):
    stalled = diagnose(DUMPS, WATCHDOG.format(False))
    assert (stalled.failure.signature, suspected(stalled)) == ("engine_watchdog", [2])
    crashed = diagnose("RuntimeError: CUDA error: an illegal memory access", DUMPS)
    assert (crashed.failure.kind, crashed.awaited, crashed.suspects) == ("illegal_address", [], [])
    assert diagnose(DUMPS, WATCHDOG.format(True), "Decode batch, #running-req: 1").failure is None
