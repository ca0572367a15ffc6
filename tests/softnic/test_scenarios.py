"""The soft NIC's keys in scenarios, and what `soak` and `shrink` do with them."""

import pytest

from stress.analysis.signature import Signature
from stress.campaign.shrink.search import Search
from stress.errors import BadInput
from stress.scenario.loading import dump_scenario, parse_scenario
from stress.softnic.holds import holds_of
from tests.campaign.made_up import STALL, trial
from tests.campaign.soak.soaking import campaign, draws
from tests.softnic.bench import SOFT, soft

DROP = {"kind": "rdma_drop", "from_rank": 0, "to_rank": 2}
NORMAL = {"backend": "deepep", "topology": {"ranks_per_node": 8}}
REAL = {"topology": {"rdma": "real"}}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"backend": "gloo"}, "topology.rdma: the soft NIC serves deepep, .* not gloo"),
        ({"backend": "deepep"}, "ranks_per_node: must be 8"),
        ({"topology": {"nodes": 1}}, "takes two or more"),
        ({**REAL, "rdma_schedule": "adversarial"}, "set topology.rdma: soft"),
        ({**REAL, "faults": [DROP]}, "set topology.rdma: soft"),
        ({"rdma_schedule": "random"}, "expected prompt, adversarial or a list of holds"),
        ({"rdma_schedule": [{"cals": 2}]}, "Did you mean 'calls'"),
        ({"rdma_schedule": [{"to_rank": 4}]}, "to_rank"),
        ({"rdma_schedule": [{"phase": "experts"}]}, "a hold starts in dispatch or in combine"),
        ({"faults": [{**DROP, "to_rank": 1}]}, "rank 0 sends nothing to rank 1 .* sends to 2, 3"),
        ({**NORMAL, "faults": [{**DROP, "to_rank": 9}]}, r"It sends to 8\."),
        ({"faults": [{"kind": "loss", "node": 0, "fraction": 0.1}]}, "takes partition and flap"),
    ],
)
def test_what_the_soft_nic_cannot_do_is_bad_input(changes, said):
    with pytest.raises(BadInput, match=said):
        soft(**changes)


def test_a_stored_scenario_has_the_same_holds_and_faults():
    holds = [{"step": 1, "calls": 4, "carrying": "atomics"}, {"share": 0.25, "seed": 7}]
    first = soft(rdma_schedule=holds, faults=[{**DROP, "qps": [1], "op": "atomic", "after": 3}])
    again = parse_scenario(dump_scenario(first), "stored.yaml")
    assert (list(holds_of(again)), again.faults) == (list(holds_of(first)), first.faults)


def test_shrink_keeps_the_one_hold_that_matters():
    def fails(of):
        holds = of.rdma_schedule if isinstance(of.rdma_schedule, list) else []
        is_held = of.rdma_schedule == "adversarial" or any(h.carrying == "atomics" for h in holds)
        return {**STALL, "step": min(5, of.workload.steps - 1)} if is_held else None

    start = soft(rdma_schedule="adversarial", workload={"steps": 20})
    search = Search(start, Signature("stall", "dispatch"), 20, lambda of, _: trial(of, fails(of)))
    list(search.steps())
    best = search.path[-1].scenario
    assert [(hold.step, hold.carrying) for hold in best.rdma_schedule] == [(0, "atomics")]
    assert (best.workload.steps, best.topology.nodes) == (1, 2)


def test_a_soak_puts_rdma_faults_only_where_requests_flow():
    base = {**SOFT, **NORMAL, "topology": {**SOFT["topology"], **NORMAL["topology"]}}
    trials = draws(campaign(base=base, faults={"rdma_stall": 1}).space, 12)
    ends = {(f.from_rank, f.to_rank) for one in trials for f in one.scenario.faults}
    assert len(ends) > 2 and all(abs(source - target) == 8 for source, target in ends)
