"""Containment, drift and the verdict, on made-up trials."""

import io
from random import Random
from xml.etree import ElementTree

import pytest
from rich.console import Console

from stress.analysis.drift import Metric, TimeSeries, trend_of
from stress.campaign.soak.judge import problems_of, stands_if_cut_short
from stress.campaign.soak.ledger import Entry, Problem, Sample, TrialOutcome
from stress.campaign.soak.plan import SoakPlan
from stress.campaign.soak.recorder import SoakRecorder
from stress.errors import BadInput, CannotStart
from stress.history.results.base import WhatRan
from stress.history.results.soak import BaselineResult
from stress.report.junit import junit
from stress.report.terminal.soak import print_soak
from stress.runner.run import Options
from tests.campaign.made_up import run_result
from tests.campaign.soak.soaking import campaign, stored
from tests.running import scenario

FROZEN = scenario(faults=[{"kind": "freeze", "rank": 1, "step": 2}], expect={"failure": "stall"})
STALE = {"kind": "wrong_result", "step": 2, "layer": 0, "buffer": "received", "mismatch": "stale"}
STUCK = "faults[0] (freeze) may still be in force: heal exited with 1"
MIB = 2**20


def result(verdict="pass", kind="stall", after_s=20.5, fired=True, **more):
    failure = kind and {"kind": kind, "phase": "dispatch", "detected_after_s": after_s}
    faults = [{"kind": "freeze", "fired": fired}]
    return run_result(FROZEN, failure, verdict=verdict, faults=faults, **more)


@pytest.mark.parametrize(
    ("seen", "found"),
    [
        (result(), []),
        (result(after_s=31), ["detected_late (freeze)"]),
        (
            result("fail", wrong_data={**STALE, "phase": None, "detected_after_s": 1}),
            ["wrong_result (stale) in dispatch"],
        ),
        (result("inconclusive", fired=False), ["stall in dispatch"]),
        (result("inconclusive", None, fired=False), []),
        (result("inconclusive", warnings=[STUCK]), ["not_freed (freeze)"]),
        (result("inconclusive", stuck_faults=["in other words"]), ["not_freed (freeze)"]),
        (result("inconclusive", warnings=[STUCK], stuck_faults=[]), []),
        (result("fail", reason_code="require.gpus"), ["requirement"]),
        (result("inconclusive", reason_code="require.gpus"), []),
        (result("fail", None), ["undetected (freeze)"]),
        (result("fail", "ep_assertion"), ["ep_assertion in dispatch"]),
        (result("fail", reason="require.gpus is 8, and the run had 0"), ["requirement"]),
    ],
)
def test_a_lethal_fault_must_be_contained(seen, found):
    problems = problems_of(FROZEN, seen, 10)
    assert [problem.signature for problem in problems] == found


def test_a_stop_is_not_taken_for_a_failure_and_hides_none():
    kinds = ("process_died", "network_error", "stall", "wrong_result")
    assert [k for k in kinds if stands_if_cut_short(FROZEN, result("fail", k))] == ["wrong_result"]
    assert not stands_if_cut_short(FROZEN, result("inconclusive"))


@pytest.mark.parametrize(
    ("metric", "limit", "value", "drifted"),
    [
        (Metric.HOST_MEMORY, 50, lambda share: 100 + 100 * share, True),
        (Metric.HOST_MEMORY, 50, lambda share: 100 + 40 * share, False),
        (Metric.HOST_MEMORY, 50, lambda share: 1000 * min(share, 0.2), False),
        (Metric.HOST_MEMORY, 50, lambda share: 1000 * (share > 0.5), False),
        (Metric.LATENCY, 0.5, lambda share: 100 + 100 * (share > 0.5), True),
        (Metric.LATENCY, 0.5, lambda share: 100 + 900 * (0.6 < share < 0.95), False),
    ],
)
@pytest.mark.parametrize("count", [40, 5000])
def test_only_growth_that_lasts_is_drift(metric, limit, value, drifted, count):
    series, random = TimeSeries(), Random(count)
    for index in range(count):
        series.add(index, value(index / count) + random.random())
    assert len(series.points) <= 128
    assert trend_of(series, metric, limit).drifted == drifted


def open_record(out, resume=False, loaded=None, **coverage):
    loaded = loaded or campaign(vary={"model.dtype": ["bf16", "fp8"]}, coverage=coverage)
    plan = SoakPlan(loaded=loaded, trials=1, resume=resume, renderers={"junit.xml": junit})
    return SoakRecorder(plan, Options(out=str(out), run_id="s"), None)


def count(record, dtype="bf16", word=TrialOutcome.CLEAN, hosts=("a", "b"), **more):
    ran = WhatRan(backend="gloo", transport="tcp", hosts=2, gpus=0, shared_gpus=False)
    number = record.tally.trials
    entry = Entry(
        number=number,
        run_id=record.trial_id(),
        role="drawn",
        result=word,
        reason="",
        cell={"model.dtype": dtype},
        lethal=False,
        started=True,
        **{"elapsed_s": 10.0 * number, "dispatches": 1, "hosts": hosts, "ran": ran, **more},
    )
    record.count(entry)


def marks(document):
    """What CI would show, after a terminal has shown the same."""
    print_soak(document, Console(file=io.StringIO()))
    cases = ElementTree.fromstring(junit(document)).iter("testcase")
    return {c.get("name"): c[0].tag for c in cases if c[0].tag in ("failure", "error")}


def test_a_soak_is_inconclusive_from_the_start_until_it_has_its_coverage(tmp_path):
    record = open_record(tmp_path, inconclusive="25%")
    assert stored(tmp_path / "s")["verdict"] == "inconclusive"
    assert b"<error" in (tmp_path / "s" / "junit.xml").read_bytes()
    count(record)
    count(record, "fp8", TrialOutcome.INCONCLUSIVE)
    document = record.result(None)
    assert "model.dtype = fp8" in document.reason
    assert marks(document) == {"verdict": "error", "minimum coverage": "error"}
    count(record, "fp8")
    assert "1 of 3 trials said nothing" in record.result(None).reason
    count(record)
    assert (record.result(None).verdict, marks(record.result(None))) == ("pass", {})
    assert record.result("interrupted").verdict == "inconclusive"
    for verdict, mark in (("fail", "failure"), ("inconclusive", "error")):
        record.baseline = BaselineResult(verdict=verdict, reason="slower")
        assert marks(record.result(None)) == {"verdict": mark, "baseline": mark}


def test_a_leak_outlives_its_process_and_a_resume_and_a_swap_is_told(tmp_path):
    record = open_record(tmp_path)
    for n in range(70):
        leak = Sample("gpu_memory", "node 1 (b)", "old" if n < 60 else "new", n % 60 * 20 * MIB)
        flat = Sample("gpu_memory", "node 0 (a)", "", 5000 * MIB)
        count(record, "fp8" if n else "bf16", hosts=("a", "bc"[n > 65]), samples=(flat, leak))
    before = record.result(None)
    assert record.save(before) is None
    after = open_record(tmp_path, resume=True).result(None)
    assert marks(after) == {"verdict": "failure", "drift (gpu_memory)": "failure"}
    assert "node 1 (b)" in after.findings[0].message
    assert after.warnings == ["from trial s-000066 on, node 1 is c, not b"]
    assert after.duration_s >= 690
    assert [key for key, value in after if value != getattr(before, key)] == [
        "duration_s",
        "resumes",
    ]


def test_a_trial_that_moves_no_row_covers_no_shape(tmp_path):
    record = open_record(tmp_path)
    count(record)
    count(record, "fp8", hollow=True)
    assert "model.dtype = fp8" in record.result(None).reason


def test_a_soak_that_is_resumed_on_another_build_cannot_pass(tmp_path):
    record = open_record(tmp_path)
    count(record, versions={"deep_ep": "1.2.1"})
    count(record, "fp8", versions={"deep_ep": "2.1.0"})
    document = record.result(None)
    assert document.verdict == "inconclusive"
    assert "deep_ep was 1.2.1, and in trial s-000001 it is 2.1.0" in document.reason


def test_findings_are_grouped_and_any_message_is_valid_xml(tmp_path):
    record = open_record(tmp_path)
    for signature in ("stall", "lost_node", "stall"):
        problem = Problem(signature=signature, kind=signature, message="\x1b[0m\x00 <&>")
        count(record, word=TrialOutcome.FAILED, problems=(problem, problem))
    document = record.result("interrupted")
    found = [(f.signature, f.count, f.first_trial) for f in document.findings]
    assert found == [("stall", 2, "s-000000"), ("lost_node", 1, "s-000001")]
    assert marks(document)["stall"] == marks(document)["verdict"] == "failure"


def test_a_resume_refuses_another_campaign_or_a_damaged_ledger_and_ends_the_old_driver(tmp_path):
    old = open_record(tmp_path)
    count(old)
    old.save(old.result(None))
    with pytest.raises(BadInput, match="another campaign"):
        open_record(tmp_path, resume=True, trials=9)
    count(old)
    open_record(tmp_path, resume=True)
    with pytest.raises(CannotStart, match="another driver"):
        count(old)
    (part,) = (tmp_path / "s").glob("ledger/*.jsonl")
    for text, said in (
        (part.read_text() * 2, ":2: trial 1 is missing"),
        ("{", "damaged"),
        ("", "incomplete"),
    ):
        part.write_text(text)
        with pytest.raises(BadInput, match=said):
            open_record(tmp_path, resume=True)
