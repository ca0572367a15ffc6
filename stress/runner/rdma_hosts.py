"""The RDMA probe between hosts that have no agents, for `doctor` and `isolate`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stress.analysis.rdma_paths import RdmaSurvey
from stress.launch.hosts import Host, ask_each
from stress.runner.rdma_probe import ProbePlan, library_of, probe_rdma
from stress.scenario.schema import Scenario

# A host meets one other in each round. The rest of the time is for settling doubts.
_ROUND_S, _SPARE_S = 3.0, 120.0


def probe_hosts(
    hosts: Sequence[Host],
    check: Callable[[], None],
    scenario: Scenario | None = None,
    max_rounds: int | None = None,
) -> RdmaSurvey | None:
    """None if there is no RDMA port, or no second host. A `scenario` gives the settings."""
    if len(hosts) < 2:
        return None

    def call(
        function: Callable[..., Any], arguments: Mapping[int, Sequence[Any]], timeout_s: float
    ) -> dict[int, Any]:
        by_name = {hosts[node].name: values for node, values in arguments.items()}
        answers, _ = ask_each([hosts[n] for n in arguments], function, timeout_s, check, by_name)
        return {n: answers[hosts[n].name] for n in arguments if hosts[n].name in answers}

    plan = ProbePlan(
        addresses=[host.address for host in hosts],
        budget_s=_SPARE_S + _ROUND_S * min(len(hosts), max_rounds or len(hosts)),
        library=library_of(scenario.backend_info) if scenario else None,
        env=dict(scenario.env) if scenario else {},
    )
    return probe_rdma(plan, call)
