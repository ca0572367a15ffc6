"""Reports whose only sign of failure is what their author says, and text that only looks so."""

import pytest
from stress.triage.diagnose.diagnosis import triage

LOG = "[2026-02-03 04:05:06 TP1] Capture cuda graph begin. This can take up to several minutes."
EXCEPTION = (
    'Scheduler hit an exception: Traceback (most recent call last):\n  File "a.py", line 7, in f'
)

# fmt: off
REPORTS = [
    ("stall", "# [Bug] The second node hangs with DP-attention", LOG),
    ("stall", "[Bug]: EP may deadlock under load", LOG),
    ("stall", "someone/project, issue 1", "# Stuck after the weights load", LOG),
    ("stall", "The server stops responding after these lines:", LOG),
    ("stall", "# Two nodes", "```", LOG, "```", "It doesn't crash. It just waits forever."),
    ("stall", "# Launch fails", "There is no error, but the job is stuck here.", LOG),
    ("stall", "# \u591a\u673a\u542f\u52a8\u5361\u4f4f", LOG),
    ("stall", "# Server hangs", "EngineDeadError: see above"),
    ("wrong_result", "# Garbled text with EP", LOG),
    ("wrong_result", "# EP=8", "With DeepEP the answers of the model are odd: accuracy drops to 0.1."),
    ("ep_timeout", "# Internode dispatch hangs, then DeepEP times out", LOG),
    ("collective_timeout", "# NCCL timeout in step 9", EXCEPTION),
    ("out_of_memory", "# OOM on the second node", LOG),
    ("illegal_address", "# IMA with two-batch overlap", LOG),
    ("process_died", "# Segfault at start", LOG),
    ("unknown", "# [Bug] Cannot serve: the launch fails", LOG),
    # What was printed says more.
    ("out_of_memory", "# Server hangs", "RuntimeError: CUDA out of memory."),
    ("unknown", "# Server hangs", EXCEPTION),
    ("collective_timeout", "# Server hangs", "[rank0]: Some NCCL operations have failed or timed out"),
]
NO_REPORTS = [
    (LOG, "The server is stuck, said the model's answer."),
    ("Loading plugins", LOG, "The server is stuck, said the model's answer."),
    ("Once upon a time, it was stuck in a tree.",),
    ("# Results", "Generated text: 'the server hangs'"),
    ("# Results", "```", "the server hangs", "```"),
    ("# Results", "WARNING 02-03 04:05:06 [a.py:9] The worker hangs on to its memory"),
    ("# Results", "a.py:9: UserWarning: the process hangs unless all ranks call this"),
    ("# Results", "The server does not hang, and there is no accuracy drop."),
    ("# Results", "The server might hang. If the job hangs, restart it."),
    ("# Results", "The hang of the server is gone."),
    ("# Results", "vllm serve /models/hang --stall-check 3"),
    ("# Results", "We set the NCCL timeout to 600 for this job, and the exchange changed."),
    ("Process 7: python job.py hang", 'Thread 7 (idle): "MainThread"', "freeze (vllm/worker.py:3)"),
    ("+ python job.py --mode hang", LOG),
    ("# Add hang detection", LOG),
    ("#!/bin/sh", "# NCCL hangs with P2P on these nodes", "vllm serve a"),
    ("# NCCL hangs with P2P on these nodes", "export NCCL_P2P_DISABLE=1"),
]
# fmt: on


@pytest.mark.parametrize("case", REPORTS)
def test_a_report_is_taken_at_its_word(diagnose, case):
    found = diagnose(*case[1:])
    assert (found.failure.kind, found.suspects) == (case[0], [])


@pytest.mark.parametrize("lines", NO_REPORTS)
def test_the_same_words_elsewhere_are_no_failure(diagnose, lines):
    assert diagnose(*lines).failure is None


def test_a_hang_is_placed_where_the_log_ends_and_is_said_to_be_hearsay(diagnose):
    found = diagnose("", "# It hangs", *["x" * 2000] * 600, LOG)
    assert (found.failure.line, found.failure.phase) == (2, "graph_capture")
    assert "only what the report's author says" in found.caveats[0]


def test_only_a_file_that_was_named_can_be_a_report(tmp_path):
    for name in ("notes.md", "serve.sh"):
        (tmp_path / name).write_text("# The server hangs\n")
    assert triage(tmp_path / "notes.md").failure.kind == "stall"
    assert triage(tmp_path / "serve.sh").failure is triage(tmp_path).failure is None
