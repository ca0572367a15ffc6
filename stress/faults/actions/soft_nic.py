"""What a fault can ask the soft NIC to do."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class LinkOutage:
    # The (from, to) directions between nodes that carry nothing.
    paths: list[tuple[int, int]]
    duration_s: float | None
    # How long the links are down and then up in each cycle. None means that they stay down.
    cycle_s: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class RequestOrder:
    """Acts on the requests from one rank to another. `RdmaFault` explains the fields."""

    action: Literal["stall", "drop", "corrupt"]
    from_rank: int
    to_rank: int
    qps: list[int] | None
    op: str | None
    after: int
    count: int | None
    duration_s: float | None
    bit: int = 0


SoftNicOrder = LinkOutage | RequestOrder
