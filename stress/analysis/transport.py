"""What carried a run's rows."""

from collections.abc import Mapping

from stress.analysis.verdict import Transport
from stress.scenario.schema import Scenario


def transport_of(scenario: Scenario, hosts: int, gpus: Mapping[int, str]) -> Transport:
    """`gpus` has each rank's GPU. Only what the set-up leaves no choice in counts as proved."""
    cards = len(set(gpus.values()))
    if scenario.backend == "gloo" or (scenario.backend == "nccl" and cards < len(gpus)):
        return Transport(name="tcp", proved=True)
    if cards == 1:
        return Transport(name="local", proved=True)
    if not cards:
        return Transport(name="unknown")
    return Transport(name="nvlink" if hosts == 1 else "rdma")
