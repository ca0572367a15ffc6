"""SGLang's build of DeepEP 2.5. Where `deep_ep` itself is 2.5, every test of V2 runs on that."""

import pytest

from tests.gpu import on_gpu

pytestmark = pytest.mark.gpu
V25 = {"module": "deep_ep_v25"}


@pytest.mark.parametrize(("dtype", "cuda_graph"), [("bf16", False), ("fp8", True)])
def test_every_row_is_right_and_the_record_names_the_build(run, dtype, cuda_graph):
    changes = {"model": {"dtype": dtype}, "workload": {"cuda_graph": cuda_graph}}
    result = run(**on_gpu("deepep-v2", backend_options=V25, **changes))
    result.assert_clean()
    for row in result.rows("ranks"):
        assert [name for name in dict(row["versions"]) if "deep" in name] == ["sgl-deep-ep-v25"]


def test_a_rank_can_hold_512_experts(run):
    run(**on_gpu("deepep-v2", backend_options=V25, model={"num_experts": 2048})).assert_clean()


@pytest.mark.alone
def test_its_own_timeout_is_recorded_for_a_rank_that_stays_away(run):
    changes = on_gpu(
        "deepep-v2",
        backend_options={**V25, "num_gpu_timeout_secs": 20},
        faults=[{"kind": "hang", "rank": 1, "step": 3}],
        topology={"ranks_per_node": 2},
    )
    result = run(**changes, deadlines={"step": "4s", "linger": "60s"})
    assert result.finding == ("stall", [1]) and "ep_timeout" in result["consequences"]
