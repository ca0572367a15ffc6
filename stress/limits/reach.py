"""What a scenario asks for that its run never comes to."""

from collections.abc import Iterator

from stress.backends.violation import Violation
from stress.scenario.rdma_schedule import Hold
from stress.scenario.schema import Scenario


def out_of_reach(scenario: Scenario) -> Iterator[Violation]:
    asked = {
        f"faults[{i}].step": one.earliest_step(scenario) for i, one in enumerate(scenario.faults)
    }
    for field, step in {**asked, "expect.step": scenario.expect.step}.items():
        yield from _too_late(scenario, field, step, "the run cannot pass")
    if scenario.workload.rebalance is not None and scenario.topology.ranks == 1:
        yield Violation(
            limit="rebalance_peers",
            field="workload.rebalance",
            message="one rank has no peer to move an expert to, so the run cannot pass",
            fix="give topology two ranks or more, or leave it out",
        )
    if isinstance(scenario.rdma_schedule, list):
        for index, hold in enumerate(scenario.rdma_schedule):
            yield from _idle_hold(scenario, f"rdma_schedule[{index}]", hold)
    if scenario.topology.has_soft_nic:
        yield from _beyond_a_soft_nic(scenario)


def _too_late(scenario: Scenario, field: str, step: int | None, so: str) -> Iterator[Violation]:
    steps = scenario.workload.steps
    if steps is not None and step is not None and step >= steps:
        yield Violation(
            limit="last_step",
            field=field,
            message=f"step {step} never comes: the last is {steps - 1}, so {so}",
            fix=f"set workload.steps to {step + 1} or more, or choose an earlier step",
            step=step,
            threshold=steps,
        )


def _idle_hold(scenario: Scenario, field: str, hold: Hold) -> Iterator[Violation]:
    so = "this hold delays nothing"
    yield from _too_late(scenario, f"{field}.step", hold.step, so)
    if hold.from_rank is None or hold.to_rank is None:
        return
    if hold.to_rank not in (peers := scenario.rdma_peers(hold.from_rank)):
        yield Violation(
            limit="rdma_peer",
            field=f"{field}.to_rank",
            message=f"rank {hold.from_rank} sends nothing to rank {hold.to_rank} over RDMA, "
            f"so {so}",
            fix=f"choose a rank that it sends to: {', '.join(map(str, peers))}",
        )


def _beyond_a_soft_nic(scenario: Scenario) -> Iterator[Violation]:
    given = {"hosts": 1, "gpus": 1, "transport": "soft-rdma"}
    for key, required in scenario.require.model_dump(exclude_none=True).items():
        # A count is a least number, so 0 is always met.
        if required not in (given[key], 0):
            yield Violation(
                limit="soft_nic_requirement",
                field=f"require.{key}",
                message=f"the soft NIC gives {given[key]}, not {required}, so the run cannot pass",
                fix=f"set it to {given[key]}, or leave it out",
            )
