"""The `backend_options` of V2's `ElasticBuffer`."""

from typing import Annotated, Literal

from pydantic import Field

from stress.fields.units import Bytes, Count, Index, Seconds, Section


class ElasticOptions(Section):
    # For an image that has both. SGLang's build of DeepEP 2.5 imports as `deep_ep_v25`.
    module: Literal["deep_ep", "deep_ep_v25"] | None = None
    num_sms: Count | None = None
    num_qps: Count | None = None
    num_allocated_qps: Count | None = None
    num_bytes: Bytes | None = None
    sl_idx: Annotated[Index, Field(le=15)] | None = None
    allow_hybrid_mode: bool | None = None
    allow_multiple_reduction: bool | None = None
    prefer_overlap_with_compute: bool | None = None
    deterministic: bool | None = None
    do_cpu_sync: bool = False
    async_with_compute_stream: bool = True
    num_gpu_timeout_secs: Seconds | None = None
    num_cpu_timeout_secs: Seconds | None = None
