"""What pasting does to a log: fences, line numbers, lines broken by hand, and lost ends."""

import pytest
from stress.triage.terminal import render

HEADER = "[2026-02-03 04:05:06 DP3 TP3 EP3] Scheduler hit an exception: Traceback (most recent call last):"
LOOP = '  File "/w/decode.py", line 7, in event_loop_normal_disagg_decode'
WAIT = "INFO .. [shm.py:9] No available shared memory broadcast block found in 60 seconds."
TRT = "[02/03/2026-04:05:06] [TRT-LLM]"
KERNEL = "Assertion failed: {}/impls/a.cuh:12,"


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        ([KERNEL.format("deep_gemm"), "        condition: n % 4 == 0"], "device_assert"),
        ([KERNEL.format("deep_gemm"), "condition: n % 4 == 0"], "device_assert"),
        ([KERNEL.format("deep_gemm")], "device_assert"),
        ([KERNEL.format("kernels"), "  condition: n % 4 == 0"], "ep_assertion"),
    ],
)
def test_an_assertion_that_is_broken_at_its_comma(diagnose, lines, kind):
    failure = diagnose("We get `CUDA error 719` from it:", *lines).failure
    assert (failure.kind, failure.line) == (kind, 2)


def test_a_timeout_that_is_broken_at_a_comma(diagnose):
    head = "DeepEP dispatch NVL receiver timeout, channel: 0, RDMA: 0, nvl: 1,"
    assert diagnose(head, "    src RDMA: 0, src nvl: 6, start: 0, end: 0").awaited == [6]


@pytest.mark.parametrize("prefix", ["(EngineCore) ", "<engine> ", ""])
def test_a_repeated_line_is_no_wrap(diagnose, prefix):
    failure = diagnose(prefix + WAIT, prefix + WAIT).failure
    assert (failure.kind, failure.count, failure.message.count("No available")) == ("stall", 2, 1)


def test_one_wait_is_neither_a_failure_nor_unknown(diagnose):
    found = diagnose(WAIT)
    assert found.failure is None
    assert "a healthy one also waits" in found.caveats[0]
    assert "No known failure" not in render(diagnose(WAIT, "Application startup complete."))


@pytest.mark.parametrize("fenced", ["```{}", "{}```"])
def test_a_fence_hides_no_error(diagnose, fenced):
    line = "(Worker_TP1 pid=4) ERROR 02-03 04:05:06 [a.py:9] AssertionError"
    failure = diagnose(fenced.format(line)).failure
    assert (failure.message.rstrip("`"), failure.rank) == ("AssertionError", 1)


@pytest.mark.parametrize("number", ["", "20417 ", "   20417\t", "20417:"])
def test_a_cut_traceback_has_its_rank_and_no_guessed_phase(diagnose, number):
    found = diagnose(number + HEADER, number + LOOP)
    assert (found.failure.rank, found.failure.phase) == (3, "unknown")
    assert found.caveats == [
        "The traceback is cut off before its error. Give the lines that follow it."
    ]


@pytest.mark.parametrize("prefix", ["20417 ", "<job 7> "])
def test_a_traceback_behind_a_prefix_is_not_cut(diagnose, prefix):
    found = diagnose(*(prefix + line for line in (HEADER, LOOP, "KeyError: 'a'")))
    assert "KeyError" in found.failure.message
    assert "cut off" not in render(found)


@pytest.mark.parametrize(
    ("line", "kind", "rank"),
    [
        ("[E] Failed to initialize executor on rank 5: no such key", "unknown", 5),
        ("[E] Failed to initialize executor on rank 5: CUDA out of memory.", "out_of_memory", 5),
        ("[RANK 6] [E] CUDA out of memory.", "out_of_memory", 6),
        ("[E] Lost the request on rank 5", "unknown", None),
    ],
)
def test_tensorrt_llms_errors_and_ranks(diagnose, line, kind, rank):
    found = diagnose(f"{TRT} {line}")
    assert (found.failure.kind, found.failure.rank) == (kind, rank)
    assert "only a warning" not in render(found)


def test_a_start_that_timed_out_is_not_told_to_send_load(diagnose):
    found = diagnose(
        '(APIServer pid=4)   File "/w/core_client.py", line 7, in __init__',
        '(APIServer pid=4)     raise TimeoutError("Timed out waiting for engines to send"',
    )
    assert (found.failure.kind, found.failure.phase, len(found.evidence)) == ("stall", "init", 1)
    assert "cut off" in found.caveats[0]
    assert "load to" not in render(found)


def test_nor_is_an_exchange_that_timed_out_in_warm_up(diagnose):
    error = "RuntimeError: DeepEP error: CPU recv timeout"
    assert "equal load" in render(diagnose(error))
    assert "equal load" not in render(diagnose('  File "a.py", line 7, in profile_run', error))


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("num_ranks > NUM_MAX_NVL_PEERS or low_latency_mode", "too few ranks"),
        ("num_ranks < NUM_MAX_NVL_PEERS or num_ranks % NUM_MAX_NVL_PEERS == 0", "number of ranks"),
        ("num_experts % num_ranks == 0", "number of experts"),
        ("x.size(0) <= num_max_dispatch_tokens_per_rank", "outgrew"),
        ("(num_ranks * num_max_dispatch_tokens_per_rank) % 4 == 0", "not aligned"),
        ("handle.size(0) == num_ranks", "shape or the buffer size"),
    ],
)
def test_an_assertions_causes_follow_its_condition(diagnose, condition, cause):
    found = diagnose(f"RuntimeError: Failed: Assertion error csrc/deep_ep.cpp:9 '{condition}'")
    assert cause in found.causes[0].cause
