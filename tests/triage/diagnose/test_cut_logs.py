"""A log that is cut must accuse no rank that the whole log does not."""

import gzip
import random
from pathlib import Path

import pytest

LOGS = Path(__file__).parents[1] / "logs"
START = "sglang serve a/b --tp 4"
END = "[2026-02-03 04:05:09] Received sigquit from a child process."
FAULT = "torch.OutOfMemoryError: CUDA out of memory."
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:9] Connection closed by peer [192.0.2.1]:9"
WATCHDOG = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, Timeout(ms)=9)"
STALLED = "[2026-02-03 04:05:06 TP0] Watchdog timeout (self.watchdog_timeout=9)\n"
TRACEBACK = ("Traceback (most recent call last):", '  File "a.py", line 7, in step', "    run()")
WAIT = "Warning: DeepEP timeout for dispatch receive, rank {}, local_expert_idx 0, src_rank {}"


def vllm(rank, error):
    prefix = f"(Worker_DP{rank}_EP{rank} pid=7{rank}) ERROR 02-03 04:05:06 [a.py:9]"
    return [f"{prefix} {line}" for line in ("WorkerProc hit an exception.", *TRACEBACK, error)]


def sglang(rank, error):
    head = f"[2026-02-03 04:05:06 DP{rank} TP{rank}] Scheduler hit an exception: {TRACEBACK[0]}"
    return [head, *TRACEBACK[1:], error]


def torchrun(rank, error):
    return [f"[rank{rank}]: {line}" for line in (*TRACEBACK, error)]


def job(style, errors, rng):
    """Four ranks' output, in any order. Where every line has a prefix, the lines are mixed."""
    outputs = [
        [f"[rank{rank}]: [Rank {rank}] {error}"] if error == WATCHDOG else style(rank, error)
        for rank, error in enumerate(errors)
        if error
    ]
    rng.shuffle(outputs)
    mixed, lines = style is not sglang and rng.random() < 0.5, []
    while outputs := [output for output in outputs if output]:
        lines.append((rng.choice(outputs) if mixed else outputs[0]).pop(0))
    return "\n".join([START, *lines, END, ""])


@pytest.fixture
def accused(case_of):
    return lambda *logs: {r for s in case_of(*logs).diagnosis.suspects for r in s.ranks}


def cuts(text, rng, count):
    """Some prefixes and suffixes by lines, and some prefixes that end inside a line."""
    ends = [at + 1 for at, character in enumerate(text) if character == "\n"]
    for at in rng.sample(ends, min(count, len(ends))):
        yield from (text[:at], text[at:], text[: at - rng.randrange(1, 20)])


@pytest.mark.parametrize("style", [vllm, sglang, torchrun])
@pytest.mark.parametrize(
    ("errors", "culprits"),
    [
        (["AssertionError"] * 4, set()),
        ([FAULT, FAULT, CLOSED, CLOSED], set()),
        ([CLOSED] * 4, set()),
        ([WATCHDOG] * 4, set()),
        ([CLOSED, FAULT, CLOSED, WATCHDOG], {1}),
        ([CLOSED, CLOSED, None, CLOSED], {2}),
        ([WATCHDOG, None, WATCHDOG, WATCHDOG], {1}),
    ],
)
def test_no_cut_of_a_job_accuses_a_healthy_rank(accused, style, errors, culprits):
    rng = random.Random(f"{style.__name__} {errors}")
    text = job(style, errors, rng)
    assert accused(text) == culprits
    for part in cuts(text, rng, 8):
        assert accused(part) <= culprits, part


@pytest.mark.parametrize("path", sorted(LOGS.glob("*.log")), ids=lambda path: path.stem)
def test_no_cut_of_a_labelled_log_accuses_another_rank(accused, path):
    text = path.read_text()
    whole = accused(text)
    for part in cuts(text, random.Random(path.name), 3):
        assert accused(part) <= whole, part


def test_an_error_beside_another_ranks_cut_traceback_accuses_nobody(diagnose):
    found = diagnose(vllm(1, "AssertionError")[-1], *vllm(2, "")[:-1])
    assert (found.failure.rank, found.suspects) == (1, [])
    assert ":3 is cut off before its error" in found.caveats[0]
    assert "do not show how ranks 0, 2 ended" in found.caveats[1]


@pytest.mark.parametrize("kept", [1, 2, 4])
def test_a_rank_whose_error_is_cut_off_is_not_silent(accused, kept):
    others = [line for rank in (0, 1, 3) for line in vllm(rank, CLOSED)]
    assert accused("\n".join([START, *others, END])) == {2}
    assert accused("\n".join([START, *others, END, *vllm(2, CLOSED)[:kept]])) == set()


def test_another_ranks_error_does_not_end_a_traceback(diagnose):
    found = diagnose(*torchrun(0, "")[:-1], torchrun(1, FAULT)[-1])
    assert ":1 is cut off" in found.caveats[0]


def test_a_damaged_file_shows_no_silence(accused):
    text = job(torchrun, [CLOSED, CLOSED, None, CLOSED], random.Random(0))
    packed = gzip.compress(text.encode())
    assert (accused(packed), accused(packed[:-4])) == ({2}, set())


def test_nor_does_a_file_that_starts_inside_a_traceback(accused):
    text = job(torchrun, [CLOSED, CLOSED, None, CLOSED], random.Random(0))
    assert accused(text, "\n".join(torchrun(0, "EOFError: a"))) == {2}
    assert accused(text, "\n".join(torchrun(0, "EOFError: a")[1:])) == set()


def test_a_silent_rank_of_an_excerpt_is_only_a_lead(diagnose):
    found = diagnose(*(f"[rank{rank}]: {CLOSED}" for rank in (0, 1, 3)))
    assert found.suspects == []
    assert "no such message from rank 2" in found.caveats[-1]


def test_a_number_that_is_cut_short_names_nobody(accused):
    text = f"{WAIT.format(0, 21)}\n{WAIT.format(1, 21)}"
    assert accused(text) == accused(text[:-1]) == {21}
    assert accused(text[:-1] + "\n") == {2, 21}


def test_a_stack_that_is_cut_short_is_not_the_odd_one(accused):
    lines = (LOGS / "pyspy-sglang-one-rank-in-other-collective.log").read_text().splitlines(True)
    assert accused(STALLED + "".join(lines)) == {4}
    for kept in range(46, 56):
        assert accused(STALLED + "".join(lines[:kept])) == set()
