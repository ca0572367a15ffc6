"""What "simpler" means for a server's scenario. Its command and its layout are never changed."""

from collections.abc import Iterator
from functools import partial

from stress.campaign.settings import Data
from stress.campaign.shrink.moves import (
    Move,
    Witnessed,
    changed,
    fewer_faults,
    shorter_requests,
    unset_moves,
)

_SHORTEST_S, _LOWEST_RATE = 2.0, 0.5
_PATTERNS = ("burst", "quiet", "cancel", "trace", "dp_ranks")


def server_moves(data: Data) -> dict[str, Move]:
    moves: dict[str, Move] = {"faults": fewer_faults, "duration": _shorter}
    moves |= {f"workload.requests.{key}": partial(_without, key) for key in _PATTERNS}
    moves |= {"rate": _lower_rate, "tokens": lambda seen: shorter_requests(seen.data)}
    # Each of these restarts the server, so they come last.
    return moves | unset_moves(data, "env")


def _shorter(seen: Witnessed) -> Iterator[Data]:
    """The faults keep their share of the time."""
    duration_s = seen.scenario.workload.duration or 0.0
    for shorter_s in dict.fromkeys((_SHORTEST_S, float(int(duration_s / 2)))):
        if _SHORTEST_S <= shorter_s < duration_s:
            data, share = seen.data, shorter_s / duration_s
            for keys, fault in zip(data["faults"], seen.scenario.faults, strict=True):
                keys["at"] = round((fault.at or 0.0) * share, 2)
            yield changed(data, {"workload.duration": shorter_s})


def _without(key: str, seen: Witnessed) -> Iterator[Data]:
    yield changed(seen.data, {f"workload.requests.{key}": None})


def _lower_rate(seen: Witnessed) -> Iterator[Data]:
    requests = seen.scenario.workload.requests
    assert requests is not None
    for rate in (0.0, requests.poisson_rate / 2):
        has_others = requests.burst or requests.trace
        if rate < requests.poisson_rate and (has_others if rate == 0 else rate >= _LOWEST_RATE):
            yield changed(seen.data, {"workload.requests.rate": rate})
