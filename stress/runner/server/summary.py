"""What a server's requests and canaries add to its run's result: figures, doubts and warnings."""

from collections.abc import Iterator

from stress.analysis.server.coping import health_down_s
from stress.analysis.wording import counted
from stress.history.results.server import ServerResult
from stress.kinds import Ending
from stress.runner.server.canaries import Canaries
from stress.runner.server.requests import RequestBook
from stress.scenario.schema import Scenario
from stress.traffic.server_load import trace_left_out

# Beyond the first the result says that the load was late, and beyond the second it cannot pass.
_LATE_S, _TOO_LATE_S = 0.05, 1.0


def add_requests(result: ServerResult, book: RequestBook) -> None:
    if book.identity is not None:
        result.version, result.model = book.identity.version, book.identity.model
    result.requests = {str(ending): count for ending, count in book.endings.items()}
    # Percentiles would take too long for each of a long run's interim verdicts.
    if book.is_closed:
        result.latency, result.send_lag_p99_s = book.latency(), book.send_lag_p99_s()


def doubts(scenario: Scenario, book: RequestBook, canaries: Canaries | None) -> Iterator[str]:
    """Why a run in which nothing failed still cannot pass."""
    totals = canaries.totals() if canaries else None
    if refused := book.all_endings[Ending.REJECTED] + book.all_endings[Ending.UNSENT]:
        yield f"{counted(refused, 'request')} never ran: {book.refusal}"
    if canaries is None or canaries.reference is None or totals is None or not totals.checked:
        yield "the server's answers were never checked"
        return
    if (dp_rank := canaries.reference.noisy_rank) is not None:
        yield f"DP rank {dp_rank}'s answers waver far more than the others', which may be a fault"
    if not canaries.reference.can_tell:
        yield f"the server's own noise, {totals.noise:.2g} nats, would hide a wrong answer"
    if totals.unclear:
        yield (
            f"{totals.unclear} of {totals.checked} canaries were beyond the tolerance, and right "
            "when asked again: that may be noise, or a passing fault"
        )
    if any(fault.flips_a_checked_bit for fault in scenario.faults):
        yield "data was corrupted, and no canary showed it"
    if not book.endings[Ending.COMPLETED]:
        yield "the load had no request that ran to its end"
    if book.is_closed and (lag_s := book.send_lag_p99_s() or 0.0) > _TOO_LATE_S:
        yield f"the load fell {lag_s:.1f} s behind, so the server did not get what was planned"


def clean_run_warnings(scenario: Scenario, book: RequestBook) -> Iterator[str]:
    if book.longest_gap_s > scenario.deadlines.step_s:
        yield f"one request got no token for {book.longest_gap_s:.1f} s, while others did"
    if down_s := health_down_s(book.health):
        yield f"/health did not answer 200 for {down_s:.1f} s, though no request failed"
    if scenario.expect.server is not None:
        yield "nothing failed, so expect.server had no failure to bound"


def load_warnings(scenario: Scenario, book: RequestBook) -> Iterator[str]:
    if left_out := trace_left_out(scenario):
        yield f"{counted(left_out, 'request')} of the trace would come after workload.duration"
    if (lag_s := book.send_lag_p99_s() or 0.0) > _LATE_S:
        yield f"the load fell behind: 1 request in 100 was sent {lag_s:.2f} s late or more"
