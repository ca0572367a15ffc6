"""What is made of loads, of disagreeing ranks and of a rerun, on small histories."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stress.analysis.load import find_loaded
from stress.analysis.stragglers import find_stragglers
from stress.history.records import FailureRow
from stress.markers import position as at
from stress.markers.load import Load
from stress.markers.pace import PaceMeter
from stress.markers.position import Point, Schedule, Stage
from stress.runner.rerun import find_faulty_operation
from stress.targets.synthetic.rank.step_sync import BatchMismatch, StepSync
from stress.traffic.plan import Plan
from tests.targets.synthetic.shapes import planned

SCHEDULE = Schedule(layers=1, attention_tp=1)


def pace_of(steps):
    """Each step is its load, and the milliseconds that its attention takes."""
    markers, now_ns = [], 0
    for step, (load, took_ms) in enumerate([*steps, steps[-1]]):
        for point in (*SCHEDULE.step_points, *SCHEDULE.round_points):
            value = {Point.ATTENTION_ENTER: load.pack(), Point.EXPERTS_EXIT: 8}.get(point, -1)
            markers.append((at.pack(Stage.STEPS, step, 0, point), now_ns, value))
            now_ns += took_ms * 10**6 if point is Point.ATTENTION_ENTER else 1000
    meter = PaceMeter(SCHEDULE)
    meter.add(np.array(markers))
    return meter.pace()


SHORT, LONG = (Load(8, decode_keys=keys, longest_decode=keys) for keys in (100, 10_000))


@pytest.mark.parametrize(
    ("ours", "theirs", "late", "loaded"),
    [
        ([(LONG, 100)] * 9, [(SHORT, 1)] * 9, [], [0]),
        ([(SHORT, 100)] * 9, [(SHORT, 1)] * 9, [0], []),
        ([(LONG, 900)] * 9, [(SHORT, 1)] * 9, [0], []),
        ([(LONG, 100)] * 9, [(LONG, 100)] * 9, [], []),
        # In a long run each bin holds steps of both kinds, and the peers' quickest is no standard.
        ([(LONG, 100)] * 600, [(SHORT, 1), (LONG, 100)] * 300, [], [0]),
    ],
)
def test_slowness_is_load_as_far_as_the_requests_explain_it(ours, theirs, late, loaded):
    paces = [pace_of(ours), *[pace_of(theirs)] * 3]
    assert (list(find_stragglers(paces, [8] * 4)), list(find_loaded(paces))) == (late, loaded)


def test_a_rank_with_another_count_is_a_mismatch(monkeypatch):
    def gather(parts, own, group):
        for rank, part in enumerate(parts):
            batch = step.batches[rank]
            tokens = batch.tokens + (rank == 2)
            part[:] = torch.tensor([0, tokens, batch.requests, len(batch.prefills), own[4]])

    scenario = planned()
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "new_group", lambda **options: None)
    step, sync = next(Plan(scenario)), StepSync(SimpleNamespace(rank=0), scenario.scheduler, 1.0)
    monkeypatch.setattr(torch.distributed, "all_gather", gather)
    with pytest.raises(BatchMismatch, match=r"rank 2 has .* where rank 0 planned"):
        sync.agree_on(step)


@pytest.mark.parametrize(
    ("failure", "operation", "said"),
    [
        ({"kind": "illegal_address", "operation": "combine", "rank": 1}, "combine", "on rank 1"),
        ({"kind": "out_of_memory", "operation": "combine", "rank": 1}, None, "ended otherwise"),
        (None, None, "did not come back"),
    ],
)
def test_a_rerun_names_an_operation_only_if_the_error_comes_back(failure, operation, said):
    def run(again):
        assert (again.compute.sync, again.workload.steps) == (True, 5)
        outcome = "failed" if failure else "clean"
        return {"failure": failure, "outcome": outcome, "reason": "", "path": ""}

    first = FailureRow(kind="cublas_failure", step=4, message="", source="exception")
    found = find_faulty_operation(planned(), first, run)
    assert found["operation"] == operation and said in found["message"]
    assert (
        find_faulty_operation(planned(workload={"compute": {"rerun": False}}), first, run) is None
    )
