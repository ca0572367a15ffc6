"""The time of a round of DeepEP's normal kernels over the soft NIC, with 2 x 8 ranks on one GPU.

Beside it runs one node of 8 ranks, which uses no NIC: that is what taking turns on the GPU costs.
Exits 1 if the round takes over 0.25 s.
"""

import sys
import tempfile

from stress.launch.cluster import Cluster
from stress.runner.interrupt import Interrupt
from stress.runner.run import Options, run_scenario
from stress.scenario.loading import parse_scenario

TARGET_S = 0.25
SCENARIO = """
backend: deepep
model: {hidden: 2048, layers: 1}
workload: {steps: 12, tokens_per_rank: 256}
"""
TOPOLOGIES = {
    "2 x 8 over the soft NIC": "{nodes: 2, ranks_per_node: 8, rdma: soft}",
    "1 x 8 with no NIC": "{nodes: 1, ranks_per_node: 8, share_gpus: true}",
}


def round_s(name, cluster, out):
    scenario = parse_scenario(f"{SCENARIO}topology: {TOPOLOGIES[name]}", name)
    result = run_scenario(scenario, Options(out=out), cluster, Interrupt())
    if result["verdict"] != "pass":
        sys.exit(f"{name}: {result['reason']}")
    seconds = 1 / result["speed"]["steps_per_s"]
    print(f"{name}: {seconds:.3f} s a round, first step after {result['first_step_s']:.1f} s")
    return seconds


def main():
    with tempfile.TemporaryDirectory() as out, Cluster("local") as cluster:
        soft_s, one_node_s = (round_s(name, cluster, out) for name in TOPOLOGIES)
    print(f"The ratio is {soft_s / one_node_s:.2f}. The target is {TARGET_S} s a round.")
    sys.exit(soft_s > TARGET_S)


if __name__ == "__main__":
    main()
