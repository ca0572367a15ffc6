"""Runs one scenario, on the synthetic ranks or on a real server."""

from collections.abc import Callable
from typing import Any

from stress.launch.cluster import Cluster
from stress.runner.fault_scheduler import refuse_faults
from stress.runner.interrupt import Interrupt
from stress.runner.options import Options, Progress
from stress.runner.server.run import ServerRun
from stress.runner.synthetic import SyntheticRun
from stress.scenario.schema import Scenario

__all__ = ["Options", "Progress", "run_scenario"]


def run_scenario(
    scenario: Scenario,
    options: Options,
    cluster: Cluster,
    interrupt: Interrupt,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> dict[str, Any]:
    """Returns what `verdict.json` holds. One `cluster` serves any number of runs in turn."""
    refuse_faults(scenario, options.allow_commands, cluster.embedded)
    kind = SyntheticRun if scenario.server is None else ServerRun
    return kind(scenario, options, cluster, interrupt, on_progress).run()
