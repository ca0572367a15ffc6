"""The real driver, held to one core, with 128 simulated agents and 1,024 ranks. One then freezes.

python benchmarks/driver_scale.py
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import ray
from simulated_agents import Agents, SimulatedCluster

from stress.launch.agent import POLL_S
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from stress.scenario.loading import parse_scenario

DEADLINE_S, FROZEN_RANK = 3, 77
SCENARIO = """
backend: deepep-v2
topology: {{nodes: {nodes}, ranks_per_node: 8}}
model: {{preset: deepseek-v3, layers: 1, num_experts: 1024}}
workload: {{steps: 1000000, tokens_per_rank: 128, cuda_graph: true}}
deadlines: {{step: {deadline_s}s, linger: 0s}}
"""


def hold_to_core(core):
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {core})


@click.command(help=__doc__)
@click.option("--nodes", default=128)
@click.option("--seconds", default=60)
def main(nodes, seconds):
    scenario = parse_scenario(SCENARIO.format(nodes=nodes, deadline_s=DEADLINE_S), "scale")
    *others, core = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others)
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    clocks = []

    def note(progress):
        if progress.activity == "running":
            clocks.append((time.monotonic(), time.process_time()))

    with tempfile.TemporaryDirectory() as out, SimulatedCluster("local") as cluster:
        cluster.connect()
        cluster.agents = Agents.remote(seconds, FROZEN_RANK)
        hold_to_core(core)
        result = run_scenario(scenario, Options(out=out), cluster, Interrupt(), note)
        waits_s = ray.get(cluster.agents.waits.remote())
    if not result["failure"]:
        sys.exit(result["reason"])
    wall_s, cpu_s = np.subtract(clocks[-1], clocks[0])
    figures = [
        ("share of its core that the driver used", cpu_s / wall_s, 1.0),
        ("an agent's wait for the next poll, median, s", np.median(waits_s), POLL_S),
        ("the same, at most, s", max(waits_s), 2.0),
        ("stall noticed after, s", result["failure"]["detected_after_s"], DEADLINE_S + 1),
    ]
    for name, figure, limit in figures:
        print(f"{name}: {figure:.2f} (limit {limit:g})")
    print(f"{len(waits_s) / wall_s:.0f} reports a second; {result['reason']}")
    is_right = result["culprit"]["ranks"] == [FROZEN_RANK]
    sys.exit(not is_right or any(figure > limit for _, figure, limit in figures))


if __name__ == "__main__":
    main()
