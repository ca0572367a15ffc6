"""How many SMs V2's kernels take, if the scenario does not say.

DeepEP works that out from the rates of the links. It asks `ibstat` for the rate of `mlx5_0`, and
`nvidia-smi` for NVLink's, and divides by zero if either gives no answer.
"""

import os
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from stress.backends.protocol import Setup
from stress.machine.nics import RdmaPort, rdma_ports

# In GB/s, for a rate that cannot be read: a NIC of 400 Gb/s, and DeepEP's figure for an H100.
_USUAL_RDMA_GBS, _USUAL_NVLINK_GBS = 50.0, 430.0


def agreed_num_sms(buffer: Any, nvlink_gbs: float, setup: Setup, group: dist.ProcessGroup) -> int:
    """DeepEP's own estimate. Ranks lay out their buffers by it, so all take the smallest.

    `nvlink_gbs` is 0 if DeepEP could not read it.
    """
    rdma_gbs = rdma_rate_gbs(rdma_ports(), os.environ.get("EP_NIC_NAME"))
    own = buffer.get_theoretical_num_sms(
        setup.num_experts,
        setup.num_topk,
        rdma_gbs=rdma_gbs or _USUAL_RDMA_GBS,
        nvlink_gbs=nvlink_gbs or _USUAL_NVLINK_GBS,
    )
    estimates = [0] * setup.num_ranks
    dist.all_gather_object(estimates, int(own), group)
    print(
        f"epstress: num_sms is {min(estimates)}. This rank's estimate was {own}, for RDMA at "
        f"{_shown(rdma_gbs, _USUAL_RDMA_GBS)} and NVLink at {_shown(nvlink_gbs, _USUAL_NVLINK_GBS)}"
    )
    return min(estimates)


def rdma_rate_gbs(ports: Sequence[RdmaPort], device: str | None) -> float:
    """Of the named device, or else of the fastest port that is up and can be opened. 0 if none."""
    named = [port for port in ports if port.name.partition(":")[0] == device]
    working = [port for port in named or ports if port.active and port.usable]
    return max((port.rate_gbps or 0 for port in working), default=0) / 8


def _shown(read_gbs: float, usual_gbs: float) -> str:
    return f"{read_gbs:g} GB/s" if read_gbs else f"an assumed {usual_gbs:g} GB/s"
