"""One timeout, in every form that a log arrives in."""

import bz2
import gzip
import json
import lzma
import random
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stress.scenario.loading import parse_scenario
from stress.triage.decode.matching import SIGNATURES
from stress.triage.read import sources
from stress.triage.read.lines import parse_line
from stress.triage.reproduce.scenario import scenario_text
from stress.triage.terminal import render

LINES = [
    "Loading the weights",
    "DeepEP dispatch forwarder timeout (RDMA meta), channel: 1, RDMA: 1, nvl: 3, src RDMA lane: 2, dst NVL: 0, meta: 0, 0, 0, 0",
    "Warning: DeepEP timeout for combine receive, rank 12, local_expert_idx 3, src_rank 25",
    "RuntimeError: Failed: CUDA error /src/deep_ep.cpp:140 'unspecified launch failure'",
]
TEXT = "\n".join(LINES) + "\n"


def each(form):
    return "".join(form.format(line) + "\n" for line in LINES)


def as_json(**fields):
    return "".join(json.dumps({"log": line + "\n", **fields}) + "\n" for line in LINES)


FORMS = {
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16-le without a bom": TEXT.encode("utf-16-le"),
    "utf-16-be without a bom": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "utf-16 after utf-8": (LINES[0] + "\n").encode() + TEXT.partition("\n")[2].encode("utf-16"),
    "a bom on every line": each("\ufeff{}"),
    "a stray nul first": b"\0" + TEXT.encode(),
    "invalid bytes": b"\xff\xc3" + TEXT.encode().replace(b"\n", b" \xe2\x80\n"),
    "truncated in place": b"\0" * 9000 + TEXT.encode(),
    "no last line end": TEXT.rstrip(),
    "gzip": gzip.compress(TEXT.encode()),
    "gzip of utf-16": gzip.compress(TEXT.encode("utf-16")),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "stacked": each("[pod/ep-0/main] 2026-02-03T04:05:06.7Z (Worker pid=9, ip=192.0.2.1) [1,3]<stdout>:{}"),
    "colours": TEXT.replace("timeout", "\x1b[1;31mtimeout\x1b[0m").replace("25", "\x1b[36m25\x1b[0m"),
    "caret colours": each("^[[0;36m(Worker pid=9)^[[0;0m {}^M").replace("25", "^[[36m25^[[0m"),
    "colours without the escape": TEXT.replace("25", "[1;36m25[0m"),
    "quoted": each("> > {}"),
    "markdown escapes": TEXT.replace("_", r"\_").replace("deep\\_ep.cpp:140", "[a.cpp:1](http://a.cpp:1/)"),
    "no-break spaces": TEXT.replace(" ", "\xa0"),
    "progress bar": each("Capturing (bs=8):  50%|██   | 1/2 [00:01<00:01,  1.2it/s]{}"),
    "redrawn progress bar": each("\r 50%|██   | 1/2 [00:01<00:01]" * 400 + "{}"),
    "after a very long line": each("x" * 12_270 + "{}"),
    "docker": as_json(stream="stderr", time="2026-02-03T04:05:06.7Z"),
    "docker with colours": as_json().replace("25", r"\u001b[36m25\u001b[0m"),
    "cri": each("2026-02-03T04:05:06.7+01:00 stderr F {}"),
}  # fmt: skip


def assert_is_the_timeout(found):
    assert (found.failure.kind, found.consequences) == ("ep_timeout", ["launch_failure"])
    assert (found.reporters, found.awaited) == ([11, 12], [19, 25])


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_answer_and_line(case_of, form):
    found = case_of(FORMS[form]).diagnosis
    assert_is_the_timeout(found)
    assert found.failure.line == 2


@pytest.mark.parametrize("width", range(30, 125))
def test_wraps(diagnose, width):
    cut = [line[at : at + width] for line in LINES for at in range(0, len(line), width)]
    assert_is_the_timeout(diagnose(*cut))
    assert_is_the_timeout(diagnose(*(p for line in LINES for p in textwrap.wrap(line, width))))


@pytest.mark.parametrize("above", ["A sentence that is not wrapped. " * 9, "█" * 70])
def test_a_wrap_is_seen_beside_other_long_lines(diagnose, above):
    assert diagnose(above, "", LINES[1][:80], LINES[1][80:]).awaited == [19]


def test_a_number_on_the_next_line_is_not_part_of_a_rank(diagnose):
    assert diagnose(LINES[2], "7").awaited == [25]


def test_one_record_with_many_lines(case_of):
    assert_is_the_timeout(case_of(json.dumps({"message": TEXT})).diagnosis)


def test_two_ranks_messages_on_one_line(diagnose):
    assert_is_the_timeout(diagnose(LINES[1] + LINES[2] + LINES[3]))


@pytest.mark.parametrize("block_bytes", [150, 260, 4096, 4200])
def test_block_boundaries_change_nothing(case_of, monkeypatch, block_bytes):
    monkeypatch.setattr(sources, "BLOCK_BYTES", block_bytes)
    for filler in range(800, 860, 3):
        found = case_of("idle\n" * filler + TEXT + "idle\n" * 99).diagnosis
        assert_is_the_timeout(found)
        assert [(seen.line - filler, seen.count) for seen in found.evidence] == [(2, 1), (3, 1), (4, 1)]  # fmt: skip


def test_a_truncated_archive_gives_what_it_holds(case_of):
    noise = random.Random(1).randbytes(40_000).hex()
    found = case_of(gzip.compress((TEXT + noise).encode())[:-9000]).diagnosis
    assert_is_the_timeout(found)
    assert "only in part" in found.caveats[0]


def test_a_flood_is_counted_and_hides_no_rank(diagnose):
    line = "[rank{}]: /src/a.cu:9: f: block: [{},0,0], thread: [0,0,0] Assertion `i < n` failed."
    found = diagnose(*(line.format(1, block) for block in range(100, 900)), line.format(5, 100))
    assert [(seen.rank, seen.count) for seen in found.evidence] == [(1, 800), (5, 1)]


def test_a_flood_hides_no_number_that_matters(diagnose):
    line = "NVRM: Xid (PCI:0000:1b:00): {}, pid=7"
    assert diagnose(*[line.format(63)] * 200, line.format(79)).failure.line == 201
    line = "DeepEP timeout for barrier, rank 1, dst_rank {}"
    assert diagnose(*[line.format(2)] * 200, line.format(3)).awaited == [2, 3]


@pytest.mark.parametrize(
    ("prefix", "rank"),
    [
        ("[rank7]:[E203 04:05:06.123456789 ProcessGroupNCCL.cpp:9] ", 7),
        ("[1,12]<stderr>:", 12),
        ("[2026-02-03 04:05:06 DP2 TP9 EP9] ", 9),
        ("[2026-02-03 04:05:06 DP2 TP0] ", None),
        ("[2026-02-03 04:05:06 PP1 TP3] ", None),
        ("(Worker_DP1_TP2_EP6 pid=9) ERROR 02-03 04:05:06 [core.py:9] ", 6),
        ("(EngineCore_DP1 pid=8) (VllmWorker rank=2 pid=9) ", None),
        ("(VllmWorker rank=2 pid=9) ", 2),
        ("ep-worker-1  | [default3]:", None),
    ],
)
def test_a_prefix_gives_a_rank_only_if_it_is_global(prefix, rank):
    line = parse_line(prefix + "KeyError: 1")
    assert (line.rank, line.body) == (rank, "KeyError: 1")


PIECES = [
    *(cue for signature in SIGNATURES for cue in signature.cues),
    *(word + " " for line in LINES for word in line.split()),
    *LINES * 20,
    *["\n", "\r", "\x1b[2J", "\x1b]0;x\x07", "\x9b", "\u202e", "[rank99999]: ", "9" * 30, "0", "-1"] * 10,
    *['{"log": "', '"}', r"\ud800", '  File "a.py", line 1, in capture\n', "Traceback (most recent call last):\n"] * 10,
    *["vllm serve x -dp ", "sglang.launch_server --tp ", " --nnodes ", " -dpl ", "3", "4096", "999999999"] * 10,
    *["DeepEP combine (scale-up wait) timeout, scale-out: ", "/", ", scale-up: ", "\nStride: ", "\ndim: 2 "] * 10,
]  # fmt: skip


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES).map(str.encode) | st.binary(max_size=3), max_size=60))
def test_no_input_crashes_or_reaches_the_terminal(case_of, pieces):
    case = case_of(b" " + b"".join(pieces))
    texts = [render(case.diagnosis), *(seen.message for seen in case.diagnosis.evidence)]
    if case.diagnosis.failure:
        texts.append(scenario_text(case, case.diagnosis.failure))
        parse_scenario(texts[-1], "fuzzed.yaml")
    assert "".join(texts).replace("\n", "").isprintable()
    json.dumps(case.diagnosis.to_json())
