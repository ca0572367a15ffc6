"""Finds what went wrong in one trial of a soak, beyond what its fault was bound to cause."""

from stress.analysis.signature import Signature, signature_of
from stress.campaign.soak.ledger import Problem
from stress.history.results.run import RunResult
from stress.kinds import FailureKind, Phase, Verdict
from stress.scenario.schema import Scenario

# What the end of a job looks like to the ranks that are still there.
_ECHOES_OF_A_STOP = (FailureKind.PROCESS_DIED, FailureKind.NETWORK_ERROR)


def problems_of(scenario: Scenario, result: RunResult, grace_s: float) -> list[Problem]:
    fault = scenario.faults[0].kind if scenario.faults else "no fault"
    stuck = [_of_fault("not_freed", fault, said) for said in result.stuck_faults]
    return _of_the_run(scenario, result, fault, grace_s) + stuck


def _of_the_run(scenario: Scenario, result: RunResult, fault: str, grace_s: float) -> list[Problem]:
    failure, signature = result.failure, signature_of(result)
    failed = result.verdict == Verdict.FAIL
    if result.broke_a_requirement:
        return [Problem.of(Signature("requirement"), result.reason)]
    if failure is None or signature is None:
        message = f"after {fault}, {result.reason}"
        return [_of_fault("undetected", fault, message)] if failed else []
    if wrong := result.wrong_data:
        # The fault's culprit is not the one who made this.
        message = f"beside {fault}, a call returned wrong data: {wrong.message}"
        return [Problem.of(signature, message, is_the_cause=True)]
    if failed or not all(one.fired for one in result.faults):
        # It may be just the failure that was expected, but the fault cannot have caused it.
        said = result.reason if failed else f"{failure.kind} before {fault} had fired"
        hosts = tuple(result.culprit.hosts if result.culprit else ())
        message, injected = f"{said}: {failure.message}", result.injected
        return [Problem.of(signature, message, hosts=hosts, is_the_cause=True, injected=injected)]
    if (limit_s := _deadline_s(scenario, result) + grace_s) < failure.detected_after_s:
        message = f"{fault} was noticed after {failure.detected_after_s:.1f} s, over {limit_s:g} s"
        return [_of_fault("detected_late", fault, message)]
    return []


def stands_if_cut_short(scenario: Scenario, result: RunResult) -> bool:
    """Whether a trial counts although the soak was stopped in it. If not, it is run again."""
    if result.verdict != Verdict.FAIL or not result.failure:
        return result.verdict is Verdict.PASS
    return result.failure.kind not in (*_ECHOES_OF_A_STOP, scenario.expect.failure)


def _of_fault(kind: str, fault: str, message: str) -> Problem:
    return Problem(signature=f"{kind} ({fault})", kind=kind, message=message)


def _deadline_s(scenario: Scenario, result: RunResult) -> float:
    deadlines, phase = scenario.deadlines, result.failure and result.failure.phase
    if result.deadline is not None and result.deadline.auto:
        return max(deadlines.step_s, result.deadline.seconds) + result.deadline.excused_s
    if phase in (Phase.WARMUP, Phase.GRAPH_CAPTURE):
        return deadlines.warmup
    return deadlines.startup if phase == Phase.INIT else deadlines.step_s
