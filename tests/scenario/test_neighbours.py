"""Side traffic, rebalancing and idle gaps that cannot work are refused."""

import pytest

from stress.errors import BadInput
from stress.limits import predict
from tests.running import scenario

LOW_LATENCY = {"backend": "deepep-ll", "model": {"hidden": 2048}}
SHRINKING = {**LOW_LATENCY, "backend_options": {"enable_shrink": True}}
SOFT_V2 = {"backend": "deepep-v2", "topology": {"rdma": "soft"}}
REBALANCE = {"rebalance": {"every": 2}}


@pytest.mark.parametrize(
    ("base", "workload", "said"),
    [
        ({}, {"side_traffic": {"operations": "allgather"}}, "operations.*all_gather"),
        ({}, {"side_traffic": {"when": ["after"] * 5}}, "more entries than the 4 ranks"),
        ({}, {"side_traffic": {"size": 0}}, "side_traffic.size"),
        ({}, {"side_traffic": {"max_ctas": 1}}, "is for NCCL"),
        ({}, {"rebalance": {}}, "rebalance.every: .*before step 1000.*ends with step 5"),
        ({}, {"idle": {"first_step": 6}}, "idle.first_step"),
        ({}, {"rebalance": {"every": 2, "transport": "nccl"}}, "needs a GPU back end"),
        (SHRINKING, {"side_traffic": {}}, "needs every rank"),
        (SHRINKING, REBALANCE, "needs every rank"),
        (SOFT_V2, {"side_traffic": {}}, "only copy"),
        (SOFT_V2, REBALANCE, "give gloo"),
        ({"faults": [{"kind": "late_switch", "rank": 0}]}, {}, "without workload.rebalance"),
        (
            {"faults": [{"kind": "late_switch", "rank": 0}]},
            {**REBALANCE, "check_every": 2},
            "any step",
        ),
        (
            {"faults": [{"kind": "kill", "rank": 0, "step": 3, "phase": "rebalance"}]},
            REBALANCE,
            "only in steps 2, 4, and so on",
        ),
    ],
)
def test_what_cannot_work_is_refused(base, workload, said):
    with pytest.raises(BadInput, match=said):
        scenario(**base, workload=workload)


def test_check_names_the_weights_that_do_not_fit_the_gpu():
    workload = {"rebalance": {"every": 2, "expert_size": "1GiB"}}
    (found,) = predict(scenario(**LOW_LATENCY, workload=workload), gpu_bytes=8 * 2**30)
    assert found.field == "workload.rebalance.expert_size"
