"""The spec of `nccl`."""

from stress.backends.collective.base_spec import CollectiveSpec


class NcclSpec(CollectiveSpec):
    summary = "torch.distributed over NCCL"
    exchange = "stress.backends.collective.direct:NcclDirect"
    routes = {
        "rail": "stress.backends.collective.rail:NcclRail",
        "allgather": "stress.backends.collective.allgather:NcclAllGather",
    }
    needs_gpu = True
    uses_nccl_collectives = True


SPEC = NcclSpec
