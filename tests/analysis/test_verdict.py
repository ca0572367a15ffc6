import dataclasses

import pytest

from stress.analysis.evidence import Blame
from stress.analysis.survival import survival_problem
from stress.analysis.verdict import RunFacts, Transport, judge
from stress.history.records import FailureRow
from stress.kinds import CulpritKind, Outcome
from stress.markers import position as at
from stress.markers.status import RankStatus
from tests.running import scenario

DONE = {"position": at.stage_exit(at.Stage.STEPS), "steps": 6, "checked_batches": 12}
STATUSES = tuple(RankStatus(rank, **DONE) for rank in range(4))
CLEAN = RunFacts(outcome=Outcome.CLEAN, statuses=STATUSES, hosts=1, gpus=0)
STALLED = {
    "outcome": Outcome.FAILED,
    "failure": FailureRow(kind="stall", step=2, phase="combine", message="", source="watchdog"),
    "culprit": Blame(kind=CulpritKind.RANK, ranks=(3,), nodes=(1,)),
}
FREEZE = [{"kind": "freeze", "rank": 3}]
ONLY_REQUESTS = {"tokens_per_rank": None, "requests": {"rate": 0}}
SHORT_CHUNKS = {**ONLY_REQUESTS, "scheduler": {"prefill_chunk": 256}}
PROMPT = {"kind": "long_context", "rank": 0, "step": 2}
FIRED = {"fired": frozenset({0})}
UNCHECKED = (*STATUSES[:3], RankStatus(3, **{**DONE, "checked_batches": 11}))


@pytest.mark.parametrize(
    ("asked", "happened", "verdict"),
    [
        ({}, {}, "pass"),
        ({}, STALLED, "fail"),
        ({}, {"statuses": UNCHECKED}, "inconclusive"),
        ({}, {"cut_short": "stopped"}, "inconclusive"),
        ({}, {**STALLED, "cut_short": "stopped"}, "fail"),
        ({"expect": {"failure": "stall"}}, {}, "fail"),
        ({"expect": {"failure": "stall"}}, STALLED, "pass"),
        ({"expect": {"failure": "stall"}}, {**STALLED, "cut_short": "stopped"}, "inconclusive"),
        ({"expect": {"failure": "stall"}}, {**STALLED, "survival_problem": "no"}, "fail"),
        ({"expect": {"failure": "stall"}, "faults": FREEZE}, STALLED, "inconclusive"),
        ({"expect": {"failure": "stall"}, "faults": FREEZE}, {**STALLED, **FIRED}, "pass"),
        ({"expect": {"failure": "hardware"}, "faults": FREEZE}, STALLED, "fail"),
        ({"expect": {"step": 2, "phase": "combine"}}, STALLED, "pass"),
        ({"expect": {"step": 0}}, STALLED, "fail"),
        ({"expect": {"culprit": {"rank": 3, "node": 1}}}, STALLED, "pass"),
        ({"expect": {"culprit": {"rank": 0}}}, STALLED, "fail"),
        ({"expect": {"culprit": {"node": 1}}}, STALLED, "fail"),
        ({"expect": {"culprit": "unknown"}}, STALLED, "fail"),
        ({"expect": {"stragglers": [1]}}, {}, "fail"),
        ({"expect": {"stragglers": []}}, STALLED, "fail"),
        ({"expect": {"failure": "stall", "stragglers": []}}, STALLED, "inconclusive"),
        ({"workload": SHORT_CHUNKS, "faults": [{**PROMPT, "tokens": 1024}]}, FIRED, "pass"),
        ({"workload": SHORT_CHUNKS, "faults": [{**PROMPT, "tokens": 1025}]}, FIRED, "inconclusive"),
        (
            {"workload": {**ONLY_REQUESTS, "requests": {"rate": 2, "prompt": 500_000}}},
            {},
            "inconclusive",
        ),
        ({"faults": [{"kind": "corrupt", "rank": 0}]}, FIRED, "fail"),
        ({"require": {"hosts": 2}}, {"cut_short": "stopped"}, "fail"),
        ({"require": {"gpus": 1}}, {"gpus": None}, "inconclusive"),
        ({"require": {"transport": "rdma"}}, {"transport": Transport(name="rdma")}, "inconclusive"),
    ],
)
def test_the_first_rule_that_applies_decides(asked, happened, verdict):
    assert judge(scenario(**asked), dataclasses.replace(CLEAN, **happened))[0] == verdict


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, None),
        ({"masked": ()}, "masked []"),
        ({"masked": (1, 2)}, "masked [1, 2]"),
        ({"position": 0}, "did not go on"),
        ({"checked_batches": 11}, "without all its checks"),
    ],
)
def test_survivors_must_finish_checked_and_mask_exactly_the_lost_rank(change, words):
    statuses = [
        RankStatus(r, **{**DONE, "masked": (2,), **(change if r == 0 else {})}) for r in range(4)
    ]
    problem = survival_problem(scenario(), [2], statuses, [])
    assert problem is None if words is None else words in problem
