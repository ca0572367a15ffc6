"""The trial in which one set of ranks, with the same buffers, lives for a share of a whole soak.

A library's counters and ring indices start anew with each set of ranks, so only here do the
larger ones wrap. It is an ordinary run of the base scenario, and so can be replayed and shrunk.
"""

from dataclasses import dataclass

from stress.campaign.soak.space import PlannedTrial, Space

_SHORTEST_S = 1.0


@dataclass(frozen=True)
class LongLife(PlannedTrial):
    """It counts for no value of the coverage table."""

    @classmethod
    def of(cls, space: Space, soak_s: float) -> "LongLife":
        """For a soak that takes `soak_s` in all."""
        base = space.reference.scenario
        duration_s = max(_SHORTEST_S, round(space.soak.long_life * soak_s, 1))
        workload = base.workload.model_copy(update={"steps": None, "duration": duration_s})
        return cls(base.model_copy(update={"workload": workload}), {})
