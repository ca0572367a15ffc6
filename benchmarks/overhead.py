"""Checked and recorded steps against a bare loop of the same back end and shapes.

python benchmarks/overhead.py gloo
python benchmarks/overhead.py deepep-ll deepep-v2 nccl-ep
python benchmarks/overhead.py deepep-ll --set model.dtype=fp8
"""

import statistics
import sys
import tempfile

import click
from bare_loop import BareLoop

from stress.launch.cluster import Cluster
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from stress.scenario.loading import parse_scenario

TARGETS = {"gloo": 0.6, "deepep-ll": 0.85, "deepep-v2": 0.7, "nccl-ep": 0.7}
FP8_TARGETS = TARGETS | {"deepep-ll": 0.8}
ONE_GPU = """
topology: {ranks_per_node: 1}
model: {hidden: 7168, num_experts: 32, num_topk: 8, layers: 1}
workload: {steps: 15000, tokens_per_rank: 128, cuda_graph: true}
"""
SCENARIOS = {
    "gloo": """
topology: {nodes: 2, ranks_per_node: 4}
model: {hidden: 1024, layers: 1}
workload: {steps: 150, tokens_per_rank: 128}
""",
    # With no hook and no event the bare loop is at its fastest, so this is the hardest case.
    "deepep-ll": ONE_GPU + "backend_options: {return_recv_hook: false, async_finish: false}",
    "deepep-v2": ONE_GPU + "backend_options: {async_with_compute_stream: false}",
    "nccl-ep": ONE_GPU + "backend_options: {send_only: false}",
}


def scenario_of(backend, overrides):
    return parse_scenario(SCENARIOS[backend], backend, [f"backend={backend}", *overrides])


def measure(backend, overrides, pairs, cluster, out):
    """Whether the median ratio meets the target."""
    scenario = scenario_of(backend, overrides)
    bare_loop, ratios = BareLoop(scenario), []
    try:
        for pair in range(pairs):
            bare = bare_loop.steps_per_s(scenario.workload.steps)
            result = run_scenario(scenario, Options(out=out), cluster, Interrupt())
            if result["verdict"] != "pass":
                sys.exit(f"{backend}: {result['reason']}")
            checked = result["speed"]["steps_per_s"]
            ratios.append(checked / bare)
            print(f"{backend} pair {pair}: {checked:,.1f} of {bare:,.1f} steps/s, {ratios[-1]:.3f}")
    finally:
        bare_loop.close()
    median = statistics.median(ratios)
    target = (FP8_TARGETS if scenario.model.is_fp8 else TARGETS)[backend]
    print(f"{backend}: median {median:.3f} of the bare loop (target {target})")
    return median >= target


@click.command(help=__doc__)
@click.argument("backends", nargs=-1, required=True, type=click.Choice(list(SCENARIOS)))
@click.option("--set", "overrides", multiple=True)
@click.option("--pairs", default=5)
def main(backends, overrides, pairs):
    with tempfile.TemporaryDirectory() as out, Cluster("local") as cluster:
        met = [measure(name, overrides, pairs, cluster, out) for name in backends]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
