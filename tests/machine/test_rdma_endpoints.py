import os

import pytest

from stress.machine import rdma_endpoints
from stress.machine.rdma_endpoints import Library, find_rails

NCCL, NVSHMEM = Library


@pytest.fixture
def find(tree, monkeypatch):
    """Four GPUs with a RoCE port each, and a port for storage."""
    tree.server(roce=True).hca("mlx5_10", "pci0000:80/0000:80:01.0/0000:81:00.0", roce=True)
    monkeypatch.setattr(rdma_endpoints, "read_gpus", tree.read_gpus)
    monkeypatch.setattr(os, "environ", {"HOME": str(tree.root), "PATH": ""})
    return lambda library=None, gpus=(), **env: find_rails(library, env, gpus, tree.root)


def devices(rails):
    return [int(end.port.removeprefix("mlx5_").partition(":")[0]) for end in rails.endpoints]


def test_the_ports_in_use_are_those_of_the_ranks_gpus(find):
    assert devices(find()) == [0, 1, 2, 3]
    assert devices(find(gpus=["GPU-1", "GPU-3"])) == [1, 3]


@pytest.mark.parametrize(
    ("library", "name", "value", "expected"),
    [
        (NCCL, "NCCL_IB_HCA", "mlx5_1", [1, 10]),
        (NCCL, "NCCL_IB_HCA", "=mlx5_1:1,mlx5_2,", [1, 2]),
        (NCCL, "NCCL_IB_HCA", "mlx5_1:2", []),
        (NCCL, "NCCL_IB_HCA", "^mlx5_1", [0, 2, 3]),
        (NCCL, "NCCL_IB_HCA", "^=mlx5_1", [0, 2, 3, 10]),
        (NCCL, "NVSHMEM_HCA_LIST", "mlx5_1", [0, 1, 2, 3, 10]),
        (NVSHMEM, "NCCL_IB_HCA", "mlx5_1", [0, 1, 2, 3, 10]),
        (NVSHMEM, "NVSHMEM_HCA_LIST", "mlx5_1", [1]),
        (NVSHMEM, "NVSHMEM_HCA_PE_MAPPING", "mlx5_0:1:2,mlx5_3:1:2", [0, 3]),
        (None, "NVSHMEM_HCA_LIST", "^mlx5_10:1", [0, 1, 2, 3]),
    ],
)
def test_each_library_reads_its_own_list_of_ports(find, tree, library, name, value, expected):
    tree.gpus.clear()
    assert devices(find(library, **{name: value})) == expected


def test_a_gpus_own_port_is_kept_when_it_is_down(find, tree):
    tree.port("mlx5_2", "state", "1: DOWN")
    assert [end.active for end in find().endpoints] == [True, True, False, True]


@pytest.mark.parametrize(
    ("env", "index", "exists"),
    [
        ({}, 3, True),
        ({"NCCL_IB_GID_INDEX": "-1"}, 3, True),
        ({"NCCL_IB_GID_INDEX": "1"}, 1, True),
        ({"NCCL_IB_GID_INDEX": "7"}, 7, False),
        ({"NCCL_IB_ROCE_VERSION_NUM": "1"}, 2, True),
        ({"NCCL_IB_ADDR_RANGE": "192.0.2.0/24"}, 3, True),
        ({"NCCL_IB_ADDR_RANGE": "10.0.0.0/8"}, 0, True),
    ],
)
def test_the_gid_is_the_one_that_the_library_takes(find, env, index, exists):
    end = find(**env).endpoints[0]
    assert (end.gid_index, end.gid is not None) == (index, exists)


def test_nccls_files_come_after_the_environment(find, tree):
    tree.write(
        "etc/nccl.conf", "# NCCL_IB_SL=5\r\nNCCL_IB_TC=1\r\nNCCL_IB_GID_INDEX=2\r\nNCCL_IB_PKEY=1"
    )
    tree.write(".nccl.conf", "NCCL_IB_TC=0x6a")
    end = find(NCCL_IB_GID_INDEX="1").endpoints[0]
    assert (end.service_level, end.traffic_class, end.gid_index, end.pkey_index) == (
        None,
        106,
        1,
        1,
    )


@pytest.mark.parametrize(
    ("env", "gap"),
    [
        ({}, "ib_read_lat is not installed (it is in the package perftest)"),
        ({"NCCL_IB_HCA": "mlx4"}, "no RDMA port is up"),
        ({"NCCL_IB_GID_INDEX": "three"}, "a setting of NCCL cannot be read"),
    ],
)
def test_a_node_that_cannot_be_probed_says_why(find, env, gap):
    assert find(**env).gap.startswith(gap)
