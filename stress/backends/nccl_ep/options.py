"""The `backend_options` of NCCL EP."""

from typing import Annotated, Literal

from stress.fields.units import AnyCase, Bytes, Count, Seconds, Section


class NcclEpOptions(Section):
    algorithm: Annotated[Literal["low_latency", "high_throughput"], AnyCase] = "low_latency"
    max_num_sms: Count | None = None
    num_qp_per_rank: Count | None = None
    # The rest are for low latency alone.
    rdma_buffer_size: Bytes | None = None
    timeout: Seconds | None = None
    enable_mask: bool = False
    # True: a call only sends, and `complete` then receives.
    send_only: bool = True

    @property
    def is_low_latency(self) -> bool:
        return self.algorithm == "low_latency"
