"""The options and traits that the back ends of DeepEP V1 share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stress.backends.deepep_common.distributions import v1_timeout_s
from stress.backends.deepep_common.limits import NVLINK_RANKS
from stress.backends.spec import BackendSpec
from stress.fields.units import Bytes, Count, Seconds, Section

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario


class V1Options(Section):
    num_qps_per_rank: Count | None = None
    num_rdma_bytes: Bytes | None = None
    allow_mnnvl: bool | None = None
    use_fabric: bool | None = None
    # How long this build waits for a peer. It tells epstress, and changes nothing in DeepEP.
    compiled_timeout: Seconds | None = None


class V1Spec(BackendSpec):
    packages = ("deep_ep",)
    needs_gpu = True
    uses_rdma = True
    takes_ue8m0_scales = True
    soft_nic_library = "nvshmem"

    def timeout_s(self, scenario: Scenario) -> float:
        """V1's kernels count 2e9 cycles for each second, so a GPU below 2 GHz takes longer."""
        given: float | None = scenario.options.compiled_timeout
        return given or v1_timeout_s()

    def nvlink_ranks(self, scenario: Scenario) -> int:
        """V1 counts ranks in eights, whatever the hosts are."""
        return min(NVLINK_RANKS, scenario.topology.ranks)
