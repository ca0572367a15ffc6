"""The phases of a run and the operations of a layer, as a fault or `expect` names them."""

from stress.kinds import Phase, Word

START_PHASES = (Phase.INIT, Phase.WARMUP, Phase.GRAPH_CAPTURE)
ROUND_PHASES = (Phase.DISPATCH, Phase.EXPERTS, Phase.COMBINE)
# The first two exist only with `workload.requests`.
STEP_PHASES = (Phase.SYNC, Phase.ATTENTION, *ROUND_PHASES)
# Each exists only with the key of `workload` that has its name.
NEIGHBOUR_PHASES = (Phase.REBALANCE, Phase.SIDE_TRAFFIC)
# The calls inside a server's rank that its plugin sees.
PLUGIN_PHASES = (Phase.SYNC, Phase.DISPATCH, Phase.COMBINE, Phase.DUMMY_BATCH)


class Operation(Word):
    """The pieces of a layer that can be told apart after a CUDA error."""

    PROJECTION = "attention.projection"
    INDEXER = "attention.indexer"
    EXPAND_KV = "attention.expand_kv"
    PREFILL = "attention.prefill"
    QUERY_BMM = "attention.query_bmm"
    DECODE = "attention.decode"
    VALUE_BMM = "attention.value_bmm"
    OUTPUT = "attention.output"
    ALL_REDUCE = "attention.all_reduce"
    SHARED_EXPERTS = "experts.shared"
    ROUTED_EXPERTS = "experts.routed"
    DISPATCH = "dispatch"
    COMBINE = "combine"
    # Whatever ran between the others: markers, row checks and copies of metadata.
    CHECKS = "checks"
