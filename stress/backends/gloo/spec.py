"""The spec of `gloo`."""

from stress.backends.collective.base_spec import CollectiveSpec


class GlooSpec(CollectiveSpec):
    summary = "torch.distributed over TCP, on CPUs"
    exchange = "stress.backends.collective.direct:GlooDirect"
    routes = {
        "rail": "stress.backends.collective.rail:GlooRail",
        "allgather": "stress.backends.collective.allgather:GlooAllGather",
    }
    needs_gpu = False
    uses_tcp = True
    interface_variable = "GLOO_SOCKET_IFNAME"


SPEC = GlooSpec
