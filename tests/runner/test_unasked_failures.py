"""Failures that no fault asked for, so that blame has nothing to go on but evidence."""

import dataclasses

import pytest

from stress.analysis.evidence import Evidence
from stress.analysis.signature import signature_of
from stress.runner.recorder import Recorder
from tests.runner.planted import CULPRIT

QUICK = {"step": "1.5s"}


def planted(run, bug):
    return run(
        backend="tests.runner.planted:Planted", backend_options={"bug": bug}, deadlines=QUICK
    )


@pytest.mark.parametrize(
    ("bug", "kind"), [("segfault", "process_died"), ("stopped_inside", "stall")]
)
def test_a_rank_that_crashes_or_is_stopped_inside_a_call_is_named(run, bug, kind):
    result = planted(run, bug)
    assert (result["verdict"], result.finding) == ("fail", (kind, [CULPRIT]))
    assert result.rows("faults") == []


@pytest.mark.parametrize("how", ["stale", "lost"])
def test_a_library_that_delivers_wrong_rows_fails(run, how):
    result = planted(run, how)
    failure = result["failure"]
    assert (result["verdict"], failure["mismatch"], failure["rank"]) == ("fail", how, CULPRIT)
    assert (failure["step"], failure["layer"]) == (2, 0)
    assert set(result["culprit"]["ranks"]) <= {CULPRIT}


@pytest.mark.parametrize("bug", ["hangs_inside", "raises_everywhere"])
def test_when_nothing_sets_a_rank_apart_nobody_is_accused(run, bug):
    result = planted(run, bug)
    assert (result["verdict"], result["culprit"]["kind"]) == ("fail", "unknown")
    assert CULPRIT in result["culprit"]["suspects"]


def test_a_rank_that_is_paused_just_when_the_deadline_passes_is_not_accused(run):
    result = run(
        backend="tests.runner.planted:Planted",
        backend_options={"bug": "hangs_beside_a_pause"},
        deadlines={"step": "3s"},
    )
    assert (result.finding, result["culprit"]["kind"]) == (("stall", []), "unknown")


@pytest.mark.parametrize("kind", ["freeze", "kill", "corrupt", "skip"])
def test_removing_the_fault_records_changes_nothing_in_the_blame(run, monkeypatch, kind):
    changes = {"faults": [{"kind": kind, "rank": 1, "step": 2}], "deadlines": QUICK}
    recorded = run(**changes)
    append = Recorder.append

    def without_faults(self, rows):
        append(self, [row for row in rows if row.table != "faults"])

    monkeypatch.setattr(Recorder, "append", without_faults)
    blind = run(**changes, expect={"culprit": {"rank": 3}})
    assert recorded.rows("faults") and not blind.rows("faults")
    assert blind.finding == recorded.finding
    assert blind["culprit"]["ranks"] == [1]
    assert not {"scenario", "faults", "expect"} & {f.name for f in dataclasses.fields(Evidence)}


def test_wrong_data_beside_an_expected_death_is_no_pass(run):
    result = run(
        backend="tests.runner.planted:Planted",
        backend_options={"bug": "swallows_errors"},
        topology={"nodes": 1},
        faults=[{"kind": "kill", "rank": 1, "step": 2, "phase": "combine"}],
        expect={"failure": "process_died"},
    )
    assert (result["verdict"], result.finding) == ("fail", ("process_died", [1]))
    assert (result["wrong_data"]["rank"], result["wrong_data"]["buffer"]) == (0, "combined")
    assert str(signature_of(result)).startswith("wrong_result")
