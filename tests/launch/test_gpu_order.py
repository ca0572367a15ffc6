import os

import pytest
import ray

from stress.launch.gpu_order import remember_gpu_order, restore_gpu_order

VISIBLE = "CUDA_VISIBLE_DEVICES"


@pytest.mark.parametrize(
    ("on_the_host", "from_ray", "due"),
    [
        ("0,1,2,3", "2,0,3,1", "0,1,2,3"),
        ("3,2,1,0", "2,0,3,1", "3,2,1,0"),
        ("GPU-f1,GPU-0a,GPU-77", "GPU-77,GPU-f1,GPU-0a", "GPU-f1,GPU-0a,GPU-77"),
        ("GPU-f1,GPU-0a,GPU-77", "GPU-77,GPU-f1", "GPU-f1,GPU-77"),
        ("", "10,2,9", "2,9,10"),
        ("0,1", "", ""),
    ],
)
def test_an_agent_keeps_its_gpus_and_gets_its_hosts_order(monkeypatch, on_the_host, from_ray, due):
    ((name, value),) = remember_gpu_order({VISIBLE: on_the_host}).items()
    monkeypatch.setenv(name, value)
    monkeypatch.setenv(VISIBLE, from_ray)
    restore_gpu_order()
    assert (os.environ[VISIBLE], name in os.environ) == (due, False)


def test_ray_fills_in_the_nodes_own_order(monkeypatch):
    """By the function through which each of Ray's workers takes on a runtime environment."""
    monkeypatch.setattr(os, "environ", {VISIBLE: "GPU-b,GPU-a"})
    ray._private.utils.update_envs(remember_gpu_order({}))
    os.environ[VISIBLE] = "GPU-a,GPU-b"
    restore_gpu_order()
    assert os.environ == {VISIBLE: "GPU-b,GPU-a"}
