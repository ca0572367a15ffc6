"""The `backend_options` of V1's normal kernels."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from stress.backends.deepep_common.v1_spec import V1Options
from stress.fields.strict_json import parse_json
from stress.fields.units import Bytes, Count, Section


class ChunkConfig(Section):
    """The arguments of `deep_ep.Config`, with its defaults."""

    num_sms: Count = 20
    num_max_nvl_chunked_send_tokens: Count = 6
    num_max_nvl_chunked_recv_tokens: Count = 256
    num_max_rdma_chunked_send_tokens: Count = 6
    num_max_rdma_chunked_recv_tokens: Count = 256

    @property
    def rdma_ring_tokens(self) -> int:
        """DeepEP rounds the RDMA receive chunk up to a multiple of the send chunk."""
        receive = self.num_max_rdma_chunked_recv_tokens
        return receive + -receive % self.num_max_rdma_chunked_send_tokens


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


class NormalOptions(V1Options):
    num_sms: Count | None = None
    num_nvl_bytes: Bytes | None = None
    deepep_config: Annotated[ChunkConfigs, BeforeValidator(_from_json)] = ChunkConfigs()
    async_finish: bool = True
