"""Holds one trial's result against what its fault lets it do."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stress.analysis.signature import Signature, signature_of
from stress.campaign.soak_ledger import Problem
from stress.kinds import FailureKind, Phase, Verdict
from stress.scenario.rank_faults import Corrupt, KernelFault, Skip
from stress.scenario.schema import Scenario

Row = Mapping[str, Any]
# What the end of a job looks like to the ranks that are still there.
_ECHOES_OF_A_STOP = (FailureKind.PROCESS_DIED, FailureKind.NETWORK_ERROR)
# How a run warns that a cluster fault could not be undone.
_STUCK = "may still be in force"


def problems_of(
    scenario: Scenario, result: Row, grace_s: float, failures: Callable[[], Sequence[Row]]
) -> list[Problem]:
    """`failures` reads that table of the trial."""
    fault = scenario.faults[0].kind if scenario.faults else "no fault"
    stuck = [_of_fault("not_freed", fault, said) for said in result["warnings"] if _STUCK in said]
    return _of_the_run(scenario, result, fault, grace_s, failures) + stuck


def _of_the_run(
    scenario: Scenario,
    result: Row,
    fault: str,
    grace_s: float,
    failures: Callable[[], Sequence[Row]],
) -> list[Problem]:
    failure, signature = result["failure"], signature_of(result)
    failed = result["verdict"] == Verdict.FAIL
    if failed and result["reason"].startswith("require."):
        return [Problem.of(Signature("requirement"), result["reason"])]
    if signature is None:
        message = f"after {fault}, {result['reason']}"
        return [_of_fault("undetected", fault, message)] if failed else []
    if failed or not all(one["fired"] for one in result["faults"]):
        # It may be just the failure that was expected, but the fault cannot have caused it.
        said = result["reason"] if failed else f"{failure['kind']} before {fault} had fired"
        hosts = tuple((result["culprit"] or {}).get("hosts", ()))
        return [
            Problem.of(signature, f"{said}: {failure['message']}", hosts=hosts, is_the_cause=True)
        ]
    problems = []
    if (limit_s := _deadline_s(scenario, failure["phase"]) + grace_s) < failure["detected_after_s"]:
        message = (
            f"{fault} was noticed after {failure['detected_after_s']:.1f} s, over {limit_s:g} s"
        )
        problems.append(_of_fault("detected_late", fault, message))
    if FailureKind.WRONG_RESULT in result["consequences"] and not _spoils_data(scenario, result):
        problems += _wrong_data(fault, failures())
    return problems


def stands_if_cut_short(scenario: Scenario, result: Row) -> bool:
    """Whether a trial counts although the soak was stopped in it. If not, it is run again."""
    if result["verdict"] != Verdict.FAIL or not result["failure"]:
        return bool(result["verdict"] == Verdict.PASS)
    return result["failure"]["kind"] not in (*_ECHOES_OF_A_STOP, scenario.expect.failure)


def _of_fault(kind: str, fault: str, message: str) -> Problem:
    return Problem(signature=f"{kind} ({fault})", kind=kind, message=message)


def _deadline_s(scenario: Scenario, phase: str | None) -> float:
    deadlines = scenario.deadlines
    if phase in (Phase.WARMUP, Phase.GRAPH_CAPTURE):
        return deadlines.warmup
    return deadlines.startup if phase == Phase.INIT else deadlines.step


def _spoils_data(scenario: Scenario, result: Row) -> bool:
    """Whether wrong data is the fault's own doing, or the run's verdict has allowed for it."""
    return (
        scenario.survives
        or scenario.expect.failure == FailureKind.WRONG_RESULT
        or any(
            isinstance(fault, Corrupt | Skip)
            or (isinstance(fault, KernelFault) and result["shared_gpus"])
            for fault in scenario.faults
        )
    )


def _wrong_data(fault: str, rows: Sequence[Row]) -> list[Problem]:
    """Under its own signature, since the same bug may show in trials with no fault too."""
    wrong = [row for row in rows if row["kind"] == FailureKind.WRONG_RESULT]
    first = min(
        wrong,
        key=lambda row: (row["step"] or 0, row["layer"] or 0, row["buffer"] != "received"),
        default={"kind": FailureKind.WRONG_RESULT, "message": "its record is missing"},
    )
    signature = signature_of({"failure": first})
    assert signature is not None
    return [
        Problem.of(signature, f"beside {fault}, a call returned wrong data: {first['message']}")
    ]
