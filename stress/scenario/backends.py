"""The back ends that a scenario can name, and the `backend_options` of each."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from stress.errors import suggest
from stress.scenario.document import parse_json
from stress.scenario.units import Bytes, Count, Index, Seconds, Section

PLUGIN_PATTERN = r"[^\W\d][\w.]*:[^\W\d]\w*"


class CollectiveOptions(Section):
    # The process group's own timeout. By default it is longer than any of the watchdog's.
    timeout: Seconds | None = None


class PluginOptions(Section):
    model_config = ConfigDict(extra="allow")


class ChunkConfig(Section):
    """The arguments of `deep_ep.Config`, with its defaults."""

    num_sms: Count = 20
    num_max_nvl_chunked_send_tokens: Count = 6
    num_max_nvl_chunked_recv_tokens: Count = 256
    num_max_rdma_chunked_send_tokens: Count = 6
    num_max_rdma_chunked_recv_tokens: Count = 256


class ChunkConfigs(Section):
    """The layout of SGLang's `--deepep-config`. What is left out is DeepEP's recommendation."""

    normal_dispatch: ChunkConfig | None = None
    normal_combine: ChunkConfig | None = None


def _from_json(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except ValueError as error:
        raise ValueError(f"is not JSON: {error}") from None


class _V1Options(Section):
    num_qps_per_rank: Count | None = None
    num_rdma_bytes: Bytes | None = None
    allow_mnnvl: bool | None = None
    use_fabric: bool | None = None


class NormalOptions(_V1Options):
    num_sms: Count | None = None
    num_nvl_bytes: Bytes | None = None
    deepep_config: Annotated[ChunkConfigs, BeforeValidator(_from_json)] = ChunkConfigs()
    async_finish: bool = True


class LowLatencyOptions(_V1Options):
    allow_nvlink_for_low_latency_mode: bool | None = None
    return_recv_hook: bool = True
    # DeepEP takes a hook or an event, not both, so this counts only without the hook.
    async_finish: bool = True
    round_scale: bool = False
    enable_shrink: bool = False


class AutoOptions(NormalOptions):
    allow_nvlink_for_low_latency_mode: bool | None = None
    return_recv_hook: bool = True
    round_scale: bool = False


class ElasticOptions(Section):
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


@dataclass(frozen=True)
class Backend:
    """What is known of a back end without importing it."""

    summary: str
    target: str
    options: type[Section]
    # None: only the class can say.
    needs_gpu: bool | None = True
    # A route takes the place of `target`.
    routes: tuple[tuple[str, str], ...] = ()
    can_capture: bool = True
    # The library through which its kernels post RDMA requests. None if it uses sockets, or may.
    rdma_library: str | None = None
    # What it imports beside torch and Triton.
    package: str | None = None
    # When its kernels give up on a peer, if no option sets that.
    fixed_timeout_s: float | None = None


def _collective(name: str, summary: str, needs_gpu: bool) -> Backend:
    direct = f"stress.exchange.collective:{name}Direct"
    routes = (
        ("direct", direct),
        ("rail", f"stress.exchange.rail:{name}Rail"),
        ("allgather", f"stress.exchange.allgather:{name}AllGather"),
    )
    return Backend(summary, direct, CollectiveOptions, needs_gpu, routes, can_capture=False)


def _deepep_v1(summary: str, target: str, options: type[Section]) -> Backend:
    # V1 counts 2e11 cycles, so a GPU below 2 GHz takes longer.
    return Backend(
        summary, target, options, rdma_library="nvshmem", package="deep_ep", fixed_timeout_s=100.0
    )


BACKENDS = {
    "gloo": _collective("Gloo", "torch.distributed over TCP, on CPUs", needs_gpu=False),
    "nccl": _collective("Nccl", "torch.distributed over NCCL", needs_gpu=True),
    "deepep": _deepep_v1(
        "DeepEP V1 normal kernels",
        "stress.exchange.deepep_normal:Normal",
        NormalOptions,
    ),
    "deepep-ll": _deepep_v1(
        "DeepEP V1 low-latency kernels",
        "stress.exchange.deepep_low_latency:LowLatency",
        LowLatencyOptions,
    ),
    "deepep-auto": _deepep_v1(
        "DeepEP V1 normal kernels when any rank prefills, else low-latency",
        "stress.exchange.deepep_auto:Auto",
        AutoOptions,
    ),
    "deepep-v2": Backend(
        "DeepEP V2 ElasticBuffer",
        "stress.exchange.deepep_elastic:Elastic",
        ElasticOptions,
        rdma_library="nccl",
        package="deep_ep",
    ),
}


def is_plugin(name: Any) -> bool:
    return isinstance(name, str) and re.fullmatch(PLUGIN_PATTERN, name) is not None


def backend_name(value: Any) -> str:
    if isinstance(value, str):
        if is_plugin(value):
            return value
        if value.strip().lower() in BACKENDS:
            return value.strip().lower()
    raise ValueError(f"{value!r:.60} is not a back end. {suggest(str(value), BACKENDS)}")


def describe_backend(name: str) -> Backend:
    return BACKENDS.get(name) or Backend("another EP library", name, PluginOptions, needs_gpu=None)
