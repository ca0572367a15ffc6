"""The spec that makes `gather_backend.py` an installed back end. It must not import torch."""

from stress.api import BackendSpec, Count, Scenario, Section, Violation


class GatherOptions(Section):
    max_gathered_rows: Count = 4096


class GatherSpec(BackendSpec):
    summary = "all-gather and all-reduce, on CPUs"
    exchange = "examples.gather_backend:Gather"
    options = GatherOptions
    needs_gpu = False
    uses_tcp = True
    interface_variable = "GLOO_SOCKET_IFNAME"

    def limits(self, scenario: Scenario):
        rows, most = scenario.topology.ranks * scenario.capacity, scenario.options.max_gathered_rows
        if rows > most:
            message = f"{rows} gathered rows are more than {most}"
            yield Violation("gathered_rows", "workload.tokens_per_rank", message, "use fewer")
