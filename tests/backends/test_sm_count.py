"""`deepep-v2`'s SM count. Gloo ranks are real here, and DeepEP's estimate is a stand-in."""

import re

import pytest
import torch
import torch.distributed as dist

from stress.backends.collective.direct import GlooDirect
from stress.backends.deepep_v2.sm_count import agreed_num_sms, rdma_rate_gbs
from stress.machine.nics import rdma_ports
from tests.gpu import on_gpu
from tests.node_tree import Tree


@pytest.mark.parametrize(("device", "due_gbs"), [(None, 50), ("mlx5_0", 12.5), ("absent", 50)])
def test_the_rate_is_the_named_or_the_fastest_working_ports(tmp_path, device, due_gbs):
    tree = Tree(tmp_path)
    tree.hca("mlx5_0", "pci0000:00/0000:01:00.0", rate="100 Gb/sec (4X EDR)")
    tree.hca("ibp_1", "pci0000:00/0000:02:00.0")
    tree.hca("ibp_2", "pci0000:00/0000:03:00.0", rate="800 Gb/sec (4X XDR)", up=False)
    assert rdma_rate_gbs(rdma_ports(tmp_path), device) == due_gbs


class Estimating(GlooDirect):
    """Only rank 2 can read the rate of its NVLink, which is slow."""

    def __init__(self, setup):
        super().__init__(setup)
        self.num_sms = agreed_num_sms(self, 80.0 * (setup.rank == 2), setup, dist.group.WORLD)

    def get_theoretical_num_sms(self, num_experts, num_topk, rdma_gbs, nvlink_gbs):
        assert rdma_gbs > 0 and nvlink_gbs > 0, "DeepEP would divide by zero"
        return nvlink_gbs // 10

    def versions(self):
        return {"num_sms": str(self.num_sms)}


def test_no_rate_is_zero_and_all_ranks_take_one_count(run):
    result = run(backend=f"{__name__}:Estimating", workload={"steps": 1})
    result.assert_clean()
    assert [dict(row["versions"])["num_sms"] for row in result.rows("ranks")] == ["8"] * 4
    assert "NVLink at an assumed 430 GB/s" in result.log(0)


@pytest.mark.gpu
def test_deepep_takes_the_count_though_it_cannot_read_the_nic(run):
    """Ranks that share a GPU have a fixed count, so this takes two GPUs."""
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    topology = {"ranks_per_node": 2, "share_gpus": False}
    result = run(**on_gpu("deepep-v2", topology=topology, env={"EP_NIC_NAME": "absent"}))
    result.assert_clean()
    counts = {re.search(r"num_sms is (\d+)", result.log(rank))[1] for rank in range(2)}
    assert len(counts) == 1 and int(counts.pop()) >= 4
